//! One tenant: its record, its folder and its processes.

use super::advice::advice;
use super::ending::EndingNote;
use super::folder::Folder;
use super::lasting::LastingRecords;
use super::members::{Members, Tie};
use super::record::{Kind, RECORD_FILE, Record};
use crate::error::Error;
use crate::state::clock;
use crate::state::files::{store_for_this_boot, write_for_this_boot};
use gpuslice_abi::{ADVICE_FILE, FAULT_FILE, MPS_FILE, NO_GROWTH_FILE, WITHOUT_SHIM_FILE};
use gpuslice_allocation::Bytes;
use std::path::Path;
use std::sync::{Arc, atomic::Ordering::Relaxed};

pub struct Tenant {
    record: Record,
    folder: Arc<Folder>,
    lasting: LastingRecords,
    pub members: Members,
    /// The tenant was made for containers, and now ends with its last GPU process.
    is_released: bool,
    /// The tenant's processes have been sent SIGKILL.
    pub is_killed: bool,
    /// The text of the file `fault` in the tenant's folder.
    fault: Option<String>,
    /// When the tenant last needed all that it has grown by, on the steady clock.
    pub needed_growth_at: u64,
}

impl Tenant {
    pub fn new(record: Record, folder: Folder, lasting: LastingRecords) -> Result<Self, Error> {
        folder.publish(&record)?;
        let mut members = Members::of_user(record.uid);
        if !record.is_for_containers() {
            members.add(record.first_process, Tie::Certain);
        }
        for process in EndingNote::load(&folder.path).into_iter().flat_map(|note| note.processes) {
            members.add(process, Tie::Certain);
        }
        // The file exists only while a card is out of service.
        let fault = std::fs::read_to_string(folder.path.join(FAULT_FILE)).ok();
        Ok(Self {
            record,
            folder: Arc::new(folder),
            lasting,
            members,
            is_released: false,
            is_killed: false,
            fault,
            needed_growth_at: clock::steady(),
        })
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.folder
    }

    /// The path identifies the tenant. Its name does not, since that may be taken again once the tenant has ended.
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Returns true while a tenant without the shim lacks room on a card. The shim would wait until suspendable slices
    /// have made room, but such a program must not start before then.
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
        if let Some(folder) = &self.record.mps_folder {
            write_for_this_boot(&self.path().join(MPS_FILE), folder.as_bytes(), 0o644)?;
        }
        self.store(&self.record)?;
        self.advise();
        Ok(())
    }

    pub fn advise(&self) {
        self.leave_line(ADVICE_FILE, &advice(&self.record));
    }

    /// Writes a line for the shim to show.
    fn leave_line(&self, file: &str, line: &str) {
        // The shim can do without the line.
        let _ = write_for_this_boot(&self.path().join(file), line.as_bytes(), 0o644);
    }

    pub fn refuse_growth(&self, slice: usize, wished: Bytes, cause: &str) {
        self.leave_line(NO_GROWTH_FILE, cause);
        self.folder.limits.slices[slice].refuse_growth(wished.0);
        self.folder.signal();
    }

    fn store(&self, record: &Record) -> Result<(), Error> {
        store_for_this_boot(&self.path().join(RECORD_FILE), record, 0o644)?;
        if matches!(record.kind, Kind::Device { .. }) {
            self.lasting.keep(self.path(), record.clone());
        }
        Ok(())
    }

    /// Removes the record that outlasts a reboot. The next `save` writes it again.
    pub fn forget_lasting_record(&self) {
        if matches!(self.record.kind, Kind::Device { .. }) {
            self.lasting.forget(self.path());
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
        folder.publish(&self.record)?;
        self.folder = Arc::new(folder);
        Ok(())
    }

    /// Says which of the tenant's cards is out of service, and why.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// The shim shows the line to a process that waits.
    pub fn tell_of_fault(&mut self, fault: Option<String>) {
        if self.fault == fault {
            return;
        }
        match &fault {
            Some(line) => self.leave_line(FAULT_FILE, line),
            None => {
                // The file is missing if the line could not be written.
                let _ = std::fs::remove_file(self.path().join(FAULT_FILE));
            }
        }
        self.fault = fault;
    }

    pub fn set_released(&mut self, is_released: bool) {
        self.is_released = is_released;
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Returns true if the tenant lasts even without processes.
    pub fn is_kept(&self) -> bool {
        self.record.is_for_containers() && !self.is_released
    }

    /// Returns true if a process keeps the tenant from ending. After SIGKILL, another user's process that only names
    /// the folder no longer does.
    pub fn is_held_by_members(&self) -> bool {
        if self.is_killed { self.members.own().next().is_some() } else { self.members.latest().is_some() }
    }

    /// A false answer may be mistaken, until the tenant's processes have been gathered.
    pub fn is_known_alive(&mut self) -> bool {
        self.members.any_runs() || self.folder.has_gpu_processes()
    }
}
