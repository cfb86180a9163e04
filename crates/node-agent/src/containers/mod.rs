//! What a container is given, from Allocate to each of its starts.

pub mod guess;
pub mod handover;
pub mod nested;
pub mod runtime;
pub mod starter;
