//! The daemon's admin API, and all that a program needs to find the daemon and call it.

pub mod api;
mod client;
pub mod environment;
mod error;
pub mod files;
pub mod home;
pub mod lease;

pub use api::application::{Application, Tenure, command_label};
pub use api::remarks::Check;
pub use client::Client;
pub use error::Error;
pub use home::Home;
