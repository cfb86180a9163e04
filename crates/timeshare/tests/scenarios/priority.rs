use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS, Nanos};

/// What a card other than the usual one may add to a request: a few more switches, and a wait for untimed marks.
fn slack(card: FamilyCard) -> Nanos {
    if card.is_usual() {
        card.behaviour.switch
    } else {
        2 * (card.behaviour.switch + card.behaviour.preemption)
    }
}

/// The first tenant's 99th percentile, and what all get.
fn beside_three(card: FamilyCard, first: Tenant) -> (Nanos, Vec<f64>) {
    let mut simulation =
        Simulation::new(card.with_even_kernels(), &[vec![first], vec![tenant(0, mid()); 3]].concat());
    simulation.run(SECOND);
    simulation.percentile(0, 99);
    let got = simulation.run(5 * SECOND);
    (simulation.percentile(0, 99), got)
}

#[test]
fn a_high_slice_waits_only_for_a_short_queue_and_the_others_use_the_gaps() {
    on_every_card(|card| {
        for (share, request, added) in [(20, MILLIS, 1500 * MICROS), (70, 10 * MILLIS, 2 * MILLIS)] {
            let (p99, got) = beside_three(card, tenant(share, server(request)).high());
            assert!((request..request + added + slack(card)).contains(&p99), "{p99} for {request}");
            card.assert_near(&[got.iter().sum()], &[100.0], 8.0);
        }
    });
}

#[test]
fn a_greedy_high_slice_gets_only_its_share() {
    on_every_card(|card| {
        for neighbour in [mid(), long()] {
            card.assert_near(
                &Simulation::new(card, &[tenant(20, mid()).high(), tenant(80, neighbour)]).settled(),
                &[20.0, 79.0],
                2.0,
            );
        }
    });
}

#[test]
fn an_ordinary_server_waits_for_no_turn() {
    on_every_card(|card| {
        for (request, most) in [(MILLIS, 6 * MILLIS), (10 * MILLIS, 30 * MILLIS)] {
            let (p99, _) = beside_three(card, tenant(70, server(request)));
            let most = most + 2 * card.behaviour.time_slice.saturating_sub(2048 * MICROS) + 3 * slack(card);
            assert!((request..most).contains(&p99), "{p99} for {request}");
        }
    });
}

#[test]
fn a_high_server_does_not_wait_for_a_busy_high_slice() {
    on_every_card(|card| {
        let mut simulation =
            Simulation::new(card, &[tenant(20, server(MILLIS)).high(), tenant(50, mid()).high()]);
        simulation.run(SECOND);
        simulation.percentile(0, 99);
        card.assert_near(&simulation.run(5 * SECOND)[1..], &[50.0], 1.5);
        assert!((MILLIS..2550 * MICROS + slack(card)).contains(&simulation.percentile(0, 99)));
    });
}

#[test]
fn a_high_slice_that_leaves_the_card_idle_does_not_keep_it() {
    on_every_card(|card| {
        let got = Simulation::new(card, &[tenant(20, small_model()).high(), tenant(60, mid())]).settled();
        card.assert_near(&got, &[6.0, 60.0], 1.5 + card.switching_error(60.0));
    });
}
