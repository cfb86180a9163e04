//! The parts of the shim that need neither a driver nor the system.
#![cfg_attr(not(test), no_std)]
#![cfg_attr(
    not(test),
    deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

extern crate alloc;

pub mod advice;
pub mod blocks;
pub mod cgroups;
pub mod handles;
pub mod obstacles;
pub mod seen;
pub mod visible;

/// The unit in which the driver takes a card's memory.
pub const PAGE: u64 = 2 << 20;

pub fn whole_pages(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX)
}
