//! The arbiter against model tenants on a model clock.

use gpuslice_arbiter::{Arbiter, Decision, Nanos, Observed, Policy, Terms};
use proptest::{prelude::*, test_runner::RngSeed};

const TICK: Nanos = 100_000;
const MILLIS: Nanos = 1_000_000;
const SECOND: Nanos = 1000 * MILLIS;

/// Launches one kernel at a time, and pauses after each.
#[derive(Debug, Clone, Default)]
struct Tenant {
    terms: Terms,
    kernel: Nanos,
    pause: Nanos,
    ready_at: Nanos,
    in_flight: Nanos,
    seen: Observed,
    done: Nanos,
    longest_wait: Nanos,
}

fn burner(percent: Option<u32>, kernel: Nanos) -> Tenant {
    Tenant { terms: Terms { percent, high_priority: false }, kernel, ..Default::default() }
}

fn idler(percent: Option<u32>) -> Tenant {
    Tenant { ready_at: Nanos::MAX, ..burner(percent, 0) }
}

struct Card {
    arbiter: Arbiter,
    tenants: Vec<Tenant>,
    decision: Decision,
    now: Nanos,
    steps: u64,
    overlap: Nanos,
}

impl Card {
    fn new(tenants: Vec<Tenant>) -> Self {
        let mut arbiter = Arbiter::new(Policy::Hybrid);
        tenants.iter().for_each(|tenant| arbiter.join(tenant.terms));
        Self { arbiter, tenants, decision: Decision::default(), now: 0, steps: 0, overlap: 0 }
    }

    /// Each tenant's percentage of the next `span`. The arbiter steps only when it asked to, or on news.
    fn run(&mut self, span: Nanos) -> Vec<f64> {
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
fn assert_near(got: &[f64], asked: &[f64], points: f64) {
    assert!(got.iter().zip(asked).all(|(got, asked)| (got - asked).abs() <= points), "{got:?} for {asked:?}");
}

/// Up to 20 shares that sum to 100 or less, each with a kernel of 0.1 to 30 ms.
fn booked_burners() -> impl Strategy<Value = Vec<Tenant>> {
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

fn asked(tenants: &[Tenant]) -> Vec<f64> {
    tenants.iter().filter_map(|tenant| tenant.terms.percent).map(f64::from).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

    #[test]
    fn each_gets_its_share_whatever_the_kernels_and_turns_never_overlap(tenants in booked_burners()) {
        let mut card = Card::new(tenants.clone());
        card.run(SECOND);
        assert_near(&card.run(10 * SECOND), &asked(&tenants), 1.0);
        prop_assert_eq!(card.overlap, 0);
    }

    #[test]
    fn slices_without_a_share_divide_the_rest(percent in 1..=90u32, kernels in prop::collection::vec(1..=300u64, 1..5)) {
        let mut tenants = vec![burner(Some(percent), MILLIS), idler(None)];
        tenants.extend(kernels.iter().map(|ticks| burner(None, ticks * TICK)));
        let mut expected = vec![f64::from(percent), 0.0];
        expected.resize(tenants.len(), f64::from(100 - percent) / kernels.len() as f64);
        assert_near(&Card::new(tenants).run(10 * SECOND), &expected, 1.0);
    }

    #[test]
    fn every_second_is_near_the_share_even_after_a_long_rest(percent in 1..=99u32) {
        let mut card = Card::new(vec![Tenant { ready_at: 3 * SECOND, ..burner(Some(percent), MILLIS) }]);
        card.run(3 * SECOND);
        for _ in 0..3 {
            assert_near(&card.run(SECOND), &[f64::from(percent)], 3.0);
        }
    }

    #[test]
    fn any_reports_and_departures_leave_it_sound(
        percents in prop::collection::vec(prop::option::of(1..=5u32), 1..=20),
        steps in prop::collection::vec((0..SECOND, any::<u64>(), prop_oneof![0..SECOND, any::<u64>()], 0..100usize), 0..200),
    ) {
        let mut arbiter = Arbiter::new(Policy::Hybrid);
        percents.iter().for_each(|&percent| arbiter.join(Terms { percent, high_priority: percent == Some(1) }));
        let (mut now, mut seats) = (0, percents.len());
        for (elapsed, flags, spent, leaver) in steps {
            if leaver < seats {
                arbiter.leave(leaver);
                seats -= 1;
            }
            now += elapsed;
            let observe = |seat| Observed { busy: flags >> seat & 1 == 1, waiting: flags >> (32 + seat) & 1 == 1, spent };
            let observed: Vec<_> = (0..seats).map(observe).collect();
            let decision = arbiter.step(now, &observed);
            prop_assert!(decision.next_step.is_none_or(|at| at > now));
            let running = |&seat: &usize| decision.is_open(seat) && (observed[seat].busy || observed[seat].waiting);
            prop_assert!((0..seats).filter(running).count() <= 1);
        }
    }
}

#[test]
fn nobody_starves_on_a_fully_booked_card() {
    let got = Card::new(vec![burner(Some(100), MILLIS), burner(None, MILLIS)]).run(10 * SECOND);
    assert_near(&got, &[99.0, 1.0], 0.5);
}

#[test]
fn a_tenant_that_pauses_often_is_not_crowded_out_by_long_kernels() {
    let chatty = Tenant { pause: MILLIS / 2, ..burner(Some(50), MILLIS) };
    // Alone it keeps the card two thirds busy, and it has the card half of the time.
    assert_near(&Card::new(vec![chatty, burner(None, 20 * MILLIS)]).run(10 * SECOND), &[33.3, 50.0], 2.0);
}

#[test]
fn a_light_slice_leaves_its_time_to_the_others_without_a_share() {
    let light = Tenant { pause: 20 * MILLIS, ..burner(None, MILLIS) };
    let got = Card::new(vec![light, burner(None, MILLIS)]).run(10 * SECOND);
    assert!(got[0] > 2.0 && got[1] > 93.0, "{got:?}");
}

#[test]
fn a_kernel_that_never_ends_holds_up_the_others_only_once() {
    let mut card = Card::new(vec![burner(Some(30), MILLIS), burner(Some(10), Nanos::MAX)]);
    card.run(4 * SECOND);
    assert_near(&card.run(5 * SECOND)[..1], &[30.0], 2.0);
}

#[test]
fn high_priority_cuts_a_turn_short_but_keeps_to_its_share() {
    let terms = Terms { percent: Some(20), high_priority: true };
    let server = Tenant { terms, pause: 17 * MILLIS, ..burner(None, MILLIS) };
    let mut card = Card::new(vec![server.clone(), burner(Some(80), MILLIS)]);
    card.run(5 * SECOND);
    assert!(card.tenants[0].longest_wait <= 2 * MILLIS, "{}", card.tenants[0].longest_wait);

    let greedy = Tenant { pause: 0, ..server };
    assert_near(&Card::new(vec![greedy, burner(Some(80), MILLIS)]).run(5 * SECOND), &[20.0, 80.0], 1.0);
}

#[test]
fn an_idle_card_needs_no_steps_and_its_gates_stand_open() {
    let mut card = Card::new(vec![burner(Some(50), MILLIS), idler(Some(50))]);
    card.run(SECOND);
    card.tenants[0].pause = 100 * SECOND;
    card.run(SECOND);
    let steps = card.steps;
    card.run(SECOND);
    assert_eq!(card.steps, steps);
    assert!(card.decision.is_open(0) && card.decision.is_open(1));
}
