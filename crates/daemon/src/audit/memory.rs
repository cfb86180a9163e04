//! One tenant's audit: its ledger against what NVML shows for its processes.

use super::findings::{Findings, Sample};
use super::identify::{GpuProcesses, ProcessLists};
use super::time::Observed;
use crate::gpu::cards::{Cards, DriverCard};
use crate::notices::Notices;
use crate::os::processes::ProcessId;
use crate::state::files::write_for_this_boot;
use crate::tenants::tenant::Tenant;
use gpuslice_abi::{Holdings, OUTSIDERS_FILE, Usage, orphaned, tenant_total};
use gpuslice_admin::api::Outsider;
use gpuslice_admin::api::remarks::name_outsiders;
use gpuslice_allocation::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A program may be refused thousands of times a second, and go on.
const REFUSAL_SILENCE: Duration = Duration::from_secs(300);

/// A slice's ledger at one instant.
#[derive(Clone, Copy)]
pub struct LedgerReading {
    on_card: u64,
    granted: u64,
    /// The bytes that processes hold on the card. Memory that only a descriptor keeps alive is left out.
    held: u64,
    found: u64,
    /// The ledger's total with its earmarks, less the memory that is on the host.
    pub expected_on_card: Bytes,
}

pub struct Ledger {
    pub slices: Vec<LedgerReading>,
    /// The pids that the tenant's GPU processes give for themselves.
    /// A container's are another namespace's, and left out.
    pub pids: Vec<i32>,
    refusals: u64,
}

impl Ledger {
    pub fn read(tenant: &Tenant) -> Self {
        tenant.folder().live_usage(|usage| {
            let slots = usage.taken_slots().filter(|_| !tenant.record().is_for_containers());
            Self {
                slices: read_slices(tenant, usage),
                pids: slots.map(|slot| slot.pid.load(Relaxed) as i32).filter(|&pid| pid > 0).collect(),
                refusals: refusals(usage),
            }
        })
    }
}

fn read_slices(tenant: &Tenant, usage: &Usage) -> Vec<LedgerReading> {
    let on_host = tenant.folder().held_on_host(usage);
    let sum = |slice, of: fn(&Holdings) -> u64| usage.holdings(slice).map(of).fold(0, u64::saturating_add);
    let of_slice = |slice| {
        let on_card = sum(slice, Holdings::on_card).saturating_add(orphaned(usage.holdings(slice)));
        let granted = sum(slice, Holdings::granted);
        let kept_by_descriptors = usage.taken_slots().map(|slot| slot.kept(slice));
        let held_by_processes = kept_by_descriptors.fold(usage.held(slice), u64::saturating_sub);
        let with_earmarks = tenant_total(usage.holdings(slice), true);
        LedgerReading {
            on_card,
            granted,
            held: held_by_processes.saturating_sub(on_host),
            expected_on_card: Bytes(with_earmarks.saturating_sub(on_host)),
            found: usage.slices[slice].found.load(Relaxed),
        }
    };
    (0..tenant.record().slices.len()).map(of_slice).collect()
}

fn refusals(usage: &Usage) -> u64 {
    usage.slices.iter().map(|slice| slice.refusals.load(Relaxed)).fold(0, u64::saturating_add)
}

/// The audit's state for one tenant.
#[derive(Default)]
pub struct TenantAudit {
    /// The key is the card's index. Cards where the tenant has no slice are here too.
    findings: BTreeMap<u32, Findings>,
    /// The key is the card's index.
    pub observed: BTreeMap<u32, Observed>,
    stray_memory: Bytes,
    /// The processes that had ended at the last comparison, though NVML still listed them.
    lingering: BTreeSet<i32>,
    /// The last few processes that were ended for a violation.
    pub ended_pids: Vec<i32>,
    /// How many refusals the tenant had had at the last notice of them.
    refusals_told: u64,
    refusals_told_at: Option<Instant>,
    /// The line about outsiders in the tenant's folder, if it has one.
    /// The outer None means "not set by this daemon yet".
    told_of_outsiders: Option<Option<String>>,
}

impl TenantAudit {
    /// Starts from the tenant's present count of refusals, since the last daemon has told of those.
    pub fn taken_over(tenant: &Tenant) -> Self {
        Self { refusals_told: tenant.folder().usage(refusals), ..Self::default() }
    }

    pub fn findings(&self, card: u32) -> Findings {
        self.findings.get(&card).copied().unwrap_or_default()
    }

    /// The memory that the tenant holds on cards where it has no slice.
    pub fn stray_memory(&self) -> Bytes {
        self.stray_memory
    }

    /// Compares the ledger with NVML, and corrects each slice's charge.
    /// `before` was read just before NVML gave the `lists`.
    pub fn compare(
        &mut self,
        tenant: &Tenant,
        before: &Ledger,
        cards: &Cards,
        lists: &ProcessLists,
        known: &GpuProcesses,
        notices: &Notices,
    ) {
        let record = tenant.record();
        let mut after = None;
        if before.refusals > self.refusals_told {
            self.tell_of_refusals(tenant, notices);
        }
        self.stray_memory = Bytes(0);
        let lingered_before = std::mem::take(&mut self.lingering);
        for DriverCard { index, uuid, .. } in cards.list() {
            let list = lists.get(index);
            let findings = self.findings.entry(*index).or_default();
            let own =
                || list.into_iter().flatten().filter(|process| known.belongs_to(process.pid, tenant.path()));
            let on_card = own().map(|process| process.memory).sum::<Bytes>().0;
            let Some((slice, booked)) = record.slice_on(uuid) else {
                self.stray_memory.0 += on_card;
                findings.add(Sample { on_card, ..Sample::default() });
                continue;
            };
            let before = before.slices[slice];
            let blind = match list {
                _ if on_card > 0 || before.held == 0 => None,
                None => Some("NVML gives no list of processes"),
                Some(_) if own().next().is_none() => {
                    Some("the daemon cannot match NVML's pids to its processes")
                }
                Some(_) => Some("NVML gives no memory figure for its processes"),
            };
            let mut explained = before.on_card;
            let mut granted_meanwhile = 0;
            // Most samples show no excess, and need no second reading of the ledger.
            if on_card > before.on_card {
                let after = after.get_or_insert_with(|| Ledger::read(tenant));
                granted_meanwhile = after.slices[slice].granted.saturating_sub(before.granted);
                // A process leaves the ledger a moment before the driver frees its memory. That is excused once.
                let has_ended = |pid| matches!(ProcessId::find(pid), Ok(None));
                for process in own().filter(|process| has_ended(process.pid)) {
                    self.lingering.insert(process.pid);
                    if !lingered_before.contains(&process.pid) {
                        explained = explained.saturating_add(process.memory.0);
                    }
                }
            }
            let sample = Sample { on_card, explained, granted_meanwhile, quota: booked.memory.0, blind };
            let correction = findings.add(sample);
            tenant.folder().limits.slices[slice].set_correction(correction, before.found);
            let is_persistent = tenant.folder().persistent_for(slice).is_some();
            let has_just_turned_persistent = findings.note_persistence(is_persistent);
            if has_just_turned_persistent {
                notices.of_tenant(
                    record,
                    "GPUKernelPersists",
                    "runs a kernel that does not end, past its share".into(),
                );
            }
            if findings.has_just_gone_over() {
                notices.of_tenant(record, "GPUOverQuota", format!("is over its quota of {}", booked.memory));
            }
        }
    }

    pub fn tell_of_refusals(&mut self, tenant: &Tenant, notices: &Notices) {
        if self.refusals_told_at.is_some_and(|at| at.elapsed() < REFUSAL_SILENCE) {
            return;
        }
        let news = tenant.folder().usage(|usage| {
            let count = refusals(usage);
            if count <= self.refusals_told {
                return None;
            }
            let mut slices = usage.slices.iter().zip(&tenant.record().slices);
            let (refused, booked) = slices.find(|(usage, _)| usage.refusals.load(Relaxed) > 0)?;
            let asked_mib = refused.last_refused.load(Relaxed).div_ceil(1 << 20).min(1 << 30);
            Some((count, Bytes::mib(asked_mib), booked.memory))
        });
        if let Some((count, asked, quota)) = news {
            self.refusals_told = count;
            self.refusals_told_at = Some(Instant::now());
            let message = format!(
                "was refused {asked} of GPU memory under its quota of {quota}; refusals so far: {count}"
            );
            notices.of_tenant(tenant.record(), "GPUMemoryRefused", message);
        }
    }

    /// Names the outsiders in a file in the tenant's folder. The shim adds that line to its message of a refusal.
    pub fn tell_of_outsiders(&mut self, tenant: &Tenant, outsiders: &[Outsider]) {
        let line = (!outsiders.is_empty()).then(|| name_outsiders(outsiders));
        if self.told_of_outsiders.as_ref() != Some(&line) {
            let path = tenant.path().join(OUTSIDERS_FILE);
            // The line only explains a refusal, so a failure to write or remove it harms nothing.
            match &line {
                Some(line) => _ = write_for_this_boot(&path, line.as_bytes(), 0o644),
                None => _ = std::fs::remove_file(path),
            }
            self.told_of_outsiders = Some(line);
        }
    }
}
