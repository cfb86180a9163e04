//! The objects that the loader has mapped, read and changed in place.

pub mod entry;
pub mod loaded;
pub mod object;
pub mod search;
