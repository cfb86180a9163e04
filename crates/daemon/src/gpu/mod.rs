//! The machine's cards: what they are, whether they are well, and which daemon has them.

pub mod cards;
mod description;
pub mod driver;
pub mod health;
pub mod leases;
pub mod library;
pub mod monitor;
pub mod notes;
pub mod probe;
pub mod reading;
pub mod sharing;
pub mod sighting;
pub mod topology;
pub mod topology_reader;
pub mod trials;
