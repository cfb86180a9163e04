//! Which cards a request goes to.

use crate::card::{Amount, CardLoad, Occupancy};
use crate::quantity::{Bytes, InvalidValue};
use crate::request::Request;
use std::{cmp::Reverse, str::FromStr};

/// Which of the cards that have room is chosen.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Strategy {
    /// The one where the slice and its neighbours get most time.
    #[default]
    Spread,
    /// The fullest, which keeps whole cards free for large requests.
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
pub struct Grant {
    pub card: u32,
    pub memory: Bytes,
    pub suspendable: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{asked} cards were asked for, but there are {present} to choose from; ask for fewer")]
    TooFewCards { asked: u32, present: usize },
    #[error("{} room for {request}: {}; {}", shortage(request), list(full), way_out(request, full))]
    NoRoom { request: Request, full: Vec<CardLoad> },
}

fn shortage(request: &Request) -> String {
    match request.cards.get() {
        1 => "no card has".into(),
        count => format!("fewer than {count} cards have"),
    }
}

fn list(cards: &[CardLoad]) -> String {
    cards.iter().map(CardLoad::to_string).collect::<Vec<_>>().join(", ")
}

fn way_out(request: &Request, cards: &[CardLoad]) -> &'static str {
    if cards.iter().all(|card| card.faulty) {
        "see `gpuslice doctor`"
    } else if cards.iter().any(|card| matches!(card.occupancy, Occupancy::OtherDaemon { .. })) {
        "wait for them to end, or have root start one daemon for everyone with `gpuslice daemon`"
    } else if cards.iter().all(|card| card.slots_free() == 0) {
        "wait for a tenant to end"
    } else if cards.iter().all(|card| request.memory.on_card(card.bookable) > card.bookable) {
        "ask for less memory"
    } else {
        "ask for less, or wait for a tenant to end"
    }
}

impl Refusal {
    /// The most memory and time that the request could have now on one of the cards that it was refused.
    pub fn most_that_fits(&self) -> Option<(Bytes, u32)> {
        let Self::NoRoom { full, request } = self else { return None };
        let open = full.iter().filter(|card| card.slots_free() > 0);
        let most = open.map(|card| (card.free_for(request.suspendable).whole_mib(), card.core_free()));
        most.filter(|(memory, _)| memory.0 > 0).max()
    }
}

/// The part of the card, in millionths, that its worst-off slice without a share would get after the request.
fn least_time_left(request: &Request, card: &CardLoad) -> u32 {
    let after = card.booked.plus(Amount::slice(Bytes(0), request.core));
    // A program outside gpuslice takes its turn too.
    let dividing = after.best_effort + u32::from(card.foreign > Bytes(0));
    (100u32.saturating_sub(after.core) * 10_000).checked_div(dividing).unwrap_or(u32::MAX)
}

pub fn place(request: &Request, cards: &[CardLoad], strategy: Strategy) -> Result<Vec<Grant>, Refusal> {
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
            (Reverse(least_time_left(request, card)), card.booked.core, card.free(), card.index)
        }),
        // A slice without a share lives on unbooked time, so a card that has none comes last.
        Strategy::Binpack => fitting.sort_by_key(|card| (card.core_free() == 0, card.free(), card.index)),
    }
    fitting.sort_by_key(|card| !card.honours(request.suspendable));
    fitting.truncate(asked as usize);
    fitting.sort_by_key(|card| card.index);
    Ok(fitting
        .iter()
        .map(|card| Grant {
            card: card.index,
            memory: request.memory.on_card(card.bookable),
            suspendable: card.honours(request.suspendable),
        })
        .collect())
}

#[cfg(test)]
mod tests {
    use super::{Strategy, *};
    use crate::quantity::Memory;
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
                let grants = place(&request, &loads, strategy).unwrap_or_default();
                prop_assert_eq!(grants.len() as u32, if possible { request.cards.get() } else { 0 });
                prop_assert!(grants.is_sorted_by(|a, b| a.card < b.card));
                grants.iter().for_each(|grant| book(&mut loads[grant.card as usize], &request));
                prop_assert!(loads.iter().all(sound));
            }
        }
    }
}
