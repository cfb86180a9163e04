//! Placement by links, against a search of every set that shares no code with it.

use gpuslice_allocation::*;
use proptest::{prelude::*, strategy::Strategy as _, test_runner::RngSeed};
use std::collections::BTreeMap;

const EIGHT_CARDS: &str = include_str!("../../../deploy/simulated/eight-cards.toml");
const TWO_PAIRS: &str = include_str!("../../../deploy/simulated/two-pairs.toml");
const CARD_MIB: u64 = 1000;
const STRATEGIES: [gpuslice_allocation::Strategy; 2] =
    [gpuslice_allocation::Strategy::Spread, gpuslice_allocation::Strategy::Binpack];

struct NoLimits;

impl UserLimits for NoLimits {
    fn check(&self, _: u32, _: Amount) -> Result<(), Excess> {
        Ok(())
    }

    fn allows_later(&self, _: u32, _: Amount) -> bool {
        true
    }

    fn covers(&self, _: &Holder, _: u32) -> bool {
        false
    }

    fn card_limit(&self, _: u32) -> Option<CardLimit> {
        None
    }
}

/// The link of each card to each other.
#[derive(Debug, Clone)]
struct Machine(Vec<Vec<Link>>);

impl Machine {
    fn new(count: usize, link: impl Fn(usize, usize) -> Link) -> Self {
        let row = |one: usize| (0..count).map(|other| link(one.min(other), one.max(other))).collect();
        Self((0..count).map(row).collect())
    }

    fn example(text: &str) -> Self {
        let file: BTreeMap<String, Vec<toml::Value>> = toml::from_str(text).unwrap();
        let share = |key: &str, cards: [usize; 2]| {
            let has_both = |group: &toml::Value| {
                cards.iter().all(|&card| group.as_array().unwrap().contains(&(card as i64).into()))
            };
            file.get(key).map(|groups| groups.iter().any(has_both))
        };
        Self::new(file["cards"].len(), |one, other| match [one, other] {
            pair if share("nvlink", pair) == Some(true) => Link::NvLink,
            pair if share("pcie_switches", pair) == Some(true) => Link::PcieSwitch,
            pair if share("numa_nodes", pair) != Some(false) => Link::NumaNode,
            _ => Link::System,
        })
    }

    /// With so many MiB booked on the first cards.
    fn cards(&self, booked: &[u64]) -> Vec<CardLoad> {
        let card = |(index, row): (u32, &Vec<Link>)| {
            let links = (0..).zip(row.iter().copied()).filter(|(other, _)| *other != index).collect();
            CardLoad { links, ..CardLoad::empty(index, Bytes::mib(CARD_MIB)) }
        };
        let mut cards = Vec::from_iter((0..).zip(&self.0).map(card));
        for (card, &mib) in cards.iter_mut().zip(booked).filter(|(_, mib)| **mib > 0) {
            card.add(Occupancy::Open, Amount::slice(Bytes::mib(mib), None));
        }
        cards
    }

    /// The weakest link, and then all from the best down.
    fn quality(&self, set: &[u32]) -> (Option<Link>, Vec<Link>) {
        let pairs = set
            .iter()
            .flat_map(|one| set.iter().filter(move |other| one < *other).map(move |other| (one, other)));
        let mut links = Vec::from_iter(pairs.map(|(&one, &other)| self.0[one as usize][other as usize]));
        links.sort_by(|a, b| b.cmp(a));
        (links.last().copied(), links)
    }
}

fn request(mib: u64, cards: u32) -> Request {
    let memory = Memory::Amount(Bytes::mib(mib));
    Request { memory, core: None, cards: cards.try_into().unwrap(), suspendable: false }
}

/// As the daemon places it, with one spare card.
fn placed(request: Request, cards: &[CardLoad], strategy: gpuslice_allocation::Strategy) -> Option<Vec<u32>> {
    let candidate = Candidate { uid: 0, request, eligible: u64::MAX, queued_at: 0 };
    match &*Scheduler::new(cards, &[], strategy, NoLimits).sparing(1).judge(&candidate) {
        Verdict::Start(grants) => Some(grants.iter().map(|grant| grant.card).collect()),
        _ => None,
    }
}

fn check(machine: &Machine, booked: &[u64], mib: u64, count: u32) -> Result<(), TestCaseError> {
    let all = 0..machine.0.len() as u32;
    let sets =
        (0..1u32 << all.end).map(|bits| Vec::from_iter(all.clone().filter(|card| bits >> card & 1 == 1)));
    let fits = |set: &Vec<u32>| {
        set.len() == count as usize && set.iter().all(|&card| booked[card as usize] + mib <= CARD_MIB)
    };
    let best = sets.filter(fits).map(|set| machine.quality(&set)).max();
    for strategy in STRATEGIES {
        let chosen = placed(request(mib, count), &machine.cards(booked), strategy);
        prop_assert!(chosen.as_ref().is_none_or(fits));
        prop_assert_eq!(&chosen.map(|set| machine.quality(&set)), &best);
    }
    Ok(())
}

fn any_filling() -> impl proptest::strategy::Strategy<Value = Vec<u64>> {
    prop::collection::vec(prop_oneof![Just(0), 1..=CARD_MIB], 8)
}

fn any_machine() -> impl proptest::strategy::Strategy<Value = Machine> {
    let link = prop::sample::select(&[Link::System, Link::NumaNode, Link::PcieSwitch, Link::NvLink][..]);
    prop::collection::vec(link, 64).prop_map(|links| Machine::new(8, |one, other| links[one * 8 + other]))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, failure_persistence: None, ..Default::default() })]

    #[test]
    fn two_and_four_cards_of_the_example_machines_are_the_best_linked_that_fit(booked in any_filling(), mib in 1..=CARD_MIB) {
        for machine in [EIGHT_CARDS, TWO_PAIRS].map(Machine::example) {
            check(&machine, &booked, mib, 2)?;
            check(&machine, &booked, mib, 4)?;
        }
    }

    #[test]
    fn so_are_any_number_of_cards_however_they_are_linked(machine in any_machine(), booked in any_filling(), mib in 1..=CARD_MIB, count in 1..=8u32) {
        check(&machine, &booked, mib, count)?;
    }
}

#[test]
fn a_slice_takes_the_empty_card_that_breaks_up_least() {
    let machine = Machine::example(EIGHT_CARDS);
    for strategy in STRATEGIES {
        let chosen =
            |count, booked: [u64; 8]| placed(request(200, count), &machine.cards(&booked), strategy).unwrap();
        // The last empty card is not the spare one here, and the spare one's partner is no better than others.
        assert_eq!(chosen(1, [0, 0, 900, 900, 900, 900, 900, 0]), [7]);
        assert_eq!(chosen(1, [0, 0, 0, 0, 900, 900, 0, 0]), [6]);
        assert_eq!(chosen(2, [0, 0, 0, 0, 900, 900, 0, 0]), [6, 7]);
    }
}

#[test]
fn between_equal_sets_the_strategy_decides() {
    let cards = Machine::example(TWO_PAIRS).cards(&[0, 100, 0, 100]);
    let chosen = STRATEGIES.map(|strategy| placed(request(600, 2), &cards, strategy).unwrap());
    assert_eq!(chosen, [[0, 2], [1, 3]]);
}

#[test]
fn no_link_makes_up_for_a_card_without_time() {
    let mut cards = Machine::example(TWO_PAIRS).cards(&[0, 0, 0, CARD_MIB]);
    cards[2].add(Occupancy::Open, Amount::slice(Bytes::mib(1), Share::try_from(100).ok()));
    for strategy in STRATEGIES {
        assert_eq!(placed(request(100, 2), &cards, strategy).unwrap(), [0, 1]);
    }
}

/// There are 10^13 ways to take 16 of 56, so this ends only if the search is bounded.
#[test]
fn a_large_machine_is_searched_within_bounds() {
    let odd_and_low = |card: usize| card % 2 == 1 && card < 32;
    let link = |one, other| if odd_and_low(one) && odd_and_low(other) { Link::NvLink } else { Link::System };
    let cards = Machine::new(56, link).cards(&[]);
    let chosen = placed(request(CARD_MIB, 16), &cards, STRATEGIES[0]).unwrap();
    assert_eq!(chosen, Vec::from_iter((1..32).step_by(2)));
}
