//! How a card's time is measured and divided. There is no clock here and no I/O, so that both sides
//! can be tested together in virtual time.
//!
//! The [`launcher`] runs in a tenant's process: it prices each launch, holds it back where it must,
//! and corrects the charge by what the card took. The [`Scheduler`] runs in the daemon: it pays each
//! slice its share, and gives turns to those that would fill the card.
#![cfg_attr(not(test), no_std)]

extern crate alloc;

#[cfg_attr(
    not(test),
    deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]
pub mod launcher;
mod mechanisms;
mod scheduler;
mod tuning;

pub use mechanisms::Mechanism;
pub use scheduler::{Booking, Files, Gauge, MOST_CONTENDERS, Policy, Rules, Scheduler, Terms};
