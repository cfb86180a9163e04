//! What tenants ask for, and where it fits. No I/O.

mod placement;
mod quantity;
mod request;

pub use placement::{CardBook, Grant, Refusal, SLICES_PER_CARD, place};
pub use quantity::{Bytes, Memory, Share};
pub use request::{CardCount, Priority, Request, TenantName};

/// Why a value that a user typed was refused, and what to type instead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(&'static str);
