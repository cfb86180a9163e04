//! Each slice gets what it needs or its share, whichever is less, and the card does not idle for it.

use crate::mixes;
use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS};
use gpuslice_timeshare::Policy;
use proptest::{prelude::*, test_runner::RngSeed};

#[test]
fn a_program_that_needs_less_than_its_share_runs_at_full_speed() {
    on_every_card(|card| {
        for (share, program) in [
            (25, small_model()),
            (25, medium_model()),
            (50, eager()),
            (90, trainer()),
            (0, step()),
            (0, long()),
        ] {
            let tenants = [tenant(share, program)];
            card.assert_reaches(&Simulation::new(card, &tenants).settled(), &by_driver(card, &tenants), 97.0);
        }
    });
}

#[test]
fn a_program_that_needs_more_gets_its_share() {
    on_every_card(|card| {
        let heavy = [long(), mid(), tiny(), mixed(), step()].map(|program| (25, program));
        for (share, program) in
            [(90, step()), (5, medium_model()), (10, eager()), (30, trainer())].into_iter().chain(heavy)
        {
            card.assert_near(
                &Simulation::new(card, &[tenant(share, program)]).settled(),
                &[share.into()],
                0.7,
            );
        }
    });
}

#[test]
fn partly_idle_programs_together_do_what_the_driver_lets_them() {
    on_every_card(|card| {
        let mixes = [
            (25, small_model(), 4, 97.0),
            (0, small_model(), 4, 97.0),
            (25, eager(), 4, 92.0),
            (33, uneven_token(), 3, 95.0),
            (50, trainer(), 2, 99.0),
        ];

        for (share, program, count, percent) in mixes {
            let tenants = vec![tenant(share, program); count];
            card.assert_reaches(
                &Simulation::new(card, &tenants).settled(),
                &by_driver(card, &tenants),
                percent,
            );
        }
    });
}

#[test]
fn a_light_program_runs_beside_a_heavy_one_and_neither_pays_for_the_other() {
    on_every_card(|card| {
        for (light, heavy) in [(medium_model(), long()), (small_model(), mid()), (uneven_token(), mid())] {
            let tenants = [tenant(50, light), tenant(50, heavy)];
            let got = Simulation::new(card, &tenants).settled();
            card.assert_reaches(&got[..1], &by_driver(card, &tenants)[..1], 97.0);
            card.assert_near(
                &got[1..],
                &[50.0],
                if card.is_usual() { 2.0 } else { 4.0 + card.switching_error(50.0) },
            );
        }
    });
}

#[test]
fn a_light_program_pays_for_its_switches_when_a_neighbour_goes_short() {
    on_every_card(|card| {
        let got =
            Simulation::new(card.with_even_kernels(), &[tenant(82, long()), tenant(18, medium_model())])
                .settled();
        card.assert_near(&got, &[82.0], 2.0 + card.switching_error(82.0));
        assert!((5.0..15.0).contains(&got[1]), "{got:?}");
    });
}

#[test]
fn heavy_programs_fill_the_card_in_their_ratio() {
    on_every_card(|card| {
        let mixes = [
            vec![(70, step()), (30, long())],
            vec![(70, long()), (30, mid())],
            vec![(10, long()), (30, mid()), (60, burner(10 * MILLIS))],
        ];

        for mix in mixes {
            let asked: Vec<f64> = mix.iter().map(|(share, _)| f64::from(*share)).collect();
            let tenants: Vec<_> = mix.into_iter().map(|(share, program)| tenant(share, program)).collect();
            card.assert_near(&Simulation::new(card, &tenants).settled(), &asked, 2.0);
        }
        // Its queue is too short to hide a hand-over.
        card.assert_near(
            &Simulation::new(card, &[tenant(30, long()), tenant(70, tiny())]).settled(),
            &[30.0, 70.0],
            3.0,
        );
    });
}

#[test]
fn the_standard_mixes_hold() {
    on_every_card(|card| {
        for mix in mixes::standard() {
            let miss = (mix.miss)(card);
            // A card that loses more to its switches has less than two uneven trainers have booked.
            let is_overbooked = mix.name == mixes::UNEVEN_TRAINERS && card.switching_loss() > 0.2;
            let least = if mix.name == mixes::BUSY_OUTSIDER || is_overbooked { -6.0 } else { -3.0 };
            assert!(miss.iter().all(|miss| (least..=2.0).contains(miss)), "{}: {miss:.1?}", mix.name);
        }
    });
}

#[test]
fn twenty_fill_the_card() {
    on_every_card(|card| {
        let mut simulation = Simulation::new(card, &vec![tenant(5, mid()); 20]);
        simulation.run(SECOND);
        let got = simulation.run(8 * SECOND);
        card.assert_near(&got, &[5.0; 20], 0.7);
        card.assert_near(&[got.iter().sum()], &[100.0], if card.hardware_queues > 1 { 3.0 } else { 5.0 });
    });
}

#[test]
fn under_fixed_every_second_is_near_the_share_even_after_a_long_rest() {
    on_every_card(|card| {
        for share in [1, 10, 50, 75, 99] {
            let mut simulation =
                Simulation::under(Policy::Fixed, card, &[tenant(share, after(3 * SECOND, mid()))]);
            simulation.run(3 * SECOND);
            card.assert_near(&simulation.run(SECOND), &[share.into()], 5.0);
            (0..3).for_each(|_| card.assert_near(&simulation.run(SECOND), &[share.into()], 3.0));
        }
    });
}

#[test]
fn a_newcomer_has_its_share_within_100_ms_beside_a_slice_that_had_the_whole_card() {
    on_every_card(|card| {
        for (first, delay) in
            [long(), mid()].into_iter().flat_map(|first| [0, 7, 13].map(|delay| (first.clone(), delay)))
        {
            let mut simulation = Simulation::new(card, &[tenant(0, first)]);
            card.assert_near(&simulation.run(SECOND + delay * MILLIS), &[100.0], 1.5);
            simulation.add(tenant(80, mid()));
            simulation.run(100 * MILLIS);
            card.assert_near(&simulation.run(500 * MILLIS), &[20.0, 80.0], 8.5);
            card.assert_near(&simulation.run(2 * SECOND), &[20.0, 80.0], 2.0);
        }
    });
}

#[test]
fn nobody_starves_on_a_fully_booked_card() {
    on_every_card(|card| {
        card.assert_near(
            &Simulation::new(card, &[tenant(100, mid()), tenant(0, mid())]).settled(),
            &[98.5, 1.0],
            0.9,
        );
    });
}

#[test]
fn the_number_of_threads_streams_and_processes_does_not_matter() {
    on_every_card(|card| {
        let one_each = repeating([kernels(1, 20 * MILLIS), vec![SYNC]]);
        let threads =
            |count| Tenant { processes: vec![(0, vec![one_each.clone(); count])], ..tenant(25, mid()) };
        let streams = |time| {
            tenant(
                25,
                repeating([(0..1000).map(|on| kernel_on(on, time)).collect(), vec![Step::Synchronise(999)]]),
            )
        };
        for many in [threads(100), threads(1000), streams(20 * MILLIS), streams(200 * MICROS)] {
            let mut simulation = Simulation::new(card, &[tenant(75, mid()), many]);
            if card.behaviour.side_by_side != 0 {
                // A turn then holds little time, and much of it is lost in the hand-over.
                simulation.run(SECOND);
                let got = simulation.run(4 * SECOND);
                assert!((71.5..77.0).contains(&got[0]) && (3.0..28.0).contains(&got[1]), "{got:?}");
                continue;
            }
            card.assert_near(&simulation.run(SECOND), &[75.0, 25.0], 8.0);
            card.assert_near(&simulation.run(4 * SECOND), &[75.0, 25.0], 2.0);
        }
        let processes = Tenant { processes: vec![(0, vec![mid()]); 3], ..tenant(25, mid()) };
        let got = Simulation::new(card, &[tenant(75, mid()), processes]).settled();
        card.assert_near(&[got[0], got[1..].iter().sum()], &[75.0, 23.5], 2.0 + card.switching_error(25.0));
    });
}

#[test]
fn kernels_of_seconds_are_exact_on_average() {
    on_every_card(|card| {
        let mut simulation =
            Simulation::new(card, &[tenant(20, burner(2 * SECOND)), tenant(40, burner(MILLIS))]);
        simulation.run(50 * SECOND);
        card.assert_near(
            &simulation.run(100 * SECOND),
            &[20.0, 40.0],
            if card.is_usual() { 2.0 } else { 5.0 },
        );
    });
}

#[test]
fn an_idle_card_costs_the_daemon_only_its_heartbeat() {
    on_every_card(|card| {
        let mut simulation = Simulation::new(
            card,
            &[tenant(50, repeating([kernels(100, MILLIS), vec![SYNC, Step::Host(100 * SECOND)]]))],
        );
        simulation.run(2 * SECOND);
        let steps = simulation.daemon_steps;
        simulation.run(SECOND);
        assert!((9..=13).contains(&(simulation.daemon_steps - steps)), "{}", simulation.daemon_steps - steps);
    });
}

/// Up to 20 shares that sum to 95 or less, each with a kernel of 0.1 to 30 ms.
pub fn booked_burners() -> impl Strategy<Value = Vec<(u32, u64)>> {
    prop::collection::vec((prop_oneof![1..=10u32, 1..=95u32], 1..=300u64), 1..=20).prop_map(|asks| {
        let mut free = 95;
        let grant = |(percent, tenths): (u32, u64)| {
            let percent = percent.min(free);
            free -= percent;
            (percent > 0).then_some((percent, tenths * 100 * MICROS))
        };
        asks.into_iter().filter_map(grant).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, failure_persistence: None, max_shrink_iters: 8, ..Default::default() })]

    #[test]
    fn each_gets_its_share_whatever_the_kernels(asks in booked_burners(), card in prop::sample::select(family())) {
        let tenants: Vec<_> = asks.iter().map(|&(share, time)| tenant(share, burner(time))).collect();
        let mut simulation = Simulation::new(card, &tenants);
        simulation.run(4 * SECOND);
        card.assert_near(&simulation.run(10 * SECOND), &asks.iter().map(|(share, _)| f64::from(*share)).collect::<Vec<_>>(), 1.0);
    }

    #[test]
    fn slices_without_a_share_divide_the_rest(share in 1..=90u32, tenths in prop::collection::vec(1..=300u64, 1..5), card in prop::sample::select(family())) {
        let mut tenants = vec![tenant(share, mid()), tenant(0, idle())];
        tenants.extend(tenths.iter().map(|tenths| tenant(0, burner(tenths * 100 * MICROS))));
        let mut expected = vec![f64::from(share), 0.0];
        expected.resize(tenants.len(), f64::from(100 - share) / tenths.len() as f64);
        let mut simulation = Simulation::new(card, &tenants);
        simulation.run(4 * SECOND);
        card.assert_near(&simulation.run(6 * SECOND), &expected, 1.5);
    }
}
