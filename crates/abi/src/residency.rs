//! How a suspendable tenant and the daemon agree on who is on the card.
//!
//! The daemon gives each slice a *ceiling*: the part of its quota that the card has room for now. A process
//! publishes what it needs and then reads the ceiling. The daemon lowers a ceiling and then reads the need
//! again. So one of the two sides sees the other.

use crate::format::MAX_PROCESSES;
use crate::ledger::tenant_total;
use crate::usage::Usage;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// Room beyond the ledger, for what the driver takes before the shim can know of it.
const MARGIN: u64 = 256 << 20;

/// An enum that is kept in a shared word. Any other number reads as the first variant.
macro_rules! shared_enum {
    ($(#[$about:meta])* $name:ident in $word:ident { $($(#[$each:meta])* $variant:ident,)* }) => {
        $(#[$about])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($(#[$each])* $variant,)* }

        #[repr(transparent)]
        #[derive(Default)]
        pub struct $word(pub AtomicU32);

        impl $word {
            pub const fn new() -> Self {
                Self(AtomicU32::new(0))
            }

            #[inline(always)]
            pub fn get(&self) -> $name {
                let all @ [first, ..] = [$($name::$variant),*];
                all.get(self.0.load(SeqCst) as usize).copied().unwrap_or(first)
            }

            pub fn set(&self, value: $name) {
                self.0.store(value as u32, SeqCst);
            }
        }
    };
}

shared_enum! {
    Residency in ResidencyWord {
        Resident,
        Suspendable,
        /// The tenant was suspendable and is now resident. Some of its processes may still be on the host.
        Pinned,
    }
}

shared_enum! {
    /// Where a process's memory is.
    Place in PlaceWord {
        Card,
        /// New calls wait, and those under way are finishing.
        Draining,
        CopyingOut,
        Host,
        CopyingIn,
        /// The driver has failed to bring the memory back.
        Lost,
    }
}

shared_enum! {
    /// Why a process does not move.
    Obstacle in ObstacleWord {
        None,
        ManagedMemory,
        Ipc,
        SharedHandles,
        Multicast,
        Interop,
        OwnCheckpoints,
        CgroupLimit,
        DriverRefused,
        /// This obstacle and those below it may go away by themselves.
        CgroupFull,
        Busy,
    }
}

impl Obstacle {
    /// Returns words that complete a sentence about the process, as in "it uses managed memory".
    pub fn in_words(self) -> &'static str {
        match self {
            Self::None => "can move",
            Self::ManagedMemory => "uses managed memory",
            Self::Ipc => "uses CUDA IPC",
            Self::SharedHandles => "shares memory handles between processes",
            Self::Multicast => "uses multicast memory",
            Self::Interop => "shares memory with graphics or another device",
            Self::OwnCheckpoints => "makes checkpoints of its own",
            Self::CgroupLimit => "has a limit on host memory that is not above its slice's size",
            Self::DriverRefused => "could not be moved by the driver",
            Self::CgroupFull => "has no room for the copy under its limit on host memory",
            Self::Busy => "is in a long call, or capturing a graph",
        }
    }
}

/// The daemon's side, in `limits`.
#[repr(C)]
#[derive(Default)]
pub struct Orders {
    pub residency: ResidencyWord,
    /// A shared futex word. It changes after any order or ceiling has.
    pub signal: AtomicU32,
    /// While the tenant is to move out: a number that is new for each order. Otherwise zero.
    pub leave: AtomicU32,
    /// One more than the slot of the process whose turn it is to come back. Otherwise zero.
    pub restorer: AtomicU32,
    /// How often the card had no room to make the tenant resident.
    pub pin_refusals: AtomicU32,
    /// Non-zero while the daemon can make no room for the tenant.
    pub is_denied: AtomicU32,
    /// The bytes that are on their way to the host, from any card.
    pub copying: AtomicU64,
}

/// One process's side.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Whereabouts {
    /// See `CALL`.
    pub calls: AtomicU64,
    /// A shared futex word.
    pub place: PlaceWord,
    pub wants_back: AtomicU32,
    /// Non-zero while the process may take any part of its quota without earmarking it first.
    pub needs_quota: AtomicU32,
    /// A lasting obstacle, because of which the process asks to be resident.
    pub obstacle: ObstacleWord,
    /// The last order to leave that the process could not follow, and why.
    pub declined: AtomicU32,
    pub declined_for: ObstacleWord,
    /// The nanoseconds that the driver took for its last move in each direction.
    pub copied_out_in: AtomicU64,
    pub copied_back_in: AtomicU64,
    /// The error code of the last checkpoint call that failed.
    pub driver_error: AtomicU32,
}

/// The `usage` file of a tenant that is or was suspendable. It has one slice.
#[repr(C)]
pub struct SuspendableUsage {
    pub usage: Usage,
    /// One entry for each slot of `usage`.
    pub processes: [Whereabouts; MAX_PROCESSES],
}

const _: () = assert!(size_of::<Orders>() == 32 && size_of::<Whereabouts>() == 64);
const _: () = assert!(core::mem::offset_of!(SuspendableUsage, processes) == size_of::<Usage>());

impl Whereabouts {
    /// `calls` has three counts: the program's calls under way, the glances under way, and all calls so far.
    pub const CALL: u64 = 1;
    /// A use of the driver that can be left out while the process is away, and is no sign of activity.
    pub const GLANCE: u64 = 1 << 16;
    pub const BEGUN: u64 = 1 << 32;

    pub fn is_in_driver(&self) -> bool {
        !self.calls.load(SeqCst).is_multiple_of(Self::BEGUN)
    }

    /// Returns how many calls the process has begun, and whether one is under way.
    pub fn activity(&self) -> (u64, bool) {
        let calls = self.calls.load(SeqCst);
        (calls / Self::BEGUN, !calls.is_multiple_of(Self::GLANCE))
    }

    pub fn needs_room(&self) -> bool {
        match self.place.get() {
            Place::Host => self.wants_back.load(SeqCst) != 0,
            place => place != Place::Lost,
        }
    }

    pub fn clear(&self) {
        for word in [&self.place.0, &self.wants_back, &self.needs_quota, &self.obstacle.0, &self.declined] {
            word.store(0, SeqCst);
        }
        self.calls.store(0, SeqCst);
    }
}

/// The least ceiling under which a suspendable tenant's processes can go on.
pub fn room_needed(usage: &Usage, processes: &[Whereabouts], quota: u64) -> u64 {
    let present = usage.holdings(0).zip(processes).filter(|(_, process)| process.needs_room());
    let needs_quota =
        present.clone().any(|(memory, process)| memory.held() > 0 && process.needs_quota.load(SeqCst) != 0);
    match tenant_total(present.map(|(memory, _)| memory), true) {
        0 => 0,
        _ if needs_quota => quota,
        total => total.saturating_add(MARGIN).min(quota),
    }
}
