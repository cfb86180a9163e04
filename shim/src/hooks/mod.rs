//! Every function that the shim replaces, and every way by which a program finds one.

mod binding;
mod children;
mod compute;
mod declare;
mod endings;
mod joining;
mod jumping;
mod lookups;
mod memory;
mod next;
mod nvml;
mod stubs;
mod variables;
mod view;
