//! Tells the books what has happened, and carries out what they decide.

use super::settings::Life;
use super::{choices::Choices, hardware::Hardware, holds::Holds, pods::Pods, watch::Watch};
use crate::audit::outsiders::{self, Foreign};
use crate::books::events::{Answer, Effect, Event};
use crate::books::{bookkeeper::Books, queue::Waiter, requests::Caller};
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
use std::collections::{BTreeMap, HashSet, VecDeque};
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
    /// Returns the answers to new jobs, by id.
    pub fn apply(&mut self, event: Event) -> BTreeMap<String, Answer> {
        let mut effects = VecDeque::from(self.books.apply(event, clock::steady()));
        let mut answers = BTreeMap::new();
        while let Some(effect) = effects.pop_front() {
            match effect {
                Effect::Open { job, record } => {
                    let outcome = self.open(job, *record);
                    effects.extend(self.books.apply(outcome, clock::steady()));
                }
                Effect::Answer { job, answer } => _ = answers.insert(job, answer),
                Effect::Wake(job) => self.queue_files().wake(&job),
                Effect::Tell { tenant, news } => self.tenants.tell(&tenant, &news),
                Effect::Suspend(tenant) => {
                    let folder = self.tenants.named(&tenant).map(|tenant| tenant.path().to_owned());
                    folder.map(|folder| {
                        self.tenants.mover().order(|receipt| Command::Suspend(folder, receipt))
                    });
                }
                Effect::Terminate { tenants, why } => self.tenants.terminate(&tenants, &why),
                Effect::Kill(tenants) => self.tenants.kill(&tenants),
            }
        }
        answers
    }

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
        let held = self.holds.take(&record.allocation());
        match held.and_then(|()| self.tenants.register(record, &self.hardware.cards)) {
            Ok(_) => Event::Opened(job),
            Err(cause) => Event::NotOpened(job, cause),
        }
    }

    pub fn queue_files(&self) -> QueueFiles {
        QueueFiles(self.tenants.storage().clone())
    }

    /// The exact look is dear, so it is for each user's first `exactly`.
    pub fn drop_ended_jobs(&mut self, exactly: usize, all_others: bool) {
        let has_ended = |(position, job): &(usize, &Waiter)| match job.record.first_process {
            ProcessId::NONE => false,
            process if *position < exactly => process.has_ended(),
            process => !process.may_be_running(),
        };
        let most = if all_others { usize::MAX } else { exactly };
        let jobs = self.books.queue().users().flat_map(|(_, jobs)| jobs.iter().enumerate().take(most));
        self.apply(Event::Left(jobs.filter(has_ended).map(|(_, job)| job.id.clone()).collect()));
    }

    /// The tenant of that name, if the caller may change it.
    pub fn authorize(&self, name: &str, caller: Caller) -> Result<&Tenant, Error> {
        let tenant = self.tenants.find(|record| record.name.to_string() == name);
        let tenant = tenant.ok_or_else(|| Error::NoSuchTenant(name.into()))?;
        caller.may_change(tenant.record(), self.books.users()).map(|()| tenant)
    }

    /// For after a tenant's record may have changed.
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
        let waiting: std::cell::LazyCell<HashSet<i32>, _> = std::cell::LazyCell::new(|| {
            self.books.queue().iter().map(|job| job.record.first_process.pid).collect()
        });
        let ended = self.tenants.reap(|pid| waiting.contains(&pid));
        ended.iter().for_each(|ended| self.release(ended));
    }

    /// For a tenant that has been removed.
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
        let used = |tenant: &Tenant| Event::Used {
            uid: tenant.record().uid,
            card_seconds: recorder.sample(tenant, &self.hardware.cards, auditor, &self.directory),
        };
        for event in Vec::from_iter(self.tenants.iter().map(used)) {
            self.apply(event);
        }
        let cards = &self.hardware.cards;
        let held = cards.list().iter().filter_map(|card| {
            let holder = self.holder_without_tenant(&card.uuid)?;
            let workload = workloads::blank(&holder, &self.pods.workload_of(&holder)?, &card.name);
            Some((workload, card, cards.probe(card).reading().0))
        });
        let held = Vec::from_iter(held);
        self.watch.recorder.sample_whole_cards(held.into_iter());
    }

    /// The container that has a card whole. A privileged one has a tenant, which stands for it.
    pub fn holder_without_tenant(&self, card_uuid: &str) -> Option<gpuslice_admin::api::Container> {
        let holder = self.pods.holder(self.books.table(), card_uuid)?;
        self.tenants.find(|record| record.kind.container() == Some(&holder)).is_none().then_some(holder)
    }

    /// For after a sample.
    pub fn note_idle_tenants(&mut self) {
        let idle = |tenant: &Tenant| Event::Idle {
            tenant: tenant.record().name.clone(),
            seconds: self.watch.recorder.times_of(tenant).1,
        };
        for event in Vec::from_iter(self.tenants.iter().map(idle)) {
            self.apply(event);
        }
    }

    /// Brings in step with the books what other daemons see, what the next one finds, and whose end is awaited.
    pub fn follow_books(&mut self) {
        self.holds.follow(self.books.table(), &self.tenants);
        self.pods.follow(self.books.table());
        let awaited =
            self.tenants.iter().filter(|tenant| !self.books.queue().is_empty() && !tenant.is_kept());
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
        // Their names are then known when a refusal needs them.
        self.users_of_other_daemons().for_each(|uid| _ = self.directory.account(uid));
        foreign
    }

    pub fn prove_cards(&mut self) {
        if !self.hardware.is_on_trial() {
            let Hardware { proofs, cards, sharing, .. } = &mut self.hardware;
            proofs.begin(cards, self.books.table(), |card| {
                sharing.get(&card.uuid).copied().unwrap_or_default()
            });
        }
    }

    pub fn prove_driver_limits(&mut self) {
        if !self.hardware.is_on_trial() {
            self.hardware.limit_proofs.begin(&self.hardware.cards, self.books.table());
        }
    }

    /// No memory may be booked while this is true. It lasts a second or two.
    pub fn is_proving_cards(&mut self) -> bool {
        self.hardware.limit_proofs.trials.collect();
        if self.hardware.proofs.trials.collect() {
            self.refresh_cards();
        }
        self.hardware.is_on_trial()
    }

    pub fn set_overbooking(&mut self, factor: Factor) {
        if self.hardware.proofs.set_factor(factor) && self.hardware.proofs.wants_overbooking() {
            self.refresh_cards();
            self.prove_cards();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tenants.is_empty() && self.books.queue().is_empty()
    }
}
