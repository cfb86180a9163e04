//! The steps that span several parts of the driver's state. Most are methods of `Driver`.

mod blocks;
pub mod capture;
pub mod contexts;
pub mod engine;
pub mod kernels;
mod modules;
mod streams;
