use crate::programs::*;
use crate::shares::booked_burners;
use crate::simulation::*;
use gpuslice_abi::MILLIS;
use gpuslice_timeshare::{Policy, Policy::*, Terms};
use proptest::{prelude::*, test_runner::RngSeed};
use std::sync::atomic::Ordering::Relaxed;

fn under(card: FamilyCard, policy: Policy, shares: &[u32], last: Program) -> Simulation {
    let mut tenants: Vec<_> = shares.iter().map(|&share| tenant(share, mid())).collect();
    tenants.last_mut().unwrap().processes[0].1 = vec![last];
    Simulation::under(policy, card, &tenants)
}

#[test]
fn each_policy_gives_what_xgpus_examples_do() {
    on_every_card(|card| {
        for (policy, expected) in [
            (Fixed, [5.0, 5.0, 10.0]),
            (Average, [5.0; 3]),
            (Preemptive, [33.3; 3]),
            (Weighted, [25.0, 25.0, 50.0]),
            (Hybrid, [5.0, 5.0, 10.0]),
            (Elastic, [25.0, 25.0, 50.0]),
        ] {
            card.assert_near(&under(card, policy, &[5, 5, 10], mid()).settled(), &expected, 1.2);
        }
    });
}

#[test]
fn the_policies_differ_in_who_gets_an_idle_slices_time() {
    on_every_card(|card| {
        for (policy, attached, each) in [
            (Preemptive, true, 33.3),
            (Preemptive, false, 50.0),
            (Weighted, false, 25.0),
            (Elastic, true, 50.0),
            (Native, true, by_driver(card, &[tenant(0, mid()), tenant(0, mid())])[0]),
        ] {
            let mut simulation = under(card, policy, &[5, 5, 10], idle());
            simulation.folder(2).is_attached.set(attached);
            card.assert_near(&simulation.settled(), &[each, each, 0.0], 1.2);
        }
        for (policy, expected) in [(Fixed, 40.0), (Hybrid, 100.0)] {
            let tenants = [tenant(0, mid()), tenant(0, idle()), tenant(20, idle())];
            card.assert_near(&Simulation::under(policy, card, &tenants).settled(), &[expected], 1.0);
        }
    });
}

#[test]
fn only_a_slice_that_has_booked_the_whole_card_goes_unpaced() {
    on_every_card(|card| {
        for (share, is_paced) in [(0, true), (10, true), (100, false)] {
            let mut simulation = under(card, Elastic, &[share], mid());
            card.assert_near(&simulation.settled(), &[100.0], 1.0);
            assert_eq!(simulation.folder(0).limits.is_paced(0), is_paced);
        }
    });
}

#[test]
fn lent_time_is_divided_by_the_shares() {
    on_every_card(|card| {
        card.assert_near(&under(card, Elastic, &[10, 30, 60], idle()).settled(), &[25.0, 75.0, 0.0], 1.5);
    });
}

#[test]
fn a_light_slice_borrows_and_lends() {
    on_every_card(|card| {
        let tenants = [tenant(5, uneven_token()), tenant(95, small_model())];
        card.assert_reaches(
            &Simulation::under(Elastic, card, &tenants).settled(),
            &by_driver(card, &tenants),
            97.0,
        );
    });
}

#[test]
fn a_lender_has_its_share_back_within_50_ms() {
    on_every_card(|card| {
        for rest in [1000, 1013, 1027] {
            let mut simulation = under(card, Elastic, &[5, 5, 10], after(rest * MILLIS, mid()));
            simulation.run(rest * MILLIS);
            let mut millis_got = 0.0;
            for millis in (10..=1000).step_by(10) {
                millis_got += simulation.run(10 * MILLIS)[2] / 10.0;
                assert!(
                    (millis_got * 2.0 - f64::from(millis)).abs() <= 90.0
                        && millis_got * 2.0 >= f64::from(millis - 50),
                    "{millis_got} of {millis} ms"
                );
            }
        }
    });
}

#[test]
fn names_and_numbers_are_read_as_people_type_them() {
    for (number, policy) in Policy::ALL.into_iter().enumerate() {
        for text in [number.to_string(), policy.to_string(), format!(" {policy:?}\r\n")] {
            assert_eq!(text.parse(), Ok(policy));
        }
    }
    assert!(["8", "", "-1", "fair"].iter().all(|text| text.parse::<Policy>().is_err()));
}

#[test]
fn a_resized_slice_has_its_new_share_in_the_next_second() {
    on_every_card(|card| {
        let mut simulation = under(card, Hybrid, &[80, 20], mid());
        for percent in [10, 70, 1] {
            simulation.run(SECOND);
            simulation.set_terms(0, Terms { percent: Some(percent), ..Terms::default() });
            card.assert_near(&simulation.run(SECOND), &[percent.into(), 20.0], 4.0);
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 12, failure_persistence: None, max_shrink_iters: 8, ..Default::default() })]

    #[test]
    fn nobody_starves_while_the_policy_changes(
        asks in booked_burners(),
        card in prop::sample::select(family()),
        policies in prop::collection::vec(prop::sample::select(&Policy::ALL[1..]), 3),
    ) {
        let mut tenants: Vec<_> = asks.iter().take(19).map(|&(share, time)| tenant(share, burner(time / 4))).collect();
        tenants[0].terms.high_priority = true;
        tenants.push(tenant(0, mid()));
        let mut simulation = Simulation::new(card, &tenants);
        for policy in policies {
            simulation.set_policy(policy);
            let got = simulation.run(4 * SECOND);
            prop_assert!(got.iter().all(|&got| got > 0.3), "{policy}: {got:?}");
        }
    }

    #[test]
    fn garbage_in_one_tenants_file_leaves_the_others_their_shares(words in prop::collection::vec(any::<u64>(), 200), card in prop::sample::select(family())) {
        let mut simulation = under(card, Hybrid, &[30, 20, 10], idle());
        for pair in words.chunks(2) {
            let (usage, now) = (&simulation.folder(2).usage, simulation.now());
            let (slice, own) = (&usage.slices[0], &usage.slots[0].slices[0]);
            let fields = [&slice.charged, &slice.ends_at, &slice.stalled_since, &slice.arrivals, &usage.coupled_at, &own.busy_at, &own.waiting_at];
            let value = [pair[1], u64::MAX, now, now + pair[1] % SECOND][pair[0] as usize / 7 % 4];
            fields[pair[0] as usize % 7].store(value, Relaxed);
            simulation.run(10 * MILLIS);
        }
        simulation.remove(2);
        simulation.run(2 * SECOND);
        card.assert_near(&simulation.run(4 * SECOND), &[30.0, 20.0], 1.0);
    }
}
