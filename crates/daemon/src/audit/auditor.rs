//! One round of the audit, over all cards and tenants.

use super::identify::GpuProcesses;
use super::memory::TenantAudit;
use super::outsiders::describe;
use super::survey::Survey;
use super::time::{CardTime, SliceTime};
use super::violations::{Holder, OnViolation, TenantUse, victims};
use crate::config::directory::Directory;
use crate::gpu::cards::{CardProcess, Cards, DriverCard, HEADROOM};
use crate::gpu::sighting::Samples;
use crate::mps::clients::Signals;
use crate::notices::Notices;
use crate::os::stderr::{Message, tell};
use crate::os::sync::now;
use crate::tenants::{registry::Tenants, tenant::Tenant};
use gpuslice_abi::{MILLIS, Nanos};
use gpuslice_allocation::{AllocationTable, Bytes};
use nix::{sys::signal::Signal, unistd::geteuid};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The time between rounds. A charge needs two samples, and so comes within a second.
pub const PERIOD: Duration = Duration::from_millis(300);
const SECOND: Nanos = 1000 * MILLIS;
const MOST_ENDED_SHOWN: usize = 8;

/// The audit's state for one card, kept between rounds.
#[derive(Default)]
struct CardAudit {
    /// The count that the arbiter was last told.
    unpaced_processes: Option<u32>,
    needs_samples: bool,
    sampled_at: Nanos,
    samples: Samples,
}

pub struct Auditor {
    on_violation: OnViolation,
    notices: Notices,
    signals: Signals,
    known: GpuProcesses,
    /// The key is the tenant's folder.
    tenants: BTreeMap<PathBuf, TenantAudit>,
    /// The key is the card's index.
    cards: BTreeMap<u32, CardAudit>,
    last_round: Option<Nanos>,
}

impl Auditor {
    pub fn new(on_violation: OnViolation, notices: Notices, taken_over: &Tenants) -> Self {
        let tenants =
            taken_over.iter().map(|tenant| (tenant.path().into(), TenantAudit::taken_over(tenant))).collect();
        Self {
            on_violation,
            notices,
            signals: taken_over.signals().clone(),
            known: GpuProcesses::default(),
            tenants,
            cards: BTreeMap::new(),
            last_round: None,
        }
    }

    pub fn processes(&self) -> &GpuProcesses {
        &self.known
    }

    /// Returns None before the tenant's first round.
    pub fn of(&self, tenant: &Tenant) -> Option<&TenantAudit> {
        self.tenants.get(tenant.path())
    }

    /// The pids of the tenant's processes that use a card without the shim.
    pub fn bypassing(&self, tenant: &Tenant) -> Vec<i32> {
        self.known
            .of_tenant(tenant.path())
            .filter(|process| process.lacks_shim())
            .map(|process| process.id.pid)
            .collect()
    }

    /// How long a slice's kernels have run since the daemon started: as timed by the shim, or else by NVML.
    pub fn busy_time(&self, tenant: &Tenant, slice: usize, card: u32) -> Nanos {
        let timed =
            if tenant.record().without_shim { 0 } else { tenant.folder().gauges[slice].busy.load(Relaxed) };
        let observed = self.of(tenant).and_then(|audit| audit.observed.get(&card));
        timed + observed.map_or(0, |observed| observed.busy)
    }

    pub fn set_on_violation(&mut self, on_violation: OnViolation) {
        self.on_violation = on_violation;
    }

    pub fn forget(&mut self, ended: &Tenant) {
        let mut audit = self.tenants.remove(ended.path()).unwrap_or_default();
        audit.tell_of_refusals(ended, &self.notices);
    }

    /// Returns NVML's time of the card's last sample if newer ones are wanted, and otherwise None.
    pub fn wants_samples_since(&self, card: u32) -> Option<u64> {
        let audit = self.cards.get(&card)?;
        (audit.needs_samples && now() - audit.sampled_at > SECOND).then_some(audit.samples.newest)
    }

    pub fn set_samples(&mut self, card: u32, samples: Samples) {
        let audit = self.cards.entry(card).or_default();
        audit.samples = samples;
        audit.sampled_at = now();
    }

    /// Runs one round, which needs a survey of its own.
    pub fn run(
        &mut self,
        survey: &Survey,
        cards: &Cards,
        tenants: &mut Tenants,
        table: &AllocationTable,
        directory: &Directory,
    ) {
        if tenants.is_empty() {
            self.known = GpuProcesses::default();
            return;
        }
        self.known.update(&survey.processes, tenants);
        let now = now();
        let span = (now - self.last_round.unwrap_or(now)).min(SECOND);
        self.last_round = Some(now);
        for tenant in tenants.iter() {
            let Some(before) = survey.ledger_of(tenant) else { continue };
            let audit = self.tenants.entry(tenant.path().into()).or_default();
            audit.compare(tenant, before, cards, &survey.processes, &self.known, &self.notices);
            self.check_shim(tenant);
        }
        let mut cards_short_of_memory = Vec::new();
        for (card, in_table) in cards.list().iter().zip(table.cards()) {
            let listed = survey.processes_on(card.index);
            let outside = || listed.iter().filter(|process| self.known.get(process.pid).is_none());
            let booked = in_table.load.booked.memory.min(card.bookable);
            let wanted: Bytes = outside().map(|process| process.memory).chain([booked]).sum();
            if wanted > card.bookable {
                cards_short_of_memory.push((&card.uuid, describe(outside(), directory)));
            }
            let busy_percent = cards.probe(card).reading().0.busy_percent;
            self.count_unpaced(card, listed, tenants, busy_percent.unwrap_or(0));
            if let Some(busy_percent) = busy_percent {
                self.check_time(card, listed, tenants, busy_percent, span);
            }
            let unpromised = Bytes(card.bookable.0 + HEADROOM.0).saturating_sub(wanted);
            self.enforce(card, listed, tenants, booked, unpromised);
        }
        for tenant in tenants.iter() {
            let audit = self.tenants.entry(tenant.path().into()).or_default();
            let short_card =
                cards_short_of_memory.iter().find(|(uuid, _)| tenant.record().slice_on(uuid).is_some());
            audit.tell_of_outsiders(tenant, short_card.map_or(&[], |(_, outsiders)| outsiders));
        }
    }

    fn check_shim(&mut self, tenant: &Tenant) {
        if tenant.record().without_shim {
            return;
        }
        for process in self.known.of_tenant(tenant.path()).filter(|process| process.has_just_been_caught()) {
            let message = format!("uses a card past the shim, in the host's process {}", process.id.pid);
            self.notices.of_tenant(tenant.record(), "GPUShimBypassed", message);
        }
        // A salvaged tenant is spared, since its lost record may have let it run without the shim.
        if self.on_violation == OnViolation::End && !tenant.record().is_salvaged {
            for pid in self.bypassing(tenant) {
                self.end(tenant, pid, "it used a card without the shim");
            }
        }
    }

    /// Tells the arbiter how many processes share a card's time without being paced, and how busy the card is.
    fn count_unpaced(
        &mut self,
        card: &DriverCard,
        listed: &[CardProcess],
        tenants: &Tenants,
        busy_percent: u32,
    ) {
        let is_paced = |pid| self.known.get(pid).is_some_and(|own| own.has_slot);
        let count = listed.iter().filter(|process| !is_paced(process.pid)).count() as u32;
        let before = self.cards.entry(card.index).or_default().unpaced_processes.replace(count);
        if count > 0 || before != Some(0) {
            tenants.arbiter().set_outsiders(card.index, count, busy_percent);
        }
    }

    fn check_time(
        &mut self,
        card: &DriverCard,
        listed: &[CardProcess],
        tenants: &Tenants,
        busy_percent: u32,
        span: Nanos,
    ) {
        let pids: Vec<i32> = listed.iter().map(|process| process.pid).collect();
        let present =
            tenants.iter().filter_map(|tenant| Some((tenant, tenant.record().slice_on(&card.uuid)?.0)));
        let time_of = |(tenant, slice): (&Tenant, usize)| {
            let limits = &tenant.folder().limits;
            let is_timed = !tenant.record().without_shim;
            SliceTime {
                pids: pids.iter().copied().filter(|&pid| self.known.belongs_to(pid, tenant.path())).collect(),
                charge: (is_timed && limits.is_paced(slice))
                    .then(|| limits.slices[slice].recent_use.load(Relaxed)),
            }
        };
        let time = CardTime { busy_percent, slices: present.clone().map(time_of).collect(), pids };
        let audit = self.cards.entry(card.index).or_default();
        audit.needs_samples = time.needs_samples();
        for ((tenant, _), slice) in present.zip(&time.slices) {
            let tenant_audit = self.tenants.entry(tenant.path().into()).or_default();
            let observed = tenant_audit.observed.entry(card.index).or_default();
            let has_just_been_caught = time.observe(slice, &audit.samples.busy, span, observed);
            if has_just_been_caught {
                let message = format!("computes past the gate on card {}", card.index);
                self.notices.of_tenant(tenant.record(), "GPUShimBypassed", message);
            }
        }
    }

    /// Ends processes of the tenants that are over their quota on this card, as far as `on_violation` says so.
    fn enforce(
        &mut self,
        card: &DriverCard,
        listed: &[CardProcess],
        tenants: &Tenants,
        booked: Bytes,
        unpromised: Bytes,
    ) {
        let is_over =
            |tenant: &Tenant| self.of(tenant).is_some_and(|audit| audit.findings(card.index).is_over_quota());
        if self.on_violation == OnViolation::Report || !tenants.iter().any(is_over) {
            return;
        }
        let use_of = |tenant: &Tenant| {
            // A process that has ended is left out, since its memory is about to come back.
            let holder = |&CardProcess { pid, memory }: &CardProcess| {
                let own =
                    self.known.get(pid).filter(|own| own.tenant == tenant.path() && !own.id.has_ended())?;
                (memory.0 > 0).then(|| Holder { pid, bytes: memory.0, lacks_shim: own.lacks_shim() })
            };
            let quota = tenant.record().slice_on(&card.uuid).map_or(0, |(_, slice)| slice.memory.0);
            TenantUse {
                quota,
                holders: listed.iter().filter_map(holder).collect(),
                is_over_quota: is_over(tenant),
            }
        };
        let uses: Vec<TenantUse> = tenants.iter().map(use_of).collect();
        let harmful = victims(booked.0, unpromised.0, uses.clone());
        for (tenant, TenantUse { quota, holders, is_over_quota }) in tenants.iter().zip(uses) {
            let held = Bytes(holders.iter().map(|holder| holder.bytes).sum()).whole_mib();
            let over =
                format!("its tenant held {held} on card {}, over a quota of {}", card.index, Bytes(quota));
            for Holder { pid, .. } in holders {
                if harmful.contains(&pid) {
                    self.end(tenant, pid, &format!("{over}, and others have booked that memory"));
                } else if is_over_quota && quota > 0 && self.on_violation == OnViolation::End {
                    self.end(tenant, pid, &over);
                }
            }
        }
    }

    fn end(&mut self, tenant: &Tenant, pid: i32, reason: &str) {
        let record = tenant.record();
        let ended = &mut self.tenants.entry(tenant.path().into()).or_default().ended_pids;
        let Some(process) = self.known.get(pid) else { return };
        if !process.id.answers_to(geteuid().as_raw()) {
            return;
        }
        if !ended.contains(&pid) {
            ended.push(pid);
            ended.drain(..ended.len().saturating_sub(MOST_ENDED_SHOWN));
            let line = format!("process {pid} of tenant {} is ended: {reason}", record.name);
            tell(vec![Message { recipients: vec![process.id], line }]);
            self.notices.of_tenant(
                record,
                "GPUProcessEnded",
                format!("had the host's process {pid} ended: {reason}"),
            );
        }
        self.signals.send(process.id, Signal::SIGKILL);
    }
}
