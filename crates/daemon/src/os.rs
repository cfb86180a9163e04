//! The system calls behind the shared files.

use gpuslice_abi::{Limits, Nanos, Usage};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::time::{ClockId, clock_gettime};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::{fs::File, io, num::NonZeroUsize, ops::Deref, ops::Range, ptr, ptr::NonNull, slice};

/// The clock of the shared files.
pub fn now() -> Nanos {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as Nanos)
}

/// A `limits` file, which only the daemon can write or shorten.
pub struct MappedLimits(NonNull<Limits>);

// SAFETY: `Limits` is made of atomics.
unsafe impl Send for MappedLimits {}
// SAFETY: as for `Send`.
unsafe impl Sync for MappedLimits {}

impl MappedLimits {
    const LENGTH: NonZeroUsize = NonZeroUsize::new(size_of::<Limits>()).unwrap();

    pub fn new(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < Self::LENGTH.get() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        Ok(Self(unsafe { mmap(None, Self::LENGTH, access, MapFlags::MAP_SHARED, file, 0) }?.cast()))
    }
}

impl Deref for MappedLimits {
    type Target = Limits;

    fn deref(&self) -> &Limits {
        // SAFETY: the mapping is long enough, lives as long as `self`, and any bytes are a valid `Limits`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for MappedLimits {
    fn drop(&mut self) {
        // SAFETY: no reference outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), Self::LENGTH.get()) };
    }
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Copies the header and the first `slots` slots. A mapping would raise SIGBUS if a tenant cut the file.
pub fn read_usage(file: &File, usage: &mut Usage, slots: usize) -> io::Result<()> {
    let length = Usage::slot_offset(slots).min(size_of::<Usage>());
    // SAFETY: the borrow is exclusive, any bytes are a valid `Usage`, and the slice is only written.
    file.read_exact_at(unsafe { slice::from_raw_parts_mut(ptr::from_mut(usage).cast(), length) }, 0)
}

fn write_lock(start: usize, length: usize) -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: start as _, l_len: length as _, l_pid: 0 }
}

/// Locks the whole file until it is closed. Unlike `flock`, others can test this without taking it.
pub fn lock(file: &File) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&write_lock(0, 0))).map(drop)
}

/// Whether anyone holds a lock within `length` bytes from `start`; zero means to the end.
pub fn is_locked(file: &File, start: usize, length: usize) -> bool {
    let mut lock = write_lock(start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}

/// Any one lock that meets `range`.
pub fn lock_within(file: &File, range: &Range<u64>) -> Option<Range<u64>> {
    let mut lock = write_lock(range.start as usize, (range.end - range.start) as usize);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok().filter(|_| i32::from(lock.l_type) != libc::F_UNLCK)?;
    Some(lock.l_start as u64..(lock.l_start as u64).saturating_add(lock.l_len as u64))
}

/// Forks a child in a session of its own, and returns true in it. Only before any thread is started.
pub fn fork_detached() -> nix::Result<bool> {
    // SAFETY: the process has one thread, so the child may do anything.
    if unsafe { nix::unistd::fork() }?.is_parent() {
        return Ok(false);
    }
    nix::unistd::setsid()?;
    // An inherited pipe or lock would stay open for as long as the daemon runs.
    let inherited: Vec<i32> = procfs::process::Process::myself()
        .and_then(|own| own.fd())
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.fd)
        .collect();
    for descriptor in inherited.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    Ok(true)
}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main`, and so loses what the process inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed, and Rust is about to do the same.
        SIGPIPE_WAS_IGNORED
            .store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) } == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Has the command inherit SIGPIPE as this process did.
pub fn keep_ignoring_sigpipe(command: &mut Command) {
    if SIGPIPE_WAS_IGNORED.load(Relaxed) {
        // SAFETY: the closure makes one system call, which installs no handler.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
}

/// Total and used bytes by NVML's first query, which its wrapper does not offer.
pub fn memory_by_first_query(
    device: &nvml_wrapper::Device,
) -> Result<(u64, u64), nvml_wrapper::error::NvmlError> {
    let query = nvml_wrapper::error::nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    // SAFETY: the handle is a live device's, and the answer is three integers.
    unsafe {
        let mut memory = std::mem::zeroed();
        nvml_wrapper::error::nvml_try(query(device.handle(), &mut memory))?;
        Ok((memory.total, memory.used))
    }
}

/// Each one's pid and bytes. NVML's wrapper would misread a driver with wide entries, and overrun its list.
pub fn running_processes(
    device: &nvml_wrapper::Device,
) -> Result<Vec<(i32, u64)>, nvml_wrapper::error::NvmlError> {
    const MOST: usize = 1024;
    let (library, version) = (device.nvml().lib(), device.nvml().sys_driver_version()?);
    let third = library.nvmlDeviceGetComputeRunningProcesses_v3.as_ref();
    let query =
        nvml_wrapper::error::nvml_sym(third.or(library.nvmlDeviceGetComputeRunningProcesses_v2.as_ref()))?;
    let words = if gpuslice_abi::has_wide_process_entries(&version) { 4 } else { 3 };
    let (mut count, mut list) = (MOST as u32, vec![0u64; MOST * 4]);
    // SAFETY: the handle is a live device's, and the list has room for entries of either size.
    nvml_wrapper::error::nvml_try(unsafe { query(device.handle(), &mut count, list.as_mut_ptr().cast()) })?;
    let not_available = |bytes| if bytes == u64::MAX { 0 } else { bytes };
    Ok(list
        .chunks(words)
        .take(count as usize)
        .map(|entry| (entry[0] as i32, not_available(entry[1])))
        .collect())
}

/// False for any other thread than a process's first, and for an id that nothing has.
pub fn is_process(id: i32) -> bool {
    // SAFETY: signal zero is never delivered.
    unsafe {
        libc::syscall(libc::SYS_tgkill, id, id, 0) == 0
            || nix::errno::Errno::last() == nix::errno::Errno::EPERM
    }
}
