//! The preloaded library that holds a program to its slice.
//!
//! The shim is a guest: until the first GPU call it only passes itself on to children, and it never panics, exits or
//! prints without cause. It imports only what glibc 2.17 and musl both have, and looks up the rest.
//!
//! The code is built in floors, and each uses only those before it: `sys`, `driver`, `tenant`, `suspension`, `memory`,
//! `compute` and `hooks`.
#![no_std]
#![allow(unsafe_code)]
#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used, clippy::panic)]

extern crate alloc;
// Debug builds and clippy unwind, which needs std. Only the aborting build is ever loaded.
#[cfg(panic = "unwind")]
extern crate std;

mod compute;
mod driver;
mod hooks;
mod memory;
mod suspension;
mod sys;
mod tenant;

#[link(name = "c")]
unsafe extern "C" {}
