//! The parts of the driver's state. None of them knows `Driver`, which holds them all.

pub mod blocks;
pub mod contexts;
pub mod graphs;
pub mod modules;
pub mod pools;
pub mod regions;
pub mod streams;
pub mod table;
pub mod vmm;
pub mod work;
