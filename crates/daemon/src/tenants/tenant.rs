//! One tenant: its record, its folder and its processes.

use super::ending::Ending;
use super::folder::Folder;
use super::record::{RECORD_FILE, Record};
use crate::error::Error;
use crate::os::processes::ProcessId;
use crate::state::files::{store_for_this_boot, write_for_this_boot};
use crate::state::syncer::store_for_good;
use gpuslice_abi::{CONTAINER_FOLDER, FAULT_FILE, WITHOUT_SHIM_FILE};
use gpuslice_admin::files::identity;
use std::path::{Path, PathBuf};
use std::sync::{Arc, atomic::Ordering::Relaxed};

pub struct Tenant {
    record: Record,
    folder: Arc<Folder>,
    /// Enough of its processes to tell that it is alive.
    members: Vec<ProcessId>,
    /// It was made for containers, and now ends with its last GPU process.
    is_released: bool,
    /// Those of its processes that the audit has found on a card.
    on_cards: Vec<ProcessId>,
    pub ending: Option<Ending>,
    /// As in its folder.
    fault: Option<String>,
}

impl Tenant {
    pub fn new(record: Record, folder: Folder) -> Result<Self, Error> {
        folder.publish(&record)?;
        let members = (!record.is_for_containers()).then_some(record.first_process).into_iter().collect();
        let ending = Ending::load(&folder.path);
        let fault = std::fs::read_to_string(folder.path.join(FAULT_FILE)).ok();
        Ok(Self {
            record,
            folder: Arc::new(folder),
            members,
            is_released: false,
            on_cards: Vec::new(),
            ending,
            fault,
        })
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

    pub fn members(&self) -> &[ProcessId] {
        &self.members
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

    pub fn add_member(&mut self, process: ProcessId) {
        if !self.members.contains(&process) {
            self.members.push(process);
        }
    }

    pub fn add_member_on_card(&mut self, process: ProcessId) {
        self.add_member(process);
        self.on_cards.retain(|known| *known != process && known.may_be_running());
        self.on_cards.push(process);
    }

    /// Anyone can put a folder in their environment. So another user's process is ended with the tenant only
    /// if it has used a card in it, as one under `sudo` may.
    pub fn own_members(&self) -> impl Iterator<Item = &ProcessId> {
        self.members
            .iter()
            .filter(|member| member.answers_to(self.record.uid) || self.on_cards.contains(member))
    }

    /// Takes those of the `marked` processes that name its folder, or have it mounted.
    pub fn adopt(&mut self, marked: &[(ProcessId, PathBuf)]) {
        for (process, folder) in marked {
            let has_it_mounted =
                || process.mounted_folder().is_some_and(|mounted| identity(self.path()) == Some(mounted));
            if folder == self.path() || (folder == Path::new(CONTAINER_FOLDER) && has_it_mounted()) {
                self.add_member(*process);
            }
        }
    }

    /// False may be mistaken, until the tenant has been offered the marked processes to `adopt`.
    pub fn is_known_alive(&mut self) -> bool {
        while self.members.pop_if(|member| member.has_ended()).is_some() {}
        !self.members.is_empty() || self.folder.has_gpu_processes()
    }
}
