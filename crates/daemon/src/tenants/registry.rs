//! All tenants, from their registration to their end.

use super::arbiter::ArbiterThread;
use super::ending::EndingNote;
use super::folder::{DESCRIPTORS_PER_FOLDER, Folder};
use super::lasting::LastingRecords;
use super::members::Tie;
use super::membership::Membership;
use super::places;
use super::record::{Kind, RECORD_FILE, Record, SliceRecord};
use super::takeover;
use super::tenant::Tenant;
use crate::backstop::limits::DriverLimits;
use crate::containers::cdi::{Spec, Specs};
use crate::error::Error;
use crate::gpu::cards::Cards;
use crate::mps::clients::Signals;
use crate::os::startup::descriptor_limit;
use crate::os::stderr::{Message, tell};
use crate::os::{marks::Marks, processes::ProcessId};
use crate::state::shim::{Shims, install_shim};
use crate::state::storage::Storage;
use crate::suspension::mover::Mover;
use gpuslice_abi::{LIMITS_FILE, Residency};
use gpuslice_allocation::TenantName;
use gpuslice_timeshare::{Booking, MOST_CONTENDERS};
use nix::sys::signal::Signal;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, path::Path, path::PathBuf, time::Duration};

/// Tenants must leave so many descriptors free, besides the eighth of the limit that is for connections. A daemon
/// that could not open `/proc` would see no tenant end, and so never get a descriptor back.
const SPARE_DESCRIPTORS: usize = 48;

pub struct Tenants {
    storage: Storage,
    boot_id: String,
    specs: Specs,
    arbiter: ArbiterThread,
    mover: Mover,
    membership: Membership,
    shims: Shims,
    signals: Signals,
    driver_limits: DriverLimits,
    /// At the last `reap`, a process that may be a tenant's could not be read.
    is_in_doubt: bool,
    /// The oldest tenant comes first.
    list: Vec<Tenant>,
}

/// Makes a message about a tenant, which goes to the oldest of its processes that can be written to.
fn message(name: &TenantName, mut recipients: Vec<ProcessId>, news: &str) -> Message {
    recipients.sort_by_key(|process| (process.started, process.pid));
    Message { recipients, line: format!("tenant {name} {news}") }
}

impl Tenants {
    /// Takes over the tenants that an earlier daemon left.
    pub fn load(
        storage: Storage,
        boot_id: String,
        specs: Specs,
        (arbiter, mover): (ArbiterThread, Mover),
        signals: Signals,
        cards: &Cards,
    ) -> Result<Self, Error> {
        let mut own = Self {
            list: takeover::load_all(&storage, &boot_id, &specs)?,
            shims: Shims::find(storage.state.clone()),
            membership: Membership::default(),
            is_in_doubt: false,
            driver_limits: DriverLimits::new(cards),
            signals,
            storage,
            boot_id,
            specs,
            arbiter,
            mover,
        };
        for tenant in &own.list {
            own.driver_limits.note_cgroups(tenant);
        }
        for tenant in own.iter() {
            own.schedule(tenant, cards);
            // A new shim or driver has other paths, and a reboot has emptied the specs' folder.
            if let Err(cause) = own.write_spec(tenant, cards) {
                tracing::warn!("{cause}");
            }
        }
        own.tell_mover(cards);
        Ok(own)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tenant> + Clone {
        self.list.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Tenant> {
        self.list.iter_mut()
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn find(&self, is_meant: impl Fn(&Record) -> bool) -> Option<&Tenant> {
        self.iter().find(|tenant| is_meant(tenant.record()))
    }

    pub fn find_mut(&mut self, is_meant: impl Fn(&Record) -> bool) -> Option<&mut Tenant> {
        self.iter_mut().find(|tenant| is_meant(tenant.record()))
    }

    pub fn at(&mut self, path: &Path) -> Option<&mut Tenant> {
        self.iter_mut().find(|tenant| tenant.path() == path)
    }

    pub fn named(&self, name: &TenantName) -> Option<&Tenant> {
        self.find(|record| record.name == *name)
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    pub fn boot_id(&self) -> &str {
        &self.boot_id
    }

    pub fn arbiter(&self) -> &ArbiterThread {
        &self.arbiter
    }

    pub fn mover(&self) -> &Mover {
        &self.mover
    }

    pub fn signals(&self) -> &Signals {
        &self.signals
    }

    pub fn driver_limits(&self) -> &DriverLimits {
        &self.driver_limits
    }

    pub fn driver_limits_mut(&mut self) -> &mut DriverLimits {
        &mut self.driver_limits
    }

    pub fn note_cgroups(&mut self, path: &Path) {
        if let Some(tenant) = self.list.iter().find(|tenant| tenant.path() == path) {
            self.driver_limits.note_cgroups(tenant);
        }
    }

    /// Gives the mover all slices on all cards.
    pub fn tell_mover(&mut self, cards: &Cards) {
        let mut slices = BTreeMap::<_, Vec<_>>::new();
        for card in cards.list() {
            for tenant in &self.list {
                if let Some((slice, _)) = tenant.record().slice_on(&card.uuid) {
                    slices.entry(card.index).or_default().push((tenant.folder().clone(), slice));
                }
            }
        }
        self.mover.follow(slices, cards);
    }

    /// Suspendable slices may have a newcomer's memory now, so it gets none until the mover has made room.
    fn withhold_room(&self, newcomer: &Tenant) {
        for (limits, slice) in newcomer.folder().limits.slices.iter().zip(&newcomer.record().slices) {
            let may_have_its_room = |other: &Record| {
                other.residency() != Residency::Resident && other.slice_on(&slice.card_uuid).is_some()
            };
            if self.find(may_have_its_room).is_some() {
                limits.set_ceiling(Some(0));
            }
        }
    }

    /// Returns the pid of the tenant's process whose thread `id` opened the driver.
    pub fn by_opener(&self, id: i32) -> Option<i32> {
        self.iter().filter(|tenant| !tenant.record().is_for_containers()).find_map(|tenant| {
            tenant.folder().live_usage(|usage| {
                let slot = usage.taken_slots().find(|slot| slot.is_known_as(id as u32))?;
                Some(slot.pid.load(Relaxed) as i32)
            })
        })
    }

    /// Makes the folder of a tenant whose room is booked, and hands the tenant to the arbiter and the mover.
    pub fn register(&mut self, mut record: Record, cards: &Cards) -> Result<&Tenant, Error> {
        let limit = descriptor_limit();
        if (self.list.len() + 1) * DESCRIPTORS_PER_FOLDER + SPARE_DESCRIPTORS + limit / 8 > limit {
            return Err(Error::OutOfDescriptors(limit));
        }
        record.boot_id.clone_from(&self.boot_id);
        for SliceRecord { card_uuid, number, card, limit, .. } in &mut record.slices {
            let found = cards.with_uuid(card_uuid).ok_or_else(|| Error::NoSuchCard(card_uuid.clone()))?;
            *card = found.index;
            *limit = record.memory_limit.map(|limit| limit.on_card(found.bookable).min(found.bookable));
            let taken: Vec<u32> =
                self.iter().filter_map(|other| Some(other.record().slice_on(card_uuid)?.1.number)).collect();
            let free = (0..MOST_CONTENDERS as u32).find(|number| !taken.contains(number));
            *number = free.ok_or_else(|| Error::Crowded(card_uuid.clone()))?;
        }
        install_shim(&self.storage.state)?;
        let parent = places::make_parent(&self.storage, &record)?;
        let path = parent.join(uuid::Uuid::new_v4().simple().to_string());
        let tenant = match self.create(record, &path, cards) {
            Ok(tenant) => tenant,
            Err(cause) => {
                places::remove(&path);
                return Err(cause);
            }
        };
        self.schedule(&tenant, cards);
        let Record { name, uid, core, slices, .. } = tenant.record();
        for SliceRecord { card, memory, .. } in slices {
            let share = core.map_or("no share".into(), |core| core.to_string());
            tracing::info!(tenant = %name, uid, "admitted to card {card} with {memory} and {share}");
        }
        self.list.push(tenant);
        self.tell_mover(cards);
        self.list.last().ok_or(Error::Closing)
    }

    /// Writes a new tenant's files into the folder `path`.
    fn create(&self, record: Record, path: &Path, cards: &Cards) -> Result<Tenant, Error> {
        let folder = Folder::open(path)?;
        let tenant = Tenant::new(record, folder, LastingRecords(self.storage.clone()))?;
        self.withhold_room(&tenant);
        tenant.save()?;
        if let Err(cause) = self.write_spec(&tenant, cards) {
            tenant.forget_lasting_record();
            return Err(cause);
        }
        Ok(tenant)
    }

    /// Gives the tenant to the arbiter, on those of its cards that are there.
    fn schedule(&self, tenant: &Tenant, cards: &Cards) {
        let mut bookings = Vec::new();
        for (slice, record) in tenant.record().slices.iter().enumerate() {
            let Some(card) = cards.with_uuid(&record.card_uuid) else { continue };
            let Some(limits) = tenant.folder().limits.slices.get(slice) else { continue };
            limits.context_estimate.store(card.context_estimate.0, Relaxed);
            bookings.push(Booking { card: card.index, slice, terms: tenant.record().terms() });
        }
        self.arbiter.join(tenant.folder().clone(), bookings);
    }

    /// Gives the arbiter anew the tenants of a card that has come or gone.
    pub fn reschedule(&mut self, card_uuid: &str, cards: &Cards) {
        for tenant in self.iter().filter(|tenant| tenant.record().slice_on(card_uuid).is_some()) {
            self.arbiter.leave(tenant.folder().clone());
            self.schedule(tenant, cards);
        }
        self.tell_mover(cards);
    }

    /// Writes the tenant's CDI spec, if the tenant is a device.
    pub fn write_spec(&self, tenant: &Tenant, cards: &Cards) -> Result<(), Error> {
        let Record { kind, slices, without_shim, .. } = tenant.record();
        let Some(device) = kind.device() else { return Ok(()) };
        let own_cards = slices.iter().filter_map(|slice| cards.with_uuid(&slice.card_uuid));
        let device_nodes = own_cards.flat_map(|card| card.device_nodes.clone()).collect();
        self.specs.write(Spec {
            device,
            owner: tenant.record().uid,
            tenant: tenant.path(),
            device_nodes,
            shim: install_shim(&self.storage.state)?,
            without_shim: *without_shim,
        })
    }

    /// Puts back files that were removed or damaged. Without `thoroughly`, it looks only for the commonest signs.
    pub fn mend(&mut self, cards: &Cards, thoroughly: bool) {
        if !self.is_empty() {
            self.shims.put_back(thoroughly);
        }
        for position in 0..self.list.len() {
            let tenant = &self.list[position];
            let folder = tenant.folder();
            let needs_look = thoroughly || folder.looks_removed() || !folder.agrees_with(tenant.record());
            if !needs_look {
                continue;
            }
            let outcome = self.mend_one(position, cards);
            // A lasting failure would fill the log if every round reported it.
            if thoroughly && let Err(cause) = outcome {
                tracing::warn!(tenant = %self.list[position].record().name, "its files cannot be put back: {cause}");
            }
        }
    }

    fn mend_one(&mut self, position: usize, cards: &Cards) -> Result<(), Error> {
        let tenant = &mut self.list[position];
        let folder = tenant.folder().clone();
        // A failure here must not prevent the other repairs, and the next thorough round tries again.
        let _ = folder.restore_ledger_length(tenant.record());
        let mut is_renewed = false;
        if !folder.has_its_files() {
            places::make_parent(&self.storage, tenant.record())?;
            is_renewed = !folder.has_gpu_processes();
            if is_renewed {
                tenant.reopen()?;
            } else {
                folder.relink()?;
            }
        }
        let tenant = &self.list[position];
        if is_renewed || !folder.agrees_with(tenant.record()) {
            tracing::warn!(tenant = %tenant.record().name, "its shared files were removed or damaged, and are made anew");
            self.arbiter.leave(folder);
            let published = tenant.folder().publish(tenant.record());
            self.schedule(tenant, cards);
            self.tell_mover(cards);
            published?;
        }
        let tenant = &self.list[position];
        if !fs::metadata(tenant.path().join(RECORD_FILE)).is_ok_and(|record| record.len() > 0) {
            tracing::warn!(tenant = %tenant.record().name, "its record was removed or emptied, and is written again");
            let spec_written = self.write_spec(tenant, cards);
            let saved = tenant.save();
            spec_written.and(saved)?;
        }
        Ok(())
    }

    /// Makes a quick guess, without a look at `/proc`.
    pub fn any_may_have_ended(&self) -> bool {
        self.iter().any(|tenant| {
            !tenant.is_kept() && !tenant.members.latest().is_some_and(|process| process.may_be_running())
        })
    }

    /// Removes and returns the tenants whose last process has ended. No command ends while `/proc` cannot be read.
    ///
    /// `is_nobodys` tells the pids that belong to no tenant, and need no look.
    pub fn reap(&mut self, is_nobodys: impl Fn(i32) -> bool) -> Vec<Tenant> {
        let mut is_certain = true;
        // The search runs twice, because a process in the middle of `exec` shows no environment.
        for pause in [Duration::ZERO, Duration::from_millis(2)] {
            let mut doubtful = Vec::new();
            for tenant in self.list.iter_mut().filter(|tenant| !tenant.record().is_for_containers()) {
                if !tenant.is_known_alive() {
                    doubtful.push(tenant);
                }
            }
            let earliest_start = doubtful.iter().map(|tenant| tenant.record().first_process.started).min();
            let Some(since) = earliest_start else { break };
            let paths = BTreeSet::from_iter(doubtful.iter().map(|tenant| tenant.path().to_owned()));
            let is_doubtful = |tenant: &Tenant| paths.contains(tenant.path());
            std::thread::sleep(pause);
            let gathered = self.membership.gather(&mut self.list, is_doubtful, since, &is_nobodys);
            is_certain &= gathered.is_ok();
        }
        self.is_in_doubt = !is_certain;
        let has_ended = |tenant: &mut Tenant| match tenant.record().kind {
            Kind::Command => {
                is_certain && !tenant.is_held_by_members() && !tenant.folder().has_gpu_processes()
            }
            _ => !tenant.is_known_alive() && tenant.is_released(),
        };
        let ended: Vec<Tenant> = self.list.extract_if(.., has_ended).collect();
        for tenant in &ended {
            self.clear_away(tenant);
        }
        ended
    }

    pub fn remove(&mut self, path: &Path) -> Option<Tenant> {
        let tenant = self.list.extract_if(.., |tenant| tenant.path() == path).next()?;
        self.clear_away(&tenant);
        Some(tenant)
    }

    fn clear_away(&mut self, tenant: &Tenant) {
        tracing::info!(tenant = %tenant.record().name, "ended");
        if let Some(device) = tenant.record().kind.device() {
            self.specs.remove(device);
        }
        tenant.forget_lasting_record();
        self.driver_limits.remove_cgroups(tenant);
        // `limits` goes first, so that a crash leaves no folder that the next daemon would salvage.
        // If this fails, the file is gone already, or goes with the folder.
        let _ = fs::remove_file(tenant.path().join(LIMITS_FILE));
        places::remove(tenant.path());
        self.arbiter.leave(tenant.folder().clone());
        self.mover.leave(tenant.path());
    }

    /// Names the tenants that `create` made, and in which their owner runs a program by `run --in`.
    pub fn find_entered(&mut self) -> Vec<TenantName> {
        let made = self.list.iter().filter(|tenant| matches!(tenant.record().kind, Kind::Device { .. }));
        self.membership.entered(made).into_iter().map(|tenant| tenant.record().name.clone()).collect()
    }

    /// Makes a process that uses a card a member of its tenant, if it has one. Returns that tenant's folder.
    pub fn identify(&mut self, process: ProcessId, marks: Marks) -> Option<PathBuf> {
        let folder = Membership::of(process, marks, &self.list)?;
        self.at(&folder)?.members.add(process, Tie::Certain);
        Some(folder)
    }

    pub fn tell_of_faults(&mut self, fault_of: impl Fn(&SliceRecord) -> Option<String>) {
        for tenant in &mut self.list {
            let fault = tenant.record().slices.iter().find_map(&fault_of);
            tenant.tell_of_fault(fault);
        }
    }

    pub fn expect_entry(&mut self, process: ProcessId) {
        self.membership.expect(process);
    }

    /// Finds all processes of these tenants. Returns each tenant's place in the list, and its processes.
    fn round_up(&mut self, is_meant: impl Fn(&Tenant) -> bool) -> Vec<(usize, Vec<ProcessId>)> {
        // Even where `/proc` cannot be listed, the processes that are known already must be returned.
        let _ = self.membership.gather(&mut self.list, &is_meant, 0, |_| false);
        let positions = Vec::from_iter((0..self.list.len()).filter(|&at| is_meant(&self.list[at])));
        let mut found = Vec::new();
        for position in positions {
            Membership::gather_descendants(&mut self.list, position);
            found.push((position, self.list[position].members.own().collect()));
        }
        found
    }

    /// Sends SIGTERM to tenants, each given with the time at which its ending began. `why` is the rest of a sentence
    /// that begins with a tenant's name.
    pub fn terminate(&mut self, tenants: &BTreeMap<TenantName, u64>, why: &str) {
        let found = self.round_up(|tenant| tenants.contains_key(&tenant.record().name));
        let mut messages = Vec::new();
        for (position, processes) in &found {
            let tenant = &self.list[*position];
            let name = &tenant.record().name;
            tracing::info!(tenant = %name, "{why}");
            EndingNote { began: tenants[name], processes: processes.clone() }.store(tenant.path());
            self.mover.hurry(tenant.path());
            messages.push(message(name, processes.clone(), why));
        }
        tell(messages);
        for process in found.iter().flat_map(|(_, processes)| processes) {
            self.signals.send(*process, Signal::SIGTERM);
        }
    }

    /// Writes a line to the tenant's stderr. `news` is the rest of a sentence that begins with the tenant's name.
    pub fn tell(&mut self, name: &TenantName, news: &str) {
        tracing::info!(tenant = %name, "{news}");
        let found = self.round_up(|tenant| tenant.record().name == *name);
        tell(found.into_iter().map(|(_, processes)| message(name, processes, news)).collect());
    }

    pub fn kill(&mut self, tenants: &[TenantName]) {
        for (position, processes) in self.round_up(|tenant| tenants.contains(&tenant.record().name)) {
            self.list[position].is_killed = true;
            for process in processes {
                self.signals.send(process, Signal::SIGKILL);
            }
        }
    }
}
