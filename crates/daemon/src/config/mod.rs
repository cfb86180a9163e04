//! The settings file, and the users that it names.

pub mod directory;
pub mod file;
pub mod simulation;
