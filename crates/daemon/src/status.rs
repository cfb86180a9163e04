//! The books as the admin API shows them.

use crate::api;
use crate::cards::Card;
use crate::folder::UsageCopy;
use crate::node::Node;
use crate::outsiders;
use crate::probe::Reading;
use crate::tenant::Tenant;
use gpuslice_allocation::{CardLoad, SLICES_PER_CARD, Share};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// An older reading is of a card that hangs, and is not shown.
const OLDEST_READING: Duration = Duration::from_secs(5);

fn seconds(nanos: u64) -> f64 {
    (nanos / 1_000_000) as f64 / 1e3
}

impl api::StatusResponse {
    pub fn slices(&self) -> impl Iterator<Item = (&api::Tenant, &api::Slice)> {
        self.tenants.iter().flat_map(|tenant| tenant.slices.iter().map(move |slice| (tenant, slice)))
    }

    /// A slice that nothing limits is not timed. Where only it holds memory, the card's figure is its own.
    pub fn core_used_by(&self, slice: &api::Slice) -> Option<f64> {
        let holders =
            || self.slices().filter(|(_, other)| other.card == slice.card && other.memory_used_bytes > 0);
        let card = || self.cards.iter().find(|card| card.index == slice.card);
        match slice.core_used_percent {
            None if slice.memory_used_bytes == 0 => Some(0.0),
            None if holders().count() == 1 => card()?.core_used_percent.map(f64::from),
            timed => timed,
        }
    }
}

impl Node {
    pub fn status(&mut self) -> api::StatusResponse {
        self.reap();
        let (books, _) = self.books();
        let mut snapshot = UsageCopy::default();
        api::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            driver_version: self.cards.driver_version.clone(),
            simulated: self.simulator.is_some(),
            simulator: self.simulator.as_ref().map(|folder| folder.display().to_string()),
            cards: self
                .cards
                .list
                .iter()
                .zip(books)
                .map(|(card, book)| self.describe_card(card, book))
                .collect(),
            tenants: self.tenants.iter().map(|tenant| self.describe_tenant(tenant, &mut snapshot)).collect(),
            left_out: self
                .cards
                .left_out
                .iter()
                .map(|(&index, reason)| api::LeftOut { index, reason: reason.clone() })
                .collect(),
        }
    }

    fn describe_card(&self, card: &Card, book: CardLoad) -> api::Card {
        let (reading, age) = self.cards.probe(card).reading();
        let silent = Reading { unwatched: vec!["NVML is slow to answer".into()], ..Reading::default() };
        let reading = if age < OLDEST_READING { reading } else { silent };
        api::Card {
            index: card.index,
            uuid: card.uuid.clone(),
            name: card.name.clone(),
            policy: self.policies.of(&card.uuid).to_string(),
            memory_total_bytes: card.total.0,
            memory_bookable_bytes: book.bookable.0,
            memory_booked_bytes: book.booked.0,
            memory_foreign_bytes: book.foreign.0,
            core_booked_percent: book.core_booked,
            slices: book.slices,
            max_slices: self.policies.most_slices,
            exclusive: book.withheld == SLICES_PER_CARD,
            holder: self.holders.get(&card.uuid).cloned(),
            fault: card.health.fault().map(String::from),
            unwatched: reading.unwatched.into_iter().filter(|_| card.health.fault().is_none()).collect(),
            outsiders: outsiders::describe(card.strangers.iter().filter(|_| book.foreign.0 > 0)),
            xids: card.xids.clone(),
            memory_used_bytes: reading.used_bytes,
            core_used_percent: reading.busy_percent,
            temperature_celsius: reading.celsius,
            power_watts: reading.milliwatts.map(|milliwatts| f64::from(milliwatts) / 1e3),
        }
    }

    fn describe_tenant(
        &self,
        Tenant { record, folder, findings, observed, stray_memory, .. }: &Tenant,
        snapshot: &mut UsageCopy,
    ) -> api::Tenant {
        let usage = folder.live_usage(snapshot);
        let unseen =
            |slice: usize| folder.limits.slices[slice].correction(usage.slices[slice].found.load(Relaxed));
        let timed = |nanos: &AtomicU64| if record.without_shim { 0 } else { nanos.load(Relaxed) };
        let slices = record.slices.iter().enumerate().map(|(slice, booking)| api::Slice {
            card: self.cards.with_uuid(&booking.card_uuid).map_or(booking.card, |card| card.index),
            number: booking.number,
            refusals: usage.slices[slice].refusals.load(Relaxed),
            busy_seconds: seconds(timed(&folder.gauges[slice].busy) + observed[slice].busy),
            throttled_seconds: seconds(timed(&folder.gauges[slice].throttled)),
            idle_seconds: seconds(timed(&folder.gauges[slice].idle) + observed[slice].idle),
            core_ungated_percent: observed[slice].ungated(),
            memory_estimated: usage.taken_slots().any(|slot| slot.estimating.load(Relaxed) >> slice & 1 == 1),
            memory_quota_bytes: booking.memory.0,
            memory_used_bytes: usage.held(slice).saturating_add(unseen(slice)),
            memory_unseen_bytes: unseen(slice),
            over_quota: findings[slice].is_over_quota(),
            unchecked: findings[slice].unchecked().map(String::from),
            core_percent: record.core.map(Share::percent),
            core_granted_percent: (folder.gauges[slice].rate.load(Relaxed) as f64 / 1e3).round() / 10.0,
            persistent_seconds: folder.persistent_for(slice).map(|time| time.as_secs()),
            core_used_percent: (folder.limits.is_paced(slice) && !record.without_shim)
                .then(|| f64::from(folder.limits.slices[slice].recent_use.load(Relaxed)) / 10.0),
        });
        api::Tenant {
            name: record.name.to_string(),
            uid: record.uid,
            pid: record.first_process.pid,
            priority: record.priority.to_string(),
            slices: slices.collect(),
            memory_stray_bytes: stray_memory.0,
            bypassing_pids: if record.without_shim { Vec::new() } else { self.audit.bypassing(&folder.path) },
            container: record.container.clone(),
            without_shim: record.without_shim,
            device: record.device.as_deref().map(crate::devices::qualified),
        }
    }
}
