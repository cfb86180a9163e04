//! Samples each slice's use, for the history, the metrics and the queue's fairness.

use super::gaps::{self, Gap, slice_id};
use super::report::recent_weights;
use super::store::{Batch, Entry, FILE, Store, Sums};
use super::workloads;
use crate::audit::auditor::Auditor;
use crate::config::directory::Directory;
use crate::error::{Error, OnPath};
use crate::gpu::cards::{Cards, DriverCard};
use crate::gpu::reading::Reading;
use crate::state::clock;
use crate::tenants::tenant::Tenant;
use gpuslice_abi::Nanos;
use gpuslice_admin::{Home, api::Workload};
use gpuslice_allocation::{Amount, FairShare, weight};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use tokio::sync::oneshot;

/// A crash loses at most this much of a tenant that ends before the next daemon starts.
/// All times in this file are in milliseconds.
const FLUSH_PERIOD: u64 = 30_000;

const SAMPLE_PERIOD: u64 = 800;

struct Meter {
    /// Each slice's key in the history.
    ids: Vec<String>,
    first_seen: u64,
    sampled_at: u64,
    active_at: u64,
    /// Each slice's busy time at the last sample.
    busy: Vec<Nanos>,
}

pub struct Recorder {
    store: Store,
    began: u64,
    /// The key is the tenant's folder.
    meters: BTreeMap<PathBuf, Meter>,
    /// The gaps that still await their tenant's first sample.
    gaps: BTreeMap<PathBuf, Gap>,
    batch: Batch,
    flush_due: u64,
    /// Each uid's use since the daemon started.
    totals: BTreeMap<u32, Sums>,
    workloads: workloads::Totals,
    whole_cards_sampled_at: u64,
}

/// Reads from the history what users had booked before this daemon started.
pub fn earlier_shares(home: &Home) -> FairShare {
    let earlier = recent_weights(home).unwrap_or_else(|cause| {
        tracing::warn!("{cause}");
        Vec::new()
    });
    let now = clock::steady();
    // The history has the wall clock's dates, and the queue goes by the steady clock.
    let steady_ahead = now as i64 / 1000 - clock::date_of(now);
    let mut shares = FairShare::default();
    for (uid, seconds, hour) in earlier {
        shares.charge(uid, seconds, (hour + steady_ahead) as f64);
    }
    shares
}

/// Returns the bytes that a slice holds now, with the audit's correction, and the most that it has held.
fn held_and_peak(tenant: &Tenant, slice: usize, card: &DriverCard) -> (u64, u64) {
    let folder = tenant.folder();
    folder.live_usage(|usage| {
        let unseen = folder.limits.slices[slice].correction(usage.slices[slice].found.load(Relaxed));
        let held = usage.held(slice).saturating_add(unseen);
        let peak = if tenant.record().started_at.is_some() { usage.peak(slice) } else { 0 };
        // The tenant writes both figures, so neither is believed beyond the card's size.
        (held.min(card.total.0), peak.min(card.total.0))
    })
}

impl Recorder {
    pub fn start(home: &Home, cards: &Cards, taken_over: &[&Tenant]) -> Result<Self, Error> {
        let path = home.path().join(FILE);
        let gaps = gaps::find(home, taken_over);
        let began = clock::steady();
        Ok(Self {
            store: Store::start(path.clone(), cards.real_count()).on("start a thread for", &path)?,
            began,
            meters: BTreeMap::new(),
            gaps,
            batch: Batch::default(),
            flush_due: began + FLUSH_PERIOD,
            totals: BTreeMap::new(),
            workloads: workloads::Totals::default(),
            whole_cards_sampled_at: began,
        })
    }

    /// The reason why the last write failed, if it did.
    pub fn problem(&self) -> Option<String> {
        self.store.problem()
    }

    pub fn totals(&self) -> &BTreeMap<u32, Sums> {
        &self.totals
    }

    pub fn workloads(&self) -> Vec<Workload> {
        self.workloads.list()
    }

    /// Returns the tenant's age and for how long it has been idle, both in seconds.
    pub fn times_of(&self, tenant: &Tenant) -> (u64, u64) {
        let since = |time: Option<u64>| time.map_or(0, |time| clock::steady().saturating_sub(time) / 1000);
        let meter = self.meters.get(tenant.path());
        let started_at = tenant.record().started_at.or(meter.map(|meter| meter.first_seen));
        let active_at = meter.map(|meter| meter.active_at);
        (since(started_at), since(active_at))
    }

    /// Records the tenant's use since its last sample.
    /// Returns the card-seconds that count for its user's place in the queue.
    pub fn sample(
        &mut self,
        tenant: &Tenant,
        cards: &Cards,
        auditor: &Auditor,
        directory: &Directory,
    ) -> f64 {
        let record = tenant.record();
        let folder = tenant.folder();
        let now = clock::steady();
        // An earlier daemon has counted the wait of a tenant that it started.
        let is_new = !self.meters.contains_key(tenant.path()) && record.started_at >= Some(self.began);
        let gap = self.gaps.remove(tenant.path());
        let meter = self.meters.entry(tenant.path().into()).or_insert_with(|| {
            let first_seen = record.started_at.unwrap_or(0).max(self.began);
            Meter {
                ids: (0..record.slices.len()).map(|slice| slice_id(tenant, slice)).collect(),
                first_seen,
                sampled_at: gap.as_ref().map_or(first_seen, |gap| gap.since),
                active_at: first_seen,
                busy: vec![0; record.slices.len()],
            }
        });
        let seconds = now.saturating_sub(meter.sampled_at) as f64 / 1e3;
        meter.sampled_at = now;
        let mut weighted_seconds = 0.0;
        let mut of_workload = Vec::new();
        for (slice, booked) in record.slices.iter().enumerate() {
            let Some(card) = cards.with_uuid(&booked.card_uuid) else { continue };
            let busy = auditor.busy_time(tenant, slice, card.index);
            let worked = busy.saturating_sub(meter.busy[slice]);
            meter.busy[slice] = busy;
            if worked > 0 {
                meter.active_at = now;
            }
            let worked = worked + gap.as_ref().map_or(0, |gap| gap.used[slice]);
            let (held, peak) = held_and_peak(tenant, slice, card);
            let granted = folder.gauges[slice].rate.load(Relaxed) as f64 / 1e6;
            let part_booked = record.core.map_or(granted, |core| f64::from(core.percent()) / 100.0);
            let sums = Sums {
                booked_card_seconds: seconds * part_booked,
                used_card_seconds: worked as f64 / 1e9,
                booked_byte_seconds: seconds * booked.memory.0 as f64,
                used_byte_seconds: seconds * held as f64,
                weighted_seconds: seconds * weight(Amount::slice(booked.memory, record.core), card.bookable),
                waited_seconds: if is_new && slice == 0 { record.waited_seconds as f64 } else { 0.0 },
                peak_bytes: held.max(peak),
            };
            self.totals.entry(record.uid).or_default().add(sums);
            weighted_seconds += sums.weighted_seconds;
            if let Some(container) = record.kind.container() {
                of_workload.push(Workload {
                    // A privileged container has a tenant even for whole cards.
                    whole: booked.memory >= card.bookable.whole_mib(),
                    occupied_card_seconds: sums.weighted_seconds,
                    booked_card_seconds: sums.booked_card_seconds,
                    used_card_seconds: sums.used_card_seconds,
                    booked_byte_seconds: sums.booked_byte_seconds,
                    used_byte_seconds: sums.used_byte_seconds,
                    memory_quota_bytes: booked.memory.0,
                    memory_peak_bytes: sums.peak_bytes,
                    refused: folder.live_usage(|usage| usage.slices[slice].refusals.load(Relaxed) > 0),
                    ..workloads::blank(container, &record.command, &card.name)
                });
            }
            let entry = Entry {
                tenant: record.name.to_string(),
                uid: record.uid,
                user: directory.name(record.uid),
                card: card.index,
                command: record.command.clone(),
                started: clock::date_of(record.started_at.unwrap_or(meter.first_seen)),
                last_seen: clock::date_of(now),
                // A slice that has shrunk again had at least its peak.
                quota_bytes: booked.memory.0.max(peak.min(booked.limit.unwrap_or_default().0)),
                sums,
            };
            self.batch.add(meter.ids[slice].clone(), entry);
        }
        for more in of_workload {
            self.add_workload(more, now);
        }
        weighted_seconds
    }

    /// Cards that pods hold without the shim have no tenant, so their use is NVML's.
    pub fn sample_whole_cards<'a>(
        &mut self,
        held: impl Iterator<Item = (Workload, &'a DriverCard, Reading)>,
    ) {
        let now = clock::steady();
        let seconds = now.saturating_sub(self.whole_cards_sampled_at) as f64 / 1e3;
        self.whole_cards_sampled_at = now;
        for (holder, card, reading) in held {
            let used_bytes = reading.used_bytes.unwrap_or(0);
            let more = Workload {
                whole: true,
                occupied_card_seconds: seconds,
                booked_card_seconds: seconds,
                used_card_seconds: seconds * f64::from(reading.busy_percent.unwrap_or(0)) / 100.0,
                booked_byte_seconds: seconds * card.bookable.0 as f64,
                used_byte_seconds: seconds * used_bytes as f64,
                memory_quota_bytes: card.bookable.0,
                memory_peak_bytes: used_bytes,
                ..holder
            };
            self.add_workload(more, now);
        }
    }

    fn add_workload(&mut self, more: Workload, now: u64) {
        self.workloads.add(&more, now);
        self.batch.workloads.add(clock::date_of(now), more);
    }

    pub fn is_sample_due(&self) -> bool {
        let oldest = self.meters.values().map(|meter| meter.sampled_at).min();
        oldest.is_none_or(|time| clock::steady() >= time + SAMPLE_PERIOD)
    }

    /// Forgets a tenant after its last sample, and has its use written within a second or two.
    pub fn forget(&mut self, ended: &Tenant) {
        self.meters.remove(ended.path());
        self.flush_due = self.flush_due.min(clock::steady() + 1000);
    }

    pub fn flush_if_due(&mut self) {
        if clock::steady() >= self.flush_due {
            self.flush();
        }
    }

    pub fn flush(&mut self) -> oneshot::Receiver<()> {
        self.flush_due = clock::steady() + FLUSH_PERIOD;
        self.workloads.forget_old(clock::steady());
        self.store.write(std::mem::take(&mut self.batch))
    }
}
