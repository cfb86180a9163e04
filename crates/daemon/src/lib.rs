//! The node daemon, which divides this machine's cards between tenants, and its client.

mod admin;
mod admission;
mod arbitration;
mod audit;
mod cards;
pub mod checks;
mod client;
mod containers;
mod daemon;
mod devices;
mod driver;
pub mod edits;
mod environment;
mod error;
mod folder;
mod health;
mod home;
mod libraries;
pub mod metrics;
mod node;
mod notices;
#[allow(unsafe_code)]
mod os;
mod outsiders;
mod policies;
mod probe;
mod processes;
mod remarks;
mod resize;
mod status;
mod stored;
mod tenant;

pub use admission::{Admitted, Application};
pub use audit::OnViolation;
pub use cards::{has_driver, place_in};
pub use client::Client;
pub use containers::{CardFacts, Door, Inventory, Opening, Reservations};
pub use daemon::{Daemon, Settings, serve, until_signal};
pub use devices::CDI_FOLDER;
pub use driver::Driver;
pub use environment::{candidate_cards, enter_simulator, enter_slice, leave_slice};
pub use error::Error;
pub use home::{Home, write_atomically};
pub use notices::Notice;
pub use os::{keep_ignoring_sigpipe, now, running_processes};
pub use probe::memory_of;
pub use stored::read_stored;

pub mod api {
    tonic::include_proto!("gpuslice.admin.v1");
}
