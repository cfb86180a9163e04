//! The real binary, on simulated cards. Tests marked `ignore` need what `tests/fetch` downloads.

mod clients;
mod commands;
mod compute;
mod declarations;
mod linking;
mod support;
mod tenants;
