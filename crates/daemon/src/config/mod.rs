//! The settings file, and what it allows each user.

pub mod file;
pub mod users;
