//! The clock for durations: time limits, ages, the queue and the amounts in the history.
//!
//! The clock starts from the date that the boot's first daemon found, and goes on whatever the wall clock does.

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

/// Takes the boot's date from an earlier daemon, or stores it for the next. Call this before the clock is first read.
pub fn take_over(home: &Home, boot_id: &str) -> Result<(), Error> {
    let path = home.path().join(FILE);
    if let Some(stored) = read_stored::<Stored>(&path)?.filter(|stored| stored.boot_id == boot_id) {
        BOOTED_AT.get_or_init(|| stored.booted_at);
        return Ok(());
    }
    let booted_at = *BOOTED_AT.get_or_init(booted_by_wall_clock);
    let stored = Stored { version: FORMAT_VERSION, boot_id: boot_id.into(), booted_at };
    if let Ok(json) = serde_json::to_vec(&stored) {
        // The file matters only until the next boot, and a full disk must not keep the daemon from its tenants.
        let _ = std::fs::write(path, json);
    }
    Ok(())
}

/// Reads the clock, in milliseconds.
pub fn steady() -> u64 {
    BOOTED_AT.get_or_init(booted_by_wall_clock) + since_boot()
}

/// The date of an earlier reading by today's wall clock, in seconds since 1970.
pub fn date_of(time: u64) -> i64 {
    let wall_now = wall_clock();
    let age = steady().saturating_sub(time);
    (wall_now.saturating_sub(age) / 1000) as i64
}
