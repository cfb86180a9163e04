//! The arbiter against model tenants.

mod model;
mod policies;
mod ranks;
mod shares;
