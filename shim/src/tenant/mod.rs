//! The tenant: where its folder is, what this process has of it, and how children stay in it.

pub mod auto;
pub mod cards;
pub mod children;
pub mod contexts;
pub mod exports;
pub mod folder;
pub mod host_id;
mod member;
pub mod mps;
mod path;
pub mod standing;

pub use member::*;
