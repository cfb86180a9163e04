//! Simulated cards, shared between the processes that load the stand-in libraries.
//!
//! Comments mark a behaviour as *measured* (on an H200, driver 580), *documented* or *assumed*.
//! Nothing here is shared with the shim, or it would agree with the shim's mistakes.

mod behaviour;
#[allow(unsafe_code)]
mod board;
mod capacity;
mod card;
#[allow(unsafe_code)]
mod clock;
mod condition;
mod descriptors;
mod dividing;
mod drivers;
pub mod interface;
mod lock;
pub mod memory_limits;
mod mig;
mod models;
mod namespaces;
pub mod notices;
#[allow(unsafe_code)]
mod os;
mod sharing;
mod timeline;
mod visible;
mod wiring;

pub use behaviour::{Behaviour, FAMILY};
pub use board::{BOARD_FILE, Board, CheckpointFault, Quirks};
pub use capacity::{Client, MAX_CARDS};
pub use card::{ProcessMemory, SimulatedCard};
pub use clock::{Nanos, costing, now};
pub use condition::Condition;
pub use descriptors::Descriptors;
pub use drivers::{DRIVERS, Driver, Simulated};
pub use mig::{Division, Instance, MIG_MINORS_FILE, MOST_INSTANCES, mig_minors};
pub use models::{MIB, Model, UnknownModel};
pub use namespaces::DEVICE_STAND_IN;
pub use sharing::{ComputeMode, MPS_CONTROL, MPS_SERVER, MpsListing, NoContext, mps_socket};
pub use timeline::Timeline;
pub use visible::visible_cards;
pub use wiring::Wiring;
