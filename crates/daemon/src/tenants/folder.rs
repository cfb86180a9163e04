//! A tenant's folder. Its name is a secret, which is what keeps other users out of `usage`.

use super::keeper::{is_keepers_link, link_through_keeper};
use super::record::Record;
use crate::error::{Error, OnPath};
use crate::os::mapping::{MappedLimits, read_usage, read_whereabouts};
use crate::os::sync::{now, wake_all};
use crate::state::files::set_mode;
use gpuslice_abi::{
    BELL_FILE, FORMAT_VERSION, INSTANCE_PREFIX, LIMITS_FILE, Limits, MAX_PROCESSES, MAX_SLICES, Place,
    Residency, Slot, SuspendableUsage, USAGE_FILE, Usage, Whereabouts,
};
use gpuslice_admin::files::{is_locked, leads_to, lock_within};
use gpuslice_timeshare::Gauge;
use nix::{libc, sys::stat::Mode, unistd::mkfifo};
use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Most tenants have no more processes than this, so one read is enough.
const USUAL_SLOTS: usize = 4;

/// Work that goes on for so long behind a closed gate is reported. Ordinary kernels take less.
const PERSISTENT: Duration = Duration::from_secs(5);

pub const DESCRIPTORS_PER_FOLDER: usize = 3;

/// The files stay open, so nothing that later takes their names reaches the daemon.
pub struct Folder {
    pub path: PathBuf,
    pub limits: MappedLimits,
    limits_file: File,
    usage: File,
    pub bell: File,
    pub gauges: [Gauge; MAX_SLICES],
}

/// Makes the file anew where it is missing, or where something else has its name. Without a `length` it is a FIFO.
fn open_or_create(path: &Path, length: Option<usize>, mode: u32) -> Result<File, Error> {
    let is_right = |kind: fs::FileType| if length.is_some() { kind.is_file() } else { kind.is_fifo() };
    let is_linked = is_keepers_link(path);
    if !is_linked && !fs::symlink_metadata(path).is_ok_and(|metadata| is_right(metadata.file_type())) {
        // Usually nothing has the name. If something keeps it, the creation below fails and reports that.
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        let created = match length {
            // The file is written in full now: a page that a full disk cannot supply later would kill the tenant.
            Some(length) => File::create_new(path).and_then(|file| file.write_all_at(&vec![0; length], 0)),
            None => mkfifo(path, Mode::empty()).map_err(Into::into),
        };
        created.on("create", path)?;
    }
    set_mode(path, mode)?;
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK | if is_linked { 0 } else { libc::O_NOFOLLOW })
        .open(path)
        .on("open", path)
}

/// The tenant names the device, so only the driver's and the simulator's are opened.
fn open_pages(slot: &Slot, slice: usize) -> u64 {
    let path = ["/dev/nvidiactl", gpuslice_sim::DEVICE_STAND_IN]
        .into_iter()
        .find(|path| path.as_bytes() == slot.device());
    let device = path.and_then(|path| File::open(path).ok());
    device.map_or(0, |device| slot.open_pages(slice, |range| lock_within(&device, range)))
}

impl Folder {
    /// Creates whatever is missing.
    pub fn open(path: &Path) -> Result<Self, Error> {
        fs::create_dir_all(path).on("create", path)?;
        set_mode(path, 0o711)?;
        let limits_file = open_or_create(&path.join(LIMITS_FILE), Some(size_of::<Limits>()), 0o644)?;
        Ok(Self {
            limits: MappedLimits::new(&limits_file).on("map a file in", path)?,
            limits_file,
            usage: open_or_create(&path.join(USAGE_FILE), Some(size_of::<Usage>()), 0o666)?,
            bell: open_or_create(&path.join(BELL_FILE), None, 0o666)?,
            gauges: Default::default(),
            path: path.into(),
        })
    }

    fn files(&self) -> [(PathBuf, &File); DESCRIPTORS_PER_FOLDER] {
        [(LIMITS_FILE, &self.limits_file), (USAGE_FILE, &self.usage), (BELL_FILE, &self.bell)]
            .map(|(name, file)| (self.path.join(name), file))
    }

    /// Looks for the commonest sign of a removal. That takes one system call, so it can be asked often.
    pub fn looks_removed(&self) -> bool {
        self.limits_file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    /// Returns true if each file is in the folder itself, under its name.
    pub fn has_its_files(&self) -> bool {
        self.files().iter().all(|(path, file)| leads_to(path, file) && !path.is_symlink())
    }

    /// Gives names again to files that were removed while processes use them. New processes must find the same ledger.
    pub fn relink(&self) -> Result<(), Error> {
        if self.files().iter().all(|(path, file)| leads_to(path, file)) {
            return Ok(());
        }
        fs::create_dir_all(&self.path).on("create", &self.path)?;
        set_mode(&self.path, 0o711)?;
        link_through_keeper(self.files(), |path, file| !leads_to(path, file))
    }

    /// Removes the keeper's links, so that a tenant without GPU processes can have files of its own again.
    pub fn drop_links(&self) {
        for (path, _) in self.files() {
            if path.is_symlink() {
                // If the link cannot be removed, `mend` finds it again in a later round.
                let _ = fs::remove_file(path);
            }
        }
    }

    /// A ledger that was cut short would give new processes no GPU.
    pub fn restore_ledger_length(&self, record: &Record) -> Result<(), Error> {
        let wanted = if record.residency() == Residency::Resident {
            size_of::<Usage>()
        } else {
            size_of::<SuspendableUsage>()
        };
        let length = self.usage.metadata().map_or(u64::MAX, |metadata| metadata.len());
        let missing = wanted.saturating_sub(length as usize);
        self.usage.write_all_at(&vec![0; missing], length).on("write in", &self.path)
    }

    fn is_cut_short(&self) -> bool {
        self.limits_file.metadata().is_ok_and(|metadata| metadata.len() < size_of::<Limits>() as u64)
    }

    /// Returns true if `limits` is whole, and has the record's quotas.
    pub fn agrees_with(&self, record: &Record) -> bool {
        let quotas = || self.limits.granted().map(|slice| slice.quota.load(Relaxed));
        !self.is_cut_short()
            && self.limits.version.load(Relaxed) == FORMAT_VERSION
            && quotas().eq(record.slices.iter().map(|slice| slice.memory.0))
    }

    /// Writes the record's slices into `limits`. In a blank file the gates start closed, until the arbiter has seen the
    /// tenant.
    pub fn publish(&self, record: &Record) -> Result<(), Error> {
        if self.is_cut_short() || self.limits.version.load(Relaxed) != FORMAT_VERSION {
            self.limits_file.write_all_at(&[0; size_of::<Limits>()], 0).on("write in", &self.path)?;
            self.limits.remap(&self.limits_file).on("write in", &self.path)?;
            let all_slices = (1 << record.slices.len()) - 1;
            self.limits.paced.store(all_slices, Relaxed);
            for slice in 0..record.slices.len() {
                self.limits.beat(slice, now());
            }
        }
        let mut on_instances = 0;
        for (position, slice) in record.slices.iter().enumerate() {
            if slice.card_uuid.starts_with(INSTANCE_PREFIX) {
                on_instances |= 1 << position;
            }
        }
        self.limits.instances.store(on_instances, Relaxed);
        for (limits, slice) in self.limits.slices.iter().zip(&record.slices) {
            let (_kind, digits) = slice.card_uuid.split_once('-').unwrap_or_default();
            let uuid = uuid::Uuid::parse_str(digits).unwrap_or_default();
            for (byte, value) in limits.uuid.iter().zip(uuid.into_bytes()) {
                byte.store(value, Relaxed);
            }
            limits.quota.store(slice.memory.0, Relaxed);
            limits.set_limit(slice.limit.map(|limit| limit.0));
        }
        if record.suspendable {
            self.restore_ledger_length(record)?;
            // A suspendable tenant has one slice, which gets no room until the mover has given it a ceiling.
            let ceiling = self.limits.slices[0].ceiling().unwrap_or(0);
            self.limits.slices[0].set_ceiling(Some(ceiling));
        }
        if self.limits.orders.residency.get() != record.residency() {
            self.limits.orders.residency.set(record.residency());
            self.signal();
        }
        self.limits.share.store(record.core.map_or(0, u32::from), Relaxed);
        self.limits.slice_count.store(record.slices.len() as u32, Relaxed);
        self.limits.version.store(FORMAT_VERSION, Relaxed);
        Ok(())
    }

    /// Gives `read` a copy of `usage`. Slots that cannot be read are left out.
    pub fn usage<T>(&self, read: impl FnOnce(&Usage) -> T) -> T {
        thread_local! {
            /// A copy is large, so one serves for many reads.
            static SPARE: Cell<Option<Box<Usage>>> = const { Cell::new(None) };
        }
        let mut usage = SPARE.take().unwrap_or_else(Usage::boxed);
        // This reads so many slots, and returns how many the tenant says are taken.
        let mut fill =
            |slots| read_usage(&self.usage, &mut usage, slots).map(|()| *usage.slot_count.get_mut() as usize);
        let slots = match fill(USUAL_SLOTS) {
            Ok(taken @ ..=USUAL_SLOTS) => taken,
            Ok(taken) => fill(taken.min(MAX_PROCESSES)).map_or(0, |_| taken),
            Err(_) => 0,
        };
        *usage.slot_count.get_mut() = slots as u32;
        let answer = read(&usage);
        SPARE.set(Some(usage));
        answer
    }

    /// Like `usage`, but the slots of processes that have ended are cleared in the copy.
    pub fn live_usage<T>(&self, read: impl FnOnce(&Usage) -> T) -> T {
        self.usage(|usage| {
            for (number, slot) in usage.taken_slots().enumerate() {
                let is_alive = is_locked(&self.usage, Usage::slot_offset(number), 1);
                if !is_alive {
                    slot.clear(|slice| open_pages(slot, slice));
                }
            }
            read(usage)
        })
    }

    /// Wakes the threads that wait for an order or for room.
    pub fn signal(&self) {
        self.limits.orders.signal.fetch_add(1, SeqCst);
        wake_all(&self.limits.orders.signal);
    }

    /// Reads where the memory of each process in `usage` is. Pass the copy that `live_usage` gave. The list is empty
    /// for a tenant that has always been resident.
    pub fn whereabouts(&self, usage: &Usage) -> Vec<Whereabouts> {
        if self.limits.orders.residency.get() == Residency::Resident {
            return Vec::new();
        }
        let mut processes = Vec::from_iter(usage.taken_slots().map(|_| Whereabouts::default()));
        // The tenant may have cut the file short. Entries that cannot be read stay blank.
        let _ = read_whereabouts(&self.usage, &mut processes);
        for (slot, process) in usage.taken_slots().zip(&processes) {
            if slot.pid.load(Relaxed) == 0 {
                process.clear();
            }
        }
        processes
    }

    /// Clears a process's `wants_back`. A process that still wants to come back says so again.
    pub fn withdraw_wish_to_return(&self, slot: u32) {
        let start = size_of::<Usage>() + slot as usize * size_of::<Whereabouts>();
        let offset = start + std::mem::offset_of!(Whereabouts, wants_back);
        // If the write fails, the wish stays, and is withdrawn after the next order that gets no answer.
        let _ = self.usage.write_all_at(&[0; 4], offset as u64);
    }

    /// The part of the ledger's memory that is not on the card, or soon may not be.
    pub fn held_on_host(&self, usage: &Usage) -> u64 {
        let processes = usage.holdings(0).zip(self.whereabouts(usage));
        let away =
            processes.filter(|(_, process)| !matches!(process.place.get(), Place::Card | Place::Draining));
        away.map(|(memory, _)| memory.held()).fold(0, u64::saturating_add)
    }

    /// For how long a slice's work has gone on behind its closed gate, if that is remarkable.
    pub fn persistent_for(&self, slice: usize) -> Option<Duration> {
        let overrun = Duration::from_nanos(self.gauges[slice].overrun.load(Relaxed));
        (overrun >= PERSISTENT).then_some(overrun)
    }

    pub fn has_gpu_processes(&self) -> bool {
        is_locked(&self.usage, 0, 0)
    }
}
