//! Tenants with two cards.

use crate::mixes::{collective, on_both, one_thread_on_both};
use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS};

/// A rank spins while it waits for its peer, and longer where their kernels' times differ or are known late.
fn points(card: FamilyCard) -> f64 {
    if card.behaviour.spread > 1 || card.hardware_queues == 1 { 9.0 } else { 5.0 }
}

#[test]
fn every_card_gives_its_share_to_unrelated_work() {
    on_every_card(|card| {
        let tenants = [
            on_both(30, [mid(), long()]),
            tenant(70, mid()),
            tenant(30, mid()).on(1),
            tenant(40, long()).on(1),
        ];
        card.assert_near(
            &Simulation::new(card, &tenants).settled(),
            &[30.0, 30.0, 70.0, 30.0, 40.0],
            points(card),
        );
    });
}

#[test]
fn cards_that_give_different_rates_each_give_their_own() {
    on_every_card(|card| {
        let tenants = [on_both(0, [mid(), mid()]), tenant(80, mid()), tenant(30, mid()).on(1)];
        card.assert_near(
            &Simulation::new(card, &tenants).settled(),
            &[20.0, 70.0, 80.0, 30.0],
            points(card) - 2.0,
        );
    });
}

#[test]
fn ranks_that_wait_for_each_other_run_at_their_share() {
    on_every_card(|card| {
        for (work, late) in [(MILLIS, 0), (MILLIS, 250 * MILLIS), (8 * MILLIS, 0), (400 * MICROS, 0)] {
            let tenants = [
                collective(40, work, late),
                tenant(60, mid()),
                tenant(20, mid()).on(1),
                tenant(40, burner(2 * MILLIS)).on(1),
            ];
            let mut simulation = Simulation::new(card, &tenants);
            simulation.run(2 * SECOND);
            card.assert_near(&simulation.run(4 * SECOND), &[40.0, 40.0, 60.0, 20.0, 40.0], points(card));
        }
    });
}

#[test]
fn ranks_recover_from_a_long_wait() {
    on_every_card(|card| {
        // One rank comes a second late to the 31st of these steps, which take 400 ms each.
        let mut simulation = Simulation::new(card, &[collective(25, 100 * MILLIS, SECOND)]);
        simulation.run(35 * SECOND);
        card.assert_near(&simulation.run(10 * SECOND), &[25.0, 25.0], points(card));
    });
}

#[test]
fn one_thread_that_feeds_two_cards_gets_nine_tenths_of_its_share() {
    on_every_card(|card| {
        let tenants = [one_thread_on_both(30), tenant(70, mid()), tenant(70, mid()).on(1)];
        let mut simulation = Simulation::new(card, &tenants);
        simulation.run(2 * SECOND);
        assert_within(&simulation.run(10 * SECOND), &[30.0, 30.0, 69.0, 69.0], -3.0..=2.0);
    });
}

#[test]
fn two_collectives_take_turns() {
    on_every_card(|card| {
        card.assert_near(
            &Simulation::new(card, &[collective(40, MILLIS, 0), collective(40, MILLIS, 0)]).settled(),
            &[40.0; 4],
            points(card),
        );
    });
}
