//! A tenant's shared files in the daemon's memory. A file that is cut short must not kill the daemon.

use gpuslice_abi::{Limits, Usage, Whereabouts};
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::os::unix::fs::FileExt;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{ffi::c_void, fs::File, io, num::NonZeroUsize, ops::Deref, ptr, ptr::NonNull, slice};

const LENGTH: NonZeroUsize = NonZeroUsize::new(size_of::<Limits>()).unwrap();
const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// The address of each mapping, for the signal handler. A free entry is zero.
static MAPPED: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; _];

/// Replaces the first entry of `MAPPED` that is `old`. Returns false if there is none.
fn replace_mapped(old: usize, new: usize) -> bool {
    for entry in &MAPPED {
        if entry.compare_exchange(old, new, SeqCst, SeqCst).is_ok() {
            return true;
        }
    }
    false
}

/// Puts blank memory in the place of a `limits` file that has been cut short. Any other fault stays fatal.
extern "C" fn on_bus_error(_: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel describes the fault, the page is one of ours, and both calls are safe in a handler.
    unsafe {
        let fault = (*info).si_addr() as usize;
        let mut starts = MAPPED.iter().map(|start| start.load(SeqCst));
        let own = starts.find(|&start| start != 0 && (start..start + LENGTH.get()).contains(&fault));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        let is_mended = match own {
            Some(start) => {
                libc::mmap(start as _, LENGTH.get(), ACCESS.bits(), flags, -1, 0) != libc::MAP_FAILED
            }
            None => false,
        };
        if !is_mended {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
        }
    }
}

/// A `limits` file. It reads as zeros from when the file is cut short until `remap`.
pub struct MappedLimits(NonNull<Limits>);

// SAFETY: `Limits` is made of atomics.
unsafe impl Send for MappedLimits {}
// SAFETY: as for `Send`.
unsafe impl Sync for MappedLimits {}

impl MappedLimits {
    pub fn new(file: &File) -> io::Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            let action =
                SigAction::new(SigHandler::SigAction(on_bus_error), SaFlags::empty(), SigSet::empty());
            // The call fails only for a signal that cannot be caught.
            // SAFETY: the handler makes only system calls and atomic loads.
            let _ = unsafe { sigaction(Signal::SIGBUS, &action) };
        });
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let own = Self(unsafe { mmap(None, LENGTH, ACCESS, MapFlags::MAP_SHARED, file, 0) }?.cast());
        let is_noted = replace_mapped(0, own.0.addr().get());
        if is_noted { Ok(own) } else { Err(io::Error::other("the daemon has too many tenants")) }
    }

    pub fn remap(&self, file: &File) -> io::Result<()> {
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: it replaces our own mapping in one step, and any bytes are a valid `Limits`.
        Ok(unsafe { mmap(Some(self.0.addr()), LENGTH, ACCESS, flags, file, 0) }.map(drop)?)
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
        replace_mapped(self.0.addr().get(), 0);
        // Unmapping fails only for a range that is not valid.
        // SAFETY: no reference outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), LENGTH.get()) };
    }
}

/// Copies the header and the first `slots` slots. A mapping would raise SIGBUS if a tenant cut the file.
pub fn read_usage(file: &File, usage: &mut Usage, slots: usize) -> io::Result<()> {
    let length = Usage::slot_offset(slots).min(size_of::<Usage>());
    // SAFETY: the borrow is exclusive, any bytes are a valid `Usage`, and the slice is only written.
    let bytes = unsafe { slice::from_raw_parts_mut(ptr::from_mut(usage).cast(), length) };
    file.read_exact_at(bytes, 0)
}

/// Copies the whereabouts of a suspendable tenant's first processes, as many as `processes` has room for.
pub fn read_whereabouts(file: &File, processes: &mut [Whereabouts]) -> io::Result<()> {
    // SAFETY: as in `read_usage`.
    let bytes = unsafe { slice::from_raw_parts_mut(processes.as_mut_ptr().cast(), size_of_val(processes)) };
    file.read_exact_at(bytes, size_of::<Usage>() as u64)
}
