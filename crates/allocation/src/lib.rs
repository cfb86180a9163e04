//! What tenants ask for, and where it fits. No I/O.

mod placement;
mod quantity;
mod request;
mod resizing;

pub use placement::{CardLoad, Grant, Refusal, SLICES_PER_CARD, place};
pub use quantity::{Bytes, Memory, Share};
pub use request::{CardCount, Priority, Request, TenantName};
pub use resizing::{Change, Held, ResizeRefusal, resize};

/// Why a value that a user typed was refused, and what to type instead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(&'static str);
