//! Decides which waiting job may start, as the books stand.

use super::events::Answer;
use super::limits::HeldByUsers;
use super::queue::{Queue, Waiter};
use super::users::Users;
use crate::error::Error;
use crate::gpu::cards::place_in;
use crate::tenants::record::{Kind, Record};
use gpuslice_allocation::growth::delays;
use gpuslice_allocation::{
    AllocationTable, Amount, Bytes, CardLoad, ChosenCard, FairShare, Occupant, Request, Scheduler, Slices,
    Strategy, TenantName, UserLimits, Verdict, place, weight,
};
use std::collections::{BTreeMap, HashSet};
use std::{cmp::Reverse, rc::Rc};

pub struct Judge<'a> {
    pub table: &'a AllocationTable,
    pub records: &'a BTreeMap<TenantName, Record>,
    pub queue: &'a Queue,
    pub users: &'a Users,
    pub shares: &'a FairShare,
    pub now: u64,
}

impl Judge<'_> {
    pub fn placement(&self) -> Strategy {
        self.users.config.placement.unwrap_or_default()
    }

    pub fn loads(&self) -> Vec<CardLoad> {
        self.table.cards().iter().map(|card| card.load).collect()
    }

    /// The tenants that count against a user's limits. Pods have quotas of their own.
    fn of_users(&self) -> impl Iterator<Item = &Record> + Clone {
        self.records.values().filter(|record| record.kind.container().is_none())
    }

    /// Gives each slice of a tenant, with what its card offers. Slices on cards that have gone are left out.
    pub fn slices_of<'r>(&'r self, record: &'r Record) -> impl Iterator<Item = (&'r CardLoad, Amount)> {
        record.slices.iter().filter_map(|slice| {
            let card = self.table.offers().iter().find(|card| card.uuid == slice.card_uuid)?;
            Some((&card.load, Amount::slice(slice.memory, record.core).suspendable_if(record.suspendable)))
        })
    }

    /// A user's place in the queue. The lower number goes first.
    fn place_in_queue(&self, uid: u32, waiting_since: u64) -> f64 {
        let own =
            self.of_users().filter(|record| record.uid == uid).flat_map(|record| self.slices_of(record));
        let holding = own.map(|(card, amount)| weight(amount, card.bookable)).sum();
        self.shares.rank(
            uid,
            self.users.weight(uid),
            holding,
            waiting_since as f64 / 1e3,
            self.now as f64 / 1e3,
        )
    }

    fn limits(&self) -> HeldByUsers<'_> {
        HeldByUsers::new(self.users, self.of_users(), self.table.offers())
    }

    pub fn scheduler<'s>(
        &'s self,
        loads: &'s [CardLoad],
        occupants: &'s [Occupant],
    ) -> Scheduler<'s, HeldByUsers<'s>> {
        let spare = self.users.config.spare_cards.map_or((loads.len() + 4) / 8, |count| count as usize);
        Scheduler::new(loads, occupants, self.placement(), self.limits()).sparing(spare)
    }

    /// The slices that will end by themselves.
    fn occupants(&self) -> Vec<Occupant> {
        let mut occupants = Vec::new();
        for record in self.of_users().filter(|record| record.kind == Kind::Command) {
            let started_at = record.started_at.unwrap_or(0);
            for (card, amount) in self.slices_of(record) {
                occupants.push(Occupant { card: card.index, amount, started_at });
            }
        }
        occupants
    }

    /// Offers `visit` the waiting jobs in the order in which they would be served, until it gives an answer.
    pub(super) fn visit_in_order<T>(
        &self,
        mut visit: impl FnMut(&Waiter, Rc<Verdict>) -> Option<T>,
    ) -> Option<T> {
        let mut by_user = Vec::new();
        for (uid, waiters) in self.queue.users() {
            let since = waiters[0].candidate.queued_at;
            by_user.push((self.place_in_queue(uid, since), since, waiters));
        }
        by_user.sort_by(|(place, since, _), (other_place, other_since, _)| {
            place.total_cmp(other_place).then(since.cmp(other_since))
        });
        let in_order = by_user.iter().flat_map(|(.., waiters)| *waiters);
        let mut promoted = Vec::from_iter(in_order.clone().filter(|waiter| waiter.promoted_at.is_some()));
        promoted.sort_by_key(|waiter| Reverse(waiter.promoted_at));
        let others = in_order.filter(|waiter| waiter.promoted_at.is_none());

        let occupants = self.occupants();
        let loads = self.loads();
        let mut scheduler = self.scheduler(&loads, &occupants);
        for waiter in promoted.into_iter().chain(others) {
            let verdict = scheduler.judge(&waiter.candidate);
            if let Some(answer) = visit(waiter, verdict) {
                return Some(answer);
            }
        }
        None
    }

    /// Returns the id of the first job that may start, and its record with the slices that it gets.
    pub fn next_to_start(&self, is_passed_over: impl Fn(&str) -> bool) -> Option<(String, Record)> {
        self.visit_in_order(|waiter, verdict| {
            let Verdict::Start(grants) = &*verdict else { return None };
            if is_passed_over(&waiter.id) || self.users.check_known(waiter.record.uid).is_err() {
                return None;
            }
            let record = waiter.record.clone().with(self.slices(waiter, grants));
            Some((waiter.id.clone(), record))
        })
    }

    /// Lists the slices in the order in which the job names its cards, so that it numbers them as on the bare machine.
    fn slices(&self, waiter: &Waiter, grants: &[ChosenCard]) -> Slices {
        let granted = |index| grants.iter().find(|grant| grant.card == index).map(|grant| grant.memory);
        let cards = self.table.offers().iter();
        let mut own = Vec::from_iter(cards.filter_map(|card| Some((card, granted(card.load.index)?))));
        own.sort_by_key(|(card, _)| place_in(waiter.named_cards.as_deref()?, card.load.index, &card.uuid));
        Slices {
            memory: own.into_iter().map(|(card, memory)| (card.uuid.clone(), memory)).collect(),
            core: waiter.candidate.request.core,
            suspendable: grants.iter().any(|grant| grant.suspendable),
        }
    }

    /// Returns true if a request that waits for this card would wait longer, once the `grower`'s slice there has gone
    /// from `before` to `after`.
    fn is_delayed(
        &self,
        request: &Request,
        card: &CardLoad,
        grower: &Record,
        [before, after]: [Amount; 2],
    ) -> bool {
        let with_grower_alone = CardLoad { booked: before, ..*card };
        if !with_grower_alone.fits(request.memory, request.core, request.suspendable) {
            // The request must wait for the grower's end anyway.
            return false;
        }
        let others = self.records.values().filter(|record| record.name != grower.name);
        let there =
            others.flat_map(|record| self.slices_of(record)).filter(|(own, _)| own.index == card.index);
        let there = Vec::from_iter(there.map(|(_, amount)| amount));
        // Suspendable slices do not simply add up.
        let any_suspends = card.honours(request.suspendable)
            || there.iter().chain([&after]).any(|one| one.suspendable.0 > 0);
        if any_suspends {
            return true;
        }
        let wanted = request.memory.on_card(card.bookable);
        let room = card.bookable.saturating_sub(card.foreign).saturating_sub(before.memory);
        let growth = after.memory.saturating_sub(before.memory);
        let sizes = Vec::from_iter(there.iter().map(|amount| amount.memory));
        delays(wanted, room, growth, &sizes)
    }

    /// The user of a waiting job that needs what a tenant would take by growing from `old` to `new`.
    pub fn overtaken_by_growth(&self, old: &Record, new: &Record) -> Option<u32> {
        let mut slices = self.slices_of(old).zip(self.slices_of(new));
        let ((card, before), (_, after)) =
            slices.find(|((_, before), (_, after))| after.memory > before.memory)?;
        let loads = self.loads();
        let limits = self.limits();
        // A sweep has thousands of equal jobs, and one look does for all of them.
        let mut seen = HashSet::new();
        self.visit_in_order(|Waiter { candidate, .. }, verdict| {
            let is_new = seen.insert((candidate.uid, candidate.request, candidate.eligible));
            if !is_new {
                return None;
            }
            let is_overtaken = match *verdict {
                // Another user's job may wait at a limit that it has in common with the grower.
                Verdict::OverLimit(_) if candidate.uid != old.uid && old.kind.container().is_none() => limits
                    .check(candidate.uid, candidate.least(&loads))
                    .is_err_and(|excess| limits.covers(&excess.holder, old.uid)),
                Verdict::OverLimit(_) | Verdict::BehindLimit { .. } => false,
                _ => candidate
                    .eligible(&[*card])
                    .any(|card| self.is_delayed(&candidate.request, card, old, [before, after])),
            };
            is_overtaken.then_some(candidate.uid)
        })
    }

    /// Answers a job in the queue that cannot start now.
    pub fn hold_back(&self, id: &str, waits: bool) -> Answer {
        let answer = |waiter: &Waiter, verdict: &Verdict| {
            let reason = self.explain(waiter, verdict);
            if waits {
                return Answer::Waits { reason };
            }
            let loads = self.loads();
            let without_foreign = |load: &CardLoad| CardLoad { foreign: Bytes(0), ..*load };
            let unhindered = Vec::from_iter(waiter.candidate.eligible(&loads).map(without_foreign));
            match place(&waiter.candidate.request, &unhindered, self.placement()) {
                Ok(_) => Answer::Hindered(Error::NoRoomNow(reason)),
                Err(_) => Answer::Refused(Error::NoRoomNow(reason)),
            }
        };
        let found =
            self.visit_in_order(|waiter, verdict| (waiter.id == id).then(|| answer(waiter, &verdict)));
        found.unwrap_or(Answer::Refused(Error::UnseenCaller))
    }
}
