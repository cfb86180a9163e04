//! What one card offers, and how much of that is taken.

use crate::quantity::{Bytes, Memory, Share};
use std::fmt;

pub const SLICES_PER_CARD: u32 = 20;

/// Who is on a card, as far as that keeps others off it. Where there are several, the later variant counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occupancy {
    /// Nobody, or only slices that `run` and `create` made.
    #[default]
    Open,
    /// Slices of pods that asked by resources. The scheduler that places claims cannot see them.
    Pods,
    /// Slices of DRA claims. The scheduler that places pods by resources cannot see them.
    Claims,
    /// One pod has the card to itself.
    Whole,
    /// Another device plugin has given the card to a pod.
    OtherPlugin,
    /// Another daemon on this machine has tenants on the card.
    OtherDaemon { uid: u32 },
}

impl Occupancy {
    pub fn is_exclusive(self) -> bool {
        self >= Self::Whole
    }
}

/// A part of one card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub memory: Bytes,
    /// In percent.
    pub core: u32,
    pub slices: u32,
    /// Those of the slices that have no share, and so divide the unbooked time.
    pub best_effort: u32,
}

impl Amount {
    pub fn slice(memory: Bytes, core: Option<Share>) -> Self {
        Self { memory, core: core.map_or(0, Share::percent), slices: 1, best_effort: core.is_none().into() }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    /// In each dimension by itself.
    pub fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        let count = |own: u32, other: u32| with(own.into(), other.into()).try_into().unwrap_or(u32::MAX);
        Self {
            memory: Bytes(with(self.memory.0, other.memory.0)),
            core: count(self.core, other.core),
            slices: count(self.slices, other.slices),
            best_effort: count(self.best_effort, other.best_effort),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CardLoad {
    pub index: u32,
    pub bookable: Bytes,
    pub max_slices: u32,
    pub booked: Amount,
    /// Held by programs that are not tenants.
    pub foreign: Bytes,
    pub occupancy: Occupancy,
    /// The card is out of service.
    pub faulty: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    pub uuid: String,
    pub model: String,
    pub load: CardLoad,
}

impl CardLoad {
    pub fn empty(index: u32, bookable: Bytes) -> Self {
        let (booked, foreign, occupancy) = Default::default();
        Self { index, bookable, max_slices: SLICES_PER_CARD, booked, foreign, occupancy, faulty: false }
    }

    pub fn free(&self) -> Bytes {
        self.bookable.saturating_sub(self.booked.memory).saturating_sub(self.foreign)
    }

    pub fn core_free(&self) -> u32 {
        100u32.saturating_sub(self.booked.core)
    }

    pub fn slots_free(&self) -> u32 {
        let is_closed = self.faulty || self.occupancy.is_exclusive();
        if is_closed { 0 } else { self.max_slices.saturating_sub(self.booked.slices) }
    }

    pub fn add(&mut self, occupancy: Occupancy, amount: Amount) {
        (self.occupancy, self.booked) = (self.occupancy.max(occupancy), self.booked.plus(amount));
    }

    /// Whether a newcomer of this kind may share the card with those that are on it.
    pub fn is_open_to(&self, newcomer: Occupancy) -> bool {
        match (self.occupancy, newcomer) {
            (present, _) if present.is_exclusive() => false,
            (Occupancy::Pods, Occupancy::Claims) | (Occupancy::Claims, Occupancy::Pods) => false,
            _ => !newcomer.is_exclusive() || self.booked.slices == 0,
        }
    }

    pub fn fits(&self, memory: Memory, core: Option<Share>) -> bool {
        self.slots_free() > 0
            && memory.on_card(self.bookable) <= self.free()
            && core.map_or(0, Share::percent) <= self.core_free()
    }
}

impl fmt::Display for CardLoad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card {} has ", self.index)?;
        match self.occupancy {
            _ if self.faulty => return write!(f, "a fault, and is out of service"),
            Occupancy::Whole | Occupancy::OtherPlugin => return write!(f, "a pod that holds it whole"),
            Occupancy::OtherDaemon { uid } => return write!(f, "tenants of another daemon, of user {uid}"),
            _ if self.slots_free() == 0 => return write!(f, "all {} slices taken", self.max_slices),
            _ => {}
        }
        write!(f, "{} of {} and {}% of its time free", self.free(), self.bookable, self.core_free())?;
        if self.foreign > Bytes(0) {
            write!(f, " (programs outside gpuslice hold {})", self.foreign)?;
        }
        Ok(())
    }
}
