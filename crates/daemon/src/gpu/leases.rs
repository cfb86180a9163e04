//! Keeps two daemons off one card. A daemon holds a card's lease for as long as it has allocations there.

use gpuslice_abi::{LeaseAddress, lease_address};
use gpuslice_admin::lease::Lease;
use std::collections::{BTreeMap, BTreeSet};

pub struct CardLeases {
    /// With a UUID, it names a card on this machine.
    scope: String,
    /// By UUID.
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

    /// Returns whether this daemon now holds it.
    pub fn take(&mut self, uuid: &str) -> bool {
        if !self.held.contains_key(uuid) {
            let lease = Lease::take(&self.address(uuid)).ok().flatten();
            self.held.extend(lease.map(|lease| (uuid.into(), lease)));
        }
        self.held.contains_key(uuid)
    }

    /// Holds these where it can, and no others.
    pub fn follow(&mut self, in_use: BTreeSet<&str>) {
        self.held.retain(|uuid, _| in_use.contains(&**uuid));
        self.held.values().for_each(Lease::dismiss_callers);
        in_use.into_iter().for_each(|uuid| _ = self.take(uuid));
    }

    /// The user of the other daemon that holds the card, if one does.
    pub fn other_holder(&self, uuid: &str) -> Option<u32> {
        (!self.held.contains_key(uuid)).then(|| Lease::holder(&self.address(uuid)))?
    }
}
