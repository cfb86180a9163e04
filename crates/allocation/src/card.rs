//! One card's memory, time and slices, and how much of each is booked.

use crate::links::Links;
use crate::overbooking::Factor;
use crate::quantity::{Bytes, Memory, Share};
use std::fmt;

pub const SLICES_PER_CARD: u32 = 20;

/// The kind of tenant on a card, as far as that keeps others off it. Where there are several, the later variant counts.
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

/// The way in which the driver lets tenants onto a card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    #[default]
    Shared,
    /// The compute mode lets in one process, and no MPS server stands for several.
    Exclusive,
    /// The compute mode lets in one process, which is somebody's MPS server. Pods cannot reach that.
    ThroughMps,
    /// The compute mode lets in none.
    Prohibited,
    /// The daemon runs MPS for the card.
    Parallel,
}

/// A part of one card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub memory: Bytes,
    /// The sum of the shares, in percent.
    pub core: u32,
    pub slices: u32,
    /// The number of slices that have no share, and so divide the unbooked time.
    pub best_effort: u32,
    /// The part of `memory` that is in suspendable slices, and the largest of those.
    pub suspendable: Bytes,
    pub largest_suspendable: Bytes,
}

impl Amount {
    pub fn slice(memory: Bytes, core: Option<Share>) -> Self {
        let best_effort = u32::from(core.is_none());
        let core = core.map_or(0, Share::percent);
        Self { memory, core, slices: 1, best_effort, ..Self::default() }
    }

    /// Marks all the memory as suspendable, or none of it. The amount must be that of one slice.
    pub fn suspendable_if(self, is_suspendable: bool) -> Self {
        let suspendable = if is_suspendable { self.memory } else { Bytes(0) };
        Self { suspendable, largest_suspendable: suspendable, ..self }
    }

    pub fn resident(self) -> Bytes {
        self.memory.saturating_sub(self.suspendable)
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    /// The result may overstate `largest_suspendable`, since the second largest slice is not known.
    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    /// Takes the larger value in each dimension by itself.
    pub fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        let count = |own: u32, other: u32| with(own.into(), other.into()).try_into().unwrap_or(u32::MAX);
        let suspendable = Bytes(with(self.suspendable.0, other.suspendable.0));
        let resident = with(self.resident().0, other.resident().0);
        Self {
            memory: Bytes(resident.saturating_add(suspendable.0)),
            suspendable,
            largest_suspendable: self.largest_suspendable.max(other.largest_suspendable).min(suspendable),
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
    /// The memory of programs that are not tenants.
    pub foreign: Bytes,
    pub occupancy: Occupancy,
    /// The card is out of service.
    pub faulty: bool,
    /// An operator has closed the card to new slices.
    pub is_drained: bool,
    /// The factor is None if the card has not been shown to suspend a process.
    pub overbook: Option<Factor>,
    /// The memory that suspendable slices hold, and could not move out now.
    pub immovable: Bytes,
    pub links: Links,
    pub access: Access,
    /// The card is a MIG instance.
    pub is_instance: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    pub uuid: String,
    pub model: String,
    pub load: CardLoad,
}

impl CardLoad {
    pub fn empty(index: u32, bookable: Bytes) -> Self {
        Self {
            index,
            bookable,
            max_slices: SLICES_PER_CARD,
            booked: Default::default(),
            foreign: Default::default(),
            occupancy: Default::default(),
            faulty: Default::default(),
            is_drained: false,
            overbook: Default::default(),
            immovable: Default::default(),
            links: Links::default(),
            access: Access::Shared,
            is_instance: false,
        }
    }

    /// Returns a card of the same size and factor, with nothing on it.
    pub fn emptied(&self) -> Self {
        Self { overbook: self.overbook, ..Self::empty(self.index, self.bookable) }
    }

    /// Returns the memory that these bookings need: all of the resident slices, and room for the others
    /// to take turns in.
    pub fn committed(&self, booked: Amount) -> Bytes {
        let backing = self.overbook.unwrap_or_default().backing(booked.suspendable);
        let for_turns = backing.max(booked.largest_suspendable).max(self.immovable);
        Bytes(booked.resident().0.saturating_add(for_turns.0))
    }

    /// Returns the memory that a new resident slice may have.
    pub fn free(&self) -> Bytes {
        self.bookable.saturating_sub(self.committed(self.booked)).saturating_sub(self.foreign)
    }

    /// Returns the memory in which the suspendable slices take turns.
    pub fn room_for_turns(&self) -> Bytes {
        self.bookable.saturating_sub(self.booked.resident()).saturating_sub(self.foreign)
    }

    /// Returns the memory that further suspendable slices may book together.
    pub fn suspendable_free(&self) -> Bytes {
        let capacity = self.overbook.unwrap_or_default().capacity(self.room_for_turns());
        capacity.saturating_sub(self.booked.suspendable)
    }

    /// Returns whether each suspendable slice could come back to the card.
    pub fn has_room_for_turns(&self) -> bool {
        self.booked.resident().0 + self.booked.largest_suspendable.0 <= self.bookable.0
    }

    /// Returns whether a slice is suspendable here, if it wishes to be.
    pub fn honours(&self, wish: bool) -> bool {
        wish && self.overbook.is_some()
    }

    /// Returns the size of the largest slice that fits.
    pub fn free_for(&self, suspendable: bool) -> Bytes {
        if self.honours(suspendable) {
            self.suspendable_free().min(self.room_for_turns())
        } else {
            self.free()
        }
    }

    pub fn core_free(&self) -> u32 {
        100u32.saturating_sub(self.booked.core)
    }

    pub fn slots_free(&self) -> u32 {
        let is_closed = self.faulty || self.is_drained || self.occupancy.is_exclusive();
        if is_closed { 0 } else { self.most_slices().saturating_sub(self.booked.slices) }
    }

    /// Returns `max_slices`, as far as the compute mode allows.
    pub fn most_slices(&self) -> u32 {
        match self.access {
            Access::Prohibited => 0,
            Access::Exclusive if self.foreign > Bytes(0) => 0,
            Access::Exclusive => self.max_slices.min(1),
            Access::Shared | Access::ThroughMps | Access::Parallel => self.max_slices,
        }
    }

    /// Returns the card as it counts for a tenant that is on it already. Memory that seems foreign may be that
    /// tenant's own, and no fault or compute mode takes it off the card.
    pub fn for_running(self) -> Self {
        Self { faulty: false, foreign: Bytes(0), access: Access::Shared, ..self }
    }

    /// A process on a MIG instance, or under a card's own MPS, can use no other card beside it.
    pub fn stands_alone(&self) -> bool {
        self.is_instance || self.access == Access::Parallel
    }

    /// Returns whether a tenant could have the card to itself.
    pub fn is_empty(&self) -> bool {
        // A node reports foreign memory to the scheduler as booked.
        self.booked.slices == 0 && self.free() == self.bookable && self.slots_free() > 0
    }

    pub fn add(&mut self, occupancy: Occupancy, amount: Amount) {
        self.occupancy = self.occupancy.max(occupancy);
        self.booked = self.booked.plus(amount);
    }

    /// Returns whether a newcomer of this kind may share the card with those that are on it.
    pub fn is_open_to(&self, newcomer: Occupancy) -> bool {
        match (self.occupancy, newcomer) {
            (present, _) if present.is_exclusive() => false,
            (_, Occupancy::Pods | Occupancy::Claims | Occupancy::Whole)
                if self.access == Access::ThroughMps =>
            {
                false
            }
            (Occupancy::Pods, Occupancy::Claims) | (Occupancy::Claims, Occupancy::Pods) => false,
            _ => !newcomer.is_exclusive() || self.booked.slices == 0,
        }
    }

    pub fn fits(&self, memory: Memory, core: Option<Share>, suspendable: bool) -> bool {
        self.slots_free() > 0
            && memory.on_card(self.bookable) <= self.free_for(suspendable)
            && core.map_or(0, Share::percent) <= self.core_free()
    }
}

impl fmt::Display for CardLoad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card {} has {}", self.index, Condition(self))
    }
}

/// A card's state, in words that follow "card 0 has".
pub(crate) struct Condition<'a>(pub &'a CardLoad);

impl fmt::Display for Condition<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(card) = self;
        match card.occupancy {
            _ if card.faulty => return write!(f, "a fault, and is out of service"),
            _ if card.is_drained => return write!(f, "been drained"),
            Occupancy::Whole | Occupancy::OtherPlugin => return write!(f, "a pod that holds it whole"),
            Occupancy::OtherDaemon { .. } => return write!(f, "tenants of another daemon"),
            _ if card.access == Access::Prohibited => return write!(f, "the prohibited compute mode"),
            _ if card.access == Access::Exclusive && card.slots_free() == 0 => {
                return write!(f, "the exclusive compute mode, and is in use");
            }
            _ if card.slots_free() == 0 => return write!(f, "all {} slices taken", card.max_slices),
            _ => {}
        }
        write!(f, "{} of {} and {}% of its time free", card.free(), card.bookable, card.core_free())?;
        if card.free_for(true) > card.free() {
            write!(f, " ({} for a suspendable slice)", card.free_for(true).whole_mib())?;
        }
        if card.foreign > Bytes(0) {
            write!(f, " (programs outside gpuslice hold {})", card.foreign)?;
        }
        Ok(())
    }
}
