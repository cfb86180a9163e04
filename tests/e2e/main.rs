//! The real binary, on simulated cards. Tests marked `ignore` need what `tests/fetch` downloads.

mod audit;
mod bench;
mod chaos;
mod clients;
mod commands;
mod compute;
mod daemons;
mod declarations;
mod devices;
mod drivers;
mod escapes;
mod guest;
mod health;
mod history;
mod ledger;
mod linking;
mod policies;
mod queue;
mod recovery;
mod resize;
mod restarts;
mod support;
mod tenants;
mod troubles;
mod users;
mod watching;
