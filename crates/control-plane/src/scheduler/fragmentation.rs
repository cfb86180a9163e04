//! How much GPU memory a node strands: what is free there, and of no use to the kind of pods that the cluster runs.
//! The idea of measuring this against the workload is from Weng et al., "Beware of Fragmentation" (ATC 2023). No I/O.

use gpuslice_allocation::{Card, CardLoad, Placement, Role};
use std::collections::BTreeMap;

/// Between nodes that strand the same, the fuller one wins. That keeps whole nodes free for large pods.
const WEIGHT_OF_FREE: f64 = 0.001;
/// Pods differ in the CPU that they need for a MiB, so a node is judged for the mean and for twice that.
const CPU_NEEDS: [f64; 2] = [1.0, 2.0];

/// Counts of the pods that have cards. The pods to come are expected to be like them.
#[derive(Default)]
pub struct Workload {
    /// How many grants there are of each size in MiB, and of each share.
    sizes: BTreeMap<u32, i64>,
    shares: BTreeMap<u32, i64>,
    /// How many pods ask for each amount of CPU.
    millicpus: BTreeMap<u32, i64>,
    mib: i64,
    millicpu: i64,
}

/// For each amount that is asked for, the part of all requests that are at least so large.
struct Tail(Vec<(u32, f64)>);

impl Tail {
    fn of(counts: &BTreeMap<u32, i64>) -> Self {
        let all: i64 = counts.values().sum();
        let mut at_least_as_large = all;
        let mut parts = Vec::with_capacity(counts.len());
        for (&amount, count) in counts {
            parts.push((amount, at_least_as_large as f64 / all as f64));
            at_least_as_large -= count;
        }
        Self(parts)
    }

    /// The part of all requests that ask for more than `free`.
    fn above(&self, free: u32) -> f64 {
        let first_larger = self.0.partition_point(|(amount, _)| *amount <= free);
        self.0.get(first_larger).map_or(0.0, |(_, part)| *part)
    }
}

pub struct Forecast {
    sizes: Tail,
    shares: Tail,
    millicpus: Tail,
    /// This is None while no pod asks for CPU.
    mib_per_millicpu: Option<f64>,
}

fn tally(counts: &mut BTreeMap<u32, i64>, amount: u32, times: i64) {
    let count = counts.entry(amount).or_default();
    *count += times;
    if *count == 0 {
        counts.remove(&amount);
    }
}

impl Workload {
    /// `times` is 1 for a pod that comes, and -1 for one that goes.
    pub fn count(&mut self, placement: &Placement, millicpu: u32, times: i64) {
        self.millicpu += times * i64::from(millicpu);
        tally(&mut self.millicpus, millicpu, times);
        for placed in placement.containers.iter().filter(|placed| placed.role != Role::Init) {
            let share = if placed.whole { 100 } else { placed.core.map_or(0, u32::from) };
            for grant in &placed.cards {
                self.mib += times * i64::from(grant.mib);
                tally(&mut self.sizes, grant.mib, times);
                tally(&mut self.shares, share, times);
            }
        }
    }

    pub fn forecast(&self) -> Forecast {
        Forecast {
            sizes: Tail::of(&self.sizes),
            shares: Tail::of(&self.shares),
            millicpus: Tail::of(&self.millicpus),
            mib_per_millicpu: (self.millicpu > 0).then(|| self.mib as f64 / self.millicpu as f64),
        }
    }
}

fn free_mib(load: &CardLoad) -> f64 {
    (load.free().0 >> 20) as f64
}

impl Forecast {
    /// The card's free memory, times the chance that the next pod cannot use the card.
    fn stranded_on(&self, load: &CardLoad) -> f64 {
        let free = free_mib(load);
        let misses = self.sizes.above(free as u32).max(self.shares.above(load.core_free()));
        if load.slots_free() == 0 { free } else { free * misses }
    }

    /// The sum of two losses, which may overlap. One is the free memory that the node's CPUs cannot serve. The other
    /// comes if the next pod needs more CPU than is left: all free memory, and the memory that those CPUs could serve.
    fn stranded_by_cpu(&self, free_mib: f64, free_millicpu: i64) -> f64 {
        let Some(rate) = self.mib_per_millicpu else { return 0.0 };
        let free_millicpu = free_millicpu.clamp(0, u32::MAX.into()) as u32;
        let served = rate * f64::from(free_millicpu);
        let unserved: f64 = CPU_NEEDS.iter().map(|need| (free_mib - served / need).max(0.0)).sum();
        unserved / CPU_NEEDS.len() as f64 + (free_mib + served) * self.millicpus.above(free_millicpu)
    }

    /// How many more MiB a node strands with a pod. `after` has the position of cards, and their load with
    /// the pod.
    pub fn cost(
        &self,
        cards: &[Card],
        after: &[(usize, CardLoad)],
        free_millicpu: i64,
        millicpu: u32,
    ) -> f64 {
        let before: f64 =
            cards.iter().filter(|card| !card.load.faulty).map(|card| free_mib(&card.load)).sum();
        let mut free = before;
        let mut on_cards = 0.0;
        for (position, new) in after {
            let old = &cards[*position].load;
            if old.booked.slices != new.booked.slices {
                free += free_mib(new) - free_mib(old);
                on_cards += self.stranded_on(new) - self.stranded_on(old);
            }
        }
        let by_cpu = self.stranded_by_cpu(free, free_millicpu - i64::from(millicpu))
            - self.stranded_by_cpu(before, free_millicpu);
        on_cards + by_cpu + WEIGHT_OF_FREE * free
    }
}
