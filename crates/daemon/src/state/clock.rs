//! The clock for durations: time limits, ages, the queue and the amounts in the history.
//!
//! It shows the date as the boot's first daemon found it, and goes on from there whatever the wall clock does.

use super::files::read_stored;
use crate::error::Error;
use crate::os::sync::{since_boot, wall_clock};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_admin::Home;
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;

pub const FILE: &str = "clock.json";

/// When the machine booted, in milliseconds since 1970.
static BOOTED_AT: OnceLock<u64> = OnceLock::new();

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    boot_id: String,
    booted_at: u64,
}

fn booted_by_wall_clock() -> u64 {
    wall_clock().saturating_sub(since_boot())
}

/// For before the first reading.
pub fn take_over(home: &Home, boot_id: &str) -> Result<(), Error> {
    let path = home.path().join(FILE);
    if let Some(stored) = read_stored::<Stored>(&path)?.filter(|stored| stored.boot_id == boot_id) {
        BOOTED_AT.get_or_init(|| stored.booted_at);
        return Ok(());
    }
    let booted_at = *BOOTED_AT.get_or_init(booted_by_wall_clock);
    let stored = Stored { version: FORMAT_VERSION, boot_id: boot_id.into(), booted_at };
    // It matters only until the next boot, and a full disk must not keep the daemon from its tenants.
    let _ = serde_json::to_vec(&stored).map(|json| std::fs::write(path, json));
    Ok(())
}

/// In milliseconds.
pub fn steady() -> u64 {
    BOOTED_AT.get_or_init(booted_by_wall_clock) + since_boot()
}

/// The date of an earlier reading by today's wall clock, in seconds since 1970.
pub fn date_of(time: u64) -> i64 {
    (wall_clock().saturating_sub(steady().saturating_sub(time)) / 1000) as i64
}
