//! Chooses the cards for a request.

use crate::card::{Access, Amount, CardLoad, Condition, Occupancy};
use crate::grouping::{Closeness, EmptyCards, best_linked, has_links};
use crate::quantity::{Bytes, InvalidValue, Memory};
use crate::request::Request;
use std::{cmp::Reverse, str::FromStr};

/// The rule that chooses among the cards that have room.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Strategy {
    /// Take the card where the slice and its neighbours get most time.
    #[default]
    Spread,
    /// Take the fullest card, which keeps whole cards free for large requests.
    Binpack,
}

impl FromStr for Strategy {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.trim().to_ascii_lowercase().as_str() {
            "spread" => Ok(Self::Spread),
            "binpack" => Ok(Self::Binpack),
            _ => Err(InvalidValue("give spread or binpack")),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChosenCard {
    pub card: u32,
    pub memory: Bytes,
    pub suspendable: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{asked} cards were asked for, but there are {present} to choose from; ask for fewer")]
    TooFewCards { asked: u32, present: usize },
    #[error("{} room for {request}: {}; {}", shortage(request), list(full), way_out(full))]
    NoRoom { request: Request, full: Vec<CardLoad> },
}

fn shortage(request: &Request) -> String {
    match request.cards.get() {
        1 => "no card has".into(),
        count => format!("fewer than {count} cards have"),
    }
}

/// Cards that are alike share a clause, and the roomiest come first.
fn list(cards: &[CardLoad]) -> String {
    const MOST_CLAUSES: usize = 3;
    let mut cards = cards.to_vec();
    cards.sort_by_key(|card| (card.slots_free() == 0, Reverse(card.free())));
    let mut groups = Vec::<(String, Vec<String>)>::new();
    for card in &cards {
        let condition = Condition(card).to_string();
        match groups.iter_mut().find(|(known, _)| *known == condition) {
            Some((_, indices)) => indices.push(card.index.to_string()),
            None => groups.push((condition, vec![card.index.to_string()])),
        }
    }
    let clause = |(condition, indices): &(String, Vec<String>)| match &indices[..] {
        [index] => format!("card {index} has {condition}"),
        _ => format!("each of cards {} has {condition}", indices.join(",")),
    };
    let mut clauses = Vec::from_iter(groups.iter().take(MOST_CLAUSES).map(clause));
    if groups.len() > MOST_CLAUSES {
        clauses.push("and the others have no more memory to give".into());
    }
    clauses.join(", ")
}

fn way_out(cards: &[CardLoad]) -> &'static str {
    if cards.iter().all(|card| card.faulty) {
        "see `gpuslice doctor`"
    } else if cards.iter().all(|card| card.access == Access::Prohibited) {
        "root can change that with `nvidia-smi --compute-mode`"
    } else if cards.iter().all(|card| card.faulty || card.is_drained) {
        "wait until that is over"
    } else if cards.iter().any(|card| matches!(card.occupancy, Occupancy::OtherDaemon { .. })) {
        "wait for them to end, or have root start one daemon for everyone with `gpuslice daemon`"
    } else if cards.iter().all(|card| card.slots_free() == 0) {
        "wait for a tenant to end"
    } else {
        "ask for less, or wait for a tenant to end"
    }
}

/// Cuts the request down to what fits on these cards now. Returns None if too little is left for a program.
pub fn most_that_fits(request: &Request, cards: &[CardLoad]) -> Option<Request> {
    const LEAST_USEFUL: Bytes = Bytes::mib(1024);
    let memory_on = |card: &CardLoad| {
        card.free_for(request.suspendable).whole_mib().min(request.memory.on_card(card.bookable))
    };
    let is_open =
        |card: &&CardLoad| card.slots_free() > 0 && (request.core.is_none() || card.core_free() > 0);
    let mut open = Vec::from_iter(cards.iter().filter(is_open));
    open.sort_by_key(|card| Reverse((memory_on(card), card.core_free())));
    let chosen = open.get(..request.cards.get() as usize)?;
    let memory = chosen.iter().map(|card| memory_on(card)).min().filter(|memory| *memory >= LEAST_USEFUL)?;
    let time_left = chosen.iter().map(|card| card.core_free()).min()?;
    let core = request.core.and_then(|share| share.percent().min(time_left).try_into().ok());
    Some(Request { memory: Memory::Amount(memory), core, ..*request })
}

/// Returns `count` of the empty cards, which a small request leaves for large ones while it fits elsewhere.
/// They are the best-linked, and else the last.
pub fn spare_cards(request: &Request, cards: &[CardLoad], count: usize) -> Vec<u32> {
    let is_small_on = |card: &&CardLoad| {
        request.memory.on_card(card.bookable).0 <= card.bookable.0 / 2
            && request.core.is_none_or(|share| share.percent() <= 50)
    };
    let empty = EmptyCards::among(cards);
    let mut spare = Vec::from_iter(cards.iter().rev().filter(|card| card.is_empty()).filter(is_small_on));
    spare.sort_by_key(|card| Reverse(empty.broken_by(card)));
    spare.iter().take(count).map(|card| card.index).collect()
}

/// Works as `place` does, but takes a `spare` card only where no other has both room and time left, or for better links.
pub fn place_sparing(
    request: &Request,
    cards: &[CardLoad],
    strategy: Strategy,
    spare: &[u32],
) -> Result<Vec<ChosenCard>, Refusal> {
    let anywhere = place(request, cards, strategy)?;
    if spare.is_empty() {
        return Ok(anywhere);
    }
    let closeness = |grants: &[ChosenCard]| {
        Closeness::of(cards.iter().filter(|card| grants.iter().any(|grant| grant.card == card.index)))
    };
    let others = cards.iter().filter(|card| !spare.contains(&card.index) && card.core_free() > 0);
    let others = Vec::from_iter(others.copied());
    match place_among(request, &others, strategy, EmptyCards::among(cards)) {
        Ok(sparing) if closeness(&sparing) >= closeness(&anywhere) => Ok(sparing),
        _ => Ok(anywhere),
    }
}

/// The part of the card, in millionths, that its worst-off slice without a share would get after the request.
fn least_time_left(request: &Request, card: &CardLoad) -> u32 {
    let after = card.booked.plus(Amount::slice(Bytes(0), request.core));
    // A program outside gpuslice takes its turn too.
    let dividing = after.best_effort + u32::from(card.foreign > Bytes(0));
    let unbooked = 100u32.saturating_sub(after.core) * 10_000;
    unbooked.checked_div(dividing).unwrap_or(u32::MAX)
}

pub fn place(request: &Request, cards: &[CardLoad], strategy: Strategy) -> Result<Vec<ChosenCard>, Refusal> {
    place_among(request, cards, strategy, EmptyCards::among(cards))
}

/// `fitting` must be in the strategy's order. No link makes up for a card that has no time left.
fn best_linked_for(request: &Request, fitting: &[CardLoad]) -> Vec<CardLoad> {
    let drawback =
        |card: &CardLoad| (!card.honours(request.suspendable), card.core_free() == 0, card.is_instance);
    let mut ranked = Vec::from_iter(fitting.iter().map(|card| (drawback(card), card)));
    ranked.sort_by_key(|(drawback, _)| *drawback);
    best_linked(&ranked, request.cards.get() as usize).into_iter().flatten().copied().collect()
}

/// `empty` may have more cards than there are to choose from.
fn place_among(
    request: &Request,
    cards: &[CardLoad],
    strategy: Strategy,
    empty: EmptyCards,
) -> Result<Vec<ChosenCard>, Refusal> {
    let asked = request.cards.get();
    if cards.len() < asked as usize {
        return Err(Refusal::TooFewCards { asked, present: cards.len() });
    }
    let (mut fitting, full): (Vec<CardLoad>, _) =
        cards.iter().partition(|card| card.fits(request.memory, request.core, request.suspendable));
    if fitting.len() < asked as usize {
        return Err(Refusal::NoRoom { request: *request, full });
    }
    match strategy {
        Strategy::Spread => fitting.sort_by_key(|card| {
            let time_left = Reverse(least_time_left(request, card));
            (time_left, card.booked.core, empty.broken_by(card), card.free(), card.index)
        }),
        // A slice without a share lives on unbooked time, so a card that has none comes last.
        Strategy::Binpack => fitting
            .sort_by_key(|card| (card.core_free() == 0, empty.broken_by(card), card.free(), card.index)),
    }
    // The sort is stable, so the strategy's order holds among equals. A MIG instance comes late, since it has only
    // a part of a card's speed, and may be wanted for its isolation.
    fitting.sort_by_key(|card| (!card.honours(request.suspendable), card.is_instance));
    if has_links(&fitting) {
        fitting = best_linked_for(request, &fitting);
    }
    fitting.truncate(asked as usize);
    fitting.sort_by_key(|card| card.index);
    let grant = |card: &CardLoad| ChosenCard {
        card: card.index,
        memory: request.memory.on_card(card.bookable),
        suspendable: card.honours(request.suspendable),
    };
    Ok(fitting.iter().map(grant).collect())
}

#[cfg(test)]
mod tests {
    use super::{Strategy, *};
    use proptest::{prelude::*, strategy::Strategy as _, test_runner::RngSeed};

    fn cards(sizes_mib: &[u64]) -> Vec<CardLoad> {
        (0..).zip(sizes_mib).map(|(index, &mib)| CardLoad::empty(index, Bytes::mib(mib))).collect()
    }

    fn request(memory: &str, core: u32) -> Request {
        Request {
            memory: memory.parse().unwrap(),
            core: core.try_into().ok(),
            cards: crate::CardCount::ONE,
            suspendable: false,
        }
    }

    fn book(card: &mut CardLoad, request: &Request) {
        card.add(Occupancy::Open, Amount::slice(request.memory.on_card(card.bookable), request.core));
    }

    /// The cards that slices of 1 GiB with these shares go to, one after the other. Zero is no share.
    fn chosen(strategy: Strategy, sizes_mib: &[u64], cores: &[u32]) -> Vec<u32> {
        let mut loads = cards(sizes_mib);
        let next = |&core| {
            let card = place(&request("1Gi", core), &loads, strategy).unwrap()[0].card;
            book(&mut loads[card as usize], &request("1Gi", core));
            card
        };
        cores.iter().map(next).collect()
    }

    #[test]
    fn binpack_takes_the_fullest_card_that_fits_and_has_time_left() {
        assert_eq!(chosen(Strategy::Binpack, &[80_000, 15_000, 500], &[10, 0, 90, 0]), [1, 1, 1, 0]);
    }

    #[test]
    fn spread_takes_the_card_that_leaves_most_time() {
        assert_eq!(chosen(Strategy::Spread, &[15_000; 4], &[0; 5]), [0, 1, 2, 3, 0]);
        assert_eq!(chosen(Strategy::Spread, &[15_000; 4], &[20; 4]), [0, 1, 2, 3]);
        assert_eq!(chosen(Strategy::Spread, &[15_000; 2], &[0, 100]), [0, 1]);
        // The second share goes beside the first, where it slows nobody.
        assert_eq!(chosen(Strategy::Spread, &[15_000; 2], &[0, 40, 40]), [0, 1, 1]);
    }

    #[test]
    fn a_refusal_gives_the_numbers_and_the_way_out() {
        let mut loads = cards(&[15_000]);
        book(&mut loads[0], &request("12000Mi", 80));
        assert_eq!(
            place(&request("4Gi", 25), &loads, Strategy::Spread).unwrap_err().to_string(),
            "no card has room for 4 GiB of memory and 25% of the time: card 0 has 3000 MiB of 15000 MiB \
             and 20% of its time free; ask for less, or wait for a tenant to end"
        );
    }

    #[test]
    fn equal_cards_share_a_clause() {
        let mut loads = cards(&[15_000; 8]);
        loads.iter_mut().for_each(|card| book(card, &request("12000Mi", 0)));
        loads[2].is_drained = true;
        let refusal = place(&request("4Gi", 0), &loads, Strategy::Spread).unwrap_err().to_string();
        let clauses = "each of cards 0,1,3,4,5,6,7 has 3000 MiB of 15000 MiB and 100% of its time free, card 2 has been drained;";
        assert!(refusal.contains(clauses), "{refusal}");
    }

    fn any_request() -> impl proptest::strategy::Strategy<Value = Request> {
        let memory = prop_oneof![
            (1..30_000u64).prop_map(|mib| Memory::Amount(Bytes::mib(mib))),
            (1..500u64).prop_map(|mib| Memory::Amount(Bytes::mib(mib))),
            (100..=1_000_000u32).prop_map(Memory::Millionths),
        ];
        (memory, prop_oneof![Just(0), 1..=100u32], 1..=3u32).prop_map(|(memory, core, cards)| Request {
            memory,
            core: core.try_into().ok(),
            cards: cards.try_into().unwrap(),
            suspendable: false,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_card_is_ever_overbooked_and_nothing_that_fits_is_refused(
            sizes in prop::collection::vec(4_000..90_000u64, 1..5),
            requests in prop::collection::vec(any_request(), 0..300),
            strategy in prop_oneof![Just(Strategy::Spread), Just(Strategy::Binpack)],
        ) {
            let mut loads = cards(&sizes);
            let sound = |card: &CardLoad| card.booked.memory <= card.bookable && card.booked.core <= 100 && card.booked.slices <= 20;
            for request in requests {
                let with_room = loads.iter().filter(|card| {
                    let mut after = **card;
                    book(&mut after, &request);
                    sound(&after)
                });
                let possible = with_room.count() >= request.cards.get() as usize;
                if let Some(advice) = most_that_fits(&request, &loads) {
                    prop_assert!(place(&advice, &loads, strategy).is_ok());
                }
                let spare = spare_cards(&request, &loads, 1);
                let grants = place_sparing(&request, &loads, strategy, &spare).unwrap_or_default();
                prop_assert_eq!(grants.len() as u32, if possible { request.cards.get() } else { 0 });
                prop_assert!(grants.is_sorted_by(|a, b| a.card < b.card));
                grants.iter().for_each(|grant| book(&mut loads[grant.card as usize], &request));
                prop_assert!(loads.iter().all(sound));
            }
        }
    }
}
