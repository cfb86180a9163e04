//! Keeps the driver's limit on each tenant's cgroups a little above its quota. A call that fails costs only the limit.

use crate::gpu::cards::{Cards, HEADROOM};
use crate::gpu::probe::{Line, Pending};
use crate::os::cgroups::{self, Removal};
use crate::os::nvml::LimitCalls;
use crate::tenants::tenant::Tenant;
use gpuslice_abi::Residency;
use gpuslice_allocation::Bytes;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A wish for growth is granted or refused within this time.
const LONGEST_GROWTH: Duration = Duration::from_secs(3);

/// A quota that a slice may be about to get.
#[derive(Clone, Copy)]
struct Growth {
    slice: usize,
    quota: Bytes,
    asked_at: Instant,
}

#[derive(Default)]
struct Limited {
    cgroups: Vec<PathBuf>,
    growth: Option<Growth>,
    /// The limit that the driver has accepted for all the cgroups, by the card's UUID.
    in_force: Arc<Mutex<BTreeMap<String, Bytes>>>,
}

pub struct DriverLimits {
    /// None where the driver has no limits.
    calls: Option<Arc<LimitCalls>>,
    /// A line to NVML for each card, by UUID.
    lines: BTreeMap<String, Line>,
    /// The tenants that get limits, by folder.
    tenants: BTreeMap<PathBuf, Limited>,
}

impl DriverLimits {
    pub fn new(cards: &Cards) -> Self {
        let calls = LimitCalls::find(cards.library().path()).map(Arc::new);
        let mut own = Self { calls, lines: BTreeMap::new(), tenants: BTreeMap::new() };
        own.follow_cards(cards);
        own
    }

    pub fn follow_cards(&mut self, cards: &Cards) {
        if self.calls.is_none() {
            return;
        }
        self.lines.retain(|uuid, _| cards.with_uuid(uuid).is_some());
        for card in cards.list().iter().filter(|card| card.parent().is_none()) {
            if self.lines.contains_key(&card.uuid) {
                continue;
            }
            // If the line's thread cannot be started, the card goes without limits.
            if let Ok(line) = cards.probe(card).second_line() {
                self.lines.insert(card.uuid.clone(), line);
            }
        }
    }

    /// Reads the cgroups of a tenant that has got a new one, or has been taken over.
    pub fn note_cgroups(&mut self, tenant: &Tenant) {
        // NVIDIA does not say what a checkpoint does under a limit.
        if self.calls.is_some() && tenant.record().residency() == Residency::Resident {
            let cgroups = cgroups::of_tenant(tenant.path());
            self.tenants.insert(tenant.path().into(), Limited { cgroups, ..Limited::default() });
        }
    }

    /// The limit must rise before the quota does, or the driver would refuse what the shim has just been given.
    pub fn expect_growth(&mut self, tenant: &Path, slice: usize, quota: Bytes) {
        if let Some(limited) = self.tenants.get_mut(tenant) {
            limited.growth = Some(Growth { slice, quota, asked_at: Instant::now() });
        }
    }

    pub fn in_force(&self, tenant: &Path, card_uuid: &str) -> Option<Bytes> {
        self.tenants.get(tenant)?.in_force.lock().get(card_uuid).copied()
    }

    /// Orders each limit that is not in force, on the cards that `may_limit` allows by their UUIDs.
    pub fn follow(
        &self,
        tenant: &Tenant,
        cards: &Cards,
        may_limit: impl Fn(&str) -> bool,
    ) -> Vec<Pending<()>> {
        let Some(calls) = &self.calls else { return Vec::new() };
        let Some(limited) = self.tenants.get(tenant.path()) else { return Vec::new() };
        let growth = limited.growth.filter(|growth| growth.asked_at.elapsed() < LONGEST_GROWTH);
        let mut orders = Vec::new();
        for (position, slice) in tenant.record().slices.iter().enumerate() {
            let uuid = slice.card_uuid.clone();
            let Some(card) = cards.with_uuid(&uuid) else { continue };
            let Some(line) = self.lines.get(&uuid) else { continue };
            let awaited = growth
                .filter(|growth| growth.slice == position)
                .map(|growth| growth.quota.min(slice.range().limit));
            let quota = slice.memory.max(awaited.unwrap_or_default());
            // With room above the quota, the shim refuses first, and explains.
            let limit = Bytes(quota.0 + HEADROOM.0).min(card.total);
            if limited.cgroups.is_empty()
                || !may_limit(&uuid)
                || self.in_force(tenant.path(), &uuid) == Some(limit)
            {
                continue;
            }
            let calls = calls.clone();
            let cgroups = limited.cgroups.clone();
            let in_force = limited.in_force.clone();
            orders.push(line.order(move |device| {
                // systemd removes a cgroup with its session.
                for cgroup in cgroups.iter().filter(|cgroup| cgroup.exists()) {
                    calls.set(device, cgroup, limit.0)?;
                }
                in_force.lock().insert(uuid, limit);
                Ok(())
            }));
        }
        orders
    }

    /// Removes an ended tenant's cgroups, once their limits are cleared: the driver would keep those.
    pub fn remove_cgroups(&mut self, tenant: &Tenant) {
        self.tenants.remove(tenant.path());
        // The cgroups are removed when the last clone of this is dropped, which is after the last card's order.
        let removal = Arc::new(Removal(cgroups::of_tenant(tenant.path())));
        let Some(calls) = &self.calls else { return };
        for line in tenant.record().slices.iter().filter_map(|slice| self.lines.get(&slice.card_uuid)) {
            let calls = calls.clone();
            let removal = removal.clone();
            line.order(move |device| {
                for cgroup in &removal.0 {
                    // A cgroup may have had no limit, or be gone.
                    let _ = calls.clear(device, cgroup);
                }
                Ok(())
            });
        }
    }
}
