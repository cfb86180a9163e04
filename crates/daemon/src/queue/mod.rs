//! How jobs wait, and how the daemon learns that room has come free. Who goes next is decided in `books`.

pub mod exits;
pub mod files;
