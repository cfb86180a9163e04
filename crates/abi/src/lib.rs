//! The files in a tenant's folder, which are all that lies between its programs and the daemon.
//!
//! They are a wire format: atomics only, all-zero when new, and valid for any bytes. No lock
//! guards them, so a process may be killed or stopped at any instruction.
#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod atomic;
mod card_id;
mod descriptors;
mod drivers;
mod format;
mod leases;
mod ledger;
mod limits;
mod names;
mod residency;
mod units;
mod usage;

pub use card_id::{CardId, INSTANCE_PREFIX, abbreviates};
pub use drivers::has_wide_process_entries;
pub use format::{FORMAT_VERSION, MAX_PROCESSES, MAX_SLICES};
pub use leases::{LeaseAddress, home_lease, lease_address};
pub use ledger::{Earmark, Holdings, Shortfall, orphaned, tenant_total};
pub use limits::{Limits, SliceLimits, Window};
pub use names::*;
pub use residency::{
    Obstacle, ObstacleWord, Orders, Place, Residency, SuspendableUsage, Whereabouts, room_needed,
};
pub use units::{MICROS, MILLIS, Nanos, PERCENT, Rate, WHOLE_CARD, part_of};
pub use usage::{Presence, SliceUsage, Slot, Usage};
