//! The state folder, and the files in it that belong to no tenant.

pub mod clock;
pub mod files;
pub mod home;
pub mod shim;
pub mod simulator;
pub mod storage;
pub mod writer;
