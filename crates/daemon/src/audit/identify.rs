//! Tells which tenant each process on the cards belongs to.

use crate::gpu::cards::CardProcess;
use crate::os::{marks::Marks, processes::ProcessId};
use crate::tenants::registry::Tenants;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

/// A process can `exec` between two samples, so each is looked at afresh once in this many.
const ROUNDS_PER_LOOK: u32 = 256;

/// The processes that NVML lists, by the card's index. A card for which it gives no list is left out.
pub type ProcessLists = BTreeMap<u32, Vec<CardProcess>>;

/// A process that NVML lists, confirmed to be a tenant's.
pub struct TenantProcess {
    pub id: ProcessId,
    pub tenant: PathBuf,
    pub has_slot: bool,
    /// The number of samples that have shown the process without a slot.
    /// One means little: it may be in `exec` or ending.
    strikes: u32,
}

impl TenantProcess {
    pub fn lacks_shim(&self) -> bool {
        self.strikes >= 2
    }

    pub fn has_just_been_caught(&self) -> bool {
        self.strikes == 2
    }
}

/// NVML's pid may be another namespace's, so it counts only if that process here has the driver loaded.
fn identify(pid: i32, tenants: &mut Tenants) -> io::Result<Option<TenantProcess>> {
    let Some(id) = ProcessId::find(pid)? else { return Ok(None) };
    let marks = Marks::of(id)?.ok_or(io::ErrorKind::TimedOut)?;
    let has_slot = marks.has_slot;
    if !marks.has_driver {
        return Ok(None);
    }
    let tenant = tenants.identify(id, marks);
    Ok(tenant.map(|tenant| TenantProcess { id, tenant, has_slot, strikes: 0 }))
}

#[derive(Default)]
pub struct GpuProcesses {
    /// Each pid is here for as long as NVML lists it. The value is None for a process that is no tenant's.
    known: BTreeMap<i32, Option<TenantProcess>>,
    rounds: u32,
}

impl GpuProcesses {
    pub fn get(&self, pid: i32) -> Option<&TenantProcess> {
        self.known.get(&pid)?.as_ref()
    }

    pub fn of_tenant(&self, tenant: &Path) -> impl Iterator<Item = &TenantProcess> {
        self.known.values().flatten().filter(move |process| process.tenant == tenant)
    }

    pub fn belongs_to(&self, pid: i32, tenant: &Path) -> bool {
        self.get(pid).is_some_and(|process| process.tenant == tenant)
    }

    /// A process that cannot be looked at now is looked at in the next round.
    pub fn update(&mut self, lists: &ProcessLists, tenants: &mut Tenants) {
        self.rounds = self.rounds.wrapping_add(1);
        let mut earlier = std::mem::take(&mut self.known);
        for pid in BTreeSet::from_iter(lists.values().flatten().map(|process| process.pid)) {
            let is_due = self.rounds.wrapping_add(pid as u32).is_multiple_of(ROUNDS_PER_LOOK);
            let identified = match earlier.remove(&pid) {
                // One strike does not tell yet whether the process lacks the shim.
                Some(Some(known)) if !known.has_slot && !known.lacks_shim() => {
                    let keep_strikes = |again| TenantProcess { strikes: known.strikes, ..again };
                    identify(pid, tenants).map(|again| again.map(keep_strikes))
                }
                Some(settled) if !is_due || settled.as_ref().is_some_and(TenantProcess::lacks_shim) => {
                    Ok(settled)
                }
                // If the new look fails, the earlier answer stands.
                Some(settled) => identify(pid, tenants).or(Ok(settled)),
                None => identify(pid, tenants),
            };
            if let Ok(process) = identified {
                self.known.insert(pid, process);
            }
        }
        for process in self.known.values_mut().flatten().filter(|process| !process.has_slot) {
            process.strikes = process.strikes.saturating_add(1);
        }
    }
}
