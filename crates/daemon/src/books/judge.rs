//! Which waiting job may start, as the books stand, and why the others may not.

use super::events::Answer;
use super::limits::HeldByUsers;
use super::queue::{Queue, Waiter};
use super::users::Users;
use crate::error::Error;
use crate::gpu::cards::place_in;
use crate::tenants::record::{Kind, Record};
use gpuslice_admin::api;
use gpuslice_allocation::{
    AllocationTable, Amount, Bytes, CardLoad, FairShare, Grant, Occupant, Refusal, Scheduler, Slices,
    Strategy, TenantName, Verdict, place, weight,
};
use std::collections::BTreeMap;
use std::rc::Rc;

const MOST_HOLDERS_NAMED: usize = 4;
const MOST_WAITERS_SHOWN: usize = 1000;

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

    /// Pods have quotas of their own.
    fn of_users(&self) -> impl Iterator<Item = &Record> + Clone {
        self.records.values().filter(|record| record.kind.container().is_none())
    }

    /// Each slice with what its card offers.
    pub fn slices_of<'r>(&'r self, record: &'r Record) -> impl Iterator<Item = (&'r CardLoad, Amount)> {
        record.slices.iter().filter_map(|slice| {
            let card = self.table.offers().iter().find(|card| card.uuid == slice.card_uuid)?;
            Some((&card.load, Amount::slice(slice.memory, record.core).suspendable_if(record.suspendable)))
        })
    }

    /// The lower goes first.
    fn rank(&self, uid: u32, waiting_since: u64) -> f64 {
        let own =
            self.of_users().filter(|record| record.uid == uid).flat_map(|record| self.slices_of(record));
        let holding = own.map(|(card, amount)| weight(amount, card.bookable)).sum();
        self.shares.rank(uid, holding, waiting_since as f64 / 1e3, self.now as f64 / 1e3)
    }

    /// Offers `visit` the waiting jobs in the order in which they would be served, until it gives an answer.
    fn in_turn<T>(&self, mut visit: impl FnMut(&Waiter, Rc<Verdict>) -> Option<T>) -> Option<T> {
        let mut ranked = Vec::new();
        for (uid, waiters) in self.queue.users() {
            let since = waiters[0].candidate.queued_at;
            ranked.push((self.rank(uid, since), since, waiters));
        }
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let ending = self.of_users().filter(|record| record.kind == Kind::Command).flat_map(|record| {
            let started_at = record.started_at.unwrap_or(0);
            self.slices_of(record).map(move |(card, amount)| Occupant {
                card: card.index,
                amount,
                started_at,
            })
        });
        let occupants: Vec<Occupant> = ending.collect();
        let loads = self.loads();
        let limits = HeldByUsers::new(self.users, self.of_users());
        let mut scheduler = Scheduler::new(&loads, &occupants, self.placement(), limits);
        let mut waiters = ranked.iter().flat_map(|(.., waiters)| *waiters);
        waiters.find_map(|waiter| visit(waiter, scheduler.judge(&waiter.candidate)))
    }

    /// The job's id, and its record with the slices that it gets.
    pub fn next_to_start(&self, is_passed_over: impl Fn(&str) -> bool) -> Option<(String, Record)> {
        self.in_turn(|waiter, verdict| {
            let Verdict::Start(grants) = &*verdict else { return None };
            let may_start = !is_passed_over(&waiter.id) && self.users.check_known(waiter.record.uid).is_ok();
            may_start.then(|| (waiter.id.clone(), waiter.record.clone().with(self.slices(waiter, grants))))
        })
    }

    /// In the order in which the job names its cards, so that it numbers them as it would on the bare machine.
    fn slices(&self, waiter: &Waiter, grants: &[Grant]) -> Slices {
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

    /// For a job in the queue that cannot start now.
    pub fn hold_back(&self, id: &str, waits: bool) -> Answer {
        let answer = |waiter: &Waiter, verdict: &Verdict| {
            let reason = self.explain(verdict);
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
        let found = self.in_turn(|waiter, verdict| (waiter.id == id).then(|| answer(waiter, &verdict)));
        found.unwrap_or(Answer::Refused(Error::UnseenCaller))
    }

    fn explain(&self, verdict: &Verdict) -> String {
        let Verdict::NoRoom(refusal @ Refusal::NoRoom { full, .. }) = verdict else {
            return self.reason(verdict);
        };
        let is_there = |record: &&Record| {
            self.slices_of(record).any(|(card, _)| full.iter().any(|load| load.index == card.index))
        };
        let mut holders: Vec<&Record> = self.records.values().filter(is_there).collect();
        holders.sort_by_key(|record| std::cmp::Reverse((record.amount().memory, record.amount().core)));
        let described = holders.iter().take(MOST_HOLDERS_NAMED).map(|record| {
            let share = record.core.map_or(String::new(), |core| format!(" and {core}"));
            format!(
                "{} of user {} holds {}{share}",
                record.name,
                self.users.name(record.uid),
                record.amount().memory
            )
        });
        let more = holders
            .len()
            .checked_sub(MOST_HOLDERS_NAMED + 1)
            .map(|count| format!("{} more hold the rest", count + 1));
        let held = Some(Vec::from_iter(described.chain(more)).join(", ")).filter(|held| !held.is_empty());
        let most = refusal.most_that_fits().map(|(memory, core)| {
            let share = if core > 0 { format!(" --core {core}") } else { String::new() };
            format!("the most that fits now is --memory {}Mi{share}", memory.0 >> 20)
        });
        Vec::from_iter([Some(refusal.to_string()), held, most].into_iter().flatten()).join("; ")
    }

    fn reason(&self, verdict: &Verdict) -> String {
        match verdict {
            Verdict::Start(_) => "it is about to start".into(),
            Verdict::NoRoom(Refusal::NoRoom { full, .. }) if full.iter().all(|card| card.faulty) => {
                "its cards are out of service".into()
            }
            Verdict::NoRoom(_) => "no card has room".into(),
            Verdict::OverLimit(limit) => limit.clone(),
            Verdict::BehindLimit { uid } => {
                format!("an earlier job of user {} waits at a limit that covers both", self.users.name(*uid))
            }
            Verdict::Reserved { uid } => format!(
                "the room is kept for a larger job of user {}, which has waited",
                self.users.name(*uid)
            ),
        }
    }

    pub fn describe_queue(&self) -> Vec<api::Waiting> {
        let mut shown = Vec::new();
        self.in_turn(|Waiter { record, candidate, .. }, verdict| {
            let cards = Some(candidate.request.cards.get())
                .filter(|count| *count > 1)
                .map(|count| format!(" on {count} cards"));
            shown.push(api::Waiting {
                name: record.name.to_string(),
                user: self.users.name(record.uid),
                pid: record.first_process.pid,
                command: record.command.clone(),
                request: format!("{}{}", candidate.request, cards.unwrap_or_default()),
                waited_seconds: self.now.saturating_sub(candidate.queued_at) / 1000,
                reason: self.reason(&verdict),
            });
            (shown.len() == MOST_WAITERS_SHOWN).then_some(())
        });
        shown
    }
}
