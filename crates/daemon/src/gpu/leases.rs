//! Keeps two daemons off one card. A daemon holds a card's lease for as long as it has allocations there.

use gpuslice_abi::{LeaseAddress, lease_address};
use gpuslice_admin::lease::Lease;
use procfs::process::{MMapPath, Process};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub struct CardLeases {
    /// Simulated cards have the same UUIDs on every board, so their board's folder tells them apart.
    scope: String,
    /// By UUID.
    held: BTreeMap<String, Lease>,
}

/// For a daemon that was given the simulator as its driver.
fn mapped_simulator() -> Option<String> {
    Process::myself().ok()?.maps().ok()?.into_iter().find_map(|map| match map.pathname {
        MMapPath::Path(path) if path.ends_with(gpuslice_sim::BOARD_FILE) => {
            Some(path.parent()?.display().to_string())
        }
        _ => None,
    })
}

impl CardLeases {
    /// Only once NVML has started.
    pub fn new(simulator: Option<&Path>) -> Self {
        let scope = simulator.map(|folder| folder.display().to_string()).or_else(mapped_simulator);
        Self { scope: scope.unwrap_or_default(), held: BTreeMap::new() }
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
