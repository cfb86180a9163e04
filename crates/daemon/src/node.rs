//! The books: which tenants hold what.

use crate::api::Container;
use crate::arbitration::Arbitration;
use crate::audit::Audit;
use crate::cards::{Card, Cards};
use crate::devices::CDI_FOLDER;
use crate::error::{Error, OnPath};
use crate::folder::UsageCopy;
use crate::home::Home;
use crate::libraries::NVML_FILE;
use crate::notices::Notices;
use crate::policies::Policies;
use crate::processes::{self, ProcessId};
use crate::tenant::{Booking, Record, Tenant, by_opener};
use crate::{Settings, libraries};
use gpuslice_abi::tenant_total;
use gpuslice_allocation::{Bytes, CardLoad, SLICES_PER_CARD};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub pid: i32,
}

impl Caller {
    pub fn is_operator(self) -> bool {
        may_change(self.uid, 0, geteuid().as_raw())
    }
}

pub struct Node {
    pub home: Home,
    pub cards: Cards,
    pub policies: Policies,
    pub simulator: Option<PathBuf>,
    pub host_root: PathBuf,
    pub cdi_folder: PathBuf,
    pub tenants: Vec<Tenant>,
    pub arbitration: Arbitration,
    pub snapshot: UsageCopy,
    pub audit: Audit,
    pub closing: bool,
    /// What an orchestrator has booked, by UUID. Until it has said, its tenants count for themselves.
    pub reserved: Option<BTreeMap<String, CardLoad>>,
    /// Who has a card whole, by UUID.
    pub holders: BTreeMap<String, Container>,
    pub notices: Notices,
}

fn may_change(caller: u32, owner: u32, daemon: u32) -> bool {
    [owner, daemon, 0].contains(&caller)
}

impl Node {
    /// Takes over the tenants that an earlier daemon left.
    pub fn start(home: Home, settings: &Settings) -> Result<Self, Error> {
        let simulated = !settings.simulate.is_empty();
        let simulator =
            simulated.then(|| libraries::install_simulator(&home, &settings.simulate)).transpose()?;
        let cards = Cards::discover(
            simulator.as_ref().map(|folder| folder.join(NVML_FILE)).or(settings.nvml.clone()),
        )?;
        // On a full disk, the tenants that run still need their daemon.
        let _ = libraries::install_shim(&home).inspect_err(|cause| tracing::warn!("{cause}"));
        let arbitration = Arbitration::start().on("start the arbiter for", home.path())?;
        let (policies, (tenants, outlived), snapshot) =
            (Policies::load(&home, settings.rules)?, load_tenants(&home)?, UsageCopy::default());
        let mut node = Self {
            home,
            cards,
            policies,
            simulator,
            host_root: settings.host_root.clone().unwrap_or("/".into()),
            cdi_folder: settings.cdi_folder.clone().unwrap_or(CDI_FOLDER.into()),
            tenants,
            arbitration,
            snapshot,
            audit: Audit::new(settings.on_violation),
            closing: false,
            reserved: None,
            holders: BTreeMap::new(),
            notices: Notices::default(),
        };
        node.announce_rules();
        node.reap();
        for Tenant { record, .. } in &node.tenants {
            let lacking =
                record.slices.iter().find(|booking| node.cards.with_uuid(&booking.card_uuid).is_none());
            // A card that does not answer may be the one, and must not keep the others from their daemon.
            if let Some(booking) =
                lacking.filter(|_| node.cards.left_out.is_empty() && !record.is_for_containers())
            {
                return Err(Error::CardGone(record.name.clone(), booking.card_uuid.clone()));
            }
        }
        node.tenants.iter().for_each(|tenant| node.seat(tenant));
        node.restore_devices(outlived);
        Ok(node)
    }

    /// On those of its cards that are there.
    pub fn seat(&self, tenant: &Tenant) {
        let seat = |(slice, Booking { card_uuid, .. }): (usize, &Booking)| {
            Some(gpuslice_timeshare::Booking {
                card: self.cards.with_uuid(card_uuid)?.index,
                slice,
                terms: tenant.record.terms(),
            })
        };
        self.arbitration
            .join(tenant.folder.clone(), tenant.record.slices.iter().enumerate().filter_map(seat).collect());
    }

    /// Puts back each name of a shim that tenants preload. Only `thoroughly` looks at all of them.
    pub fn keep_shims(&self, thoroughly: bool) {
        if self.tenants.is_empty() || (!thoroughly && libraries::shim_path(&self.home).exists()) {
            return;
        }
        self.tenants.iter().for_each(|tenant| libraries::restore_shim(&self.home, &tenant.folder.path));
        let _ = libraries::install_shim(&self.home);
    }

    /// Frees the slices of tenants whose last process has ended.
    pub fn reap(&mut self) {
        // Twice, because a process in the middle of `exec` shows no environment.
        for pause in [Duration::ZERO, Duration::from_millis(2)] {
            let mut doubtful: Vec<&mut Tenant> = self
                .tenants
                .iter_mut()
                .filter_map(|tenant| {
                    (!tenant.is_known_alive() && !tenant.record.is_for_containers()).then_some(tenant)
                })
                .collect();
            let Some(since) = doubtful.iter().map(|tenant| tenant.record.first_process.started).min() else {
                break;
            };
            std::thread::sleep(pause);
            let marked = processes::marked_since(since);
            doubtful.iter_mut().for_each(|tenant| tenant.adopt(&marked));
        }
        let ended = |tenant: &mut Tenant| {
            !tenant.is_kept() && tenant.members.is_empty() && !tenant.folder.has_gpu_processes()
        };
        for mut tenant in self.tenants.extract_if(.., ended) {
            self.notices.tell_refusals(&mut tenant, &mut self.snapshot);
            tracing::info!(tenant = %tenant.record.name, "ended");
            let _ = fs::remove_dir_all(&tenant.folder.path);
            self.arbitration.leave(tenant.folder);
        }
    }

    /// Each card's book, and whether a process that has ended still holds memory on any.
    pub fn books(&mut self) -> (Vec<CardLoad>, bool) {
        let (mut books, lingering) = self.unreserved_books();
        for (book, card) in books.iter_mut().zip(&self.cards.list) {
            self.reservation(card).inspect(|reserved| book.add(reserved));
        }
        (books, lingering)
    }

    pub fn reservation(&self, card: &Card) -> Option<&CardLoad> {
        self.reserved.as_ref()?.get(&card.uuid)
    }

    pub fn unreserved_books(&mut self) -> (Vec<CardLoad>, bool) {
        let own: Vec<i32> =
            self.tenants.iter().flat_map(|tenant| tenant.claimed_pids(&mut self.snapshot)).collect();
        let mut lingering = false;
        let book = |card: &Card| {
            let withheld = SLICES_PER_CARD - self.policies.most_slices;
            let mut book = CardLoad {
                index: card.index,
                bookable: card.bookable,
                withheld,
                faulty: card.health.fault().is_some(),
                ..CardLoad::default()
            };
            let mut on_ledgers = Bytes(0);
            for (tenant, (slice, booking)) in
                self.tenants.iter().filter_map(|tenant| Some((tenant, tenant.slice_on(&card.uuid)?)))
            {
                if !tenant.record.is_of_reservation() || tenant.is_released || self.reserved.is_none() {
                    book.book(booking.memory, tenant.record.core);
                }
                let held =
                    Bytes(tenant_total(tenant.folder.live_usage(&mut self.snapshot).holdings(slice), true));
                on_ledgers = [on_ledgers, held.min(booking.memory)].into_iter().sum();
            }
            // Two estimates, since NVML's pids may be another namespace's and a ledger lags a new context.
            let mut strangers = self
                .cards
                .processes(card, |id| by_opener(&self.tenants, id, &mut self.snapshot))
                .unwrap_or_default();
            strangers.retain(|process| {
                !own.contains(&process.pid) && !self.audit.is_charged(process.pid, card, &self.tenants)
            });
            lingering |= strangers.iter().any(|process| ProcessId::running(process.pid).is_none());
            let unexplained = self.cards.used(card).unwrap_or_default().saturating_sub(on_ledgers);
            book.foreign = unexplained.min(strangers.iter().map(|process| process.memory).sum()).whole_mib();
            (book, strangers)
        };
        let (books, strangers): (_, Vec<_>) = self.cards.list.iter().map(book).unzip();
        self.cards.list.iter_mut().zip(strangers).for_each(|(card, strangers)| card.strangers = strangers);
        (books, lingering)
    }

    /// The position of a tenant that the caller may change.
    pub fn authorize(&mut self, name: &str, caller: Caller) -> Result<usize, Error> {
        self.reap();
        let position = self.tenants.iter().position(|tenant| tenant.record.name.to_string() == name);
        let position = position.ok_or_else(|| Error::NoSuchTenant(name.into()))?;
        let record = &self.tenants[position].record;
        if record.container.is_some() {
            return Err(Error::InPod(record.name.clone()));
        }
        if !may_change(caller.uid, record.uid, geteuid().as_raw()) {
            return Err(Error::NotOwner(record.name.clone(), record.uid));
        }
        Ok(position)
    }

    /// Signals every process of the tenant in `folder`. Returns whether it is still there.
    pub fn signal(&mut self, folder: &Path, signal: Option<Signal>) -> bool {
        self.reap();
        let Some(tenant) = self.tenants.iter_mut().find(|tenant| tenant.folder.path == *folder) else {
            return false;
        };
        if let Some(signal) = signal {
            tenant.adopt(&processes::marked_since(tenant.record.first_process.started));
            tenant.members.iter().for_each(|member| member.signal(tenant.record.uid, signal));
        }
        true
    }
}

pub const TENANTS: &str = "tenants";

/// With their folders.
type Outlived = Vec<(PathBuf, Record)>;

fn load_tenants(home: &Home) -> Result<(Vec<Tenant>, Outlived), Error> {
    let (parent, mut tenants, mut outlived) = (home.subfolder(TENANTS)?, Vec::new(), Vec::new());
    for entry in fs::read_dir(&parent).on("list", &parent)? {
        let folder = entry.on("list", &parent)?.path();
        if let Some(record) = Record::outliving_reboot(&folder)? {
            outlived.push((folder, record));
            continue;
        }
        match Tenant::load(&folder) {
            Ok(tenant) => tenants.push(tenant),
            Err(newer @ Error::NewerState(_)) => return Err(newer),
            Err(error) => {
                tracing::warn!("dropping a tenant's folder: {error}");
                let _ = fs::remove_dir_all(&folder);
            }
        }
    }
    tenants.sort_by_key(|tenant| tenant.record.first_process.started);
    Ok((tenants, outlived))
}

#[cfg(test)]
mod tests {
    use super::may_change;

    #[test]
    fn only_the_owner_the_daemons_user_and_root_may_change_a_tenant() {
        assert_eq!(
            [1000, 500, 0, 1001].map(|caller| may_change(caller, 1000, 500)),
            [true, true, true, false]
        );
    }
}
