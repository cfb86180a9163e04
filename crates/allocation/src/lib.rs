//! Tenants' requests, their placement on cards, and the table of all that a node has given out. No I/O.

mod card;
mod fairness;
mod grouping;
pub mod growth;
mod limits;
mod links;
mod overbooking;
mod placement;
mod pod;
mod quantity;
mod queue;
mod request;
mod resizing;
pub mod swapping;
mod table;

pub use card::{Access, Amount, Card, CardLoad, Occupancy, SLICES_PER_CARD};
pub use fairness::{FairShare, weight};
pub use grouping::{Closeness, EmptyCards, best_linked, has_links};
pub use limits::{CardLimit, Excess, Holder, Limits, UserLimits};
pub use links::{Link, Links};
pub use overbooking::Factor;
pub use placement::{ChosenCard, Refusal, Strategy, most_that_fits, place};
pub use pod::{CardGrant, Placed, Placement, Role};
pub use quantity::{Bytes, InvalidValue, Memory, Share};
pub use queue::{Candidate, Occupant, Scheduler, Verdict};
pub use request::{CardCount, Priority, Request, TenantName};
pub use resizing::{Change, Held, ResizeRefusal, resize};
pub use table::{Allocation, AllocationTable, Arrival, Conflict, Owner, Slices};
