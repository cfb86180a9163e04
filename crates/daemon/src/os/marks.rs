//! A process's marks are what its own memory and mounts say of it.
//! While it hangs in a file system, reading them can hang too.

use super::errand::Errand;
use super::processes::{ProcessId, found};
use gpuslice_abi::{CONTAINER_FOLDER, LIMITS_FILE, MPS_VARIABLE, USAGE_FILE, USUAL_MPS_FOLDER};
use gpuslice_admin::{environment::folder_variable, files::identity};
use parking_lot::Mutex;
use procfs::process::{MMPermissions, MMapPath, Process};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{ffi::OsStr, io};

/// A reading that takes longer is taken to hang. One that has been ready for longer is out of date.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Marks {
    /// The tenant's folder, as the process names it.
    pub folder: Option<PathBuf>,
    /// The identity of the tenant's folder that is mounted in its container.
    pub mounted: Option<(u64, u64)>,
    /// The process holds a slot in the ledger.
    pub has_slot: bool,
    pub has_driver: bool,
    /// The process's environment leads to an MPS control daemon.
    pub reaches_mps: bool,
}

struct Reading {
    process: ProcessId,
    began: Instant,
    /// The errand gives the marks, and the time at which it was done.
    errand: Errand<(io::Result<Marks>, Instant)>,
}

/// The readings that hang are kept here, so that a process that hangs costs one thread, and is waited for only once.
static UNFINISHED: Mutex<Vec<Reading>> = Mutex::new(Vec::new());

/// Once the main thread has ended, only the others show the process's memory.
fn live_thread(pid: i32) -> io::Result<Option<Process>> {
    let Some(process) = found(Process::new(pid))? else { return Ok(None) };
    if found(process.stat())?.is_some_and(|stat| stat.state != 'Z') {
        return Ok(Some(process));
    }
    let mut threads = found(process.tasks())?.into_iter().flatten().flatten();
    let thread = threads.find(|thread| thread.stat().is_ok_and(|stat| stat.state != 'Z'));
    let Some(thread) = thread else { return Ok(None) };
    found(Process::new(thread.tid))
}

fn read(pid: i32) -> io::Result<Marks> {
    let mut marks = Marks::default();
    let Some(process) = live_thread(pid)? else { return Ok(marks) };
    for map in found(process.maps())?.into_iter().flatten() {
        let MMapPath::Path(path) = map.pathname else { continue };
        let name =
            path.file_name().and_then(OsStr::to_str).unwrap_or_default().trim_end_matches(" (deleted)");
        // The shim marks its process with mappings of the tenant's files that cannot be read.
        let is_pin = !map.perms.contains(MMPermissions::READ);
        marks.has_driver |=
            name.starts_with("libcuda.so") || path.to_string_lossy().starts_with("/dev/nvidia");
        marks.has_slot |= is_pin && name == USAGE_FILE;
        if is_pin && name == LIMITS_FILE {
            marks.folder = path.parent().map(PathBuf::from);
        }
    }
    let mut environment = found(process.environ())?.unwrap_or_default();
    // A static program has no shim, and a new one has not loaded it yet.
    if marks.folder.is_none() {
        marks.folder = environment.remove(folder_variable()).map(PathBuf::from);
    }
    let pipes =
        environment.remove(OsStr::from_bytes(MPS_VARIABLE.to_bytes())).unwrap_or(USUAL_MPS_FOLDER.into());
    marks.reaches_mps = Path::new(&pipes).join("control").exists();
    marks.mounted = identity(format!("/proc/{pid}/root{CONTAINER_FOLDER}"));
    Ok(marks)
}

impl Marks {
    /// Returns None while the marks are still being read. A later call gets them.
    pub fn of(process: ProcessId) -> io::Result<Option<Self>> {
        let mut unfinished = UNFINISHED.lock();
        unfinished.retain(|reading| reading.process.may_be_running());
        if let Some(position) = unfinished.iter().position(|reading| reading.process == process) {
            let Some((marks, done_at)) = unfinished[position].errand.outcome() else { return Ok(None) };
            unfinished.swap_remove(position);
            if done_at.elapsed() < PATIENCE {
                return marks.map(Some);
            }
        }
        let errand = Errand::start(move || (read(process.pid), Instant::now()))?;
        let Some((marks, _)) = errand.wait() else {
            unfinished.push(Reading { process, began: Instant::now(), errand });
            return Ok(None);
        };
        marks.map(Some)
    }

    /// Tells whether this process's marks have taken so long that nothing should wait for them any more.
    pub fn are_overdue(process: ProcessId) -> bool {
        UNFINISHED
            .lock()
            .iter()
            .any(|reading| reading.process == process && reading.began.elapsed() > PATIENCE)
    }
}
