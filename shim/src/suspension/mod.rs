//! A suspendable tenant's process: it moves its memory to the host when the daemon asks, and wakes at its next call.
//!
//! In a resident tenant only `room` does anything, and only on a card that has suspendable slices.

pub mod barrier;
mod blocked;
mod lookout;
mod mover;
pub mod room;

pub use mover::start;
