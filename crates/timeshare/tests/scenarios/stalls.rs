//! Work that waits for a later launch, and work that only looks as if it did.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS, Nanos};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

fn spin(code: usize, flag: u64, limit: Nanos) -> Step {
    launch(0, code, Command::Spin { flag: (0, flag), limit })
}

/// Times each candidate behind a kernel that spins until the candidate has been launched.
fn autotuner(launches: usize, time: Nanos) -> Program {
    Rc::new(move |round, _| {
        let candidate = (0..launches)
            .map(|part| launch(0, 100 + 10 * (round as usize / 3) + part % 3, Command::Work(time)));
        let end =
            [Step::TimedEvent(0), Step::SetFromHost(round), SYNC, Step::Host(MILLIS / 4), Step::ReadEvents];
        [spin(1, round, SPIN_LIMIT), Step::TimedEvent(0)].into_iter().chain(candidate).chain(end).collect()
    })
}

#[test]
fn an_autotuners_delay_kernel_does_not_time_out() {
    on_every_card(|card| {
        for (share, neighbour) in [(5, idle()), (25, long()), (90, small_model())] {
            for (launches, time) in [(1, 50 * MICROS), (1, 30 * MILLIS), (12, 200 * MICROS), (3, 10 * MILLIS)]
            {
                let mut simulation = Simulation::new(
                    card,
                    &[tenant(share, autotuner(launches, time)), tenant(10, neighbour.clone())],
                );
                let got = simulation.run(5 * SECOND);
                assert_eq!(simulation.driver.borrow().timeouts, 0, "{launches} of {time} at {share}");
                assert!(
                    simulation.rounds(0) >= 5
                        && got[0] < f64::from(share) + 2.5 + card.switching_error(share.into()),
                    "{} rounds, {got:?}",
                    simulation.rounds(0)
                );
            }
        }
    });
}

#[test]
fn a_kernel_may_wait_for_one_on_another_stream() {
    on_every_card(|card| {
        let pair: Program = Rc::new(|round, _| {
            [
                vec![spin(1, round, Nanos::MAX)],
                kernels(12, 200 * MICROS),
                vec![launch(1, 2, Command::Set((0, round))), SYNC],
            ]
            .concat()
        });
        card.assert_near(
            &Simulation::new(card.with_even_kernels(), &[tenant(30, pair), tenant(60, long())]).settled(),
            &[28.0, 60.0],
            if card.hardware_queues > 1 { 2.5 } else { 7.0 },
        );
    });
}

#[test]
fn no_mark_holds_up_a_stream_that_shares_a_hardware_queue() {
    on_every_card(|card| {
        // Each round, the kernel that the first stream waits for is on another of the 40.
        let program: Program = Rc::new(|round, _| {
            let others = (1..40).map(|on| kernel_on(on, 10 * MICROS));
            let set = launch(1 + round as usize % 39, 2, Command::Set((0, round)));
            [spin(1, round, SPIN_LIMIT)].into_iter().chain(others).chain([set, SYNC]).collect()
        });
        let mut simulation = Simulation::new(card, &[tenant(50, program)]);
        simulation.run(2 * SECOND);
        assert_eq!(simulation.driver.borrow().timeouts, 0);
        assert!(simulation.rounds(0) > 80, "{}", simulation.rounds(0));
    });
}

#[test]
fn a_first_kernel_of_seconds_lets_no_long_queue_build_up() {
    on_every_card(|card| {
        let mut simulation =
            Simulation::new(card.with_even_kernels(), &[tenant(10, repeating([kernels(1, 4 * SECOND)]))]);
        simulation.run(30 * SECOND);
        assert!((2..=8).contains(&simulation.rounds(0)), "{}", simulation.rounds(0));
    });
}

#[test]
fn a_kernel_that_never_ends_is_known_and_holds_up_the_others_only_once() {
    on_every_card(|card| {
        let forever = repeating([vec![spin(1, 0, Nanos::MAX), Step::Host(1000 * SECOND)]]);
        let beside_it =
            Tenant { processes: vec![(0, vec![forever, after(SECOND, mid())])], ..tenant(10, mid()) };
        let mut simulation = Simulation::new(card, &[beside_it, tenant(30, mid())]);
        simulation.run(6 * SECOND);
        card.assert_near(&simulation.run(4 * SECOND), &[0.0, 30.0], 2.0 + card.switching_error(30.0));
        assert!(simulation.folder(0).gauges[0].overrun.load(Relaxed) > 9 * SECOND);
    });
}

#[test]
fn debt_has_an_end() {
    on_every_card(|card| {
        let once: Program = Rc::new(|round, _| {
            if round == 0 { vec![kernel_on(0, 100 * SECOND), SYNC] } else { vec![kernel_on(0, MILLIS), SYNC] }
        });
        let mut simulation = Simulation::new(card.with_even_kernels(), &[tenant(50, once)]);
        simulation.run(110 * SECOND);
        card.assert_near(&simulation.run(15 * SECOND), &[0.0], 0.1);
        simulation.run(6 * SECOND);
        card.assert_near(&simulation.run(2 * SECOND), &[50.0], 3.0);
    });
}

#[test]
fn kernels_of_a_minute_are_held_to_the_share() {
    on_every_card(|card| {
        let program = repeating([vec![kernel_on(0, 60 * SECOND), SYNC]]);
        let mut simulation = Simulation::new(card.with_even_kernels(), &[tenant(50, program)]);
        // The first kernel's debt is written off in part.
        simulation.run(90 * SECOND);
        card.assert_near(&simulation.run(240 * SECOND), &[50.0], 2.0);
    });
}

#[test]
fn no_long_queue_of_untimed_kernels_builds_up_behind_a_wait() {
    on_every_card(|card| {
        for wait in [launch(0, 1, Command::Work(300 * MILLIS)), Step::HostCopy(0, 300 * MILLIS)] {
            let program = repeating([vec![wait], vec![launch(0, 2, Command::Work(100 * MILLIS)); 1000]]);
            let mut simulation = Simulation::new(card, &[tenant(25, program), tenant(75, mid())]);
            card.assert_near(&simulation.run(10 * SECOND), &[25.0, 75.0], 5.0);
        }
    });
}
