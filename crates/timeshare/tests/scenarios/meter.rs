//! A slice is charged what the card did for it.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS, Nanos};
use std::rc::Rc;

/// One kernel in ten takes `long` instead of 5 us, and nothing in the launch shows which.
fn data_dependent(long: Nanos, host: Nanos) -> Program {
    Rc::new(move |_, random| {
        let mut launch = |_| {
            [
                launch(0, 1, Command::Work(if random.below(10) == 0 { long } else { 5 * MICROS })),
                Step::Host(host),
            ]
        };
        (0..100).flat_map(&mut launch).chain([SYNC]).collect()
    })
}

#[test]
fn use_is_shown_as_it_is() {
    for program in [small_model(), medium_model(), eager(), token(), trainer(), long()] {
        let mut simulation = Simulation::new(SWITCHES[1], &[tenant(0, program)]);
        let got = simulation.settled();
        assert_near(&[simulation.shown(0)], &got, 2.0);
    }
}

#[test]
fn the_charge_is_right_on_average_when_a_kernels_time_depends_on_its_data() {
    for neighbour in [idle(), small_model(), long()] {
        for program in [data_dependent(500 * MICROS, 100 * MICROS), data_dependent(10 * MILLIS, 100 * MICROS)]
        {
            let mut simulation =
                Simulation::new(SWITCHES[1], &[tenant(20, program), tenant(30, neighbour.clone())]);
            simulation.run(2 * SECOND);
            assert_near(&simulation.run(20 * SECOND), &[20.0], 3.0);
        }
    }
}

#[test]
fn a_kernel_that_turns_slow_with_no_sign_is_paid_for() {
    let turns_slow: Program = Rc::new(|round, _| {
        let time = if round < 10 { 5 * MICROS } else { 2 * MILLIS };
        [vec![launch(0, 1, Command::Work(time)); 2000], vec![SYNC]].concat()
    });
    let mut simulation = Simulation::new(SWITCHES[1], &[tenant(20, turns_slow), tenant(50, mid())]);
    assert_near(&simulation.run(20 * SECOND), &[20.0, 50.0], 1.5);
}

#[test]
fn beside_a_program_outside_gpuslice_the_use_that_is_shown_is_true() {
    for switch in SWITCHES {
        for (share, program, expected) in
            [(80, long(), 44.7), (80, mid(), 44.7), (30, long(), 30.0), (30, mid(), 30.0)]
        {
            let mut simulation =
                Simulation::new(switch, &[tenant(share, program), tenant(0, long()).outside()]);
            let got = simulation.settled();
            assert_near(&got, &[expected], 2.0);
            assert_near(&[simulation.shown(0)], &got[..1], 4.0);
        }
    }
}

#[test]
fn a_probe_that_waits_behind_the_tenants_own_work_earns_it_nothing() {
    for program in [long(), mid(), tiny(), token()] {
        let mut simulation =
            Simulation::new(SWITCHES[1], &[tenant(20, program), tenant(0, idle()).outside()]);
        simulation.driver.borrow_mut().has_one_queue = true;
        assert_near(&simulation.settled(), &[20.0], 1.0);
    }
}

#[test]
fn a_card_that_is_slow_to_answer_probes_does_not_undo_the_limit() {
    // A slice is then excused no more than its neighbours could have taken.
    for program in [long(), mid()] {
        for (neighbour, most) in [
            (tenant(10, idle()), 26.0),
            (tenant(10, small_model()), 31.0),
            (tenant(0, idle()).outside(), 60.0),
        ] {
            let mut simulation = Simulation::new(SWITCHES[1], &[tenant(20, program.clone()), neighbour]);
            simulation.driver.borrow_mut().probe_delay = 200 * MICROS;
            let got = simulation.settled();
            assert!((18.0..most).contains(&got[0]), "{got:?}");
        }
    }
}

#[test]
fn the_wait_for_a_host_copy_is_not_charged() {
    let program = repeating([vec![Step::HostCopy(0, 10 * MILLIS)], kernels(10, MILLIS)]);
    for (share, expected) in [(60, 50.0), (30, 30.0)] {
        assert_near(
            &Simulation::new(SWITCHES[1], &[tenant(share, program.clone())]).settled(),
            &[expected],
            1.5,
        );
    }
}

#[test]
fn short_kernels_on_several_streams_are_charged_once() {
    for (streams, rounds) in [(8, 250), (8, 1), (100, 1)] {
        let round: Vec<_> = (0..streams).map(|on| kernel_on(on, 10 * MICROS)).collect();
        let program = repeating([round.repeat(rounds), (0..streams).rev().map(Step::Synchronise).collect()]);
        assert_near(&Simulation::new(SWITCHES[1], &[tenant(25, program)]).settled(), &[25.0], 2.0);
    }
}

#[test]
fn a_kernel_on_several_streams_that_turns_slow_is_paid_for() {
    for slow in [30 * MICROS, 500 * MICROS] {
        let program: Program = Rc::new(move |round, _| {
            let time = if round < 10 { 10 * MICROS } else { slow };
            (0..2000)
                .map(|number| launch(number % 8, 1, Command::Work(time)))
                .chain([Step::Synchronise(7)])
                .collect()
        });
        let mut simulation = Simulation::new(SWITCHES[1], &[tenant(25, program), tenant(50, mid())]);
        assert_near(&simulation.run(20 * SECOND), &[24.0, 50.0], 2.0);
    }
}

#[test]
fn a_light_program_that_waits_for_each_kernel_pays_when_they_turn_slow() {
    for slow in [MILLIS, 20 * MILLIS] {
        let program: Program = Rc::new(move |round, _| {
            let time = if round < 500 { 5 * MICROS } else { slow };
            vec![launch(0, 1, Command::Work(time)), SYNC, Step::Host(2 * MILLIS)]
        });
        let mut simulation = Simulation::new(SWITCHES[1], &[tenant(15, program), tenant(30, small_model())]);
        simulation.run(SECOND);
        assert_near(&simulation.run(10 * SECOND), &[15.0], 1.0);
    }
}
