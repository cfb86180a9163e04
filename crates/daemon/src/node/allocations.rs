//! The node's allocation table, with the leases on its cards and the pods' part of it on disk.
//!
//! Each allocation has one record: a tenant's `tenant.json`, or else `pods.json`.

use crate::error::Error;
use crate::gpu::leases::CardLeases;
use crate::state::{files::read_stored, syncer::store_for_good};
use crate::tenants::record::{Kind, Record};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_admin::Home;
use gpuslice_allocation::{
    Allocation, AllocationTable, Arrival, Card, CardGrant, Occupancy, Owner, Placed, Placement,
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// By the pod's UID.
#[derive(Default, Serialize, Deserialize)]
struct StoredPods {
    version: u32,
    #[serde(default)]
    boot_id: Option<String>,
    pods: BTreeMap<String, Placement>,
    #[serde(default)]
    of_other_plugins: BTreeMap<String, BTreeSet<String>>,
}

pub struct Allocations {
    table: AllocationTable,
    leases: CardLeases,
    path: PathBuf,
    boot_id: String,
    are_pods_saved: bool,
}

impl Allocations {
    /// Pods come back after a reboot only where there is an agent, which can tell when they have ended.
    pub fn load<'a>(
        home: &Home,
        boot_id: String,
        has_agent: bool,
        leases: CardLeases,
        tenants: impl Iterator<Item = &'a Record>,
    ) -> Result<Self, Error> {
        let (path, mut table) = (home.path().join("pods.json"), AllocationTable::default());
        let is_current = |stored: &StoredPods| has_agent || stored.boot_id.as_ref() == Some(&boot_id);
        let stored = read_stored(&path)?.filter(is_current).unwrap_or_default();
        let are_pods_saved = stored.boot_id.as_ref() == Some(&boot_id) || stored.pods.is_empty();
        let ours = stored.pods.into_iter().map(|(uid, placement)| (uid, Allocation::Pod(placement)));
        let others =
            stored.of_other_plugins.into_iter().map(|(uid, cards)| (uid, Allocation::OtherPlugin(cards)));
        ours.chain(others).for_each(|(uid, allocation)| table.restore(Owner::Pod(uid), allocation));
        let mut own = Self { table, leases, path, boot_id, are_pods_saved };
        tenants.for_each(|record| own.restore(record));
        own.keep_up();
        Ok(own)
    }

    pub fn table(&self) -> &AllocationTable {
        &self.table
    }

    /// `cards` have nothing booked.
    pub fn set_cards(&mut self, mut cards: Vec<Card>) {
        for card in &mut cards {
            self.leases
                .other_holder(&card.uuid)
                .inspect(|&uid| card.load.occupancy = Occupancy::OtherDaemon { uid });
        }
        self.table.set_cards(cards);
    }

    pub fn admit(&mut self, owner: Owner, allocation: Allocation, arrival: Arrival) -> Result<(), Error> {
        let is_new_here = self.table.get(&owner).is_none() && arrival == Arrival::New;
        if is_new_here && !allocation.uuids().into_iter().all(|uuid| self.leases.take(uuid)) {
            return Err(Error::CardTaken);
        }
        self.are_pods_saved &= !matches!(owner, Owner::Pod(_));
        Ok(self.table.admit(owner, allocation, arrival)?)
    }

    /// Enters a tenant as its record has it. A container's record goes before its pod's, which a crash
    /// during a resize may have left behind.
    pub fn restore(&mut self, record: &Record) {
        self.table.restore(record.owner(), record.allocation());
        let Kind::Container { container } = &record.kind else { return };
        let Some(placement) = self.table.placement(&container.pod_uid) else { return };
        let Some(placed) = placement.of_container(&container.name) else { return };
        let grants = record
            .slices
            .iter()
            .map(|slice| CardGrant { uuid: slice.card_uuid.clone(), mib: (slice.memory.0 >> 20) as u32 });
        let recorded = Placed {
            cards: grants.collect(),
            core: record.core,
            suspendable: record.suspendable,
            ..placed.clone()
        };
        if recorded != *placed {
            self.table.restore(
                Owner::Pod(container.pod_uid.clone()),
                Allocation::Pod(placement.replacing(&recorded)),
            );
            self.are_pods_saved = false;
        }
    }

    pub fn release(&mut self, owner: &Owner) {
        self.are_pods_saved &= !matches!(owner, Owner::Pod(_));
        self.table.release(owner);
    }

    pub fn save_again(&mut self) {
        self.are_pods_saved &= !self.table.iter().any(|(owner, _)| matches!(owner, Owner::Pod(_)));
    }

    /// Brings the leases and the file in step with the table. On a full disk the pods' annotations
    /// still hold their cards, and containers must still start.
    pub fn keep_up(&mut self) {
        self.leases.follow(self.table.cards_in_use());
        if self.are_pods_saved {
            return;
        }
        let mut stored = StoredPods {
            version: FORMAT_VERSION,
            boot_id: Some(self.boot_id.clone()),
            ..StoredPods::default()
        };
        for entry in self.table.iter() {
            match entry {
                (Owner::Pod(uid), Allocation::Pod(placement)) => {
                    _ = stored.pods.insert(uid.clone(), placement.clone())
                }
                (Owner::Pod(uid), Allocation::OtherPlugin(cards)) => {
                    _ = stored.of_other_plugins.insert(uid.clone(), cards.clone())
                }
                _ => {}
            }
        }
        self.are_pods_saved = store_for_good(&self.path, &stored, 0o600).is_ok();
    }
}
