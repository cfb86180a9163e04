//! The memory quota. The ledger counts what the driver takes, not what the program asked for.
//!
//! No lock is held across a driver call that can wait for the card.

pub mod arrays;
pub mod blocks;
pub mod code;
pub mod contexts;
mod descriptors;
pub mod graphs;
mod growth;
pub mod limits;
mod measure;
pub mod place;
pub mod pools;
pub mod queries;
pub mod quota;
mod reserves;
pub mod unknown;
pub mod vmm;
