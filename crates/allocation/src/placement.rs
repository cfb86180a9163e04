//! Which cards a request goes to.

use crate::{Bytes, Memory, Request, Share};
use std::fmt;

pub const SLICES_PER_CARD: u32 = 20;

/// What a card offers and what is taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CardLoad {
    pub index: u32,
    pub bookable: Bytes,
    pub booked: Bytes,
    /// Held by programs that are not tenants.
    pub foreign: Bytes,
    pub core_booked: u32,
    pub slices: u32,
    /// Slots that are not on offer: all of them, where one holder has the card to itself.
    pub withheld: u32,
    /// It is out of service.
    pub faulty: bool,
}

impl CardLoad {
    pub fn free(&self) -> Bytes {
        self.bookable.saturating_sub(self.booked).saturating_sub(self.foreign)
    }

    pub fn core_free(&self) -> u32 {
        100u32.saturating_sub(self.core_booked)
    }

    pub fn book(&mut self, memory: Bytes, core: Option<Share>) {
        self.booked = [self.booked, memory].into_iter().sum();
        self.core_booked += core.map_or(0, Share::percent);
        self.slices += 1;
    }

    /// Adds what is booked in another book of the same card.
    pub fn add(&mut self, other: &Self) {
        self.booked = [self.booked, other.booked].into_iter().sum();
        self.core_booked += other.core_booked;
        self.slices += other.slices;
        self.withheld = self.withheld.max(other.withheld);
    }

    pub fn slots_free(&self) -> u32 {
        if self.faulty {
            0
        } else {
            SLICES_PER_CARD.saturating_sub(self.withheld).saturating_sub(self.slices)
        }
    }

    pub fn fits(&self, memory: Memory, core: Option<Share>) -> bool {
        self.slots_free() > 0
            && memory.on_card(self.bookable) <= self.free()
            && core.map_or(0, Share::percent) <= self.core_free()
    }
}

impl fmt::Display for CardLoad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card {} has ", self.index)?;
        if self.faulty {
            return write!(f, "a fault, and is out of service");
        }
        if self.withheld >= SLICES_PER_CARD {
            return write!(f, "a pod that holds it whole");
        }
        if self.slots_free() == 0 {
            return write!(f, "all {} slices taken", SLICES_PER_CARD - self.withheld);
        }
        write!(f, "{} of {} and {}% of its time free", self.free(), self.bookable, self.core_free())?;
        if self.foreign > Bytes(0) {
            write!(f, " (programs outside gpuslice hold {})", self.foreign)?;
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    pub card: u32,
    pub memory: Bytes,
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
    } else if cards.iter().all(|card| card.slots_free() == 0) {
        "wait for a tenant to end"
    } else if cards.iter().all(|card| request.memory.on_card(card.bookable) > card.bookable) {
        "ask for less memory"
    } else {
        "ask for less, or wait for a tenant to end"
    }
}

/// Packs the fullest cards first, which keeps whole cards free for large requests.
pub fn place(request: &Request, cards: &[CardLoad]) -> Result<Vec<Grant>, Refusal> {
    let asked = request.cards.get();
    if cards.len() < asked as usize {
        return Err(Refusal::TooFewCards { asked, present: cards.len() });
    }
    let (mut fitting, full): (Vec<CardLoad>, _) =
        cards.iter().partition(|card| card.fits(request.memory, request.core));
    if fitting.len() < asked as usize {
        return Err(Refusal::NoRoom { request: *request, full });
    }
    // A slice without a share lives on unbooked time, so a card that has none comes last.
    fitting.sort_by_key(|card| (card.core_free() == 0, card.free(), card.index));
    fitting.truncate(asked as usize);
    fitting.sort_by_key(|card| card.index);
    Ok(fitting
        .iter()
        .map(|card| Grant { card: card.index, memory: request.memory.on_card(card.bookable) })
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    fn cards(sizes_mib: &[u64]) -> Vec<CardLoad> {
        let card = |(index, &mib)| CardLoad { index, bookable: Bytes::mib(mib), ..Default::default() };
        (0..).zip(sizes_mib).map(card).collect()
    }

    fn request(memory: &str, core: u32, cards: u32) -> Request {
        Request {
            memory: memory.parse().unwrap(),
            core: core.try_into().ok(),
            cards: cards.try_into().unwrap(),
        }
    }

    #[test]
    fn the_fullest_card_that_fits_is_chosen() {
        let grants = place(&request("8Gi", 10, 1), &cards(&[80_000, 15_000, 4_000])).unwrap();
        assert_eq!(grants, [Grant { card: 1, memory: Bytes::mib(8192) }]);
    }

    #[test]
    fn a_slice_without_a_share_avoids_a_card_with_no_time_left() {
        let mut books = cards(&[15_000, 80_000]);
        books[0].book(Bytes::mib(1024), 100.try_into().ok());
        assert_eq!(place(&request("1Gi", 0, 1), &books).unwrap()[0].card, 1);
    }

    #[test]
    fn a_refusal_gives_the_numbers_and_the_way_out() {
        let mut books = cards(&[15_000]);
        books[0].book(Bytes::mib(12_000), 80.try_into().ok());
        assert_eq!(
            place(&request("4Gi", 25, 1), &books).unwrap_err().to_string(),
            "no card has room for 4 GiB of memory and 25% of the time: card 0 has 3000 MiB of 15000 MiB \
             and 20% of its time free; ask for less, or wait for a tenant to end"
        );
    }

    fn any_request() -> impl Strategy<Value = Request> {
        let memory = prop_oneof![
            (1..30_000u64).prop_map(|mib| Memory::Amount(Bytes::mib(mib))),
            (1..500u64).prop_map(|mib| Memory::Amount(Bytes::mib(mib))),
            (100..=1_000_000u32).prop_map(Memory::Millionths),
        ];
        (memory, prop_oneof![Just(0), 1..=100u32], 1..=3u32).prop_map(|(memory, core, cards)| Request {
            memory,
            core: core.try_into().ok(),
            cards: cards.try_into().unwrap(),
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_card_is_ever_overbooked_and_nothing_that_fits_is_refused(
            sizes in prop::collection::vec(4_000..90_000u64, 1..5),
            requests in prop::collection::vec(any_request(), 0..300),
        ) {
            let mut books = cards(&sizes);
            let sound = |card: &CardLoad| card.booked <= card.bookable && card.core_booked <= 100 && card.slices <= 20;
            for request in requests {
                let with_room = books.iter().filter(|card| {
                    let mut after = **card;
                    after.book(request.memory.on_card(card.bookable), request.core);
                    sound(&after)
                });
                let possible = with_room.count() >= request.cards.get() as usize;
                let grants = place(&request, &books).unwrap_or_default();
                prop_assert_eq!(grants.len() as u32, if possible { request.cards.get() } else { 0 });
                prop_assert!(grants.is_sorted_by(|a, b| a.card < b.card));
                for grant in grants {
                    books[grant.card as usize].book(grant.memory, request.core);
                }
                prop_assert!(books.iter().all(sound));
            }
        }
    }
}
