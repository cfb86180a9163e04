//! Holds the ledgers against NVML, which also sees what never passed the shim.

mod findings;
mod time;

pub use findings::Findings;
pub use time::Observed;

use crate::cards::CardProcess;
use crate::folder::UsageCopy;
use crate::node::Node;
use crate::outsiders;
use crate::processes::{ProcessId, identity};
use crate::tenant::{Tenant, by_opener};
use findings::Sample;
use gpuslice_abi::{Holdings, orphaned};
use gpuslice_allocation::Bytes;
use nix::sys::signal::Signal;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::{str::FromStr, time::Duration};

/// Two samples, and so a charge, fall within a second.
pub const PERIOD: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnViolation {
    #[default]
    Report,
    End,
}

impl FromStr for OnViolation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "report" => Ok(Self::Report),
            "end" => Ok(Self::End),
            _ => Err("give report or end"),
        }
    }
}

/// By card.
type Lists = BTreeMap<u32, Option<Vec<CardProcess>>>;

/// A process that NVML lists, confirmed to be a tenant's.
struct Known {
    member: ProcessId,
    folder: PathBuf,
    has_slot: bool,
    /// How many samples it has been in without a slot. One means little: it may be in `exec` or ending.
    strikes: u32,
}

impl Known {
    fn bypasses(&self) -> bool {
        self.strikes >= 2
    }
}

pub struct Audit {
    on_violation: OnViolation,
    /// By pid, for as long as NVML lists it. None for a process that is no tenant's.
    known: BTreeMap<i32, Option<Known>>,
    rounds: u32,
    /// By card, as the arbiter was last told.
    outsiders: BTreeMap<u32, u32>,
    clock: time::Clock,
}

impl Audit {
    pub fn new(on_violation: OnViolation) -> Self {
        Self {
            on_violation,
            known: BTreeMap::new(),
            rounds: 0,
            outsiders: BTreeMap::new(),
            clock: Default::default(),
        }
    }

    pub fn bypassing(&self, folder: &Path) -> Vec<i32> {
        let own = self.known.values().flatten().filter(|known| known.folder == folder);
        own.filter(|known| known.bypasses()).map(|known| known.member.pid).collect()
    }

    /// Whether a process's memory on a card comes out of a booking.
    pub fn is_charged(&self, pid: i32, card: &crate::cards::Card, tenants: &[Tenant]) -> bool {
        let books_card = |known: &Known| {
            tenants
                .iter()
                .any(|tenant| tenant.folder.path == known.folder && tenant.slice_on(&card.uuid).is_some())
        };
        self.known
            .get(&pid)
            .and_then(Option::as_ref)
            .is_some_and(|known| (known.bypasses() || known.has_slot) && books_card(known))
    }
}

/// NVML's pid may be another namespace's, so it counts only if that process here has the driver loaded.
fn identify(pid: i32, tenants: &mut [Tenant]) -> Option<Known> {
    let member = ProcessId::running(pid)?;
    let marks = Some(member.marks()).filter(|marks| marks.has_driver)?;
    let mounted = member.mounted_folder().and_then(|mounted| {
        tenants
            .iter()
            .map(|tenant| &tenant.folder.path)
            .find(|folder| identity(folder) == Some(mounted))
            .cloned()
    });
    // A process that has cleared its environment belongs to its nearest ancestor's tenant.
    let folder = mounted.or(marks.folder).or_else(|| {
        member.lineage().find_map(|ancestor| {
            let by_membership = tenants.iter().rfind(|tenant| tenant.members.contains(&ancestor));
            ancestor.marks().folder.or(by_membership.map(|tenant| tenant.folder.path.clone()))
        })
    })?;
    tenants.iter_mut().find(|tenant| tenant.folder.path == folder)?.adopt(&[(member, folder.clone())]);
    Some(Known { member, folder, has_slot: marks.has_slot, strikes: 0 })
}

/// A slice's ledger at one instant.
#[derive(Clone, Copy)]
struct Reading {
    on_card: u64,
    granted: u64,
    /// By processes, and not only by descriptors.
    held: u64,
    found: u64,
}

fn read(tenant: &Tenant, snapshot: &mut UsageCopy) -> Vec<Reading> {
    let usage = tenant.folder.live_usage(snapshot);
    let sum = |slice, of: fn(&Holdings) -> u64| usage.holdings(slice).map(of).fold(0, u64::saturating_add);
    let of_slice = |slice| Reading {
        on_card: sum(slice, Holdings::on_card).saturating_add(orphaned(usage.holdings(slice))),
        granted: sum(slice, Holdings::granted),
        held: usage.taken_slots().map(|slot| slot.kept(slice)).fold(usage.held(slice), u64::saturating_sub),
        found: usage.slices[slice].found.load(Relaxed),
    };
    (0..tenant.record.slices.len()).map(of_slice).collect()
}

impl Node {
    pub fn audit(&mut self) {
        if self.tenants.is_empty() {
            return self.audit.known.clear();
        }
        let before: Vec<_> = self.tenants.iter().map(|tenant| read(tenant, &mut self.snapshot)).collect();
        let mut list =
            |card| self.cards.processes(card, |id| by_opener(&self.tenants, id, &mut self.snapshot));
        let lists: Lists = self.cards.list.iter().map(|card| (card.index, list(card))).collect();
        self.identify_all(&lists);
        self.count_outsiders(&lists);
        self.name_outsiders(&lists);
        self.audit_time(&lists);
        for (tenant, before) in self.tenants.iter_mut().zip(before) {
            self.notices.tell_refusals(tenant, &mut self.snapshot);
            let is_own = |process: &&CardProcess| {
                self.audit.known[&process.pid]
                    .as_ref()
                    .is_some_and(|known| known.folder == tenant.folder.path)
            };
            let unbooked = self.cards.list.iter().filter(|card| tenant.slice_on(&card.uuid).is_none());
            let strays = unbooked.flat_map(|card| lists[&card.index].iter().flatten()).filter(is_own);
            tenant.stray_memory = strays.map(|process| process.memory).sum();
            let mut after = None;
            for (slice, before) in before.into_iter().enumerate() {
                let booking = &tenant.record.slices[slice];
                let list =
                    self.cards.with_uuid(&booking.card_uuid).and_then(|card| lists[&card.index].as_ref());
                let own: Vec<&CardProcess> = list.into_iter().flatten().filter(is_own).collect();
                let on_card = own.iter().map(|process| process.memory.0).sum();
                let blind = match list {
                    _ if on_card > 0 || before.held == 0 => None,
                    None => Some("NVML gives no list of processes"),
                    Some(_) if own.is_empty() => Some("the daemon cannot match NVML's pids to its processes"),
                    Some(_) => Some("NVML gives no memory figure for its processes"),
                };
                let (explained, mut granted_meanwhile) = (before.on_card, 0);
                // Most samples show no excess, and need no second reading.
                if on_card > explained {
                    let after = after.get_or_insert_with(|| read(tenant, &mut self.snapshot))[slice];
                    granted_meanwhile = after.granted.saturating_sub(before.granted);
                }
                let findings = &mut tenant.findings[slice];
                let correction = findings.add(Sample {
                    on_card,
                    explained,
                    granted_meanwhile,
                    quota: booking.memory.0,
                    blind,
                });
                tenant.folder.limits.slices[slice].set_correction(correction, before.found);
                if findings.has_just_turned_persistent(tenant.folder.persistent_for(slice).is_some()) {
                    self.notices.of_tenant(
                        tenant,
                        "GPUKernelPersists",
                        "runs a kernel that does not end, past its share".into(),
                    );
                }
                let findings = tenant.findings[slice];
                if findings.has_just_gone_over() {
                    self.notices.of_tenant(
                        tenant,
                        "GPUOverQuota",
                        format!("is over its quota of {}", booking.memory),
                    );
                }
                if findings.is_over_quota() && self.audit.on_violation == OnViolation::End {
                    let holders = own
                        .iter()
                        .filter(|process| process.memory.0 > 0)
                        .filter_map(|process| self.audit.known[&process.pid].as_ref());
                    holders.for_each(|known| known.member.signal(tenant.record.uid, Signal::SIGKILL));
                }
            }
        }
    }

    /// Tells the arbiter of the processes that share a card's time without being paced.
    fn count_outsiders(&mut self, lists: &Lists) {
        for (&card, list) in lists {
            let is_paced = |pid| self.audit.known[pid].as_ref().is_some_and(|known| known.has_slot);
            let count = list.iter().flatten().filter(|process| !is_paced(&process.pid)).count() as u32;
            if self.audit.outsiders.insert(card, count) != Some(count) {
                self.arbitration.set_outsiders(card, count);
            }
        }
    }

    /// Tells each tenant of those that hold memory which it has booked.
    fn name_outsiders(&mut self, lists: &Lists) {
        let squeezers = |card: &crate::cards::Card| {
            let strangers = lists[&card.index]
                .iter()
                .flatten()
                .filter(|process| self.audit.known[&process.pid].is_none());
            let booked = self.tenants.iter().filter_map(|tenant| Some(tenant.slice_on(&card.uuid)?.1.memory));
            let wanted: Bytes = strangers.clone().map(|process| process.memory).chain(booked).sum();
            (wanted > card.bookable).then(|| (card.uuid.clone(), outsiders::describe(strangers)))
        };
        let by_card: Vec<_> = self.cards.list.iter().filter_map(squeezers).collect();
        for tenant in &mut self.tenants {
            let own = by_card.iter().find(|(uuid, _)| tenant.slice_on(uuid).is_some());
            tenant.tell_of_outsiders(own.map_or(&[], |(_, outsiders)| outsiders));
        }
    }

    fn identify_all(&mut self, lists: &Lists) {
        let listed: Vec<&CardProcess> = lists.values().flatten().flatten().collect();
        // A process can `exec` between two samples, so now and then each is looked at afresh.
        self.audit.rounds = self.audit.rounds.wrapping_add(1);
        let is_due = |pid: i32| self.audit.rounds.wrapping_add(pid as u32).is_multiple_of(256);
        let mut earlier = std::mem::take(&mut self.audit.known);
        let mut known = BTreeMap::new();
        for process in listed {
            known.entry(process.pid).or_insert_with(|| match earlier.remove(&process.pid) {
                Some(Some(known)) if !known.has_slot && !known.bypasses() => {
                    identify(process.pid, &mut self.tenants)
                        .map(|again| Known { strikes: known.strikes, ..again })
                }
                Some(settled) if !is_due(process.pid) || settled.as_ref().is_some_and(Known::bypasses) => {
                    settled
                }
                _ => identify(process.pid, &mut self.tenants),
            });
        }
        for known in known.values_mut().flatten().filter(|known| !known.has_slot) {
            known.strikes = known.strikes.saturating_add(1);
            let Some(tenant) = self.tenants.iter().find(|tenant| tenant.folder.path == known.folder) else {
                continue;
            };
            if tenant.record.without_shim {
                continue;
            }
            if known.strikes == 2 {
                let message =
                    format!("uses a card past the shim, in the host's process {}", known.member.pid);
                self.notices.of_tenant(tenant, "GPUShimBypassed", message);
            }
            if known.bypasses() && self.audit.on_violation == OnViolation::End {
                known.member.signal(tenant.record.uid, Signal::SIGKILL);
            }
        }
        self.audit.known = known;
    }
}
