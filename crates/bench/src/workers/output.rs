//! The lines by which a worker tells its starter what it has done.

use anyhow::Result;
use serde::Serialize;
use std::io::Write;

/// Fails once nobody listens, which is how a worker whose starter has died comes to an end.
pub fn report(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(value)?)?)
}
