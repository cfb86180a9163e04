//! Time that no slice with credit wants goes to those that have saved for it, and to those without a share.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS, Nanos};
use gpuslice_timeshare::Policy;

/// The mean of the tenants' median latencies.
fn latency(policy: Policy, card: FamilyCard, tenants: &[Tenant], span: Nanos) -> f64 {
    let mut simulation = Simulation::under(policy, card, tenants);
    simulation.run(span);
    (0..tenants.len()).map(|thread| simulation.percentile(thread, 50) as f64).sum::<f64>()
        / tenants.len() as f64
}

fn outside(tenants: &[Tenant]) -> Vec<Tenant> {
    tenants.iter().cloned().map(Tenant::outside).collect()
}

#[test]
fn a_request_is_as_fast_as_on_the_bare_card() {
    on_every_card(|card| {
        for (work, count, span, most) in [(50, 1, 5, 1.05), (200, 1, 12, 1.05), (50, 4, 60, 1.1)] {
            let tenants = vec![tenant(25, requests(work * MILLIS)); count];
            let bare = latency(Policy::Hybrid, card, &outside(&tenants), span * SECOND);
            let ours = latency(Policy::Hybrid, card, &tenants, span * SECOND);
            assert!(ours < most * bare, "{count} of {work} ms: {ours} against {bare}");
        }
    });
}

#[test]
fn fixed_and_average_keep_a_strict_pace() {
    on_every_card(|card| {
        for policy in [Policy::Fixed, Policy::Average] {
            let ours = latency(policy, card, &[tenant(25, requests(50 * MILLIS))], 5 * SECOND);
            assert!(ours > 2.0 * (50 * MILLIS) as f64, "{policy}: {ours}");
        }
    });
}

#[test]
fn a_burst_lasts_a_second_however_long_the_rest_and_whatever_is_left_for_it() {
    on_every_card(|card| {
        for (neighbour, most) in [(idle(), 100.0), (mid(), 40.0)] {
            let mut simulation =
                Simulation::new(card, &[tenant(25, after(20 * SECOND, mid())), tenant(60, neighbour)]);
            simulation.run(20 * SECOND);
            card.assert_near(&simulation.run(SECOND * 9 / 10), &[most], 4.0);
            simulation.run(SECOND * 3 / 10);
            card.assert_near(&simulation.run(2 * SECOND), &[25.0], 1.5);
        }
    });
}

#[test]
fn a_newcomer_is_not_paid_for_the_time_before_it_came() {
    on_every_card(|card| {
        for is_card_empty in [true, false] {
            let mut simulation = Simulation::new(card, &[tenant(5, idle())]);
            simulation.run(SECOND);
            if is_card_empty {
                simulation.remove(0);
            }
            simulation.run(20 * SECOND + 450 * MILLIS);
            simulation.add(tenant(25, mid()));
            assert_within(&simulation.run(2 * SECOND)[1..], &[25.0], -2.0..=2.0);
        }
    });
}

#[test]
fn bursts_do_not_raise_a_share_in_the_long_run() {
    on_every_card(|card| {
        for (work, rest) in [(100, 100), (800, 1500), (3000, 1000)] {
            let program = repeating([kernels(work, MILLIS), vec![SYNC, Step::Host(rest * MILLIS)]]);
            let got = Simulation::new(card, &[tenant(25, program)]).run(40 * SECOND);
            assert_within(&got, &[25.0], -2.0..=0.5);
        }
    });
}

#[test]
fn a_steady_slice_keeps_its_share_in_each_second_beside_a_bursting_one() {
    on_every_card(|card| {
        for work in [50, 200, 900] {
            let mut simulation =
                Simulation::new(card, &[tenant(70, mid()), tenant(25, requests(work * MILLIS))]);
            simulation.run(SECOND);
            let seconds: Vec<f64> = (0..15).map(|_| simulation.run(SECOND)[0]).collect();
            assert_within(&seconds, &[70.0; 15], -5.0..=5.0);
            assert_within(&[seconds.iter().sum::<f64>() / 15.0], &[70.0], -2.0..=2.0);
        }
    });
}

#[test]
fn a_slice_without_a_share_has_an_idle_booking_until_its_owner_is_back() {
    on_every_card(|card| {
        for (borrower, rest) in [(mid(), 2000), (mid(), 2013), (burner(2 * MILLIS), 2027)] {
            let tenants = [tenant(0, borrower), tenant(100, after(rest * MILLIS, mid()))];
            let mut simulation = Simulation::new(card, &tenants);
            card.assert_near(&simulation.run(rest * MILLIS), &[100.0, 0.0], 1.0);
            simulation.run(50 * MILLIS);
            card.assert_near(
                &simulation.run(50 * MILLIS),
                &[0.0, 100.0],
                if card.is_usual() { 10.0 } else { 13.0 },
            );
            card.assert_near(&simulation.run(2 * SECOND), &[1.0, 98.0], 1.5);
        }
    });
}

#[test]
fn a_borrower_that_is_timing_its_work_makes_way_too() {
    on_every_card(|card| {
        let card = card.with_even_kernels();
        let timed = vec![Step::TimedEvent(0)];
        let borrower = repeating([timed.clone(), kernels(500, 200 * MICROS), timed, vec![SYNC]]);
        for rest in [2000, 2025, 2050, 2075] {
            let mut simulation = Simulation::new(
                card,
                &[tenant(0, borrower.clone()), tenant(100, after(rest * MILLIS, mid()))],
            );
            simulation.run((rest + 55) * MILLIS);
            card.assert_near(&simulation.run(50 * MILLIS), &[0.0, 100.0], 20.0);
        }
    });
}

#[test]
fn a_slice_without_a_share_has_what_a_light_owner_leaves() {
    on_every_card(|card| {
        let tenants = [tenant(0, mid()), tenant(100, server(2 * MILLIS))];
        card.assert_reaches(&Simulation::new(card, &tenants).settled(), &by_driver(card, &tenants), 97.0);
    });
}
