//! Decides which waiting job may start now.
//!
//! Jobs are looked at in order. The first that finds no room gets a *reservation* on the cards where it is
//! nearest to fitting. Later jobs may still fill gaps there for as long as slices that are older than it
//! keep it out anyway. After that they may take only what it does not need. So it waits for the slices that
//! it found, and at most one more generation of small ones.
//!
//! A job that waits at a limit holds back the later jobs that the same limit covers.

use crate::card::{Amount, CardLoad, Occupancy};
use crate::limits::{CardLimit, Holder, UserLimits};
use crate::placement::{ChosenCard, Refusal, Strategy, place_sparing, spare_cards};
use crate::request::Request;
use std::collections::HashMap;
use std::rc::Rc;

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Candidate {
    pub uid: u32,
    pub request: Request,
    /// One bit for each card that the job may have, by index.
    pub eligible: u64,
    /// This time is on the same clock as an occupant's start.
    pub queued_at: u64,
}

/// A slice that will end by itself.
#[derive(Debug, Clone, Copy)]
pub struct Occupant {
    pub card: u32,
    pub amount: Amount,
    pub started_at: u64,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Start(Vec<ChosenCard>),
    NoRoom(Refusal),
    /// The job would exceed a limit, which the text describes.
    OverLimit(String),
    /// An earlier job of this user waits at a limit, and this one would keep it there.
    BehindLimit {
        uid: u32,
    },
    /// The room is kept for an earlier job of this user.
    Reserved {
        uid: u32,
    },
}

enum Hindrance {
    NoRoom(Refusal),
    /// Only the user's limit on cards is in the way, which the text describes.
    CardLimit(String),
}

/// Gives the verdict on one candidate after another, as the cards are now.
pub struct Scheduler<'a, L> {
    cards: &'a [CardLoad],
    occupants: &'a [Occupant],
    strategy: Strategy,
    /// The number of empty cards that small jobs leave for large ones.
    spare: usize,
    limits: L,
    /// The reservation's user, and the cards as later candidates may use them.
    reservation: Option<(u32, Vec<CardLoad>)>,
    /// The holder of each limit that has been reached, with the user whose job waits at it.
    reached_limits: Vec<(Holder, u32)>,
    /// Verdicts are kept by user, request and eligible cards, since a sweep has thousands of equal jobs.
    verdicts: HashMap<(u32, Request, u64), Rc<Verdict>>,
}

impl Candidate {
    pub fn eligible<'a>(&self, cards: &'a [CardLoad]) -> impl Iterator<Item = &'a CardLoad> + use<'a> {
        let eligible = self.eligible;
        cards.iter().filter(move |card| eligible.checked_shr(card.index).is_some_and(|bits| bits & 1 == 1))
    }

    fn on(&self, card: &CardLoad) -> Amount {
        Amount::slice(self.request.memory.on_card(card.bookable), self.request.core)
            .suspendable_if(card.honours(self.request.suspendable))
    }

    /// Returns the least that the job takes in all, on any of these cards.
    pub fn least(&self, cards: &[CardLoad]) -> Amount {
        let amounts = self.eligible(cards).map(|card| self.on(card));
        let one = amounts.min_by_key(|amount| amount.memory).unwrap_or_default();
        (0..self.request.cards.get()).fold(Amount::default(), |sum, _| sum.plus(one))
    }
}

impl<'a, L: UserLimits> Scheduler<'a, L> {
    pub fn new(cards: &'a [CardLoad], occupants: &'a [Occupant], strategy: Strategy, limits: L) -> Self {
        Self {
            cards,
            occupants,
            strategy,
            spare: 0,
            limits,
            reservation: None,
            reached_limits: Vec::new(),
            verdicts: HashMap::new(),
        }
    }

    pub fn sparing(self, cards: usize) -> Self {
        Self { spare: cards, ..self }
    }

    fn place(&self, candidate: &Candidate, cards: &[CardLoad]) -> Result<Vec<ChosenCard>, Hindrance> {
        let spare = spare_cards(&candidate.request, cards, self.spare);
        let place_on = |cards: &[CardLoad]| place_sparing(&candidate.request, cards, self.strategy, &spare);
        let mut eligible = Vec::from_iter(candidate.eligible(cards).copied());
        let grants = place_on(&eligible).map_err(Hindrance::NoRoom)?;
        let Some(CardLimit { most, mut held, words }) = self.limits.card_limit(candidate.uid) else {
            return Ok(grants);
        };
        // The job is placed again, on the user's present cards and on as many new ones as the limit allows.
        for grant in grants {
            if held.len() < most {
                held.insert(grant.card);
            }
        }
        eligible.retain(|card| held.contains(&card.index));
        place_on(&eligible).map_err(|_| Hindrance::CardLimit(words))
    }

    /// Candidates must be judged in the order in which they are to be served.
    pub fn judge(&mut self, candidate: &Candidate) -> Rc<Verdict> {
        let key = (candidate.uid, candidate.request, candidate.eligible);
        if let Some(verdict) = self.verdicts.get(&key) {
            return verdict.clone();
        }
        let verdict = Rc::new(self.decide(candidate));
        self.verdicts.insert(key, verdict.clone());
        verdict
    }

    fn decide(&mut self, candidate: &Candidate) -> Verdict {
        let usable = self.reservation.as_ref().map_or(self.cards, |(_, cards)| cards);
        let placed = match self.place(candidate, usable) {
            Ok(grants) => Ok(grants),
            Err(Hindrance::NoRoom(refusal)) => Err(refusal),
            Err(Hindrance::CardLimit(words)) => return Verdict::OverLimit(words),
        };
        let taken = |grants: &Vec<ChosenCard>| {
            grants.iter().fold(Amount::default(), |sum, grant| {
                sum.plus(Amount::slice(grant.memory, candidate.request.core))
            })
        };
        let more = placed.as_ref().map_or(candidate.least(self.cards), taken);
        if let Err(excess) = self.limits.check(candidate.uid, more) {
            if self.limits.allows_later(candidate.uid, more) {
                self.reached_limits.push((excess.holder, candidate.uid));
            }
            return Verdict::OverLimit(excess.words);
        }
        let reached =
            self.reached_limits.iter().find(|(holder, _)| self.limits.covers(holder, candidate.uid));
        if let Some(&(_, uid)) = reached {
            return Verdict::BehindLimit { uid };
        }
        match (placed, &self.reservation) {
            (Ok(grants), _) => Verdict::Start(grants),
            (Err(_), &Some((uid, _))) => match self.place(candidate, self.cards) {
                Err(Hindrance::NoRoom(refusal)) => Verdict::NoRoom(refusal),
                _ => Verdict::Reserved { uid },
            },
            (Err(refusal), None) => {
                self.reservation = self.reserve(candidate).map(|cards| (candidate.uid, cards));
                Verdict::NoRoom(refusal)
            }
        }
    }

    /// Returns the card as it will be once these of its occupants have ended.
    fn without(&self, card: &CardLoad, ends: impl Fn(&Occupant) -> bool) -> CardLoad {
        let ending = self.occupants.iter().filter(|occupant| occupant.card == card.index && ends(occupant));
        let booked = ending.fold(card.booked, |booked, occupant| booked.minus(occupant.amount));
        CardLoad { booked, ..*card }
    }

    /// Returns the cards as later jobs may use them, or None if no ending of jobs would make room for `large`.
    fn reserve(&self, large: &Candidate) -> Option<Vec<CardLoad>> {
        let fits =
            |card: CardLoad| card.fits(large.request.memory, large.request.core, large.request.suspendable);
        let is_younger = |occupant: &Occupant| occupant.started_at > large.queued_at;
        let is_kept_out_anyway = |card: &CardLoad| !fits(self.without(card, is_younger));
        let mut possible: Vec<&CardLoad> =
            large.eligible(self.cards).filter(|card| fits(self.without(card, |_| true))).collect();
        possible.sort_by_key(|card| {
            (!fits(**card), is_kept_out_anyway(card), card.booked.memory, card.booked.core)
        });
        let chosen = possible.get(..large.request.cards.get() as usize)?;
        let mut cards = self.cards.to_vec();
        if chosen.iter().any(|card| is_kept_out_anyway(card)) {
            return Some(cards);
        }
        for card in &mut cards {
            if chosen.iter().any(|chosen| chosen.index == card.index) {
                card.add(Occupancy::Open, large.on(card));
            }
        }
        Some(cards)
    }
}
