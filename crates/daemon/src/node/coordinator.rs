//! Holds the node's parts, and calls them in the right order for each request.

use super::admission::{self, Caller};
use super::allocations::Allocations;
use super::orchestration::{CardInfo, Inventory, Orchestration, PodUpdate};
use super::policies::Policies;
use super::settings::{Role, Settings};
use super::status::{describe_card, describe_tenant};
use crate::api::application::{Application, Tenure};
use crate::api::{self, Container};
use crate::audit::auditor::Auditor;
use crate::audit::outsiders::{self, Foreign};
use crate::containers::cdi::{CDI_FOLDER, Specs, qualified};
use crate::error::{Error, OnPath};
use crate::gpu::{cards::Cards, leases::CardLeases, monitor::HealthMonitor};
use crate::notices::Notices;
use crate::os::{processes::boot_id, startup::is_better_placed};
use crate::state::home::Home;
use crate::state::shim::{install_shim, shim_path};
use crate::state::simulator::{NVML_FILE, Simulator};
use crate::tenants::record::{Kind, Record};
use crate::tenants::{arbiter::Arbiter, registry::Tenants, tenant::Tenant};
use gpuslice_allocation::{Bytes, Card, CardLoad, Change, Strategy, TenantName};
use gpuslice_timeshare::Policy;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub struct Node {
    home: Home,
    role: Role,
    placement: Strategy,
    simulator: Option<Simulator>,
    cards: Cards,
    health: HealthMonitor,
    policies: Policies,
    allocations: Allocations,
    tenants: Tenants,
    auditor: Auditor,
    notices: Notices,
    /// The namespace and name of each pod, by UID.
    pod_names: BTreeMap<String, (String, String)>,
    is_closing: bool,
}

impl Node {
    /// Restores all that an earlier daemon had given out.
    pub fn start(home: Home, settings: &Settings, notices: Notices) -> Result<Self, Error> {
        let (boot_id, simulated) =
            (boot_id().on("read the boot's id for", home.path())?, !settings.simulate.is_empty());
        let simulator =
            simulated.then(|| Simulator::install(&home, &settings.simulate, &boot_id)).transpose()?;
        let simulator_folder = simulator.as_ref().map(Simulator::folder);
        let cards =
            Cards::discover(simulator_folder.map(|folder| folder.join(NVML_FILE)).or(settings.nvml.clone()))?;
        // On a full disk, the tenants that run still need their daemon.
        let _ = install_shim(&home).inspect_err(|cause| tracing::warn!("{cause}"));
        let (arbiter, policies) = (
            Arbiter::start().on("start the arbiter for", home.path())?,
            Policies::load(&home, settings.rules)?,
        );
        policies.announce(cards.list(), &arbiter);
        let specs = Specs {
            folder: settings.cdi_folder.clone().unwrap_or(CDI_FOLDER.into()),
            host_root: settings.host_root.clone().unwrap_or("/".into()),
            simulator: simulator_folder.map(PathBuf::from),
        };
        let mut tenants = Tenants::load(home.clone(), boot_id.clone(), specs, arbiter, &cards)?;
        tenants.reap();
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
        let mut node = Self {
            health: HealthMonitor::load(&home, &boot_id)?,
            allocations: Allocations::load(
                &home,
                boot_id,
                has_agent,
                leases,
                tenants.iter().map(Tenant::record),
            )?,
            auditor: Auditor::new(settings.on_violation, notices.clone(), &tenants),
            role: settings.role,
            placement: settings.placement,
            pod_names: BTreeMap::new(),
            is_closing: false,
            home,
            simulator,
            cards,
            policies,
            tenants,
            notices,
        };
        node.cards.log();
        node.refresh();
        Ok(node)
    }

    fn simulator_folder(&self) -> Option<&Path> {
        self.simulator.as_ref().map(Simulator::folder)
    }

    /// Frees the slices of tenants whose last process has ended.
    fn reap(&mut self) {
        self.tenants.reap().iter().for_each(|ended| self.release(ended));
    }

    fn release(&mut self, ended: &Tenant) {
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
                ..CardLoad::empty(card.index, card.bookable)
            };
            Card { uuid: card.uuid.clone(), model: card.name.clone(), load }
        });
        self.allocations.set_cards(offered.collect());
        foreign
    }

    /// With `patient`, gives None where memory that is about to come free may be all that is missing.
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
        self.reap();
        let is_repeat = |record: &Record| {
            record.request_id.is_some()
                && record.request_id == application.request_id
                && record.uid == caller.uid
        };
        if let Some(tenant) = self.tenants.find(is_repeat) {
            return Ok(Some(self.admitted(tenant)));
        }
        let draft = admission::draft(application, caller, tenure, &self.tenants)?;
        let lingers = self.refresh().iter().any(Foreign::lingers);
        let mut cards = self.allocations.table().cards();
        let chosen = admission::choose_slices(application, cards.clone(), self.placement);
        cards.iter_mut().for_each(|card| card.load.foreign = Bytes(0));
        if chosen.is_err()
            && patient
            && lingers
            && admission::choose_slices(application, cards, self.placement).is_ok()
        {
            return Ok(None);
        }
        let name = draft.name.clone();
        admission::take_in(draft.with(chosen?), &mut self.allocations, &mut self.tenants, &self.cards)?;
        Ok(self.tenants.find(|record| record.name == name).map(|tenant| self.admitted(tenant)))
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
        Some(format!("all the time of card {card} is booked, so slices without --core share 1% of it"))
    }

    /// Changes all of the tenant's slices, or none. Returns what the user should know.
    pub fn resize(&mut self, name: &str, change: Change, caller: Caller) -> Result<Option<String>, Error> {
        self.reap();
        self.refresh();
        let path = caller.authorize(name, &self.tenants)?.path().to_owned();
        admission::resize(
            &path,
            |_| change,
            |planned| (planned.owner(), planned.allocation()),
            &mut self.allocations,
            &mut self.tenants,
        )?;
        tracing::info!(tenant = name, uid = caller.uid, "resized");
        let record = caller.authorize(name, &self.tenants)?.record();
        let mut policies = record.slices.iter().map(|slice| (slice.card, self.policies.of(&slice.card_uuid)));
        let ignored = policies.find(|(_, policy)| !policy.heeds_shares());
        let ignored = ignored
            .map(|(card, policy)| format!("card {card} has the {policy} policy, which ignores shares"));
        Ok(change.core.and(ignored.or_else(|| self.starvation(record))))
    }

    /// The name and the folder of a tenant that the caller may stop.
    pub fn find_to_stop(&mut self, name: &str, caller: Caller) -> Result<(TenantName, PathBuf), Error> {
        self.reap();
        let tenant = caller.authorize(name, &self.tenants)?;
        let name = tenant.record().name.clone();
        if tenant.record().kind == Kind::Command {
            Ok((name, tenant.path().into()))
        } else {
            Err(Error::IsDevice(name))
        }
    }

    /// Returns whether the tenant in that folder is still there.
    pub fn signal(&mut self, path: &Path, signal: Option<Signal>) -> bool {
        self.reap();
        signal.inspect(|&signal| self.tenants.signal(path, signal));
        self.tenants.at(path).is_some()
    }

    pub fn delete(&mut self, name: &str, caller: Caller) -> Result<(), Error> {
        self.reap();
        let record = caller.authorize(name, &self.tenants)?.record();
        let own = record.kind.device().ok_or_else(|| Error::NoDevice(record.name.clone()))?.to_owned();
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

    pub fn update_pods(&mut self, update: PodUpdate) -> Inventory {
        if self.policies.set_default(update.rules) {
            self.policies.announce(self.cards.list(), self.tenants.arbiter());
        }
        self.orchestration().release_ended(&update);
        self.pod_names = update.pods;
        if self.tenants.iter().any(Tenant::is_released) {
            self.reap();
        }
        self.allocations.keep_up();
        self.refresh();
        self.inventory()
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

    pub fn status(&mut self) -> api::StatusResponse {
        self.reap();
        let (foreign, booked) = (self.refresh(), self.allocations.table().cards());
        let cards =
            self.cards.list().iter().zip(booked).zip(foreign).map(|((card, booked), foreign)| api::Card {
                policy: self.policies.of(&card.uuid).to_string(),
                holder: self.holder(&card.uuid),
                ..describe_card(card, booked.load, &foreign, &self.cards, &self.health)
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
                .map(|tenant| describe_tenant(tenant, &self.cards, &self.auditor))
                .collect(),
            left_out: left_out.collect(),
        }
    }

    /// For a state folder that was removed.
    pub fn put_back_files(&mut self) {
        let _ = self.simulator.as_ref().map(|simulator| simulator.put_back(&self.home));
        self.tenants.mend(&self.cards, true);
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
            let _ = self.simulator.as_ref().map(|simulator| simulator.put_back(&self.home));
        }
        self.tenants.mend(&self.cards, thoroughly);
        self.auditor.run(&self.cards, &mut self.tenants, self.allocations.table());
        if thoroughly || self.tenants.any_may_have_ended() {
            self.reap();
        }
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
        self.tenants.is_empty()
    }

    /// From then on nobody is admitted. Returns whether the daemon is to end, for this or another reason.
    pub fn close_if(&mut self, may_end_when_idle: bool) -> bool {
        self.is_closing |= may_end_when_idle && self.is_idle();
        self.is_closing
    }
}
