use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS, Nanos};

/// The first tenant's 99th percentile, and what all get.
fn beside_three(switch: Nanos, first: Tenant) -> (Nanos, Vec<f64>) {
    let mut simulation = Simulation::new(switch, &[vec![first], vec![tenant(0, mid()); 3]].concat());
    simulation.run(SECOND);
    simulation.p99(0);
    let got = simulation.run(5 * SECOND);
    (simulation.p99(0), got)
}

#[test]
fn a_high_slice_waits_only_for_a_short_queue_and_the_others_use_the_gaps() {
    for switch in SWITCHES {
        for (share, request, added) in [(20, MILLIS, 1500 * MICROS), (70, 10 * MILLIS, 2 * MILLIS)] {
            let (p99, got) = beside_three(switch, tenant(share, server(request)).high());
            assert!((request..request + added + switch).contains(&p99), "{p99} for {request}");
            assert_near(&[got.iter().sum()], &[100.0], 8.0);
        }
    }
}

#[test]
fn a_greedy_high_slice_gets_only_its_share() {
    for neighbour in [mid(), long()] {
        assert_near(
            &Simulation::new(SWITCHES[1], &[tenant(20, mid()).high(), tenant(80, neighbour)]).settled(),
            &[20.0, 80.0],
            2.0,
        );
    }
}

#[test]
fn an_ordinary_server_waits_for_no_turn() {
    for (request, most) in [(MILLIS, 6 * MILLIS), (10 * MILLIS, 30 * MILLIS)] {
        let (p99, _) = beside_three(SWITCHES[1], tenant(70, server(request)));
        assert!((request..most).contains(&p99), "{p99} for {request}");
    }
}

#[test]
fn a_high_server_does_not_wait_for_a_busy_high_slice() {
    let mut simulation =
        Simulation::new(SWITCHES[1], &[tenant(20, server(MILLIS)).high(), tenant(50, mid()).high()]);
    simulation.run(SECOND);
    simulation.p99(0);
    assert_near(&simulation.run(5 * SECOND)[1..], &[50.0], 1.5);
    assert!((MILLIS..2600 * MICROS).contains(&simulation.p99(0)));
}

#[test]
fn a_high_slice_that_leaves_the_card_idle_does_not_keep_it() {
    let got = Simulation::new(SWITCHES[1], &[tenant(20, small_model()).high(), tenant(60, mid())]).settled();
    assert_near(&got, &[6.0, 60.0], 2.0);
}
