//! The allocation table: everything that a node has given out, and the one rule by which more is admitted.

use crate::card::{Amount, Card, CardLoad, Occupancy};
use crate::pod::Placement;
use crate::quantity::{Bytes, Share};
use crate::request::TenantName;
use std::collections::{BTreeMap, BTreeSet};

/// Pods are given by UID.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// A tenant of `run`, of `create` or of a claim.
    Tenant(TenantName),
    Pod(String),
    /// A container's slices lie within its pod's. They count only while the pod has no entry, as when
    /// processes outlast it.
    Container {
        pod: String,
        name: String,
    },
    /// The growth of a container's or a claim's tenant. Schedulers know only its request, so this stands apart.
    Growth(TenantName),
}

/// One slice on each of some cards.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slices {
    /// Each card's UUID, with the quota on that card.
    pub memory: Vec<(String, Bytes)>,
    pub core: Option<Share>,
    pub suspendable: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Allocation {
    Slices(Slices),
    Claim(Slices),
    /// Slices or whole cards, for each container of a pod that asked by resources.
    Pod(Placement),
    /// Resident memory alone, with the card's UUID.
    Growth(Vec<(String, Bytes)>),
    /// The UUIDs of the cards that another device plugin has given to a pod.
    OtherPlugin(BTreeSet<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    New,
    /// The owner is on its cards already.
    Running,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("the node has no card {0}")]
    NoSuchCard(String),
    #[error("{0}")]
    NoRoom(CardLoad),
    #[error("card {0} still has pods that asked by resources; the claim waits until they have ended")]
    HasPods(u32),
    #[error("card {0} serves claims")]
    HasClaims(u32),
    #[error("card {0} has other slices, and all of a card's time takes the card")]
    NotEmpty(u32),
}

impl Allocation {
    pub fn uuids(&self) -> BTreeSet<&str> {
        match self {
            Self::Slices(slices) | Self::Claim(slices) => {
                slices.memory.iter().map(|(uuid, _)| &**uuid).collect()
            }
            Self::Pod(placement) => placement
                .containers
                .iter()
                .flat_map(|placed| &placed.cards)
                .map(|grant| &*grant.uuid)
                .collect(),
            Self::Growth(memory) => memory.iter().map(|(uuid, _)| &**uuid).collect(),
            Self::OtherPlugin(uuids) => uuids.iter().map(String::as_str).collect(),
        }
    }

    fn on(&self, card: &str) -> Option<(Occupancy, Amount)> {
        let amount = |Slices { memory, core, suspendable }: &Slices| {
            let own = memory.iter().filter(|(uuid, _)| uuid == card);
            own.map(|(_, bytes)| Amount::slice(*bytes, *core).suspendable_if(*suspendable))
                .reduce(Amount::plus)
        };
        match self {
            Self::Slices(slices) => Some((Occupancy::Open, amount(slices)?)),
            Self::Claim(slices) => Some((Occupancy::Claims, amount(slices)?)),
            Self::Pod(placement) => placement.peak_on(card),
            Self::Growth(memory) => {
                let &(_, memory) = memory.iter().find(|(uuid, _)| uuid == card)?;
                Some((Occupancy::Open, Amount { memory, ..Amount::default() }))
            }
            Self::OtherPlugin(uuids) => {
                uuids.contains(card).then(|| (Occupancy::OtherPlugin, Amount::default()))
            }
        }
    }
}

/// `others` is the card without the owner, which has `held` there now. Only what grows needs room.
fn check(
    others: CardLoad,
    (occupancy, wanted): (Occupancy, Amount),
    held: Option<(Occupancy, Amount)>,
) -> Result<(), Conflict> {
    let (held_occupancy, had) = held.unzip();
    let had = had.unwrap_or_default();
    let takes_card_from_siblings = occupancy.is_exclusive() && held.is_some() && wanted.slices > 1;
    let is_newcomer = held_occupancy.is_none_or(|held| occupancy > held) && wanted.slices > 0;
    if is_newcomer && (!others.is_open_to(occupancy) || takes_card_from_siblings) {
        return Err(match (others.occupancy, occupancy) {
            (present, _) if present.is_exclusive() => Conflict::NoRoom(others),
            (Occupancy::Claims, _) => Conflict::HasClaims(others.index),
            (_, Occupancy::Claims) => Conflict::HasPods(others.index),
            _ => Conflict::NotEmpty(others.index),
        });
    }
    let committed = others.committed(others.booked.plus(wanted));
    let has_grown = wanted.memory > had.memory || wanted.resident() > had.resident();
    let memory_fits = !has_grown || committed <= others.bookable.saturating_sub(others.foreign);
    let core_fits = wanted.core <= had.core.max(others.core_free());
    let slices_fit = wanted.slices <= had.slices.max(others.slots_free());
    if memory_fits && core_fits && slices_fit { Ok(()) } else { Err(Conflict::NoRoom(others)) }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AllocationTable {
    /// The cards are kept with nothing booked on them.
    cards: Vec<Card>,
    allocations: BTreeMap<Owner, Allocation>,
}

impl AllocationTable {
    /// Sets what the cards offer now. An allocation on a card that is missing stays, for when the card is back.
    pub fn set_cards(&mut self, cards: Vec<Card>) {
        self.cards = cards;
    }

    /// Returns the cards with nothing booked on them.
    pub fn offers(&self) -> &[Card] {
        &self.cards
    }

    /// Gives the owner this allocation in place of any that it has, on all its cards or on none.
    pub fn admit(&mut self, owner: Owner, allocation: Allocation, arrival: Arrival) -> Result<(), Conflict> {
        let held = self.allocations.get(&owner);
        // Another plugin does not ask, so its pod is recorded whatever else is there.
        if held != Some(&allocation) && !matches!(allocation, Allocation::OtherPlugin(_)) {
            let others = self.cards_without(&owner);
            for uuid in allocation.uuids() {
                let card = others.iter().find(|card| card.uuid == uuid);
                let load = card.ok_or_else(|| Conflict::NoSuchCard(uuid.into()))?.load;
                let load = match arrival {
                    Arrival::New => load,
                    Arrival::Running => load.for_running(),
                };
                check(load, allocation.on(uuid).unwrap_or_default(), held.and_then(|held| held.on(uuid)))?;
            }
        }
        self.allocations.insert(owner, allocation);
        Ok(())
    }

    /// Enters, unchecked, what was admitted before: a record on disk, or a container within its pod's allocation.
    pub fn restore(&mut self, owner: Owner, allocation: Allocation) {
        self.allocations.insert(owner, allocation);
    }

    pub fn release(&mut self, owner: &Owner) {
        self.allocations.remove(owner);
    }

    pub fn get(&self, owner: &Owner) -> Option<&Allocation> {
        self.allocations.get(owner)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Owner, &Allocation)> {
        self.allocations.iter()
    }

    /// Returns each pod's UID, with its placement.
    pub fn placements(&self) -> impl Iterator<Item = (&String, &Placement)> {
        self.iter().filter_map(|entry| match entry {
            (Owner::Pod(uid), Allocation::Pod(placement)) => Some((uid, placement)),
            _ => None,
        })
    }

    pub fn placement(&self, pod: &str) -> Option<&Placement> {
        self.placements().find(|(uid, _)| *uid == pod).map(|(_, placement)| placement)
    }

    /// The UUIDs of the cards that have any allocation.
    pub fn cards_in_use(&self) -> BTreeSet<&str> {
        self.allocations.values().flat_map(Allocation::uuids).collect()
    }

    /// Returns the cards with every allocation booked on them.
    pub fn cards(&self) -> Vec<Card> {
        self.cards_with(|_, _| true)
    }

    /// Returns the cards as they would be without an owner, and without its containers if it is a pod.
    pub fn cards_without(&self, owner: &Owner) -> Vec<Card> {
        self.cards_with(|other, _| match (other, owner) {
            (Owner::Container { pod, .. }, Owner::Pod(uid)) => pod != uid,
            _ => other != owner,
        })
    }

    /// Returns the cards with only those allocations booked that `counts` accepts.
    pub fn cards_with(&self, counts: impl Fn(&Owner, &Allocation) -> bool) -> Vec<Card> {
        let mut cards = self.cards.clone();
        for (owner, allocation) in &self.allocations {
            // A container's slices lie within its pod's, so they count only if the pod has no entry.
            if let Owner::Container { pod, .. } = owner
                && self.get(&Owner::Pod(pod.clone())).is_some()
            {
                continue;
            }
            for Card { uuid, load, .. } in &mut cards {
                let Some((occupancy, amount)) = allocation.on(uuid) else { continue };
                // The holder of a whole card runs without the shim, so its memory only seems foreign.
                if occupancy.is_exclusive() {
                    load.foreign = Bytes(0);
                }
                if counts(owner, allocation) {
                    load.add(occupancy, amount);
                }
            }
        }
        cards
    }
}
