//! The preloaded library that holds a program to its slice.
//!
//! It is a guest: until the first GPU call it only passes itself on to children, and it never panics, exits or prints
//! without cause. It imports only what glibc 2.17 and musl both have, and looks up the rest.
#![no_std]
#![allow(unsafe_code)]
#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used, clippy::panic)]

extern crate alloc;
// Debug builds and clippy unwind, which needs std. Only the aborting build is ever loaded.
#[cfg(panic = "unwind")]
extern crate std;

mod auto;
mod binding;
mod children;
mod compute;
mod contexts;
mod cuda;
mod driver;
mod elf;
mod folder;
mod hooks;
mod library;
mod lock;
mod memory;
mod nvml;
mod route;
#[cfg(panic = "abort")]
mod runtime;
mod sanitizers;
mod suspension;
mod sys;
mod tenant;
mod view;

#[link(name = "c")]
unsafe extern "C" {}
