//! The way of `run` and `create` into the table: through the user's limits and the queue.
//!
//! Every request joins the queue for one pass, so none gets ahead of a job that has waited.

use super::admission::{self, Caller};
use super::allocations::Allocations;
use super::limits::{HeldByUsers, holdings, with_defaults};
use crate::config::users::Users;
use crate::error::Error;
use crate::gpu::cards::{Card, Cards, least_context, place_in};
use crate::os::processes::ProcessId;
use crate::queue::waiters::{MOST_PER_USER, Queue, Waiter};
use crate::state::clock;
use crate::tenants::members::Tie;
use crate::tenants::record::{Kind, Record};
use crate::tenants::{registry::Tenants, resize, tenant::Tenant};
use gpuslice_admin::{Application, Tenure, api};
use gpuslice_allocation::{
    Amount, Bytes, Candidate, CardLoad, Change, FairShare, Grant, Occupant, Refusal, Request, Scheduler,
    Slices, Strategy, Verdict, place, weight,
};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

const MOST_HOLDERS_NAMED: usize = 4;
/// In one pass. On a full disk every job would fail.
const MOST_FAILURES: usize = 8;
const MOST_WAITERS_SHOWN: usize = 1000;

pub enum Submission {
    /// With the tenant's folder.
    Admitted(PathBuf),
    Waiting(api::Queued),
    /// With whether it would fit but for memory that programs outside gpuslice hold.
    Refused(Error, bool),
}

/// The parts of the node that these calls use. The table must have been told what the cards offer now.
pub struct Jobs<'a> {
    pub cards: &'a Cards,
    pub allocations: &'a mut Allocations,
    pub tenants: &'a mut Tenants,
    pub queue: &'a mut Queue,
    pub users: &'a Users,
    pub shares: &'a mut FairShare,
    pub placement: Strategy,
}

impl Jobs<'_> {
    fn loads(&self) -> Vec<CardLoad> {
        self.allocations.table().cards().iter().map(|card| card.load).collect()
    }

    /// Pods have quotas of their own.
    fn of_users(&self) -> impl Iterator<Item = &Record> + Clone {
        self.tenants.iter().map(Tenant::record).filter(|record| record.kind.container().is_none())
    }

    /// Each slice with its card.
    fn slices_of<'r>(&'r self, record: &'r Record) -> impl Iterator<Item = (&'r Card, Amount)> {
        record.slices.iter().filter_map(|slice| {
            Some((
                self.cards.with_uuid(&slice.card_uuid)?,
                Amount::slice(slice.memory, record.core).suspendable_if(record.suspendable),
            ))
        })
    }

    /// Offers `visit` the waiting jobs in the order in which they would be served, until it gives an answer.
    fn judge<T>(&self, mut visit: impl FnMut(&Waiter, Rc<Verdict>) -> Option<T>) -> Option<T> {
        let (loads, now) = (self.loads(), clock::steady() as f64 / 1e3);
        let ending = self.of_users().filter(|record| record.kind == Kind::Command).flat_map(|record| {
            self.slices_of(record).map(|(card, amount)| Occupant {
                card: card.index,
                amount,
                started_at: record.started_at.unwrap_or(0),
            })
        });
        let occupants: Vec<Occupant> = ending.collect();
        let ranked = self.queue.users().map(|(uid, waiters)| {
            let own =
                self.of_users().filter(|record| record.uid == uid).flat_map(|record| self.slices_of(record));
            let (holding, since) = (
                own.map(|(card, amount)| weight(amount, card.bookable)).sum(),
                waiters[0].candidate.queued_at,
            );
            (self.shares.rank(uid, holding, since as f64 / 1e3, now), since, waiters)
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let limits = HeldByUsers::new(self.users, self.of_users());
        let mut scheduler = Scheduler::new(&loads, &occupants, self.placement, limits);
        ranked
            .iter()
            .flat_map(|(.., waiters)| *waiters)
            .find_map(|waiter| visit(waiter, scheduler.judge(&waiter.candidate)))
    }

    /// Starts every waiting job that may start. Returns each one's folder by its id, or why it stays in the queue.
    pub fn serve(&mut self) -> BTreeMap<String, Result<PathBuf, Error>> {
        let mut outcomes = BTreeMap::new();
        let mut failures = 0;
        while let Some((id, record)) = self.judge(|waiter, verdict| match &*verdict {
            Verdict::Start(grants)
                if !outcomes.contains_key(&waiter.id)
                    && self.users.check_known(waiter.record.uid).is_ok() =>
            {
                let slices = self.slices(&waiter.candidate.request, grants, waiter.named_cards.as_deref());
                Some((waiter.id.clone(), waiter.record.clone().with(slices)))
            }
            _ => None,
        }) {
            let uid = record.uid;
            let has_ended = record.first_process != ProcessId::NONE && record.first_process.has_ended();
            let outcome = if has_ended { Err(Error::UnseenCaller) } else { self.start(record) };
            let stays = outcome.is_err() && !has_ended;
            outcomes.insert(id.clone(), outcome);
            if stays {
                failures += 1;
                if failures == MOST_FAILURES {
                    break;
                }
                continue;
            }
            if self.queue.of_user(uid).next().is_some_and(|oldest| oldest.id == id) {
                self.shares.note_start(uid, clock::steady() as f64 / 1e3);
            }
            self.queue.remove(uid, &id);
        }
        outcomes
    }

    fn start(&mut self, record: Record) -> Result<PathBuf, Error> {
        let record = Record { name: self.tenants.free_name(record.name.clone())?, ..record };
        admission::take_in(record, self.allocations, self.tenants, self.cards)
            .map(|tenant| tenant.path().into())
    }

    /// Has the jobs ask again that their user's limits no longer allow, so that they are refused.
    pub fn dismiss_impossible(&mut self) {
        let (loads, users) = (self.loads(), self.users);
        self.queue.remove_where(|_, Waiter { candidate, .. }| {
            users
                .check_limits(candidate.uid, Amount::default(), candidate.least(&loads), &BTreeMap::new())
                .is_err()
        });
    }

    /// The tenant that a job was started from, if the job cannot start before that one has ended.
    fn blocking_ancestor(&self, process: ProcessId, candidate: &Candidate) -> Option<&Record> {
        let lineage = Vec::from_iter(process.lineage());
        let named = process.marks().ok().and_then(|marks| marks.folder);
        let is_above = |tenant: &&Tenant| {
            named.as_deref() == Some(tenant.path())
                || lineage.iter().any(|&above| tenant.members.contains(above))
        };
        let above = Vec::from_iter(self.tenants.iter().filter(is_above).map(Tenant::record));
        let mut loads = Vec::from_iter(candidate.eligible(&self.loads()).map(CardLoad::emptied));
        for (card, amount) in above.iter().flat_map(|record| self.slices_of(record)) {
            loads
                .iter_mut()
                .filter(|load| load.index == card.index)
                .for_each(|load| load.booked = load.booked.plus(amount));
        }
        let allowed = self.users.check_limits(
            candidate.uid,
            Amount::default(),
            candidate.least(&loads),
            &holdings(above.iter().copied()),
        );
        above
            .first()
            .copied()
            .filter(|_| allowed.is_err() || place(&candidate.request, &loads, self.placement).is_err())
    }

    /// In the order in which the job names its cards, so that it numbers them as it would on the bare machine.
    fn slices(&self, request: &Request, grants: &[Grant], named: Option<&str>) -> Slices {
        let granted =
            |card: &'_ Card| grants.iter().find(|grant| grant.card == card.index).map(|grant| grant.memory);
        let mut own: Vec<_> =
            self.cards.list().iter().filter_map(|card| Some((card, granted(card)?))).collect();
        own.sort_by_key(|(card, _)| place_in(named?, card.index, &card.uuid));
        Slices {
            memory: own.into_iter().map(|(card, memory)| (card.uuid.clone(), memory)).collect(),
            core: request.core,
            suspendable: grants.iter().any(|grant| grant.suspendable),
        }
    }

    /// Fails for a request that would not fit even on an empty machine.
    fn candidate(&self, application: &Application, uid: u32, caller: Caller) -> Result<Candidate, Error> {
        let mut cards: Vec<&Card> = self.cards.list().iter().collect();
        if let Some(list) = &application.candidates {
            cards.retain(|card| card.is_named_in(list));
            cards.first().ok_or_else(|| Error::NoCandidates(list.clone()))?;
        }
        let largest = cards.iter().map(|card| card.bookable).max().unwrap_or_default();
        let request @ Request { memory, .. } = with_defaults(application, uid, self.users, largest);
        let least = cards.iter().map(|card| least_context(&card.name)).min().unwrap_or_default();
        cards.retain(|card| memory.on_card(card.bookable) > least_context(&card.name));
        if cards.is_empty() {
            return Err(Error::NeverFits(format!(
                "{memory} of memory is too little: a CUDA context alone takes over {least} here; ask for 1Gi or more"
            )));
        }
        let empty: Vec<CardLoad> =
            cards.iter().map(|card| CardLoad::empty(card.index, card.bookable)).collect();
        place(&request, &empty, self.placement)?;
        let eligible = cards.iter().fold(0, |bits, card| bits | 1u64.checked_shl(card.index).unwrap_or(0));
        let candidate = Candidate { uid, request, eligible, queued_at: clock::steady() };
        let alone =
            self.users.check_limits(uid, Amount::default(), candidate.least(&empty), &BTreeMap::new());
        let asker = if caller.uid == uid { "ask for less" } else { "raise that limit, or ask for less" };
        alone.map(|()| candidate).map_err(|limit| Error::NeverFits(format!("{}; {asker}", limit.words)))
    }

    fn tenant_for(&self, is_meant: impl Fn(&Record) -> bool) -> Option<Submission> {
        self.tenants.find(is_meant).map(|tenant| Submission::Admitted(tenant.path().into()))
    }

    /// The answer to a request that has been made before.
    pub fn repeat(&mut self, application: &Application, caller: Caller) -> Result<Option<Submission>, Error> {
        let Some(id) = &application.request_id else { return Ok(None) };
        let is_same = |record: &Record| {
            record.request_id.as_ref() == Some(id)
                && (record.uid == caller.uid || application.owner.is_some() && caller.is_operator())
        };
        if let Some(tenant) = self.tenants.find_mut(is_same) {
            if tenant.record().kind == Kind::Command {
                tenant.members.add(admission::first_process(application, caller)?, Tie::Certain);
            }
            return Ok(self.tenant_for(is_same));
        }
        let wake = self
            .queue
            .of_user(caller.uid)
            .find(|waiter| is_same(&waiter.record))
            .map(|waiter| self.queue.store(waiter));
        Ok(wake.transpose()?.map(|wake| {
            Submission::Waiting(api::Queued {
                wake: wake.display().to_string(),
                reason: "see `gpuslice status`".into(),
            })
        }))
    }

    pub fn submit(
        &mut self,
        application: &Application,
        caller: Caller,
        tenure: Tenure,
    ) -> Result<Submission, Error> {
        let record = admission::draft(application, caller, tenure, self.tenants, self.users)?;
        let (uid, name, candidate) =
            (record.uid, record.name.clone(), self.candidate(application, record.uid, caller)?);
        if application.name.is_some() && self.queue.iter().any(|waiter| waiter.record.name == name) {
            return Err(Error::NameTaken(name));
        }
        let waits = application.wait && tenure == Tenure::Process;
        if let Some(above) = waits.then(|| self.blocking_ancestor(record.first_process, &candidate)).flatten()
        {
            return Err(Error::NoRoomNow(format!(
                "it was started from tenant {}, which holds what it would wait for; give that one less, or start this one outside it",
                above.name
            )));
        }
        if waits && self.queue.of_user(uid).nth(MOST_PER_USER - 1).is_some() {
            return Err(Error::NoRoomNow(format!(
                "user {} has {MOST_PER_USER} jobs in the queue, which is the most; try again later",
                self.users.name(uid)
            )));
        }
        let waiter = Waiter::new(record, candidate, application.candidates.clone());
        let id = waiter.id.clone();
        self.queue.push(waiter);
        let outcome = match self.serve().remove(&id) {
            Some(outcome) => outcome.map(Submission::Admitted),
            None => self.hold_back(&id, waits),
        };
        if !matches!(outcome, Ok(Submission::Waiting(_))) {
            self.queue.remove(uid, &id);
        }
        outcome
    }

    /// For a job in the queue that cannot start now.
    fn hold_back(&self, id: &str, waits: bool) -> Result<Submission, Error> {
        let answer = |waiter: &Waiter, verdict: &Verdict| {
            let reason = self.explain(verdict);
            if waits {
                let wake = self.queue.store(waiter)?.display().to_string();
                return Ok(Submission::Waiting(api::Queued { wake, reason }));
            }
            let loads = self.loads();
            let without_foreign = |load: &CardLoad| CardLoad { foreign: Bytes(0), ..*load };
            let unhindered = Vec::from_iter(waiter.candidate.eligible(&loads).map(without_foreign));
            let would_fit = place(&waiter.candidate.request, &unhindered, self.placement).is_ok();
            Ok(Submission::Refused(Error::NoRoomNow(reason), would_fit))
        };
        let found = self.judge(|waiter, verdict| (waiter.id == id).then(|| answer(waiter, &verdict)));
        found.unwrap_or(Err(Error::UnseenCaller))
    }

    fn explain(&self, verdict: &Verdict) -> String {
        let Verdict::NoRoom(refusal @ Refusal::NoRoom { full, .. }) = verdict else {
            return self.reason(verdict);
        };
        let is_there = |record: &&Record| {
            self.slices_of(record).any(|(card, _)| full.iter().any(|load| load.index == card.index))
        };
        let mut holders: Vec<&Record> = self.tenants.iter().map(Tenant::record).filter(is_there).collect();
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
        self.judge(|Waiter { record, candidate, .. }, verdict| {
            let cards = Some(candidate.request.cards.get())
                .filter(|count| *count > 1)
                .map(|count| format!(" on {count} cards"));
            shown.push(api::Waiting {
                name: record.name.to_string(),
                user: self.users.name(record.uid),
                pid: record.first_process.pid,
                command: record.command.clone(),
                request: format!("{}{}", candidate.request, cards.unwrap_or_default()),
                waited_seconds: clock::steady().saturating_sub(candidate.queued_at) / 1000,
                reason: self.reason(&verdict),
            });
            (shown.len() == MOST_WAITERS_SHOWN).then_some(())
        });
        shown
    }

    /// An owner stays within their limits, and within what an operator has set.
    pub fn resize(&mut self, name: &str, change: Change, caller: Caller) -> Result<(), Error> {
        let tenant = caller.authorize(name, self.tenants)?;
        let (old, path) = (tenant.record().clone(), tenant.path().to_owned());
        if !caller.is_operator() {
            let new = resize::plan(tenant, &self.allocations.table().cards(), |_| change)?;
            let gains_time = new.core != old.core
                && new.core.zip(old.core).is_none_or(|(new, old)| new.percent() > old.percent());
            if old.is_size_fixed && (gains_time || new.amount().memory > old.amount().memory) {
                return Err(Error::SizeFixed(old.name));
            }
            self.users
                .check_limits(old.uid, old.amount(), new.amount(), &holdings(self.of_users()))
                .map_err(|limit| Error::NeverFits(limit.words))?;
            if new.core.is_none() && old.core.is_some() && self.users.tightest(old.uid).core.is_some() {
                return Err(Error::NeverFits(
                    "your time is limited, so each of your slices needs a share".into(),
                ));
            }
        }
        admission::resize(
            &path,
            |_| change,
            |planned| (planned.owner(), planned.allocation()),
            self.allocations,
            self.tenants,
        )?;
        match self.tenants.at(&path).filter(|_| caller.uid != old.uid && !old.is_size_fixed) {
            Some(tenant) => tenant.rewrite(Record { is_size_fixed: true, ..tenant.record().clone() }),
            None => Ok(()),
        }
    }
}
