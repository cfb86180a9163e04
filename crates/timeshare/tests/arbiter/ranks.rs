use crate::model::*;
use gpuslice_timeshare::{Nanos, Terms};

fn server(percent: u32, high_priority: bool, request: Nanos, pause: Nanos) -> Tenant {
    Tenant { terms: Terms { percent: Some(percent), high_priority }, pause, ..burner(None, request) }
}

fn beside_three(first: Tenant, kernel: Nanos) -> Card {
    let mut card = Card::new([vec![first], vec![burner(None, kernel); 3]].concat());
    card.run(SECOND);
    card.tenants[0].longest_wait = 0;
    card
}

#[test]
fn a_high_slice_within_its_share_never_waits_and_the_others_use_the_gaps() {
    for kernel in [TICK, 20 * MILLIS] {
        let mut card = beside_three(server(40, true, MILLIS, 17 * MILLIS), kernel);
        let got = card.run(5 * SECOND);
        assert_eq!(card.tenants[0].longest_wait, 0);
        assert!(got.iter().sum::<f64>() > 98.0, "{got:?}");
    }
}

#[test]
fn a_greedy_high_slice_gets_only_its_share() {
    for kernel in [MILLIS, 20 * MILLIS] {
        let mut card = Card::new(vec![server(20, true, MILLIS, 0), burner(Some(80), kernel)]);
        assert_near(&card.run(5 * SECOND), &[20.0, 80.0], 1.0);
    }
}

#[test]
fn a_light_slice_waits_for_the_drain_but_not_for_a_turn() {
    let mut card = beside_three(server(20, false, MILLIS, 17 * MILLIS), MILLIS);
    card.run(5 * SECOND);
    assert!((1..=MILLIS).contains(&card.tenants[0].longest_wait), "{}", card.tenants[0].longest_wait);
}

#[test]
fn a_light_slice_cuts_in_no_more_often_than_its_share_pays_for() {
    let mut card = beside_three(server(1, false, TICK, 6 * MILLIS), MILLIS);
    card.run(5 * SECOND);
    assert!(card.tenants[0].longest_wait > 10 * MILLIS);
}

/// Seat 0 of both cards is one tenant. Returns the part of its time on the second card during which
/// it held the first too, and the shares on the second.
fn follow(first: Vec<Tenant>, second: Vec<Tenant>) -> (f64, Vec<f64>) {
    let (mut first, mut second) = (Card::new(first), Card::new(second));
    let (mut together, mut ticks) = (0.0, vec![0.0; second.tenants.len()]);
    for _ in 0..10 * SECOND / TICK {
        let leads = first.run(TICK)[0] > 0.0;
        let lead = first.arbiter.lead(0);
        if std::mem::replace(&mut second.tenants[0].seen.lead, lead) != lead {
            second.decision.next_step = Some(0);
        }
        let got = second.run(TICK);
        together += if leads { got[0] } else { 0.0 };
        ticks.iter_mut().zip(got).for_each(|(sum, got)| *sum += got);
    }
    (together / ticks[0], ticks.iter().map(|sum| sum * TICK as f64 / (10 * SECOND) as f64).collect())
}

#[test]
fn a_tenants_turns_on_two_cards_fall_together() {
    let card =
        |others: &[u32]| [30].iter().chain(others).map(|&percent| burner(Some(percent), 2 * TICK)).collect();
    let (together, got) = follow(card(&[70]), card(&[7, 23, 40]));
    assert!(together > 0.9, "{together}");
    assert_near(&got, &[30.0, 7.0, 23.0, 40.0], 1.0);
}

#[test]
fn following_costs_no_share_where_the_cards_give_different_rates() {
    let card = |percent| vec![burner(None, MILLIS), burner(Some(percent), MILLIS)];
    assert_near(&follow(card(90), card(30)).1, &[70.0, 30.0], 1.5);
    assert_near(&follow(card(30), card(90)).1, &[10.0, 90.0], 1.5);
}

#[test]
fn a_coupled_tenant_does_not_spin_on_its_second_card_alone() {
    let card = |percent| vec![burner(None, MILLIS), burner(Some(percent), MILLIS)];
    let mut second = card(30);
    second[0].seen.coupled = true;
    let (together, got) = follow(card(70), second);
    assert!(together > 0.9 && got[0] > 28.0, "{together}, {got:?}");
}

#[test]
fn a_high_server_does_not_wait_for_a_busy_high_slice() {
    let mut card = Card::new(vec![server(20, true, MILLIS, 17 * MILLIS), server(50, true, MILLIS, 0)]);
    card.run(SECOND);
    card.tenants[0].longest_wait = 0;
    assert_near(&card.run(5 * SECOND)[1..], &[50.0], 1.0);
    assert_eq!(card.tenants[0].longest_wait, 0);
}
