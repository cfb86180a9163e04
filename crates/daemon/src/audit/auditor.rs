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

/// Two samples, and so a charge, fall within a second.
pub const PERIOD: Duration = Duration::from_millis(300);
const SECOND: Nanos = 1000 * MILLIS;
const MOST_ENDED_SHOWN: usize = 8;

/// What the audit keeps of a card between rounds.
#[derive(Default)]
struct CardAudit {
    /// As the arbiter was last told.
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
    /// By folder.
    tenants: BTreeMap<PathBuf, TenantAudit>,
    /// By index.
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

    /// None before the tenant's first round.
    pub fn of(&self, tenant: &Tenant) -> Option<&TenantAudit> {
        self.tenants.get(tenant.path())
    }

    /// The pids of its processes that use a card without the shim.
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
        timed
            + self.of(tenant).and_then(|audit| audit.observed.get(&card)).map_or(0, |observed| observed.busy)
    }

    pub fn set_on_violation(&mut self, on_violation: OnViolation) {
        self.on_violation = on_violation;
    }

    pub fn forget(&mut self, ended: &Tenant) {
        self.tenants.remove(ended.path()).unwrap_or_default().tell_of_refusals(ended, &self.notices);
    }

    /// Where new samples of a card are wanted: NVML's time of the last one.
    pub fn wants_samples_since(&self, card: u32) -> Option<u64> {
        let audit = self.cards.get(&card)?;
        (audit.needs_samples && now() - audit.sampled_at > SECOND).then_some(audit.samples.newest)
    }

    pub fn set_samples(&mut self, card: u32, samples: Samples) {
        let audit = self.cards.entry(card).or_default();
        audit.samples = samples;
        audit.sampled_at = now();
    }

    /// Each round needs a survey of its own.
    pub fn run(
        &mut self,
        survey: &Survey,
        cards: &Cards,
        tenants: &mut Tenants,
        table: &AllocationTable,
        directory: &Directory,
    ) {
        if tenants.is_empty() {
            return self.known = GpuProcesses::default();
        }
        self.known.update(&survey.processes, tenants);
        let now = now();
        let span = (now - self.last_round.replace(now).unwrap_or(now)).min(SECOND);
        let mut short = Vec::new();
        for tenant in tenants.iter() {
            let Some(before) = survey.ledger_of(tenant) else { continue };
            let audit = self.tenants.entry(tenant.path().into()).or_default();
            audit.compare(tenant, before, cards, &survey.processes, &self.known, &self.notices);
            self.check_shim(tenant);
        }
        for (card, booked) in cards.list().iter().zip(table.cards()) {
            let listed = survey.processes_on(card.index);
            let outside = || listed.iter().filter(|process| self.known.get(process.pid).is_none());
            let booked = booked.load.booked.memory.min(card.bookable);
            let wanted: Bytes = outside().map(|process| process.memory).chain([booked]).sum();
            short.extend((wanted > card.bookable).then(|| (&card.uuid, describe(outside(), directory))));
            let busy_percent = cards.probe(card).reading().0.busy_percent;
            self.count_unpaced(card, listed, tenants, busy_percent.unwrap_or(0));
            if let Some(busy_percent) = busy_percent {
                self.check_time(card, listed, tenants, busy_percent, span);
            }
            self.enforce(
                card,
                listed,
                tenants,
                booked,
                Bytes(card.bookable.0 + HEADROOM.0).saturating_sub(wanted),
            );
        }
        for tenant in tenants.iter() {
            let outsiders = short.iter().find(|(uuid, _)| tenant.record().slice_on(uuid).is_some());
            let audit = self.tenants.entry(tenant.path().into()).or_default();
            audit.tell_of_outsiders(tenant, outsiders.map_or(&[], |(_, outsiders)| outsiders));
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
        // A lost record may have exempted it.
        if self.on_violation == OnViolation::End && !tenant.record().is_salvaged {
            self.bypassing(tenant)
                .into_iter()
                .for_each(|pid| self.end(tenant, pid, "it used a card without the shim"));
        }
    }

    /// Tells the arbiter of the processes that share a card's time without being paced, and how busy it is.
    fn count_unpaced(
        &mut self,
        card: &DriverCard,
        listed: &[CardProcess],
        tenants: &Tenants,
        busy_percent: u32,
    ) {
        let count = listed
            .iter()
            .filter(|process| !self.known.get(process.pid).is_some_and(|own| own.has_slot))
            .count() as u32;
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
            let (limits, is_timed) = (&tenant.folder().limits, !tenant.record().without_shim);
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
            let observed =
                self.tenants.entry(tenant.path().into()).or_default().observed.entry(card.index).or_default();
            if time.observe(slice, &audit.samples.busy, span, observed) {
                let message = format!("computes past the gate on card {}", card.index);
                self.notices.of_tenant(tenant.record(), "GPUShimBypassed", message);
            }
        }
    }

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
            // One that has been ended is about to give its memory back.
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
        let (record, ended) =
            (tenant.record(), &mut self.tenants.entry(tenant.path().into()).or_default().ended_pids);
        let Some(process) = self.known.get(pid).filter(|process| process.id.answers_to(geteuid().as_raw()))
        else {
            return;
        };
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
