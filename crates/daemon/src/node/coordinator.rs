//! Tells the books what has happened, and carries out what they decide.

use super::settings::Life;
use super::{choices::Choices, hardware::Hardware, holds::Holds, pods::Pods, watch::Watch};
use crate::audit::outsiders::{self, Foreign};
use crate::books::events::{Answer, Effect, Event};
use crate::books::{bookkeeper::Books, requests::Caller};
use crate::config::directory::Directory;
use crate::error::Error;
use crate::gpu::probe::Pending;
use crate::history::workloads;
use crate::os::{processes::ProcessId, sync::wall_clock};
use crate::queue::{exits::ExitWatch, files::QueueFiles};
use crate::state::clock;
use crate::suspension::mover::Command;
use crate::tenants::{record::Record, registry::Tenants, tenant::Tenant};
use gpuslice_allocation::{Factor, Occupancy};
use gpuslice_timeshare::Policy;
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::path::Path;

pub struct Node {
    pub books: Books,
    pub tenants: Tenants,
    pub hardware: Hardware,
    pub watch: Watch,
    pub holds: Holds,
    pub pods: Pods,
    pub choices: Choices,
    pub exits: ExitWatch,
    pub directory: Directory,
    pub life: Life,
}

impl Node {
    /// Tells the books of an event, and carries out all that follows from it. Returns the answers to new jobs, by id.
    pub fn apply(&mut self, event: Event) -> BTreeMap<String, Answer> {
        let mut effects = VecDeque::from(self.books.apply(event, clock::steady()));
        let mut answers = BTreeMap::new();
        while let Some(effect) = effects.pop_front() {
            match effect {
                Effect::Open { job, record } => {
                    let outcome = self.open(job, *record);
                    let further_effects = self.books.apply(outcome, clock::steady());
                    effects.extend(further_effects);
                }
                Effect::Answer { job, answer } => {
                    answers.insert(job, answer);
                }
                Effect::Wake(job) => self.queue_files().wake(&job),
                Effect::Tell { tenant, news } => self.tenants.tell(&tenant, &news),
                Effect::Suspend(tenant) => {
                    if let Some(tenant) = self.tenants.named(&tenant) {
                        let folder = tenant.path().to_owned();
                        // Nobody waits for this move, so the receipt is not kept.
                        self.tenants.mover().order(|receipt| Command::Suspend(folder, receipt));
                    }
                }
                Effect::Terminate { tenants, why } => self.tenants.terminate(&tenants, &why),
                Effect::Kill(tenants) => self.tenants.kill(&tenants),
            }
        }
        answers
    }

    /// Makes the tenant of a job whose room is booked. Returns the event that tells the books how that went.
    fn open(&mut self, job: String, mut record: Record) -> Event {
        if record.first_process != ProcessId::NONE && record.first_process.has_ended() {
            // A sweep's other jobs may have gone with it.
            self.drop_ended_jobs(0, true);
            return Event::Abandoned(job);
        }
        if record.is_for_containers() {
            // A slice of `create` has a process only while it waits.
            record.first_process = ProcessId::NONE;
            record.start_countdown(wall_clock());
        }
        let is_parallel = |uuid: &&String| self.hardware.policies.of(uuid) == Policy::Parallel;
        let parallel_card = record.slices.iter().map(|slice| &slice.card_uuid).find(is_parallel);
        record.mps_folder = parallel_card.map(|uuid| self.hardware.mps.folder(uuid).display().to_string());
        if let Err(cause) = self.holds.take(&record.allocation()) {
            return Event::NotOpened(job, cause);
        }
        match self.tenants.register(record, &self.hardware.cards) {
            Ok(_) => Event::Opened(job),
            Err(cause) => Event::NotOpened(job, cause),
        }
    }

    pub fn queue_files(&self) -> QueueFiles {
        QueueFiles(self.tenants.storage().clone())
    }

    /// Takes the jobs whose process has ended out of the queue.
    ///
    /// The exact check is slow, so only each user's first `exactly` jobs get it. With `all_others`, the rest get a quick
    /// check, which a zombie or a reused pid can fool.
    pub fn drop_ended_jobs(&mut self, exactly: usize, all_others: bool) {
        let most = if all_others { usize::MAX } else { exactly };
        let mut ended = BTreeSet::new();
        for (_, jobs) in self.books.queue().users() {
            for (position, job) in jobs.iter().enumerate().take(most) {
                let has_ended = match job.record.first_process {
                    ProcessId::NONE => false,
                    process if position < exactly => process.has_ended(),
                    process => !process.may_be_running(),
                };
                if has_ended {
                    ended.insert(job.id.clone());
                }
            }
        }
        self.apply(Event::Left(ended));
    }

    /// The tenant of that name, if the caller may change it.
    pub fn authorize(&self, name: &str, caller: Caller) -> Result<&Tenant, Error> {
        let tenant = self.tenants.find(|record| record.name.to_string() == name);
        let tenant = tenant.ok_or_else(|| Error::NoSuchTenant(name.into()))?;
        caller.may_change(tenant.record(), self.books.users())?;
        Ok(tenant)
    }

    /// Tells the books and the mover of a tenant whose record may have changed.
    pub fn note_change(&mut self, tenant: &Path) {
        if let Some(record) = self.tenants.at(tenant).map(|tenant| tenant.record().clone()) {
            self.apply(Event::Recorded(Box::new(record)));
            self.tenants.tell_mover(&self.hardware.cards);
        }
    }

    /// Has the driver's limits follow a tenant's quotas. Returns the calls that are under way for that.
    pub fn limit_in_driver(&self, path: &Path) -> Vec<Pending<()>> {
        let tenant = self.tenants.iter().find(|tenant| tenant.path() == path);
        tenant.map(|tenant| self.limit_tenant_in_driver(tenant)).unwrap_or_default()
    }

    pub fn limit_tenant_in_driver(&self, tenant: &Tenant) -> Vec<Pending<()>> {
        let Hardware { cards, health, limit_proofs, .. } = &self.hardware;
        let is_well = |uuid: &str| cards.with_uuid(uuid).is_some_and(|card| health.fault(card).is_none());
        let may_limit = |uuid: &str| limit_proofs.holds_on(uuid) && is_well(uuid);
        self.tenants.driver_limits().follow(tenant, cards, may_limit)
    }

    /// Frees the slices of tenants whose last process has ended.
    pub fn reap(&mut self) {
        // A sweep has thousands of waiting processes, and looking at each is slow.
        let waiting: LazyCell<HashSet<i32>, _> =
            LazyCell::new(|| self.books.queue().iter().map(|job| job.record.first_process.pid).collect());
        let ended = self.tenants.reap(|pid| waiting.contains(&pid));
        for tenant in &ended {
            self.release(tenant);
        }
    }

    /// Counts the last use of a tenant that has been removed, and frees its room.
    pub fn release(&mut self, ended: &Tenant) {
        let Watch { recorder, auditor, .. } = &mut self.watch;
        let card_seconds = recorder.sample(ended, &self.hardware.cards, auditor, &self.directory);
        recorder.forget(ended);
        auditor.forget(ended);
        self.apply(Event::Used { uid: ended.record().uid, card_seconds });
        self.apply(Event::Ended(ended.record().name.clone()));
        self.follow_books();
    }

    /// Counts each tenant's use since its last sample.
    pub fn sample(&mut self) {
        let Watch { recorder, auditor, .. } = &mut self.watch;
        let mut events = Vec::new();
        for tenant in self.tenants.iter() {
            let card_seconds = recorder.sample(tenant, &self.hardware.cards, auditor, &self.directory);
            events.push(Event::Used { uid: tenant.record().uid, card_seconds });
        }
        for event in events {
            self.apply(event);
        }
        let cards = &self.hardware.cards;
        let held = cards.list().iter().filter_map(|card| {
            let holder = self.holder_without_tenant(&card.uuid)?;
            let workload = workloads::blank(&holder, &self.pods.workload_of(&holder)?, &card.name);
            let (reading, _age) = cards.probe(card).reading();
            Some((workload, card, reading))
        });
        let held = Vec::from_iter(held);
        self.watch.recorder.sample_whole_cards(held.into_iter());
    }

    /// The container that has a card whole. None if it has a tenant, as a privileged one does, which stands for it.
    pub fn holder_without_tenant(&self, card_uuid: &str) -> Option<gpuslice_admin::api::Container> {
        let holder = self.pods.holder(self.books.table(), card_uuid)?;
        let has_tenant = self.tenants.find(|record| record.kind.container() == Some(&holder)).is_some();
        if has_tenant { None } else { Some(holder) }
    }

    /// Tells the books for how long each tenant has been idle, as of the last sample.
    pub fn note_idle_tenants(&mut self) {
        let idle = |tenant: &Tenant| {
            let (_age, seconds) = self.watch.recorder.times_of(tenant);
            Event::Idle { tenant: tenant.record().name.clone(), seconds }
        };
        for event in Vec::from_iter(self.tenants.iter().map(idle)) {
            self.apply(event);
        }
    }

    /// Brings three things in step with the books: the holds on cards, the stored pods, and the watched processes.
    pub fn follow_books(&mut self) {
        self.holds.follow(self.books.table(), &self.tenants);
        self.pods.follow(self.books.table());
        // A tenant's end is urgent only while jobs wait for room.
        let jobs_wait = !self.books.queue().is_empty();
        let awaited = self.tenants.iter().filter(|tenant| jobs_wait && !tenant.is_kept());
        self.exits.watch(awaited.filter_map(|tenant| tenant.members.latest()).collect());
    }

    fn users_of_other_daemons(&self) -> impl Iterator<Item = u32> {
        self.books.table().offers().iter().filter_map(|card| match card.load.occupancy {
            Occupancy::OtherDaemon { uid } => Some(uid),
            _ => None,
        })
    }

    /// Tells the books of the users who have or want a slice, and of one who is about to ask.
    pub fn refresh_users(&mut self, newcomer: Option<u32>) {
        let owners = self.books.records().map(|record| record.uid);
        let waiting = self.books.queue().users().map(|(uid, _)| uid);
        let uids = HashSet::<u32>::from_iter(
            owners.chain(waiting).chain(newcomer).chain(self.users_of_other_daemons()),
        );
        self.apply(Event::LookedUp(self.directory.accounts(uids.into_iter())));
    }

    /// Tells the books what the cards offer, by the latest survey. Returns what programs outside gpuslice hold of each.
    pub fn refresh_cards(&mut self) -> Vec<Foreign> {
        let known = self.watch.auditor.processes();
        let foreign = outsiders::measure(&self.watch.survey, &self.hardware.cards, &self.tenants, known);
        let mut offers = self.hardware.offers(&foreign, self.tenants.mover());
        self.holds.mark_others(&mut offers);
        self.apply(Event::Offered(offers));
        // Asking starts a lookup, so these users' names are known by the time that a refusal needs them.
        for uid in self.users_of_other_daemons() {
            self.directory.account(uid);
        }
        foreign
    }

    /// Starts the trial moves that are due, unless a trial is under way.
    pub fn prove_cards(&mut self) {
        if !self.hardware.is_on_trial() {
            let Hardware { proofs, cards, sharing, .. } = &mut self.hardware;
            proofs.begin(cards, self.books.table(), |card| {
                sharing.get(&card.uuid).copied().unwrap_or_default()
            });
        }
    }

    /// Starts the trials of the driver's memory limit that are due, unless a trial is under way.
    pub fn prove_driver_limits(&mut self) {
        if !self.hardware.is_on_trial() {
            self.hardware.limit_proofs.begin(&self.hardware.cards, self.books.table());
        }
    }

    /// Judges the trials that are over, and returns true if any is still under way. No memory may be booked during a
    /// trial, which lasts a second or two.
    pub fn is_proving_cards(&mut self) -> bool {
        self.hardware.limit_proofs.trials.collect();
        let has_new_verdicts = self.hardware.proofs.trials.collect();
        if has_new_verdicts {
            self.refresh_cards();
        }
        self.hardware.is_on_trial()
    }

    pub fn set_overbooking(&mut self, factor: Factor) {
        let has_changed = self.hardware.proofs.set_factor(factor);
        if has_changed && self.hardware.proofs.wants_overbooking() {
            self.refresh_cards();
            self.prove_cards();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tenants.is_empty() && self.books.queue().is_empty()
    }
}
