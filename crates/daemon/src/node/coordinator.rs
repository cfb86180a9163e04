//! Holds the node's parts, and calls them in the right order for each request.

use super::admission::Caller;
use super::allocations::Allocations;
use super::enrolment::{Enrolment, enrol};
use super::jobs::{Jobs, Submission};
use super::limits::wishes_suspendable;
use super::moves::{self, Announcer};
use super::orchestration::{CardInfo, Inventory, Orchestration, PodUpdate};
use super::policies::Policies;
use super::settings::{Role, Settings};
use super::status::{describe_card, describe_tenant, describe_users};
use super::stopping;
use crate::audit::auditor::Auditor;
use crate::audit::outsiders::{self, Foreign};
use crate::config::{directory::Directory, file::Config, users::Users};
use crate::containers::cdi::{CDI_FOLDER, Specs, qualified};
use crate::error::{Error, OnPath};
use crate::gpu::{cards::Cards, leases::CardLeases, monitor::HealthMonitor};
use crate::history::recorder::Recorder;
use crate::notices::Notices;
use crate::os::{processes::ProcessId, processes::boot_id, startup::is_better_placed};
use crate::queue::{exits::ExitWatch, waiters::Queue};
use crate::state::clock;
use crate::state::home::check_no_system_daemon;
use crate::state::shim::{install_shim, shim_path};
use crate::state::simulator::{CUDA_FILE, NVML_FILE, Simulator};
use crate::suspension::mover::{Command, Mover};
use crate::suspension::proofs::Proofs;
use crate::tenants::record::{Kind, Record};
use crate::tenants::{arbiter::Arbiter, registry::Tenants, tenant::Tenant};
use gpuslice_admin::api::Container;
use gpuslice_admin::{Application, Home, Tenure, api};
use gpuslice_allocation::{Card, CardLoad, Change, Factor, Strategy};
use gpuslice_timeshare::{Policy, Rules};
use nix::unistd::geteuid;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::{sync::Arc, time::Duration};
use tokio::sync::{Notify, oneshot};

/// Of each user's waiting jobs, so many are told from a zombie.
const MOST_CHECKED_FOR_STATUS: usize = 20;
pub const TRIAL_POLL: Duration = Duration::from_millis(10);

pub struct Node {
    home: Home,
    role: Role,
    placement: Strategy,
    simulator: Option<Simulator>,
    cards: Cards,
    health: HealthMonitor,
    policies: Policies,
    proofs: Proofs,
    announcer: Announcer,
    allocations: Allocations,
    tenants: Tenants,
    queue: Queue,
    exits: ExitWatch,
    users: Users,
    settings_problem: Option<String>,
    auditor: Auditor,
    recorder: Recorder,
    notices: Notices,
    /// The namespace and name of each pod, by UID.
    pod_names: BTreeMap<String, (String, String)>,
    is_closing: bool,
}

impl Node {
    /// Restores all that an earlier daemon had given out.
    pub fn start(
        home: Home,
        settings: &Settings,
        notices: Notices,
        directory: Directory,
        on_exit: Arc<Notify>,
    ) -> Result<Self, Error> {
        let config = &settings.config;
        let (boot_id, simulated) =
            (boot_id().on("read the boot's id for", home.path())?, !config.simulate.is_empty());
        clock::take_over(&home, &boot_id)?;
        if !simulated {
            check_no_system_daemon(&home)?;
        }
        let simulator =
            simulated.then(|| Simulator::install(&home, &config.simulate, &boot_id)).transpose()?;
        let simulator_folder = simulator.as_ref().map(Simulator::folder);
        let nvml = simulator_folder.map(|folder| folder.join(NVML_FILE)).or(settings.nvml.clone());
        let cuda = nvml.as_ref().map_or(CUDA_FILE.into(), |nvml| nvml.with_file_name(CUDA_FILE));
        let cards = Cards::discover(nvml)?;
        // On a full disk, the tenants that run still need their daemon.
        let _ = install_shim(&home).inspect_err(|cause| tracing::warn!("{cause}"));
        let (policies, (to_mover, inbox)) =
            (Policies::load(&home, settings.rules())?, std::sync::mpsc::channel());
        let ring = to_mover.clone();
        let arbiter =
            Arbiter::start(move || _ = ring.send(Command::Look)).on("start the arbiter for", home.path())?;
        let board = simulator.as_ref().map(Simulator::board).transpose()?;
        let mover =
            Mover::start((to_mover, inbox), arbiter.clone(), board).on("start the mover for", home.path())?;
        policies.announce(cards.list(), &arbiter);
        let specs = Specs {
            folder: config.cdi_folder.clone().unwrap_or(CDI_FOLDER.into()),
            host_root: settings.host_root.clone().unwrap_or("/".into()),
            simulator: simulator_folder.map(PathBuf::from),
        };
        let mut tenants = Tenants::load(home.clone(), boot_id.clone(), specs, (arbiter, mover), &cards)?;
        tenants.reap(|_| false);
        // A card that does not answer may be the one, and must not keep the others from their daemon.
        for record in tenants
            .iter()
            .map(Tenant::record)
            .filter(|record| cards.left_out().is_empty() && !record.is_for_containers())
        {
            if let Some(slice) =
                record.slices.iter().find(|slice| cards.with_uuid(&slice.card_uuid).is_none())
            {
                return Err(Error::CardGone(record.name.clone(), slice.card_uuid.clone()));
            }
        }
        let (has_agent, leases) = (settings.role == Role::Kubernetes, CardLeases::new(simulator_folder));
        let is_served = |waiting: &Record| {
            tenants
                .find(|record| (record.uid, &record.request_id) == (waiting.uid, &waiting.request_id))
                .is_some()
        };
        let mut node = Self {
            queue: Queue::load(home.clone(), &boot_id, is_served)?,
            exits: ExitWatch::start(on_exit).on("start a thread for", home.path())?,
            users: Users::new(config.clone(), directory),
            settings_problem: None,
            recorder: Recorder::start(settings.history.as_ref().unwrap_or(&home))?,
            proofs: Proofs::load(&home, &boot_id, &cards, cuda)?,
            announcer: Announcer::default(),
            health: HealthMonitor::load(&home, &boot_id)?,
            allocations: Allocations::load(
                &home,
                boot_id,
                has_agent,
                leases,
                tenants.iter().map(Tenant::record),
            )?,
            auditor: Auditor::new(config.on_violation.unwrap_or_default(), notices.clone(), &tenants),
            role: settings.role,
            placement: config.placement.unwrap_or_default(),
            pod_names: BTreeMap::new(),
            is_closing: false,
            home,
            simulator,
            cards,
            policies,
            tenants,
            notices,
        };
        let records =
            node.tenants.iter().map(Tenant::record).chain(node.queue.iter().map(|waiter| &waiter.record));
        node.users.directory().learn(records.map(|record| record.uid));
        node.cards.log();
        node.refresh();
        node.set_overbooking(config.overbook.unwrap_or_default());
        while node.is_proving_cards() {
            std::thread::sleep(TRIAL_POLL);
        }
        Ok(node)
    }

    fn prove_cards(&mut self) {
        self.proofs.begin(&self.cards, self.allocations.table());
    }

    /// No memory may be booked while this is true. It lasts a second or two.
    pub fn is_proving_cards(&mut self) -> bool {
        if self.proofs.collect() {
            self.refresh();
        }
        self.proofs.is_under_way()
    }

    fn set_overbooking(&mut self, factor: Factor) {
        if self.proofs.set_factor(factor) && self.proofs.wants_overbooking() {
            self.refresh();
            self.prove_cards();
        }
    }

    pub fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    fn simulator_folder(&self) -> Option<&Path> {
        self.simulator.as_ref().map(Simulator::folder)
    }

    /// Frees the slices of tenants whose last process has ended.
    fn reap(&mut self) {
        // A sweep has thousands of waiting processes, and looking at each is slow.
        let waiting: std::cell::LazyCell<HashSet<i32>, _> = std::cell::LazyCell::new(|| {
            self.queue.iter().map(|waiter| waiter.record.first_process.pid).collect()
        });
        let ended = self.tenants.reap(|pid| waiting.contains(&pid));
        ended.iter().for_each(|ended| self.release(ended));
    }

    fn jobs(&mut self) -> Jobs<'_> {
        Jobs {
            cards: &self.cards,
            allocations: &mut self.allocations,
            tenants: &mut self.tenants,
            queue: &mut self.queue,
            users: &self.users,
            shares: self.recorder.shares(),
            placement: self.placement,
        }
    }

    /// Starts the waiting jobs that fit now. Returns whether an ended process still holds memory that they may need.
    pub fn serve_queue(&mut self, after_an_exit: bool) -> bool {
        if after_an_exit {
            self.reap();
        }
        if self.is_proving_cards() {
            return false;
        }
        let lingers = !self.queue.is_empty() && self.refresh().iter().any(Foreign::lingers);
        // What fails, as on a full disk, is tried again in the next round.
        (!self.queue.is_empty()).then(|| self.jobs().serve());
        self.watch_exits();
        lingers
    }

    fn watch_exits(&mut self) {
        let ending = self.tenants.iter().filter(|tenant| !self.queue.is_empty() && !tenant.is_kept());
        self.exits.watch(ending.filter_map(|tenant| tenant.members.latest()).collect());
    }

    /// The settings that can change while the daemon runs. With a `problem` alone, they stay as they are.
    pub fn configure(&mut self, config: Option<Config>, problem: Option<String>) {
        if let Some(config) = config {
            if self
                .policies
                .set_default(Rules { policy: config.policy.unwrap_or_default(), ..Rules::default() })
            {
                self.policies.announce(self.cards.list(), self.tenants.arbiter());
            }
            self.auditor.set_on_violation(config.on_violation.unwrap_or_default());
            self.set_overbooking(config.overbook.unwrap_or_default());
            self.placement = config.placement.unwrap_or_default();
            self.users.set_config(config);
            self.jobs().dismiss_impossible();
        }
        self.settings_problem = problem;
        self.settings_problem.iter().for_each(|problem| tracing::error!("{problem}"));
    }

    fn release(&mut self, ended: &Tenant) {
        self.recorder.sample(ended, &self.cards, &self.auditor, &self.users);
        self.recorder.forget(ended);
        self.auditor.forget(ended);
        self.allocations.release(&ended.record().owner());
        self.allocations.keep_up();
    }

    /// Tells the table what the cards offer now. Returns what programs outside gpuslice hold of each.
    fn refresh(&mut self) -> Vec<Foreign> {
        let foreign = outsiders::measure(&self.cards, &self.tenants, self.auditor.processes());
        let offered = self.cards.list().iter().zip(&foreign).map(|(card, foreign)| {
            let (max_slices, faulty) = (self.policies.most_slices(), self.health.fault(card).is_some());
            let load = CardLoad {
                max_slices,
                faulty,
                foreign: foreign.memory,
                overbook: self.proofs.overbook(card),
                immovable: self.tenants.mover().immovable(card.index),
                ..CardLoad::empty(card.index, card.bookable)
            };
            Card { uuid: card.uuid.clone(), model: card.name.clone(), load }
        });
        self.allocations.set_cards(offered.collect());
        foreign
    }

    /// None while cards are being proven. With `patient`, also where memory that is about to come free may be all that
    /// is missing.
    pub fn admit(
        &mut self,
        application: &Application,
        caller: Caller,
        tenure: Tenure,
        patient: bool,
    ) -> Result<Option<api::AdmitResponse>, Error> {
        // A daemon cannot win back the priority and the limits that it inherited, so it makes way for a better
        // one. Only a caller that repeats its request will start that one.
        let may_replace_us = self.role == Role::OnDemand
            && application.request_id.is_some()
            && caller.uid == geteuid().as_raw();
        self.is_closing |= may_replace_us && is_better_placed(caller.pid);
        if self.is_closing {
            return Err(Error::Closing);
        }
        let mut submission = self.jobs().repeat(application, caller)?;
        let mut lingers = false;
        if submission.is_none() {
            // Root may have set the machine up since this daemon started.
            if self.simulator.is_none() {
                check_no_system_daemon(&self.home)?;
            }
            self.reap();
            lingers = self.refresh().iter().any(Foreign::lingers);
            if wishes_suspendable(application, application.owners_uid().unwrap_or(caller.uid), &self.users) {
                self.prove_cards();
            }
            if self.is_proving_cards() {
                return Ok(None);
            }
            submission = Some(self.jobs().submit(application, caller, tenure)?);
            self.watch_exits();
        }
        match submission {
            Some(Submission::Admitted(path)) => {
                Ok(self.tenants.iter().find(|tenant| tenant.path() == path).map(|tenant| {
                    let (admitted, is_asked) = (self.admitted(tenant), application.suspendable == Some(true));
                    let why = moves::why_resident(tenant.record(), &self.proofs).filter(|_| is_asked);
                    api::AdmitResponse { notice: why.or(admitted.notice), ..admitted }
                }))
            }
            Some(Submission::Waiting(queued)) => {
                Ok(Some(api::AdmitResponse { queued: Some(queued), ..Default::default() }))
            }
            Some(Submission::Refused(cause, fits_but_for_foreign))
                if !(patient && lingers && fits_but_for_foreign) =>
            {
                Err(cause)
            }
            _ => Ok(None),
        }
    }

    pub fn enrol(&mut self, process: ProcessId, visible: Option<&str>) -> Enrolment {
        enrol(process, visible, &self.cards, &mut self.tenants)
    }

    pub fn leave_queue(&mut self, uid: u32, request_id: &str) {
        self.queue.remove_where(|_, waiter| {
            waiter.record.uid == uid && waiter.record.request_id.as_deref() == Some(request_id)
        });
    }

    pub fn enter(&mut self, name: &str, caller: Caller) -> Result<api::AdmitResponse, Error> {
        if let Ok(Some(process)) = ProcessId::find(caller.pid) {
            self.tenants.expect_entry(process);
        }
        self.tenants.finish_endings();
        let tenant = caller.authorize(name, &self.tenants)?;
        // The caller asks again. It would be killed with those who are there now.
        if tenant.ending.is_some() && tenant.is_kept() {
            return Err(Error::Closing);
        }
        tenant
            .record()
            .kind
            .device()
            .map(|_| self.admitted(tenant))
            .ok_or_else(|| Error::NotEnterable(tenant.record().name.clone()))
    }

    fn admitted(&self, tenant: &Tenant) -> api::AdmitResponse {
        let record = tenant.record();
        api::AdmitResponse {
            name: record.name.to_string(),
            folder: tenant.path().display().to_string(),
            shim: if record.without_shim {
                String::new()
            } else {
                shim_path(&self.home).display().to_string()
            },
            card_uuids: record.slices.iter().map(|slice| slice.card_uuid.clone()).collect(),
            device: record.kind.device().map(qualified),
            simulator: self.simulator_folder().map(|folder| folder.display().to_string()),
            notice: self.starvation(record).filter(|_| record.core.is_none()),
            is_making_room: tenant.must_not_start(),
            queued: None,
        }
    }

    fn starvation(&self, record: &Record) -> Option<String> {
        let starves = |Card { uuid, load, .. }: &Card| {
            record.slice_on(uuid).is_some()
                && load.core_free() == 0
                && load.booked.best_effort > 0
                && self.policies.of(uuid).heeds_shares()
        };
        let card = self.allocations.table().cards().into_iter().find(starves)?.load.index;
        Some(format!(
            "all the time of card {card} is booked, so slices without --core are sure of only 1% of it"
        ))
    }

    /// Changes all of the tenant's slices, or none. Returns what the user should know.
    pub fn resize(&mut self, name: &str, change: Change, caller: Caller) -> Result<Option<String>, Error> {
        self.reap();
        self.refresh();
        self.jobs().resize(name, change, caller)?;
        self.tenants.tell_mover(&self.cards);
        tracing::info!(tenant = name, uid = caller.uid, "resized");
        let record = caller.authorize(name, &self.tenants)?.record();
        let mut policies = record.slices.iter().map(|slice| (slice.card, self.policies.of(&slice.card_uuid)));
        let ignored = policies.find(|(_, policy)| !policy.heeds_shares());
        let ignored = ignored
            .map(|(card, policy)| format!("card {card} has the {policy} policy, which ignores shares"));
        Ok(change.core.and(ignored.or_else(|| self.starvation(record))))
    }

    /// Ends waiting jobs, and sends SIGTERM to tenants. Returns the folders of those.
    pub fn stop(
        &mut self,
        request: &api::StopRequest,
        uid: Option<u32>,
        caller: Caller,
    ) -> Result<Vec<PathBuf>, Error> {
        self.reap();
        stopping::begin(request, uid, caller, &mut self.tenants, &mut self.queue, &self.users)
    }

    pub fn has_stopped(&mut self, paths: &[PathBuf]) -> Result<bool, Error> {
        self.serve_queue(true);
        stopping::is_done(paths, &mut self.tenants)
    }

    pub fn delete(&mut self, name: &str, caller: Caller) -> Result<(), Error> {
        self.reap();
        let record = caller.authorize(name, &self.tenants)?.record();
        let own = record.kind.device().ok_or_else(|| Error::NoDevice(record.name.clone()))?.to_owned();
        let name = record.name.clone();
        if self.tenants.find_entered().contains(&name) {
            return Err(Error::Entered(name));
        }
        self.delete_devices(|device| device == own)
    }

    pub fn delete_devices(&mut self, is_meant: impl Fn(&str) -> bool) -> Result<(), Error> {
        while let Some(tenant) = self.tenants.find(|record| record.kind.device().is_some_and(&is_meant)) {
            if tenant.folder().has_gpu_processes() || !self.auditor.bypassing(tenant).is_empty() {
                return Err(Error::InUse(tenant.record().name.clone()));
            }
            let path = tenant.path().to_owned();
            self.tenants.remove(&path).inspect(|deleted| self.release(deleted));
        }
        Ok(())
    }

    /// With no `cards`, for all of them.
    pub fn set_policy(&mut self, policy: Policy, cards: &[String], caller: Caller) -> Result<(), Error> {
        if !caller.is_operator() {
            return Err(Error::NotOperator("change a card's policy"));
        }
        self.policies.choose(policy, cards, self.cards.list(), caller.uid)?;
        self.policies.announce(self.cards.list(), self.tenants.arbiter());
        Ok(())
    }

    pub fn orchestration(&mut self) -> Orchestration<'_> {
        Orchestration {
            home: &self.home,
            cards: &self.cards,
            allocations: &mut self.allocations,
            tenants: &mut self.tenants,
        }
    }

    pub fn update_pods(&mut self, update: PodUpdate) {
        if self.policies.set_default(update.rules) {
            self.policies.announce(self.cards.list(), self.tenants.arbiter());
        }
        self.set_overbooking(update.overbook);
        self.orchestration().release_ended(&update);
        self.pod_names = update.pods;
        if self.tenants.iter().any(Tenant::is_released) {
            self.reap();
        }
        self.allocations.keep_up();
        self.refresh();
    }

    pub fn inventory(&self) -> Inventory {
        let cards = self.cards.list().iter().map(|card| CardInfo {
            index: card.index,
            uuid: card.uuid.clone(),
            name: card.name.clone(),
            minor: card.minor,
            total: card.total,
        });
        let exempt = self.tenants.iter().filter_map(|tenant| match tenant.record() {
            Record { kind: Kind::Claim { device, container }, without_shim: true, .. } => {
                Some((device.clone(), container.clone()))
            }
            _ => None,
        });
        Inventory {
            driver_version: self.cards.driver_version().into(),
            simulator: self.simulator_folder().map(PathBuf::from),
            cards: cards.collect(),
            table: self.allocations.table().clone(),
            not_overbooked: Vec::from_iter(
                self.cards.list().iter().filter(|_| self.proofs.wants_overbooking()).filter_map(|card| {
                    Some(format!(
                        "card {} is not overbooked: {}",
                        card.index,
                        self.proofs.failure(&card.uuid)?
                    ))
                }),
            ),
            claims_without_shim: exempt.collect(),
        }
    }

    /// The container that has a card whole.
    fn holder(&self, card_uuid: &str) -> Option<Container> {
        self.allocations.table().placements().find_map(|(uid, placement)| {
            let mut whole = placement.containers.iter().filter(|placed| placed.whole);
            let placed = whole.rfind(|placed| placed.cards.iter().any(|grant| grant.uuid == card_uuid))?;
            let (namespace, pod) = self.pod_names.get(uid).cloned().unwrap_or_default();
            Some(Container { namespace, pod, pod_uid: uid.clone(), name: placed.container.clone() })
        })
    }

    fn sample(&mut self) {
        self.tenants
            .iter()
            .for_each(|tenant| self.recorder.sample(tenant, &self.cards, &self.auditor, &self.users));
    }

    /// The answer comes once the history is written.
    pub fn flush_history(&mut self) -> oneshot::Receiver<()> {
        self.reap();
        self.sample();
        self.recorder.flush()
    }

    pub fn status(&mut self) -> api::StatusResponse {
        self.reap();
        self.sample();
        self.queue.drop_ended(MOST_CHECKED_FOR_STATUS, true);
        let foreign = self.refresh();
        let (waiting, booked) = (self.jobs().describe_queue(), self.allocations.table().cards());
        let cards =
            self.cards.list().iter().zip(booked).zip(foreign).map(|((card, booked), foreign)| api::Card {
                policy: self.policies.of(&card.uuid).to_string(),
                holder: self.holder(&card.uuid),
                cannot_suspend: self.proofs.failure(&card.uuid).cloned(),
                overbooking_withheld: self.proofs.wants_overbooking() && booked.load.overbook.is_none(),
                ..describe_card(card, booked.load, &foreign, &self.cards, &self.health, &self.users)
            });
        let left_out = self
            .cards
            .left_out()
            .iter()
            .map(|(&index, reason)| api::LeftOut { index, reason: reason.clone() });
        api::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            driver_version: self.cards.driver_version().into(),
            simulated: self.simulator.is_some(),
            simulator: self.simulator_folder().map(|folder| folder.display().to_string()),
            cards: cards.collect(),
            tenants: self
                .tenants
                .iter()
                .map(|tenant| {
                    let suspension = self.tenants.mover().report(tenant.path()).map(|report| report.shown);
                    describe_tenant(
                        tenant,
                        suspension,
                        &self.cards,
                        &self.auditor,
                        &self.recorder,
                        &self.users,
                    )
                })
                .collect(),
            left_out: left_out.collect(),
            waiting,
            users: describe_users(&self.recorder, &self.queue, &self.users),
            settings_problem: self.settings_problem.clone(),
            history_problem: self.recorder.problem(),
            directory_problem: self.users.directory().problem(),
        }
    }

    /// For a state folder that was removed.
    pub fn put_back_files(&mut self) {
        let _ = self.simulator.as_ref().map(|simulator| simulator.put_back(&self.home));
        self.tenants.mend(&self.cards, true);
        self.queue.iter().for_each(|waiter| _ = self.queue.store(waiter));
        self.policies.save_again();
        self.health.save_again();
        self.allocations.save_again();
    }

    /// The periodic work. What is dear and rarely needed is done only `thoroughly`.
    pub fn keep_house(&mut self, thoroughly: bool) {
        for (card, fault) in self.health.check(&self.cards, &self.notices) {
            let message = format!("is on card {}, which is out of service: {fault}", card.index);
            let present = self
                .tenants
                .iter()
                .map(Tenant::record)
                .filter(|record| record.slice_on(&card.uuid).is_some());
            present.for_each(|record| self.notices.of_tenant(record, "GPULost", message.clone()));
            self.holder(&card.uuid).inspect(|holder| self.notices.of_container(holder, "GPULost", &message));
        }
        if thoroughly {
            self.look_for_cards();
            if self.proofs.wants_overbooking() {
                self.prove_cards();
            }
            let _ = self.simulator.as_ref().map(|simulator| simulator.put_back(&self.home));
        }
        self.tenants.mend(&self.cards, thoroughly);
        self.tenants.tell_of_faults(|slice| {
            let card = self.cards.with_uuid(&slice.card_uuid);
            let fault = card.map_or(Some("the driver does not show it"), |card| self.health.fault(card))?;
            Some(format!("card {} is out of service: {fault}", slice.card))
        });
        self.auditor.run(&self.cards, &mut self.tenants, self.allocations.table(), &self.users);
        if thoroughly || self.tenants.any_may_have_ended() {
            self.reap();
        }
        self.tenants.enforce_time_limits();
        self.tenants.finish_endings();
        moves::pin(&mut self.tenants, &mut self.allocations, &self.cards, &self.notices);
        self.announcer.announce(&self.tenants, &self.notices);
        self.sample();
        self.recorder.flush_if_due();
        self.queue.drop_ended(1, thoroughly);
        self.serve_queue(false);
        self.allocations.keep_up();
    }

    /// For cards that were left out at the start.
    fn look_for_cards(&mut self) {
        let new = self.cards.look_again();
        if new.is_empty() {
            return;
        }
        self.policies.announce(self.cards.list(), self.tenants.arbiter());
        for card in self.cards.list().iter().filter(|card| new.contains(&card.index)) {
            self.notices.of_node("GPURecovered", format!("card {} is in service again", card.index), false);
            self.tenants.reschedule(&card.uuid, &self.cards);
        }
        self.refresh();
    }

    pub fn is_idle(&self) -> bool {
        self.tenants.is_empty() && self.queue.is_empty()
    }

    /// From then on nobody is admitted. Returns whether the daemon is to end, for this or another reason.
    pub fn close_if(&mut self, may_end_when_idle: bool) -> bool {
        self.is_closing |= may_end_when_idle && self.is_idle();
        self.is_closing
    }
}
