//! The card's time by NVML: for slices that the shim does not time, and for work that passes the gate by.

use super::Lists;
use crate::node::Node;
use gpuslice_abi::Nanos;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

/// In percent of the card. Less may be switches, or two clocks that differ.
const SUSPICIOUS: u32 = 30;
/// About three seconds. NVML's figure and the charges are each up to a second old.
const STRIKES: u32 = 10;
const SECOND: Nanos = 1_000_000_000;

/// What NVML has shown of one slice's time.
#[derive(Debug, Clone, Copy, Default)]
pub struct Observed {
    /// While it was not timed.
    pub busy: Nanos,
    pub idle: Nanos,
    unexplained: u32,
    strikes: u32,
}

impl Observed {
    /// The percentage of the card that it takes past the gate.
    pub fn ungated(&self) -> Option<u32> {
        (self.strikes >= STRIKES).then_some(self.unexplained)
    }
}

#[derive(Default)]
pub struct Clock {
    looked_at: Option<Nanos>,
    /// By card.
    samples: BTreeMap<u32, Samples>,
}

#[derive(Default)]
struct Samples {
    asked_at: Nanos,
    /// NVML's own time for the newest.
    newest: u64,
    percents: Vec<(i32, u32)>,
}

/// The part of the card's `busy` time that is put down to the `own` among all `pids`. NVML may give
/// all of it to one of two busy processes, so this is rough.
fn part_of(busy: u32, own: &[i32], pids: &[i32], samples: &[(i32, u32)]) -> u32 {
    let sampled =
        |pids: &[i32]| samples.iter().filter(|(pid, _)| pids.contains(pid)).map(|(_, percent)| percent).sum();
    let (own, all): (u32, u32) = match sampled(pids) {
        0 => (own.len() as u32, pids.len() as u32),
        all => (sampled(own), all),
    };
    busy * own / all.max(1)
}

impl Node {
    pub(super) fn audit_time(&mut self, lists: &Lists) {
        let now = crate::os::now();
        let span =
            now - self.audit.clock.looked_at.replace(now).unwrap_or(now).max(now.saturating_sub(SECOND));
        for card in &self.cards.list {
            let pids: Vec<i32> = lists[&card.index].iter().flatten().map(|process| process.pid).collect();
            let Some(busy) = self.cards.probe(card).reading().0.busy_percent else { continue };
            let mut slices: Vec<_> = self
                .tenants
                .iter_mut()
                .filter_map(|tenant| Some((tenant.slice_on(&card.uuid)?.0, tenant)))
                .collect();
            // In thousandths of the card. None for a slice that is not timed.
            let charge = |slice: usize, tenant: &crate::tenant::Tenant| {
                let limits = &tenant.folder.limits;
                (limits.is_paced(slice) && !tenant.record.without_shim)
                    .then(|| limits.slices[slice].recent_use.load(Relaxed))
            };
            let charges = || slices.iter().map(|(slice, tenant)| charge(*slice, tenant));
            let unexplained = busy.saturating_sub(charges().flatten().sum::<u32>() / 10);
            let divides = pids.len() > 1 && charges().any(|charge| charge.is_none());
            let suspects = unexplained >= SUSPICIOUS && charges().any(|charge| charge.is_some());
            let samples = self.audit.clock.samples.entry(card.index).or_default();
            // The question takes milliseconds.
            if (divides || suspects) && now - samples.asked_at > SECOND {
                samples.percents = self.cards.busy_processes(card, &mut samples.newest);
                samples.asked_at = now;
            }
            for (slice, tenant) in &mut slices {
                let is_own = |pid: &i32| {
                    self.audit.known[pid].as_ref().is_some_and(|known| known.folder == tenant.folder.path)
                };
                let own: Vec<i32> = pids.iter().copied().filter(is_own).collect();
                let (part, charge) = (part_of(busy, &own, &pids, &samples.percents), charge(*slice, tenant));
                let observed = &mut tenant.observed[*slice];
                if charge.is_none() {
                    let used = span * u64::from(part.min(100)) / 100;
                    (observed.busy, observed.idle) = (observed.busy + used, observed.idle + span - used);
                }
                // NVML may put a neighbour's time down to it, but not if it has launched nothing.
                let is_beyond_doubt = charge == Some(0) || (charge.is_some() && own.len() == pids.len());
                let is_sampled = samples.percents.iter().any(|(pid, percent)| {
                    own.contains(pid) && percent.saturating_sub(charge.unwrap_or(0) / 10) >= SUSPICIOUS
                });
                let is_struck = suspects && is_beyond_doubt && is_sampled;
                observed.strikes = if is_struck { observed.strikes.saturating_add(1) } else { 0 };
                observed.unexplained = unexplained;
                if observed.strikes == STRIKES {
                    let message = format!("computes past the gate on card {}", card.index);
                    self.notices.of_tenant(tenant, "GPUShimBypassed", message);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::part_of;

    #[test]
    fn time_follows_the_samples_and_is_split_evenly_without_them() {
        let parts = |samples: &[_]| [1, 2].map(|pid| part_of(80, &[pid], &[1, 2], samples));
        assert_eq!(
            [parts(&[(1, 60), (2, 20)]), parts(&[(2, 99), (7, 50)]), parts(&[])],
            [[60, 20], [0, 80], [40, 40]]
        );
    }
}
