//! A slice is charged what the card did for it.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS};
use gpuslice_timeshare::Policy;
use gpuslice_timeshare::launcher::Shape;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn use_is_shown_as_it_is() {
    on_every_card(|card| {
        for program in [small_model(), medium_model(), eager(), token(), trainer(), long()] {
            let mut simulation = Simulation::new(card, &[tenant(0, program)]);
            let got = simulation.settled();
            // Slow events, and those that the host dates, add some microseconds to each short kernel.
            assert_within(
                &[simulation.shown(0)],
                &got,
                -2.0..=if card.is_usual() { 2.0 } else { 3.5f64.max(got[0] * 0.3) },
            );
        }
    });
}

#[test]
fn the_charge_is_right_on_average_when_a_kernels_time_depends_on_its_data() {
    on_every_card(|card| {
        // A few samples carry the mean, and fewest where the launching thread has to await them.
        let points = match card.hardware_queues {
            _ if card.is_usual() => 4.0,
            1 => 11.0,
            _ => 6.0,
        };
        for neighbour in [idle(), small_model(), long()] {
            for program in [data_dependent(500 * MICROS), data_dependent(10 * MILLIS)] {
                let mut simulation =
                    Simulation::new(card, &[tenant(20, program), tenant(30, neighbour.clone())]);
                simulation.run(2 * SECOND);
                card.assert_near(&simulation.run(20 * SECOND), &[20.0], points);
            }
        }
    });
}

#[test]
fn a_process_that_ends_after_its_first_kernel_has_paid_for_it() {
    on_every_card(|card| {
        let once = repeating([kernels(1, 60 * MILLIS), vec![SYNC, Step::Host(100 * SECOND)]]);
        let mut simulation =
            Simulation::new(card.with_even_kernels(), &[tenant(25, after(95 * MILLIS, once))]);
        simulation.run(161 * MILLIS);
        let charged = simulation.folder(0).usage.slices[0].charged.load(Relaxed);
        assert!((57 * MILLIS..61 * MILLIS).contains(&charged), "{charged}");
    });
}

#[test]
fn a_first_kernel_that_overtakes_another_is_not_taken_for_short() {
    on_every_card(|card| {
        let time = 20 * MILLIS;
        let program: Program = Rc::new(move |round, _| match round {
            0 => vec![Step::RacingLaunches(time), SYNC, Step::Synchronise(1)],
            _ => kernels(1, time),
        });
        let mut simulation =
            Simulation::under(Policy::Fixed, card.with_even_kernels(), &[tenant(10, program)]);
        simulation.run(500 * MILLIS);
        assert!(simulation.rounds(0) <= 6, "{}", simulation.rounds(0));
    });
}

#[test]
fn a_kernel_that_turns_slow_with_no_sign_is_paid_for() {
    on_every_card(|card| {
        let turns_slow: Program = Rc::new(|round, _| {
            let time = if round < 10 { 5 * MICROS } else { 2 * MILLIS };
            [vec![launch(0, 1, Command::Work(time)); 2000], vec![SYNC]].concat()
        });
        let mut simulation = Simulation::new(card, &[tenant(20, turns_slow), tenant(50, mid())]);
        card.assert_near(&simulation.run(20 * SECOND), &[20.0, 50.0], 1.5);
    });
}

#[test]
fn beside_a_busy_outsider_a_slice_gets_four_fifths_of_its_due() {
    on_every_card(|card| {
        for (share, program) in [(80, long()), (80, mid()), (30, long()), (30, mid())] {
            let tenants = [tenant(share, program), tenant(0, long()).outside()];
            let due = by_driver(card, &tenants)[0].min(share.into());
            let least = -due / 5.0 - card.switching_error(due);
            assert_within(&Simulation::new(card, &tenants).settled(), &[due], least..=2.0);
        }
    });
}

#[test]
fn an_idle_outsider_earns_a_slice_nothing() {
    on_every_card(|card| {
        let on_and_off = repeating([kernels(20, 20 * MILLIS), vec![SYNC, Step::Host(300 * MILLIS)]]);
        for (share, program) in [(20, long()), (80, long()), (20, tiny()), (20, token()), (40, on_and_off)] {
            let mut simulation =
                Simulation::new(card, &[tenant(share, program), tenant(0, idle()).outside()]);
            simulation.run(2 * SECOND);
            card.assert_near(&simulation.run(10 * SECOND), &[share.into()], 1.5);
        }
    });
}

#[test]
fn sizes_of_one_magnitude_make_one_shape() {
    let shape = |size| Shape::of(7).sized(size);
    assert_eq!(shape(0x7f00_1000_0000), shape(0x7e12_3456_7000));
    assert_eq!(shape(1024), shape(1535));
    let distinct: BTreeSet<_> = [0, 1, 2, 3, 4, 1024, 1536, u64::MAX].map(shape).into();
    assert_eq!(distinct.len(), 8);
    assert_ne!(shape(1).sized(900), shape(900).sized(1));
}

#[test]
fn a_programs_own_events_time_its_kernels_and_not_its_waits() {
    on_every_card(|card| {
        let card = card.with_even_kernels();
        for (time, fill) in
            [(400 * MICROS, Some(60 * MICROS)), (20 * MILLIS, None), (30 * MILLIS, Some(60 * MICROS))]
        {
            for neighbour in [idle(), mid()] {
                let mut simulation =
                    Simulation::new(card, &[tenant(25, tuner(time, fill)), tenant(50, neighbour)]);
                card.assert_near(&simulation.settled(), &[25.0], if time < MILLIS { 5.0 } else { 1.0 });
                let timed = simulation.percentile(0, 90);
                // Our own marks may lie between its events, and on some cards a neighbour's last time slice.
                let beyond = if card.is_usual() { time / 10 } else { time / 4 };
                assert!(
                    (time..time + beyond + 6 * card.behaviour.event).contains(&timed),
                    "{timed} for {time}"
                );
            }
        }
    });
}

#[test]
fn timed_steps_with_a_kernel_that_stalls_are_no_way_round_the_share() {
    on_every_card(|card| {
        let kernel = |micros| launch(0, 1, Command::Work(micros * MICROS));
        let timed = vec![Step::TimedEvent(0)];
        let program = repeating([timed.clone(), vec![kernel(500); 9], vec![kernel(45_000)], timed]);
        let mut simulation = Simulation::new(card, &[tenant(10, program)]);
        simulation.run(10 * SECOND);
        card.assert_near(&simulation.run(30 * SECOND), &[10.0], 2.0);
    });
}

#[test]
fn a_measurement_that_never_ends_is_no_way_round_the_share() {
    on_every_card(|card| {
        let program: Program =
            Rc::new(
                |round, random| if round == 0 { vec![Step::TimedEvent(0)] } else { mid()(round, random) },
            );
        card.assert_near(&Simulation::new(card, &[tenant(25, program)]).settled(), &[25.0], 1.0);
    });
}

#[test]
fn the_wait_for_a_host_copy_is_not_charged() {
    on_every_card(|card| {
        let program = repeating([vec![Step::HostCopy(0, 10 * MILLIS)], kernels(10, MILLIS)]);
        for (share, expected) in [(60, 50.0), (30, 30.0)] {
            card.assert_near(
                &Simulation::new(card, &[tenant(share, program.clone())]).settled(),
                &[expected],
                1.5,
            );
        }
    });
}

#[test]
fn short_kernels_on_several_streams_are_charged_once() {
    on_every_card(|card| {
        for (streams, rounds) in [(8, 250), (8, 1), (100, 1)] {
            let round: Vec<_> = (0..streams).map(|on| kernel_on(on, 10 * MICROS)).collect();
            let program =
                repeating([round.repeat(rounds), (0..streams).rev().map(Step::Synchronise).collect()]);
            // So many streams share hardware queues, so the host dates the marks. Kernels of microseconds that
            // run side by side are then charged more nearly one by one.
            let least = if card.behaviour.side_by_side == 0 { -5.5 } else { -10.0 };
            assert_within(
                &Simulation::new(card, &[tenant(25, program)]).settled(),
                &[25.0],
                least..=if card.behaviour.spread > 1 { 6.5 } else { 4.0 },
            );
        }
    });
}

#[test]
fn a_kernel_on_several_streams_that_turns_slow_is_paid_for() {
    on_every_card(|card| {
        for slow in [30 * MICROS, 500 * MICROS] {
            let program: Program = Rc::new(move |round, _| {
                let time = if round < 10 { 10 * MICROS } else { slow };
                (0..2000)
                    .map(|number| launch(number % 8, 1, Command::Work(time)))
                    .chain([Step::Synchronise(7)])
                    .collect()
            });
            let mut simulation = Simulation::new(card, &[tenant(25, program), tenant(50, mid())]);
            let least = if card.behaviour.side_by_side == 0 { -3.0 } else { -5.0 };
            assert_within(&simulation.run(20 * SECOND), &[25.0, 50.0], least..=2.0);
        }
    });
}

#[test]
fn a_light_program_that_waits_for_each_kernel_pays_when_they_turn_slow() {
    on_every_card(|card| {
        for slow in [MILLIS, 20 * MILLIS] {
            let program: Program = Rc::new(move |round, _| {
                let time = if round < 500 { 5 * MICROS } else { slow };
                vec![launch(0, 1, Command::Work(time)), SYNC, Step::Host(2 * MILLIS)]
            });
            let mut simulation = Simulation::new(card, &[tenant(15, program), tenant(30, small_model())]);
            simulation.run(3 * SECOND);
            // A kernel as long as a time slice is interrupted every time, which the gate does not expect of 1 ms.
            // Where its times vary, its price takes some seconds to follow.
            let points =
                if card.behaviour.time_slice <= MILLIS || card.behaviour.spread > 1 { 5.0 } else { 2.5 };
            card.assert_near(&simulation.run(10 * SECOND), &[15.0], points);
        }
    });
}
