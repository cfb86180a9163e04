//! Keeps two daemons off one card. A daemon holds a card's lease for as long as it has allocations there.

use gpuslice_abi::{LeaseAddress, lease_address};
use gpuslice_admin::lease::Lease;
use std::collections::{BTreeMap, BTreeSet};

pub struct CardLeases {
    /// The scope and a UUID together name a card on this machine.
    scope: String,
    /// The key is the card's UUID.
    held: BTreeMap<String, Lease>,
}

impl CardLeases {
    pub fn new(scope: String) -> Self {
        Self { scope, held: BTreeMap::new() }
    }

    pub fn holds(&self, uuid: &str) -> bool {
        self.held.contains_key(uuid)
    }

    fn address(&self, uuid: &str) -> LeaseAddress {
        lease_address(&[self.scope.as_bytes(), uuid.as_bytes()])
    }

    /// Tries to take the card's lease. Returns whether this daemon now holds it.
    pub fn take(&mut self, uuid: &str) -> bool {
        if self.holds(uuid) {
            return true;
        }
        // An error counts as another daemon's hold, so that no card is booked twice.
        let Ok(Some(lease)) = Lease::take(&self.address(uuid)) else { return false };
        self.held.insert(uuid.into(), lease);
        true
    }

    /// Holds the leases of these cards where it can, and no others.
    pub fn follow(&mut self, in_use: BTreeSet<&str>) {
        self.held.retain(|uuid, _| in_use.contains(&**uuid));
        for lease in self.held.values() {
            lease.dismiss_callers();
        }
        for uuid in in_use {
            self.take(uuid);
        }
    }

    /// The user of the other daemon that holds the card, if one does.
    pub fn other_holder(&self, uuid: &str) -> Option<u32> {
        if self.holds(uuid) {
            return None;
        }
        Lease::holder(&self.address(uuid))
    }
}
