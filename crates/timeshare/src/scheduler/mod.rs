//! The daemon's side: who may use each card now.

mod arbiter;
mod card;
mod contender;
mod credit;
mod crowding;
mod files;
mod gang;
mod gate;
mod holder;
mod instalments;
mod policy;
mod turns;

pub use files::{Files, Gauge};
pub use policy::{Policy, Rules, Terms};

use crate::mechanisms::Mechanism;
use alloc::{collections::BTreeMap, vec::Vec};
use card::CardScheduler;
use gate::Gate;
use gpuslice_abi::{Limits, Nanos, PERCENT};

/// This is more than a card has slices, since an init container and its successor are a contender each.
pub const MOST_CONTENDERS: usize = 64;

pub struct Booking {
    pub card: u32,
    /// The slice's place in the tenant's files.
    pub slice: usize,
    pub terms: Terms,
}

pub struct Scheduler<F> {
    cards: BTreeMap<u32, CardScheduler<F>>,
    /// The tenants with several cards.
    gangs: Vec<F>,
    next_heartbeat: Nanos,
    without: Option<Mechanism>,
}

impl<F: Files> Scheduler<F> {
    /// Only benchmarks go `without` a mechanism.
    pub fn new(without: Option<Mechanism>) -> Self {
        Self { cards: BTreeMap::new(), gangs: Vec::new(), next_heartbeat: 0, without }
    }

    /// A card is known once it has rules.
    pub fn set_rules(&mut self, card: u32, rules: Rules, now: Nanos) {
        let card = self.cards.entry(card).or_insert_with(|| CardScheduler::new(self.without, now));
        card.change(|arbiter| arbiter.set_rules(rules));
    }

    /// Sets how many processes on a card are in no slice, and the card's utilisation as NVML shows it.
    pub fn set_outsiders(&mut self, card: u32, count: u32, busy_percent: u32) {
        if let Some(card) = self.cards.get_mut(&card) {
            card.arbiter.outsiders.count = count;
            card.arbiter.outsiders.card_busy = u64::from(busy_percent.min(100)) * PERCENT;
            card.next_step = 0;
        }
    }

    pub fn join(&mut self, files: F, bookings: &[Booking], now: Nanos) {
        for booking in bookings {
            if let Some(card) = self.cards.get_mut(&booking.card) {
                card.gates.push(Gate::new(files.clone(), booking.slice, now));
                card.change(|arbiter| arbiter.join(booking.terms));
            }
        }
        if bookings.len() > 1 && self.without != Some(Mechanism::Gangs) {
            self.gangs.push(files);
        }
        self.next_heartbeat = 0;
    }

    pub fn leave(&mut self, files: &F) {
        for (card, contender) in self.contenders_of(files) {
            card.gates.remove(contender);
            card.change(|arbiter| arbiter.leave(contender));
        }
        self.gangs.retain(|gang| gang != files);
    }

    fn change_terms(&mut self, files: &F, change: impl Fn(Terms) -> Terms) {
        for (card, contender) in self.contenders_of(files) {
            card.change(|arbiter| arbiter.set_terms(contender, change(arbiter.contenders[contender].terms)));
        }
    }

    /// A suspended tenant stays suspended, whatever `terms` says.
    pub fn set_terms(&mut self, files: &F, terms: Terms) {
        self.change_terms(files, |old| Terms { is_suspended: old.is_suspended, ..terms });
    }

    pub fn set_suspended(&mut self, files: &F, is_suspended: bool) {
        self.change_terms(files, |old| Terms { is_suspended, ..old });
    }

    /// Makes the cards of a tenant that has news due for a step.
    pub fn ring(&mut self, files: &F) {
        for (card, _) in self.contenders_of(files) {
            card.next_step = 0;
        }
    }

    fn contenders_of<'a>(
        &'a mut self,
        files: &'a F,
    ) -> impl Iterator<Item = (&'a mut CardScheduler<F>, usize)> {
        self.cards.values_mut().filter_map(|card| card.contender_of(files).map(|contender| (card, contender)))
    }

    /// Does what is due. Returns when to step again if nobody rings, unless there is no tenant.
    pub fn step(&mut self, now: Nanos) -> Option<Nanos> {
        let is_linked =
            |card: &CardScheduler<F>| self.gangs.iter().any(|gang| card.contender_of(gang).is_some());
        let gangs_are_due = self.cards.values().any(|card| card.next_step <= now && is_linked(card));
        for card in self.cards.values_mut().filter(|card| gangs_are_due && is_linked(card)) {
            card.next_step = 0;
        }
        for card in self.cards.values_mut().filter(|card| card.next_step <= now) {
            card.observe(now);
        }
        if gangs_are_due {
            for gang in &self.gangs {
                let places =
                    self.cards.values_mut().filter_map(|card| Some((card.contender_of(gang)?, card)));
                let slices = places.map(|(contender, card)| (&mut card.arbiter, contender)).collect();
                gang::align(slices, now);
            }
        }
        for card in self.cards.values_mut().filter(|card| card.next_step <= now) {
            card.decide(now);
        }
        if self.next_heartbeat <= now {
            let gates = self.cards.values().flat_map(|card| &card.gates);
            for gate in gates {
                gate.files.limits().beat(gate.slice, now);
            }
            self.next_heartbeat = now + Limits::HEARTBEAT_PERIOD;
        }
        let in_use = self.cards.values().filter(|card| !card.gates.is_empty());
        in_use.map(|card| card.next_step.min(self.next_heartbeat)).min()
    }
}
