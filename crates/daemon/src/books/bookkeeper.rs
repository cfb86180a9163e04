//! The books' state, and how each event changes it. Times are in milliseconds, by the steady clock.

use super::ending::Ending;
use super::events::{Answer, Effect, Event};
use super::idle::{IdleSpell, Step};
use super::judge::Judge;
use super::limits::allowed_cards;
use super::queue::{Queue, Waiter};
use super::users::Users;
use crate::config::file::Config;
use crate::error::Error;
use crate::tenants::record::{Kind, Record};
use gpuslice_admin::api::in_words;
use gpuslice_allocation::{
    Allocation, AllocationTable, Amount, Arrival, Bytes, CardGrant, CardLoad, Conflict, FairShare, Owner,
    Placed, TenantName,
};
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

/// A pass ends after so many jobs have failed to open. On a full disk, every job would fail.
const MOST_FAILURES: usize = 8;

/// One pass over the queue. It lasts until each `Effect::Open` has been answered. Jobs are given by id.
#[derive(Default)]
struct Pass {
    /// The jobs whose folders are being made, each with its tenant's name.
    opening: BTreeMap<String, (Waiter, TenantName)>,
    failed: BTreeMap<String, Error>,
    /// New jobs without an answer yet, each with its user and whether it may wait.
    applicants: BTreeMap<String, (u32, bool)>,
    /// A job has given its room back, so the queue must be served again.
    must_repeat: bool,
}

pub struct Books {
    table: AllocationTable,
    records: BTreeMap<TenantName, Record>,
    endings: BTreeMap<TenantName, Ending>,
    idle: BTreeMap<TenantName, IdleSpell>,
    queue: Queue,
    users: Users,
    shares: FairShare,
    pass: Pass,
}

impl Books {
    /// `table` has only pods. The other allocations come with their tenants' records.
    pub fn new(config: Config, table: AllocationTable, shares: FairShare) -> Self {
        Self {
            table,
            records: BTreeMap::new(),
            endings: BTreeMap::new(),
            idle: BTreeMap::new(),
            queue: Queue::default(),
            users: Users { config, accounts: BTreeMap::new() },
            shares,
            pass: Pass::default(),
        }
    }

    pub fn table(&self) -> &AllocationTable {
        &self.table
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> + Clone {
        self.records.values()
    }

    pub fn endings(&self) -> &BTreeMap<TenantName, Ending> {
        &self.endings
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn users(&self) -> &Users {
        &self.users
    }

    pub fn judge(&self, now: u64) -> Judge<'_> {
        let Self { table, records, queue, users, shares, .. } = self;
        Judge { table, records, queue, users, shares, now }
    }

    pub fn is_free(&self, name: &TenantName) -> bool {
        !self.records.contains_key(name)
    }

    /// Returns `first`, with a number after it if it is taken.
    pub fn free_name(&self, first: TenantName) -> Result<TenantName, Error> {
        if self.is_free(&first) {
            return Ok(first);
        }
        let mut numbered = (2..).map_while(|count| format!("{first}.{count}").parse().ok());
        let free = numbered.find(|name| self.is_free(name));
        free.ok_or(Error::NameTaken(first))
    }

    /// Books room that is not asked for through the queue: a pod's, a claim's, or that of a resize.
    pub fn admit(&mut self, owner: Owner, allocation: Allocation, arrival: Arrival) -> Result<(), Conflict> {
        self.table.admit(owner, allocation, arrival)
    }

    /// Frees room that `admit` has booked, and that has no tenant's record.
    pub fn release(&mut self, owner: &Owner) {
        self.table.release(owner);
    }

    pub fn apply(&mut self, event: Event, now: u64) -> Vec<Effect> {
        match event {
            Event::Offered(cards) => self.table.set_cards(cards),
            Event::Configured(config) => return self.configure(*config, now),
            Event::LookedUp(accounts) => self.users.accounts = accounts,
            Event::Tick => return self.tick(now),

            Event::Applied { job, waits } => {
                // Every job joins the queue for one pass, so none gets ahead of one that has waited.
                self.pass.applicants.insert(job.id.clone(), (job.record.uid, waits));
                self.queue.push(*job);
                return self.serve(now);
            }
            Event::StillWaiting(job) if self.is_served(&job) => return vec![Effect::Wake(job.id)],
            Event::StillWaiting(job) => self.queue.push(*job),
            Event::Left(jobs) => return self.dismiss(jobs),
            Event::Promoted(job) => self.queue.promote(&job, now),
            Event::Eligible(cards) => self.queue.set_eligible(&cards),
            Event::RoomChecked => return self.serve(now),
            Event::Opened(job) => return self.finish_opening(job, now),
            Event::NotOpened(job, cause) => {
                if let Some(waiter) = self.give_up_opening(&job) {
                    self.queue.put_back(waiter);
                }
                self.pass.failed.insert(job, cause);
                return self.continue_pass(now);
            }
            Event::Abandoned(job) => {
                self.give_up_opening(&job);
                let mut effects = vec![Effect::Wake(job)];
                effects.append(&mut self.continue_pass(now));
                return effects;
            }

            Event::Recorded(record) => self.enter_record(*record),
            Event::Used { uid, card_seconds } => self.shares.charge(uid, card_seconds, now as f64 / 1e3),
            Event::Idle { tenant, seconds } => {
                if let Some(effect) = self.note_idle(tenant, seconds, now) {
                    return vec![effect];
                }
            }
            Event::Ended(tenant) => self.remove_tenant(&tenant),

            Event::Stopped { tenants, why } => return vec![self.terminate(tenants, why, now)],
            Event::StillEnding { tenant, began } => {
                self.endings.insert(tenant, Ending::begin(began));
            }
            Event::ComingBack(tenant) => {
                if let Some(ending) = self.endings.get_mut(&tenant) {
                    ending.put_off(now);
                }
            }
            Event::Emptied(tenant) => {
                self.endings.remove(&tenant);
            }
        }
        Vec::new()
    }

    /// Jobs that their user's limits no longer allow ask again, and are refused.
    fn configure(&mut self, config: Config, now: u64) -> Vec<Effect> {
        self.users.config = config;
        let loads = self.judge(now).loads();
        let forbidden = self.queue.iter().filter(|job| self.is_forbidden(job, &loads));
        self.dismiss(forbidden.map(|job| job.id.clone()).collect())
    }

    /// Returns true if the settings would refuse this job even on an empty machine.
    fn is_forbidden(&self, Waiter { candidate, record, .. }: &Waiter, loads: &[CardLoad]) -> bool {
        let users = &self.users;
        let least = candidate.least(loads);
        let is_too_large =
            users.check_limits(candidate.uid, Amount::default(), least, &BTreeMap::new()).is_err();
        let is_too_long = record.kind == Kind::Command
            && users
                .max_time(record.uid)
                .is_some_and(|most| record.time_limit_seconds.is_none_or(|own| own > most));
        let has_forbidden_card = candidate.eligible & !allowed_cards(candidate.uid, users) != 0;
        let has_too_many_cards =
            users.max_cards(candidate.uid).is_some_and(|most| candidate.request.cards.get() > most);
        is_too_large || is_too_long || has_forbidden_card || has_too_many_cards
    }

    fn dismiss(&mut self, jobs: BTreeSet<String>) -> Vec<Effect> {
        if !jobs.is_empty() {
            self.queue.retain(|job| !jobs.contains(&job.id));
        }
        jobs.into_iter().map(Effect::Wake).collect()
    }

    /// Returns true if the last daemon admitted this job, but did not live to wake it.
    fn is_served(&self, Waiter { record: asked, .. }: &Waiter) -> bool {
        self.records().any(|record| record.uid == asked.uid && record.request_id == asked.request_id)
    }

    /// Books the room of every waiting job that may start.
    fn serve(&mut self, now: u64) -> Vec<Effect> {
        let mut effects = Vec::new();
        while self.pass.failed.len() < MOST_FAILURES
            && let Some((job, record)) =
                self.judge(now).next_to_start(|job| self.pass.failed.contains_key(job))
        {
            match self.book(&job, record, now) {
                Ok(record) => effects.push(Effect::Open { job, record: Box::new(record) }),
                Err(cause) => {
                    self.pass.failed.insert(job, cause);
                }
            }
        }
        if self.pass.opening.is_empty() { self.end_pass(now) } else { effects }
    }

    fn book(&mut self, job: &str, record: Record, now: u64) -> Result<Record, Error> {
        let queued_at =
            self.queue.of_user(record.uid).find(|waiter| waiter.id == job).map(|job| job.candidate.queued_at);
        let waited_seconds = now.saturating_sub(queued_at.unwrap_or(now)) / 1000;
        let name = self.free_name(record.name.clone())?;
        let record = Record { name, started_at: Some(now), waited_seconds, ..record };
        self.table.admit(record.owner(), record.allocation(), Arrival::New)?;
        self.records.insert(record.name.clone(), record.clone());
        if self.queue.of_user(record.uid).next().is_some_and(|oldest| oldest.id == job) {
            self.shares.note_start(record.uid, now as f64 / 1e3);
        }
        if let Some(waiter) = self.queue.remove(record.uid, job) {
            self.pass.opening.insert(job.into(), (waiter, record.name.clone()));
        }
        Ok(record)
    }

    fn finish_opening(&mut self, job: String, now: u64) -> Vec<Effect> {
        let Some((_, name)) = self.pass.opening.remove(&job) else { return Vec::new() };
        let news = match self.pass.applicants.remove(&job) {
            Some(_) => Effect::Answer { job, answer: Answer::Started(name) },
            None => Effect::Wake(job),
        };
        let mut effects = vec![news];
        effects.append(&mut self.continue_pass(now));
        effects
    }

    fn give_up_opening(&mut self, job: &str) -> Option<Waiter> {
        let (waiter, name) = self.pass.opening.remove(job)?;
        self.remove_tenant(&name);
        self.pass.must_repeat = true;
        Some(waiter)
    }

    /// Once the last `Effect::Open` has been answered, this repeats the pass or ends it.
    fn continue_pass(&mut self, now: u64) -> Vec<Effect> {
        if !self.pass.opening.is_empty() {
            return Vec::new();
        }
        if mem::take(&mut self.pass.must_repeat) { self.serve(now) } else { self.end_pass(now) }
    }

    /// Answers the new jobs that have not started. Older jobs that have failed are tried again in the next pass.
    fn end_pass(&mut self, now: u64) -> Vec<Effect> {
        let Pass { applicants, mut failed, .. } = mem::take(&mut self.pass);
        let mut effects = Vec::new();
        for (job, (uid, waits)) in applicants {
            let answer = match failed.remove(&job) {
                Some(cause) => Answer::Refused(cause),
                None => self.judge(now).hold_back(&job, waits),
            };
            if !matches!(answer, Answer::Waits { .. }) {
                self.queue.remove(uid, &job);
            }
            effects.push(Effect::Answer { job, answer });
        }
        effects
    }

    fn enter_record(&mut self, record: Record) {
        self.table.restore(record.owner(), record.allocation());
        match record.growth_apart() {
            Some((owner, growth)) => self.table.restore(owner, growth),
            None => self.table.release(&Owner::Growth(record.name.clone())),
        }
        self.bring_pod_in_step(&record);
        self.records.insert(record.name.clone(), record);
    }

    /// Corrects a pod's allocation by its container's record. A crash during a resize may have left the pod's outdated.
    fn bring_pod_in_step(&mut self, record: &Record) {
        let Kind::Container { container } = &record.kind else { return };
        let Some(placement) = self.table.placement(&container.pod_uid) else { return };
        let Some(placed) = placement.of_container(&container.name) else { return };
        let grant =
            |uuid: &String, memory: Bytes| CardGrant { uuid: uuid.clone(), mib: (memory.0 >> 20) as u32 };
        let recorded = Placed {
            cards: record.slices.iter().map(|slice| grant(&slice.card_uuid, slice.request())).collect(),
            core: record.core,
            suspendable: record.suspendable,
            ..placed.clone()
        };
        let corrected = Allocation::Pod(placement.replacing(&recorded));
        self.table.restore(Owner::Pod(container.pod_uid.clone()), corrected);
    }

    fn remove_tenant(&mut self, tenant: &TenantName) {
        self.endings.remove(tenant);
        self.idle.remove(tenant);
        if let Some(record) = self.records.remove(tenant) {
            self.table.release(&record.owner());
            self.table.release(&Owner::Growth(record.name));
        }
    }

    /// A tenant that is ending already keeps the time at which its ending began.
    fn terminate(&mut self, tenants: Vec<TenantName>, why: String, now: u64) -> Effect {
        let mut began = BTreeMap::new();
        for name in tenants {
            let ending = self.endings.entry(name.clone()).or_insert(Ending::begin(now));
            began.insert(name, ending.began);
        }
        Effect::Terminate { tenants: began, why }
    }

    fn note_idle(&mut self, tenant: TenantName, seconds: u64, now: u64) -> Option<Effect> {
        let record = self.records.get(&tenant)?;
        if record.kind != Kind::Command || self.endings.contains_key(&tenant) {
            return None;
        }
        let suspend_after = self.users.suspend_idle_after(record.uid).filter(|_| record.suspendable);
        let end_after = self.users.end_idle_after(record.uid);
        let spell = self.idle.entry(tenant.clone()).or_default();
        let step = spell.advance(seconds, suspend_after, end_after)?;
        let idle = format!("has left the GPU idle for {}", in_words(seconds));
        Some(match step {
            Step::Suspend => Effect::Suspend(tenant),
            Step::Warn(left) => {
                let news = format!("{idle}, and will be ended in {} unless it computes", in_words(left));
                Effect::Tell { tenant, news }
            }
            Step::End => self.terminate(vec![tenant], format!("is ended: it {idle}"), now),
        })
    }

    fn tick(&mut self, now: u64) -> Vec<Effect> {
        let mut by_limit = BTreeMap::<u64, Vec<TenantName>>::new();
        let jobs = self.records().filter(|record| record.kind == Kind::Command);
        for record in jobs.filter(|record| !self.endings.contains_key(&record.name)) {
            let Some((limit, started_at)) = record.time_limit_seconds.zip(record.started_at) else {
                continue;
            };
            if now.saturating_sub(started_at) / 1000 >= limit {
                by_limit.entry(limit).or_default().push(record.name.clone());
            }
        }
        let mut effects = Vec::new();
        for (limit, tenants) in by_limit {
            let why = format!("is ended: it has run for its time limit of {}", in_words(limit));
            effects.push(self.terminate(tenants, why, now));
        }
        let overdue = self.endings.iter().filter(|(_, ending)| ending.overdue(now).is_some());
        let overdue = Vec::from_iter(overdue.map(|(name, _)| name.clone()));
        if !overdue.is_empty() {
            effects.push(Effect::Kill(overdue));
        }
        effects
    }
}
