//! A tenant's folder. Its name is a secret, which is what keeps other users out of `usage`.

use crate::cards::Card;
use crate::error::{Error, OnPath};
use crate::home::set_mode;
use crate::os::{self, MappedLimits};
use gpuslice_abi::{
    BELL_FILE, FORMAT_VERSION, LIMITS_FILE, Limits, MAX_PROCESSES, MAX_SLICES, Slot, USAGE_FILE, Usage,
};
use gpuslice_allocation::Bytes;
use gpuslice_timeshare::Gauge;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::{libc, sys::stat::Mode, unistd::mkfifo};
use std::fs::{self, File, FileType, OpenOptions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Most tenants have no more processes than this, so one read is enough.
const USUAL_SLOTS: usize = 4;

/// Longer than ordinary kernels take.
const PERSISTENT: Duration = Duration::from_secs(5);

/// The files stay open, so nothing that later takes their names reaches the daemon.
pub struct Folder {
    pub path: PathBuf,
    pub limits: MappedLimits,
    usage: File,
    pub bell: File,
    pub gauges: [Gauge; MAX_SLICES],
}

/// A copy of a `usage` file. It is large, so one serves for many reads.
pub struct UsageCopy(Box<Usage>);

impl Default for UsageCopy {
    fn default() -> Self {
        Self(Usage::boxed())
    }
}

fn open(path: &Path) -> Result<File, Error> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
        .open(path)
        .on("open", path)
}

/// A tenant that has ruined one of its files keeps its booking. In the file's place comes one that
/// never has anything to read.
fn open_or_blank(path: &Path, is_right_kind: fn(&FileType) -> bool) -> Result<File, Error> {
    if fs::symlink_metadata(path).is_ok_and(|metadata| is_right_kind(&metadata.file_type()))
        && let Ok(file) = open(path)
    {
        return Ok(file);
    }
    tracing::warn!("{path:?} is missing or has been replaced");
    let blank =
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).on("stand in for", path)?;
    Ok(OwnedFd::from(blank).into())
}

/// The tenant names the device, so only the driver's and the simulator's are opened.
fn open_pages(slot: &Slot, slice: usize) -> u64 {
    let path = ["/dev/nvidiactl", gpuslice_sim::DEVICE_STAND_IN]
        .into_iter()
        .find(|path| path.as_bytes() == slot.device());
    let device = path.and_then(|path| File::open(path).ok());
    device.map_or(0, |device| slot.open_pages(slice, |range| os::lock_within(&device, range)))
}

impl Folder {
    /// Gates start closed, until the arbiter has seen the tenant.
    pub fn create(parent: &Path, slices: &[(&Card, Bytes)]) -> Result<Self, Error> {
        let draft = tempfile::Builder::new()
            .prefix(&uuid::Uuid::new_v4().simple().to_string())
            .rand_bytes(0)
            .tempdir_in(parent);
        let draft = draft.on("create a folder in", parent)?;
        // Written in full now: a page that a full disk cannot supply later would kill the tenant.
        for (name, length, mode) in
            [(LIMITS_FILE, size_of::<Limits>(), 0o644), (USAGE_FILE, size_of::<Usage>(), 0o666)]
        {
            let path = draft.path().join(name);
            fs::write(&path, vec![0; length]).on("write", &path)?;
            set_mode(&path, mode)?;
        }
        let bell = draft.path().join(BELL_FILE);
        mkfifo(&bell, Mode::empty()).on("create", &bell)?;
        set_mode(&bell, 0o666)?;
        set_mode(draft.path(), 0o711)?;
        let folder = Self::open(draft.path())?;
        for (limits, (card, quota)) in folder.limits.slices.iter().zip(slices) {
            limits.uuid.iter().zip(card.uuid_bytes()).for_each(|(byte, value)| byte.store(value, Relaxed));
            limits.quota.store(quota.0, Relaxed);
            limits.context_estimate.store(card.context_estimate.0, Relaxed);
        }
        folder.limits.slice_count.store(slices.len() as u32, Relaxed);
        folder.limits.paced.store((1 << slices.len()) - 1, Relaxed);
        (0..slices.len()).for_each(|slice| folder.limits.beat(slice, os::now()));
        folder.limits.version.store(FORMAT_VERSION, Relaxed);
        let _ = draft.keep();
        Ok(folder)
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let limits = path.join(LIMITS_FILE);
        Ok(Self {
            limits: MappedLimits::new(&open(&limits)?).on("map", &limits)?,
            usage: open_or_blank(&path.join(USAGE_FILE), FileType::is_file)?,
            bell: open_or_blank(&path.join(BELL_FILE), FileType::is_fifo)?,
            gauges: Default::default(),
            path: path.into(),
        })
    }

    /// Slots that cannot be read are left out.
    pub fn usage<'a>(&self, UsageCopy(usage): &'a mut UsageCopy) -> &'a Usage {
        let mut read =
            |slots| os::read_usage(&self.usage, usage, slots).map(|()| *usage.slot_count.get_mut() as usize);
        let slots = match read(USUAL_SLOTS) {
            Ok(taken @ ..=USUAL_SLOTS) => taken,
            Ok(taken) => read(taken.min(MAX_PROCESSES)).map_or(0, |_| taken),
            Err(_) => 0,
        };
        *usage.slot_count.get_mut() = slots as u32;
        usage
    }

    /// As `usage`, with the slots of processes that have ended cleared.
    pub fn live_usage<'a>(&self, snapshot: &'a mut UsageCopy) -> &'a Usage {
        let usage = self.usage(snapshot);
        let ended = usage
            .taken_slots()
            .enumerate()
            .filter(|(slot, _)| !os::is_locked(&self.usage, Usage::slot_offset(*slot), 1));
        ended.for_each(|(_, slot)| slot.clear(|slice| open_pages(slot, slice)));
        usage
    }

    /// For how long a slice's work has gone on behind its closed gate, if that is remarkable.
    pub fn persistent_for(&self, slice: usize) -> Option<Duration> {
        Some(Duration::from_nanos(self.gauges[slice].overrun.load(Relaxed)))
            .filter(|overrun| *overrun >= PERSISTENT)
    }

    pub fn has_gpu_processes(&self) -> bool {
        os::is_locked(&self.usage, 0, 0)
    }
}
