//! One process's side of one slice: what a launch costs, whether it may go, and what the card took.
//!
//! - `pricing` estimates each kernel's time, which a launch is charged at once. `samples` keeps it right.
//! - `queue` gathers launches into batches. Each ends in a *mark*, an event that shows when it has run.
//! - `meter` holds the charges to what the marks show.
//! - `admission` lets a launch go, or holds it back.
//!
//! `charges` puts them behind one lock, and `calls` makes the driver's calls outside it.

mod admission;
mod batch;
mod calls;
mod charges;
mod events;
mod fallback;
mod handles;
mod meter;
mod pricing;
mod queue;
mod samples;
mod shared;
mod stall;

pub use admission::Launch;
pub use calls::{Launcher, Port};
pub use charges::{Admitted, Charges, Ticket};
pub use handles::{Break, Context, Event, Stream};
pub use pricing::Shape;
pub use shared::Shared;
