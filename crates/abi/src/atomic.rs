//! The atomics of the ledger. The model check puts loom's in their place.

pub use core::sync::atomic::{AtomicU64, Ordering, fence};
