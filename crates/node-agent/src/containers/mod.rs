//! Gives containers their cards, from Allocate to each of their starts.

pub mod guess;
pub mod handover;
pub mod nested;
pub mod runtime;
pub mod starter;
