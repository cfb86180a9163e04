//! The pods' part of the allocation table, in `pods.json`. Every other allocation has a tenant's record.

use crate::error::Error;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_admin::api::Container;
use gpuslice_allocation::{Allocation, AllocationTable, Owner, Placement};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// The content of `pods.json`. The keys of both maps are pods' UIDs.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(default)]
    boot_id: Option<String>,
    pods: BTreeMap<String, Placement>,
    #[serde(default)]
    of_other_plugins: BTreeMap<String, BTreeSet<String>>,
}

impl Stored {
    fn empty(boot_id: String) -> Self {
        Self { version: FORMAT_VERSION, boot_id: Some(boot_id), ..Self::default() }
    }
}

#[derive(Debug, Clone, Default)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    /// The pod's workload, such as `deployment/web`.
    pub workload: String,
}

pub struct Pods {
    path: PathBuf,
    writer: Writer,
    boot_id: String,
    /// The state that was last written to the file.
    stored: Stored,
    /// The names of each pod, by its UID.
    pub names: BTreeMap<String, PodName>,
}

impl Pods {
    /// Pods come back after a reboot only where there is an agent, which can tell when they have ended.
    pub fn load(
        storage: &Storage,
        boot_id: String,
        has_agent: bool,
    ) -> Result<(Self, AllocationTable), Error> {
        let path = storage.state.path().join("pods.json");
        let is_current = |stored: &Stored| has_agent || stored.boot_id.as_ref() == Some(&boot_id);
        let stored = read_stored(&path)?.filter(is_current).unwrap_or(Stored::empty(boot_id.clone()));
        let mut table = AllocationTable::default();
        for (uid, placement) in stored.pods.clone() {
            table.restore(Owner::Pod(uid), Allocation::Pod(placement));
        }
        for (uid, cards) in stored.of_other_plugins.clone() {
            table.restore(Owner::Pod(uid), Allocation::OtherPlugin(cards));
        }
        let pods = Self { path, writer: storage.writer.clone(), boot_id, stored, names: BTreeMap::new() };
        Ok((pods, table))
    }

    /// Has the next `follow` write the pods again, after their file was removed.
    pub fn save_again(&mut self) {
        self.stored = Stored::empty(self.boot_id.clone());
    }

    /// Stores the table's pods, if they have changed.
    pub fn follow(&mut self, table: &AllocationTable) {
        let mut current = Stored::empty(self.boot_id.clone());
        for entry in table.iter() {
            match entry {
                (Owner::Pod(uid), Allocation::Pod(placement)) => {
                    current.pods.insert(uid.clone(), placement.clone());
                }
                (Owner::Pod(uid), Allocation::OtherPlugin(cards)) => {
                    current.of_other_plugins.insert(uid.clone(), cards.clone());
                }
                _ => {}
            }
        }
        if current != self.stored {
            self.stored = current.clone();
            self.writer.store_for_good(self.path.clone(), current, 0o600);
        }
    }

    pub fn workload_of(&self, container: &Container) -> Option<String> {
        Some(self.names.get(&container.pod_uid)?.workload.clone())
    }

    /// The container that has a card whole.
    pub fn holder(&self, table: &AllocationTable, card_uuid: &str) -> Option<Container> {
        table.placements().find_map(|(uid, placement)| {
            let mut whole = placement.containers.iter().filter(|placed| placed.whole);
            let placed = whole.rfind(|placed| placed.cards.iter().any(|grant| grant.uuid == card_uuid))?;
            let PodName { namespace, name: pod, .. } = self.names.get(uid).cloned().unwrap_or_default();
            Some(Container { namespace, pod, pod_uid: uid.clone(), name: placed.container.clone() })
        })
    }
}
