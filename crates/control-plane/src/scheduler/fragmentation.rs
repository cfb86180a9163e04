//! How much GPU memory a node strands: what is free there, and of no use to the kind of pods that the cluster runs.
//! The idea of measuring this against the workload is from Weng et al., "Beware of Fragmentation" (ATC 2023). No I/O.

use gpuslice_allocation::{Card, CardLoad, Placement, Role};
use std::collections::BTreeMap;

/// Between nodes that strand the same, the fuller one wins. That keeps whole nodes free for large pods.
const WEIGHT_OF_FREE: f64 = 0.001;
/// Pods differ in the CPU that they need for a MiB, so a node is judged for the mean and for twice that.
const CPU_NEEDS: [f64; 2] = [1.0, 2.0];

/// The pods that have cards. Those to come are expected to be like them.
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
        let step = |left: &mut i64, (&amount, count): (&u32, &i64)| {
            Some((amount, std::mem::replace(left, *left - count) as f64 / all as f64))
        };
        Self(counts.iter().scan(all, step).collect())
    }

    fn above(&self, free: u32) -> f64 {
        self.0.get(self.0.partition_point(|(amount, _)| *amount <= free)).map_or(0.0, |(_, part)| *part)
    }
}

pub struct Forecast {
    sizes: Tail,
    shares: Tail,
    millicpus: Tail,
    /// None while no pod asks for CPU.
    mib_per_millicpu: Option<f64>,
}

fn tally(counts: &mut BTreeMap<u32, i64>, amount: u32, times: i64) {
    if *counts.entry(amount).and_modify(|count| *count += times).or_insert(times) == 0 {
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

    /// How much more a node strands with a pod, in MiB. `after` has cards by position, as the pod leaves them.
    pub fn cost(
        &self,
        cards: &[Card],
        after: &[(usize, CardLoad)],
        free_millicpu: i64,
        millicpu: u32,
    ) -> f64 {
        let before: f64 =
            cards.iter().filter(|card| !card.load.faulty).map(|card| free_mib(&card.load)).sum();
        let (mut free, mut on_cards) = (before, 0.0);
        for (old, new) in after.iter().map(|(position, new)| (&cards[*position].load, new)) {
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
