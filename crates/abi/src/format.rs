//! The version of the shared files, and how much they hold.

/// The version of both `limits` and `usage`. It changes when an older reader would misread them.
pub const FORMAT_VERSION: u32 = 1;
pub const MAX_SLICES: usize = 16;
pub const MAX_PROCESSES: usize = 512;
