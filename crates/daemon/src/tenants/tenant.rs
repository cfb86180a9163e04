//! One tenant: its record, its folder and its processes.

use super::ending::Ending;
use super::folder::Folder;
use super::members::{Members, Tie};
use super::record::{RECORD_FILE, Record};
use crate::error::Error;
use crate::state::clock;
use crate::state::files::{store_for_this_boot, write_for_this_boot};
use crate::state::syncer::store_for_good;
use gpuslice_abi::{FAULT_FILE, WITHOUT_SHIM_FILE};
use std::path::Path;
use std::sync::{Arc, atomic::Ordering::Relaxed};

pub struct Tenant {
    record: Record,
    folder: Arc<Folder>,
    pub members: Members,
    /// It was made for containers, and now ends with its last GPU process.
    is_released: bool,
    pub ending: Option<Ending>,
    /// As in its folder.
    fault: Option<String>,
}

impl Tenant {
    pub fn new(record: Record, folder: Folder) -> Result<Self, Error> {
        folder.publish(&record)?;
        let mut members = Members::of_user(record.uid);
        if !record.is_for_containers() {
            members.add(record.first_process, Tie::Certain);
        }
        let (ending, signalled) = Ending::load(&folder.path).unzip();
        signalled.into_iter().flatten().for_each(|process| members.add(process, Tie::Certain));
        let fault = std::fs::read_to_string(folder.path.join(FAULT_FILE)).ok();
        Ok(Self { record, folder: Arc::new(folder), members, is_released: false, ending, fault })
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.folder
    }

    /// It identifies the tenant, whose name may be taken again once it has ended.
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// The shim waits for suspendable slices to make room. Without it, the program must not start until they have.
    pub fn must_not_start(&self) -> bool {
        let is_short = |slice: &gpuslice_abi::SliceLimits| {
            slice.ceiling().is_some_and(|ceiling| ceiling < slice.quota.load(Relaxed))
        };
        self.record.without_shim && self.folder.limits.slices.iter().any(is_short)
    }

    pub fn save(&self) -> Result<(), Error> {
        // The shim of `gpuslice auto` is in every process, and looks for this.
        if self.record.without_shim {
            write_for_this_boot(&self.path().join(WITHOUT_SHIM_FILE), &[], 0o644)?;
        }
        self.store(&self.record)
    }

    /// A reboot ends all tenants but devices.
    fn store(&self, record: &Record) -> Result<(), Error> {
        let path = self.path().join(RECORD_FILE);
        match record.kind.device() {
            Some(_) => store_for_good(&path, record, 0o644),
            None => store_for_this_boot(&path, record, 0o644),
        }
    }

    /// The record changes only if it can be stored.
    pub fn rewrite(&mut self, record: Record) -> Result<(), Error> {
        self.store(&record)?;
        self.record = record;
        self.folder.publish(&self.record)
    }

    /// Opens the folder anew, with new files for those that are missing.
    pub fn reopen(&mut self) -> Result<(), Error> {
        self.folder.drop_links();
        let folder = Folder::open(self.path())?;
        folder.publish(&self.record).map(|()| self.folder = Arc::new(folder))
    }

    /// Which of its cards is out of service, and why.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// The shim shows the line to a process that waits.
    pub fn tell_of_fault(&mut self, fault: Option<String>) {
        if self.fault == fault {
            return;
        }
        let path = self.path().join(FAULT_FILE);
        match &fault {
            Some(line) => _ = write_for_this_boot(&path, line.as_bytes(), 0o644),
            None => _ = std::fs::remove_file(path),
        }
        self.fault = fault;
    }

    pub fn set_released(&mut self, is_released: bool) {
        self.is_released = is_released;
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Whether it lasts even without processes.
    pub fn is_kept(&self) -> bool {
        self.record.is_for_containers() && !self.is_released
    }

    /// The pids that its GPU processes give for themselves, where those are this namespace's.
    pub fn claimed_pids(&self) -> Vec<i32> {
        self.folder.live_usage(|usage| {
            let slots = usage.taken_slots().filter(|_| !self.record.is_for_containers());
            slots.map(|slot| slot.pid.load(Relaxed) as i32).filter(|&pid| pid > 0).collect()
        })
    }

    /// Once its grace is over, a mere claim of another user's process keeps it no longer.
    pub fn is_held_by_members(&self) -> bool {
        match self.ending.and_then(|ending| ending.overdue(clock::steady())) {
            Some(_) => self.members.own().next().is_some(),
            None => self.members.latest().is_some(),
        }
    }

    /// False may be mistaken, until its processes have been gathered.
    pub fn is_known_alive(&mut self) -> bool {
        self.members.any_runs() || self.folder.has_gpu_processes()
    }
}
