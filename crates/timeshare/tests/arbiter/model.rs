//! Model tenants on a model clock.

use gpuslice_timeshare::{Arbiter, Decision, Nanos, Observed, Policy, Rules, Terms};
use proptest::prelude::*;

pub const TICK: Nanos = 100_000;
pub const MILLIS: Nanos = 1_000_000;
pub const SECOND: Nanos = 1000 * MILLIS;

/// Launches one kernel at a time, and pauses after each.
#[derive(Debug, Clone, Default)]
pub struct Tenant {
    pub terms: Terms,
    pub kernel: Nanos,
    pub pause: Nanos,
    pub ready_at: Nanos,
    pub in_flight: Nanos,
    pub seen: Observed,
    pub done: Nanos,
    pub longest_wait: Nanos,
}

pub fn burner(percent: Option<u32>, kernel: Nanos) -> Tenant {
    let seen = Observed { attached: true, ..Default::default() };
    Tenant { terms: Terms { percent, high_priority: false }, kernel, seen, ..Default::default() }
}

pub fn idler(percent: Option<u32>) -> Tenant {
    Tenant { ready_at: Nanos::MAX, ..burner(percent, 0) }
}

pub fn rules(policy: Policy) -> Rules {
    Rules { policy, most_slices: 20 }
}

pub struct Card {
    pub arbiter: Arbiter,
    pub tenants: Vec<Tenant>,
    pub decision: Decision,
    pub now: Nanos,
    pub steps: u64,
    pub overlap: Nanos,
}

impl Card {
    pub fn new(tenants: Vec<Tenant>) -> Self {
        Self::under(Policy::Hybrid, tenants)
    }

    pub fn under(policy: Policy, tenants: Vec<Tenant>) -> Self {
        let mut arbiter = Arbiter::new(rules(policy));
        tenants.iter().for_each(|tenant| arbiter.join(tenant.terms));
        Self { arbiter, tenants, decision: Decision::default(), now: 0, steps: 0, overlap: 0 }
    }

    /// Each tenant's percentage of the next `span`. The arbiter steps only when it asked to, or on news.
    pub fn run(&mut self, span: Nanos) -> Vec<f64> {
        self.tenants.iter_mut().for_each(|tenant| tenant.done = 0);
        for _ in 0..span / TICK {
            let mut news = false;
            for (seat, tenant) in self.tenants.iter_mut().enumerate() {
                let ready = tenant.in_flight == 0 && self.now >= tenant.ready_at;
                if ready && self.decision.is_open(seat) {
                    tenant.in_flight = tenant.kernel;
                    tenant.longest_wait = tenant.longest_wait.max(self.now - tenant.ready_at);
                }
                let state = (tenant.in_flight > 0, ready && tenant.in_flight == 0);
                news |= state != (tenant.seen.busy, tenant.seen.waiting);
                (tenant.seen.busy, tenant.seen.waiting) = state;
            }
            if news || self.decision.next_step.is_some_and(|at| at <= self.now) {
                let observed: Vec<_> = self.tenants.iter().map(|tenant| tenant.seen).collect();
                self.decision = self.arbiter.step(self.now, &observed);
                self.tenants.iter_mut().for_each(|tenant| tenant.seen.spent = 0);
                self.steps += 1;
            }
            self.now += TICK;
            let busy = self.tenants.iter().filter(|tenant| tenant.in_flight > 0).count() as Nanos;
            self.overlap += if busy > 1 { TICK } else { 0 };
            for tenant in self.tenants.iter_mut().filter(|tenant| tenant.in_flight > 0) {
                tenant.seen.spent += TICK;
                tenant.done += TICK / busy;
                tenant.in_flight = tenant.in_flight.saturating_sub(TICK / busy);
                tenant.ready_at = self.now + tenant.pause;
            }
        }
        self.tenants.iter().map(|tenant| tenant.done as f64 * 100.0 / span as f64).collect()
    }
}

#[track_caller]
pub fn assert_near(got: &[f64], asked: &[f64], points: f64) {
    assert!(got.iter().zip(asked).all(|(got, asked)| (got - asked).abs() <= points), "{got:?} for {asked:?}");
}

/// Up to 20 shares that sum to 100 or less, each with a kernel of 0.1 to 30 ms.
pub fn booked_burners() -> impl Strategy<Value = Vec<Tenant>> {
    prop::collection::vec((prop_oneof![1..=10u32, 1..=100u32], 1..=300u64), 1..=20).prop_map(|asks| {
        let mut free = 100;
        let grant = |(percent, ticks): (u32, u64)| {
            let percent = percent.min(free);
            free -= percent;
            (percent > 0).then(|| burner(Some(percent), ticks * TICK))
        };
        asks.into_iter().filter_map(grant).collect()
    })
}
