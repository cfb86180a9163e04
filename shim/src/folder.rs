//! The tenant's folder.

use crate::sys::{self, Errno, File};
use alloc::{ffi::CString, string::String};
use core::fmt;
use core::sync::atomic::{AtomicPtr, Ordering::*};
use gpuslice_abi::{
    BELL_FILE, FOLDER_VARIABLE, FORMAT_VERSION, LIMITS_FILE, Limits, MAX_PROCESSES, USAGE_FILE, Usage,
};

static PATH_AT_START: AtomicPtr<core::ffi::c_char> = AtomicPtr::new(core::ptr::null_mut());

/// Programs clear their environment, or write their title over it, long before they use a GPU.
#[used]
#[unsafe(link_section = ".init_array")]
static REMEMBER_PATH: extern "C" fn() = {
    extern "C" fn remember() {
        if let Some(path) = sys::variable(FOLDER_VARIABLE) {
            // SAFETY: `path` is a C string.
            PATH_AT_START.store(unsafe { libc::strdup(path.as_ptr()) }, Release);
        }
    }
    remember
};

pub enum Problem {
    Unnamed,
    File(CString, Errno),
    Format(CString),
    Crowded,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unnamed => write!(f, "{FOLDER_VARIABLE:?} is not set; pass it on with LD_PRELOAD"),
            Self::File(path, error) => {
                write!(f, "{path:?}: {error}; if the slice has ended, use `gpuslice run` again")
            }
            Self::Format(path) => {
                write!(f, "{path:?} is damaged or from a newer gpuslice; use `gpuslice run` again")
            }
            Self::Crowded => {
                write!(f, "{MAX_PROCESSES} processes of this tenant use the GPU already; end some")
            }
        }
    }
}

pub struct Folder {
    pub limits: &'static Limits,
    pub usage: &'static Usage,
    usage_path: CString,
    bell_path: CString,
}

/// # Safety
/// `T` must be made of atomics, since other processes change the file.
unsafe fn map<T>(path: &CString, access: i32, protection: i32) -> Result<&'static T, Problem> {
    let failed = |error| Problem::File(path.clone(), error);
    let file = File::open(path, access).map_err(failed)?;
    if file.length() < size_of::<T>() {
        return Err(Problem::Format(path.clone()));
    }
    // SAFETY: the mapping is long enough, aligned to a page and never undone.
    Ok(unsafe { &*file.map(size_of::<T>(), protection).map_err(failed)?.cast() })
}

impl Folder {
    pub fn open() -> Result<Self, Problem> {
        // SAFETY: it is null or a copy of a C string that is never freed.
        let remembered =
            unsafe { PATH_AT_START.load(Acquire).as_ref().map(|path| core::ffi::CStr::from_ptr(path)) };
        // Another library's constructor may use the GPU before ours has run.
        let folder = remembered.or_else(|| sys::variable(FOLDER_VARIABLE)).ok_or(Problem::Unnamed)?;
        let path = |file: &str| {
            CString::new([folder.to_bytes(), b"/", file.as_bytes()].concat()).unwrap_or_default()
        };
        let (limits_path, usage_path) = (path(LIMITS_FILE), path(USAGE_FILE));
        // SAFETY: `Limits` is made of atomics.
        let limits: &Limits = unsafe { map(&limits_path, libc::O_RDONLY, libc::PROT_READ) }?;
        if limits.version.load(Relaxed) != FORMAT_VERSION {
            return Err(Problem::Format(limits_path));
        }
        // SAFETY: `Usage` is made of atomics.
        let usage = unsafe { map(&usage_path, libc::O_RDWR, libc::PROT_READ | libc::PROT_WRITE) }?;
        Ok(Self { limits, usage, usage_path, bell_path: path(BELL_FILE) })
    }

    pub fn card_names(&self) -> alloc::vec::Vec<String> {
        self.limits.granted().map(|slice| gpuslice_shim_logic::visible::uuid_text(slice.uuid())).collect()
    }

    /// Takes a slot for the rest of this process's life.
    pub fn take_slot(&self) -> Result<usize, Problem> {
        let failed = |error| Problem::File(self.usage_path.clone(), error);
        let file = File::open(&self.usage_path, libc::O_RDWR).map_err(failed)?;
        let mut slots = self.usage.slots.iter().enumerate();
        let (number, slot) =
            slots.find(|(number, _)| file.try_lock(Usage::slot_offset(*number))).ok_or(Problem::Crowded)?;
        file.pin_locks().map_err(failed)?;
        slot.clear();
        slot.pid.store(sys::pid(), SeqCst);
        self.usage.slot_count.fetch_max(number as u32 + 1, SeqCst);
        Ok(number)
    }

    /// Clears the slots of processes that have ended. Returns whether there were any.
    pub fn sweep(&self, own_slot: usize) -> bool {
        let others = self.usage.taken_slots().enumerate().filter(|(number, _)| *number != own_slot);
        let mut others = others.filter(|(_, slot)| slot.pid.load(SeqCst) != 0).peekable();
        let Some(Ok(file)) = others.peek().map(|_| File::open(&self.usage_path, libc::O_RDWR)) else {
            return false;
        };
        let mut swept = false;
        for (number, slot) in others.filter(|(number, _)| file.try_lock(Usage::slot_offset(*number))) {
            slot.clear();
            file.unlock(Usage::slot_offset(number));
            swept = true;
        }
        swept
    }

    /// Opened for reading too, so that the write cannot raise SIGPIPE.
    pub fn ring(&self) {
        if let Ok(bell) = File::open(&self.bell_path, libc::O_RDWR) {
            bell.write_byte();
        }
    }
}
