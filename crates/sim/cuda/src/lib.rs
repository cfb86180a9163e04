//! A stand-in for `libcuda.so.1`. It runs no PTX: work takes time and memory takes room.
//!
//! The exports are in `calls`. They use `operations`, which work on the `driver`, which is made of the
//! types in `state`.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

mod calls;
mod device;
mod driver;
mod ffi;
mod mps;
mod operations;
mod process;
mod process_state;
mod ptx;
mod state;
