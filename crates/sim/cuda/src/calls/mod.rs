//! The functions that the library exports, by topic.

#[macro_use]
mod export;

mod arrays;
mod blocks;
mod capture;
mod checkpoint;
mod contexts;
mod copies;
mod devices;
mod functions;
mod graphs;
mod green;
mod kernels;
mod linking;
mod modules;
mod pointers;
mod pools;
mod streams;
mod symbols;
mod unmodelled;
mod vmm;
