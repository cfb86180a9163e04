use crate::model::*;
use gpuslice_timeshare::{Arbiter, Lead, Nanos, Observed, Policy, Terms};
use proptest::{prelude::*, test_runner::RngSeed};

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
        policy in prop::sample::select(&Policy::ALL[1..]),
        percents in prop::collection::vec(prop::option::of(1..=5u32), 1..=20),
        steps in prop::collection::vec((0..SECOND, any::<u64>(), prop_oneof![0..SECOND, any::<u64>()], 0..100usize), 0..200),
    ) {
        let mut arbiter = Arbiter::new(rules(policy));
        percents.iter().for_each(|&percent| arbiter.join(Terms { percent, high_priority: percent == Some(1) }));
        let (mut now, mut seats) = (0, percents.len());
        for (elapsed, flags, spent, leaver) in steps {
            if leaver < seats {
                arbiter.leave(leaver);
                seats -= 1;
            }
            now += elapsed;
            let flag = |bit: usize| flags >> bit & 1 == 1;
            let lead = |seat: usize| [Lead::None, Lead::Waits, Lead::HoldsUntil(now + elapsed % 9 * MILLIS)][(leaver + seat) % 3];
            let observe = |seat| Observed { busy: flag(seat), waiting: flag(20 + seat), attached: flag(40 + seat), spent, lead: lead(seat), coupled: flag(63) };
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

#[test]
fn kernels_of_seconds_are_exact_on_average() {
    let mut card = Card::new(vec![burner(Some(20), 2 * SECOND), burner(Some(40), MILLIS)]);
    assert_near(&card.run(100 * SECOND), &[20.0, 40.0], 2.0);
}

#[test]
fn a_kernel_that_runs_on_is_known_and_its_debt_has_an_end() {
    let mut card = Card::new(vec![burner(Some(50), 200 * SECOND)]);
    card.run(10 * SECOND);
    assert!(card.arbiter.overrun(0, card.now) > 9 * SECOND);
    card.tenants[0].kernel = MILLIS;
    card.run(222 * SECOND);
    assert!(card.arbiter.overrun(0, card.now) < SECOND);
    assert_near(&card.run(SECOND), &[50.0], 3.0);
}
