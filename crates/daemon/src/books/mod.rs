//! The daemon's decisions: who gets which room, who waits, and who is ended when.
//!
//! Nothing here does I/O or reads a clock. The node tells the books of events, and carries out their effects.

pub mod bookkeeper;
pub mod ending;
pub mod events;
pub mod growth;
mod idle;
pub mod judge;
pub mod limits;
pub mod queue;
pub mod ranks;
mod reasons;
pub mod requests;
pub mod rules;
#[cfg(test)]
mod seeded;
pub mod suitability;
pub mod users;
