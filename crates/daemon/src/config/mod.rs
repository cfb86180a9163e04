//! The settings file, and what it allows each user.

pub mod directory;
pub mod file;
pub(crate) mod users;
