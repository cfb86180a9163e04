//! A stand-in for `libcuda.so.1`. It runs no PTX: work takes time and memory takes room.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

#[macro_use]
mod ffi;

mod arrays;
mod blocks;
mod capture;
mod checkpoint;
mod contexts;
mod copies;
mod devices;
mod driver;
mod engine;
mod functions;
mod graphs;
mod green;
mod kernels;
mod linking;
mod modules;
mod mps;
mod pointers;
mod pools;
mod regions;
mod streams;
mod symbols;
mod unmodelled;
mod vmm;
