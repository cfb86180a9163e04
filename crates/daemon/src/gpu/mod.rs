//! The machine's cards: what they are, whether they are well, and which daemon has them.

pub mod cards;
pub mod driver;
pub mod health;
pub mod leases;
pub mod monitor;
pub mod notes;
pub mod probe;
pub mod sighting;
pub mod topology;
pub mod topology_reader;
