use crate::model::*;
use gpuslice_timeshare::{Policy, Policy::*, Terms};
use proptest::{prelude::*, test_runner::RngSeed};

fn burners(percents: &[u32]) -> Vec<Tenant> {
    percents.iter().map(|&percent| burner(Some(percent), MILLIS)).collect()
}

fn shares(policy: Policy, tenants: Vec<Tenant>) -> Vec<f64> {
    Card::under(policy, tenants).run(5 * SECOND)
}

#[test]
fn each_policy_gives_what_xgpus_examples_do() {
    for (policy, expected) in [
        (Fixed, [5.0, 5.0, 10.0]),
        (Average, [5.0; 3]),
        (Preemptive, [33.3; 3]),
        (Weighted, [25.0, 25.0, 50.0]),
        (Hybrid, [5.0, 5.0, 10.0]),
        (Elastic, [25.0, 25.0, 50.0]),
    ] {
        assert_near(&shares(policy, burners(&[5, 5, 10])), &expected, 0.5);
    }
}

#[test]
fn the_policies_differ_in_who_gets_an_idle_slices_time() {
    for (policy, attached, each) in [
        (Preemptive, true, 33.3),
        (Preemptive, false, 50.0),
        (Weighted, false, 25.0),
        (Elastic, true, 50.0),
        (Native, true, 50.0),
    ] {
        let mut tenants = [burners(&[5, 5]), vec![idler(Some(10))]].concat();
        tenants[2].seen.attached = attached;
        assert_near(&shares(policy, tenants), &[each, each, 0.0], 0.6);
    }
    let without_shares = || vec![burner(None, MILLIS), idler(None), idler(Some(20))];
    assert_near(&shares(Fixed, without_shares()), &[40.0], 0.5);
    assert_near(&shares(Hybrid, without_shares()), &[80.0], 0.5);
}

#[test]
fn a_slice_that_has_only_borrowed_the_whole_card_stays_paced() {
    let mut card = Card::under(Elastic, burners(&[10]));
    assert_near(&card.run(SECOND), &[100.0], 0.5);
    assert!(card.arbiter.limits_anyone() && !Card::under(Elastic, burners(&[100])).arbiter.limits_anyone());
}

#[test]
fn lent_time_is_divided_by_the_shares() {
    let tenants = [burners(&[10, 30]), vec![idler(Some(60))]].concat();
    assert_near(&shares(Elastic, tenants), &[25.0, 75.0, 0.0], 0.6);
}

#[test]
fn names_and_numbers_are_read_as_people_type_them() {
    for (number, policy) in Policy::ALL.into_iter().enumerate() {
        for text in [number.to_string(), policy.to_string(), format!(" {policy:?}\r\n")] {
            assert_eq!(text.parse(), Ok(policy));
        }
    }
    assert!(["7", "", "-1", "fair"].iter().all(|text| text.parse::<Policy>().is_err()));
}

#[test]
fn a_resized_slice_has_its_new_share_in_the_next_second() {
    let mut card = Card::new(burners(&[80, 20]));
    for percent in [10, 70, 1] {
        card.run(SECOND);
        card.arbiter.set_terms(0, Terms { percent: Some(percent), high_priority: false });
        assert_near(&card.run(SECOND), &[percent.into(), 20.0], 3.0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 24, ..Default::default() })]

    #[test]
    fn nobody_starves_while_the_policy_changes(
        mut tenants in booked_burners(),
        policies in prop::collection::vec(prop::sample::select(&Policy::ALL[..]), 3),
    ) {
        tenants[0].terms.high_priority = true;
        tenants.truncate(19);
        tenants.push(burner(None, MILLIS));
        let mut card = Card::new(tenants);
        for policy in policies {
            card.arbiter.set_rules(rules(policy));
            card.decision.next_step = Some(0);
            let got = card.run(4 * SECOND);
            prop_assert!(got.iter().all(|&got| got > 0.0), "{policy}: {got:?}");
        }
    }

    #[test]
    fn every_second_is_near_the_share_with_short_kernels(mut tenants in booked_burners(), skip in 0..400u64) {
        tenants.iter_mut().for_each(|tenant| tenant.kernel = tenant.kernel % MILLIS + TICK);
        let asked: Vec<f64> = tenants.iter().filter_map(|tenant| tenant.terms.percent).map(f64::from).collect();
        let mut card = Card::new(tenants);
        card.run(SECOND + skip * MILLIS);
        for _ in 0..4 {
            assert_near(&card.run(SECOND), &asked, 3.0);
        }
    }

    #[test]
    fn a_lender_has_its_share_back_within_50_ms(idle in 1000..1100u64) {
        let mut card = Card::under(Elastic, [burners(&[5, 5]), vec![idler(Some(10))]].concat());
        card.run(idle * MILLIS);
        (card.tenants[2].kernel, card.tenants[2].ready_at) = (MILLIS, card.now);
        let mut millis_got = 0.0;
        for millis in (10..=1000).step_by(10) {
            millis_got += card.run(10 * MILLIS)[2] / 10.0;
            prop_assert!(millis_got * 2.0 >= f64::from(millis - 50), "{millis_got} of {millis} ms");
        }
    }
}
