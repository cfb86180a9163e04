//! One tenant: its record, its folder and its processes.

use super::folder::Folder;
use super::record::{RECORD_FILE, Record};
use crate::error::Error;
use crate::os::processes::{ProcessId, identity};
use crate::state::files::{write_atomically, write_durably};
use gpuslice_abi::{CONTAINER_FOLDER, WITHOUT_SHIM_FILE};
use std::path::{Path, PathBuf};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::time::{Duration, Instant};

pub struct Tenant {
    record: Record,
    folder: Arc<Folder>,
    /// Enough of its processes to tell that it is alive.
    members: Vec<ProcessId>,
    /// It was made for containers, and now ends with its last GPU process.
    is_released: bool,
    overtime_since: Option<Instant>,
}

impl Tenant {
    pub fn new(record: Record, folder: Folder) -> Result<Self, Error> {
        folder.publish(&record)?;
        let members = (!record.is_for_containers()).then_some(record.first_process).into_iter().collect();
        Ok(Self { record, folder: Arc::new(folder), members, is_released: false, overtime_since: None })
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
            write_atomically(&self.path().join(WITHOUT_SHIM_FILE), &[], 0o644)?;
        }
        write_durably(&self.path().join(RECORD_FILE), &self.record, 0o644)
    }

    /// The record changes only if it can be stored.
    pub fn rewrite(&mut self, record: Record) -> Result<(), Error> {
        write_durably(&self.path().join(RECORD_FILE), &record, 0o644)?;
        self.record = record;
        self.folder.publish(&self.record)
    }

    /// Opens the folder anew, with new files for those that are missing.
    pub fn reopen(&mut self) -> Result<(), Error> {
        self.folder.drop_links();
        let folder = Folder::open(self.path())?;
        folder.publish(&self.record).map(|()| self.folder = Arc::new(folder))
    }

    /// Returns how long ago it was first found past its time limit.
    pub fn note_overtime(&mut self) -> Option<Duration> {
        let earlier = self.overtime_since.map(|since| since.elapsed());
        self.overtime_since.get_or_insert_with(Instant::now);
        earlier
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
