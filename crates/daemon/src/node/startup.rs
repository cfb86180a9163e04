//! Puts the node together, with all that an earlier daemon had given out.

use super::coordinator::Node;
use super::jobs;
use super::settings::{Life, Role, Settings};
use super::{drains::Drains, hardware::Hardware, holds::Holds, pods::Pods, policies::Policies, watch::Watch};
use crate::audit::{auditor::Auditor, survey::Survey};
use crate::backstop::proofs::LimitProofs;
use crate::books::{bookkeeper::Books, events::Event};
use crate::config::directory::Directory;
use crate::containers::cdi::{CDI_FOLDER, Specs};
use crate::error::{Error, OnPath};
use crate::gpu::{
    cards::Cards, driver::DriverSite, leases::CardLeases, monitor::HealthMonitor, notes::CardNotes,
};
use crate::history::recorder::{Recorder, earlier_shares};
use crate::mps::{CONTROL_PROGRAM, clients::Signals, keeper::Keeper};
use crate::notices::Notices;
use crate::queue::exits::ExitWatch;
use crate::state::{shim::install_shim, simulator::scope_of_uuids, storage::Storage};
use crate::suspension::mover::{Command, Mover};
use crate::suspension::{announcer::Announcer, proofs::Proofs};
use crate::tenants::{
    arbiter::ArbiterThread, ending::EndingNote, registry::Tenants, rings::Rings, tenant::Tenant,
};
use std::sync::{Arc, mpsc};
use tokio::sync::Notify;

/// The things that the node shares with the rest of the daemon.
#[derive(Clone)]
pub struct Surroundings {
    pub boot_id: String,
    pub storage: Storage,
    pub driver: DriverSite,
    pub notices: Notices,
    pub directory: Directory,
    /// Rings when a tenant's process ends while jobs wait.
    pub exits: Arc<Notify>,
    pub async_runtime: tokio::runtime::Handle,
    pub growth: Rings,
    /// Only the machine's own daemon gives jobs cgroups.
    pub makes_cgroups: bool,
}

fn find_hardware(settings: &Settings, around: &Surroundings) -> Result<Hardware, Error> {
    let Surroundings { boot_id, storage, driver, .. } = around;
    let drains = Drains::load(storage)?;
    let cards = Cards::discover(driver, drains.released())?;
    let mps = Keeper::start(driver.program(CONTROL_PROGRAM), storage.runtime.clone());
    Ok(Hardware {
        driver: driver.clone(),
        health: HealthMonitor::load(storage, boot_id)?,
        policies: Policies::load(storage, settings.rules())?,
        drains,
        limit_proofs: LimitProofs::load(storage, boot_id, &cards, around.makes_cgroups)?,
        mps: mps.on("start a thread for", storage.state.path())?,
        sharing: Default::default(),
        is_being_divided: false,
        proofs: Proofs::load(storage, boot_id, &cards, driver.cuda())?,
        cards,
    })
}

fn take_over_tenants(
    settings: &Settings,
    around: &Surroundings,
    hardware: &Hardware,
) -> Result<Tenants, Error> {
    let Surroundings { boot_id, storage, driver, .. } = around.clone();
    // On a full disk, the tenants that run still need their daemon.
    if let Err(cause) = install_shim(&storage.state) {
        tracing::warn!("{cause}");
    }
    let signals = Signals::new(driver.program(CONTROL_PROGRAM));
    let (to_mover, inbox) = mpsc::channel();
    let ring = to_mover.clone();
    let ring_mover = move || {
        // Sending fails only once the mover has ended, with the daemon.
        let _ = ring.send(Command::Look);
    };
    let arbiter = ArbiterThread::start(ring_mover, around.growth.clone());
    let arbiter = arbiter.on("start the arbiter for", storage.state.path())?;
    let mover = Mover::start((to_mover, inbox), arbiter.clone(), driver.free_host_memory);
    let mover = mover.on("start the mover for", storage.state.path())?;
    hardware.announce_policies(&arbiter);
    let specs = Specs {
        folder: settings.config.cdi_folder.clone().unwrap_or(CDI_FOLDER.into()),
        host_root: settings.host_root.clone().unwrap_or("/".into()),
        host_driver: settings.host_driver.clone(),
        drivers_folder: driver.own_folder,
    };
    let mut tenants = Tenants::load(storage, boot_id, specs, (arbiter, mover), signals, &hardware.cards)?;
    tenants.reap(|_| false);
    // A tenant's missing card may be one that does not answer or has been divided. That must not stop the daemon,
    // which the other cards need.
    if hardware.cards.are_all_plain() {
        check_cards_are_there(&tenants, &hardware.cards)?;
    }
    Ok(tenants)
}

fn check_cards_are_there(tenants: &Tenants, cards: &Cards) -> Result<(), Error> {
    for record in tenants.iter().map(Tenant::record).filter(|record| !record.is_for_containers()) {
        if let Some(slice) = record.slices.iter().find(|slice| cards.with_uuid(&slice.card_uuid).is_none()) {
            return Err(Error::CardGone(record.name.clone(), slice.card_uuid.clone()));
        }
    }
    Ok(())
}

/// The books learn of the tenants first, since a waiting job may have been given one.
fn restore_books(node: &mut Node) -> Result<(), Error> {
    let mut events = Vec::new();
    for tenant in node.tenants.iter() {
        events.push(Event::Recorded(Box::new(tenant.record().clone())));
        if let Some(EndingNote { began, .. }) = EndingNote::load(tenant.path()) {
            events.push(Event::StillEnding { tenant: tenant.record().name.clone(), began });
        }
    }
    let jobs = node.queue_files().load(node.tenants.boot_id())?;
    let records = node.tenants.iter().map(Tenant::record).chain(jobs.iter().map(|job| &job.record));
    node.directory.learn(records.map(|record| record.uid));
    for job in jobs {
        events.push(Event::StillWaiting(Box::new(job)));
    }
    for event in events {
        node.apply(event);
    }
    node.follow_books();
    node.refresh_cards();
    jobs::choose_cards_anew(node);
    Ok(())
}

pub fn start(settings: &Settings, around: Surroundings) -> Result<Node, Error> {
    let hardware = find_hardware(settings, &around)?;
    let tenants = take_over_tenants(settings, &around, &hardware)?;
    let Surroundings { boot_id, storage, driver, notices, directory, exits, .. } = around;
    let has_agent = settings.role == Role::Kubernetes;
    let scope = scope_of_uuids();
    let has_notes = !has_agent && driver.own_folder.is_none();
    let notes = if has_notes {
        let started = CardNotes::start(&scope, boot_id.clone(), &storage.state);
        Some(started.on("start a thread for", storage.state.path())?)
    } else {
        None
    };
    let (pods, table) = Pods::load(&storage, boot_id, has_agent)?;
    let history = settings.history.as_ref().unwrap_or(&storage.state);
    let watch = Watch {
        survey: Survey::default(),
        auditor: Auditor::new(settings.config.on_violation.unwrap_or_default(), notices.clone(), &tenants),
        recorder: Recorder::start(history, &hardware.cards, &Vec::from_iter(tenants.iter()))?,
        announcer: Announcer::default(),
        notices,
        settings_problem: None,
    };
    let mut node = Node {
        books: Books::new(settings.config.clone(), table, earlier_shares(history)),
        holds: Holds { leases: CardLeases::new(scope), notes },
        exits: ExitWatch::new(exits, around.async_runtime),
        choices: Default::default(),
        life: Life { role: settings.role, is_closing: false },
        tenants,
        hardware,
        watch,
        pods,
        directory,
    };
    restore_books(&mut node)?;
    node.hardware.cards.log();
    Ok(node)
}
