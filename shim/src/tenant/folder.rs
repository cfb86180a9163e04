//! The tenant's folder.

use super::standing::{self, Standing};
use super::{exports, path};
use crate::driver::nvml;
use crate::sys::{self, Errno, File};
use alloc::{boxed::Box, ffi::CString, string::String};
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use core::{ffi::CStr, fmt, ptr};
use gpuslice_abi::{
    ADVICE_FILE, BELL_FILE, DEVICE_VARIABLE_PREFIX, FAULT_FILE, FOLDER_VARIABLE, FORMAT_VERSION, GROWTH_RING,
    LIMITS_FILE, Limits, MAX_PROCESSES, MOVER_RING, NO_GROWTH_FILE, OUTSIDERS_FILE, Residency, SliceLimits,
    Slot, SuspendableUsage, USAGE_FILE, Usage, Whereabouts,
};

fn path_in(folder: &CStr, file: &str) -> CString {
    CString::new([folder.to_bytes(), b"/", file.as_bytes()].concat()).unwrap_or_default()
}

enum Problem {
    Unnamed,
    File(CString, Errno),
    Format(CString),
    Crowded,
    SeveralDevices,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unnamed => write!(f, "{FOLDER_VARIABLE:?} is not set; pass it on with LD_PRELOAD"),
            Self::File(path, Errno(libc::EACCES)) => write!(f, "{path:?} is closed to this user"),
            Self::File(path, error) => {
                write!(f, "{path:?}: {error}; if the slice has ended, use `gpuslice run` again")
            }
            Self::Format(path) => {
                write!(f, "{path:?} is damaged or from a newer gpuslice; use `gpuslice run` again")
            }
            Self::SeveralDevices => {
                write!(
                    f,
                    "the container was given several slices, and can use only one; give it one that has all its cards"
                )
            }
            Self::Crowded => {
                write!(f, "{MAX_PROCESSES} processes of this tenant use the GPU already; end some")
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sweep {
    Done,
    /// A process has ended, but the card has not yet taken back its memory.
    MemoryLingers,
}

pub struct Folder {
    pub limits: &'static Limits,
    pub usage: &'static Usage,
    /// One entry for each slot, if the tenant was suspendable when this process found its folder.
    pub whereabouts: Option<&'static [Whereabouts]>,
    usage_path: CString,
    bell_path: CString,
    path: CString,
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

/// A process that cannot be held to its slice gets no GPU at all, and is told why once.
fn or_tell<T>(result: Result<T, Problem>) -> Option<T> {
    static TOLD: AtomicBool = AtomicBool::new(false);
    let problem = match result {
        Ok(value) => return Some(value),
        Err(problem) => problem,
    };
    if !TOLD.swap(true, Relaxed) {
        sys::warn(format_args!("no GPU for this process: {problem}"));
    }
    None
}

fn find() -> Result<&'static Folder, Problem> {
    static FOLDER: AtomicPtr<Folder> = AtomicPtr::new(core::ptr::null_mut());
    if FOLDER.load(Acquire).is_null() {
        // If two threads race, both copies work.
        FOLDER.store(Box::into_raw(Box::new(Folder::open()?)), Release);
    }
    // SAFETY: it is a box that is never freed.
    Ok(unsafe { &*FOLDER.load(Acquire) })
}

pub fn get() -> Option<&'static Folder> {
    or_tell(find())
}

pub fn is_suspendable() -> bool {
    standing::is(Standing::InTenant) && find().is_ok_and(|folder| folder.whereabouts.is_some())
}

impl Folder {
    fn open() -> Result<Self, Problem> {
        let devices = sys::own_entries()
            .filter(|entry| entry.to_bytes().starts_with(DEVICE_VARIABLE_PREFIX.as_bytes()));
        if devices.count() > 1 {
            return Err(Problem::SeveralDevices);
        }
        let folder = path::get().ok_or(Problem::Unnamed)?;
        let path = |file| path_in(&folder, file);
        let limits_path = path(LIMITS_FILE);
        let usage_path = path(USAGE_FILE);
        // SAFETY: `Limits` is made of atomics.
        let limits: &Limits = unsafe { map(&limits_path, libc::O_RDONLY, libc::PROT_READ) }?;
        if limits.version.load(Relaxed) != FORMAT_VERSION {
            return Err(Problem::Format(limits_path));
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: both are made of atomics.
        let (usage, whereabouts) = unsafe {
            match limits.orders.residency.get() {
                Residency::Suspendable => map(&usage_path, libc::O_RDWR, access)
                    .map(|both: &SuspendableUsage| (&both.usage, Some(&both.processes[..]))),
                _ => map(&usage_path, libc::O_RDWR, access).map(|usage| (usage, None)),
            }
        }?;
        Ok(Self { limits, usage, whereabouts, usage_path, bell_path: path(BELL_FILE), path: folder })
    }

    /// Returns numbers that all of the tenant's processes share, and no other tenant here has. They are no secret.
    pub fn identity(&self) -> Option<(u64, u64)> {
        sys::identity(&self.usage_path)
    }

    pub fn card_names(&self) -> alloc::vec::Vec<String> {
        self.limits.cards().map(|card| alloc::format!("{card}")).collect()
    }

    #[inline]
    pub fn correction(&self, slice: usize) -> u64 {
        let found = self.usage.slices.get(slice).map_or(0, |usage| usage.found.load(Relaxed));
        self.limits.slices.get(slice).map_or(0, |limits| limits.correction(found))
    }

    /// Returns whether the daemon will make room when the slice needs it, so that the card's free memory is no limit.
    pub fn makes_room(&self, slice: usize) -> bool {
        let is_short = |limits: &SliceLimits| {
            limits.ceiling().is_some_and(|ceiling| ceiling < limits.quota.load(Relaxed))
        };
        self.whereabouts.is_some() || self.limits.slices.get(slice).is_some_and(is_short)
    }

    /// Returns the bytes that count against a slice's quota.
    pub fn used(&self, slice: usize) -> u64 {
        self.usage.held(slice).saturating_add(self.correction(slice))
    }

    /// Takes a slot for the rest of this process's life.
    pub fn take_slot(&self) -> Option<(usize, &'static Slot)> {
        or_tell(self.lock_slot())
    }

    fn lock_slot(&self) -> Result<(usize, &'static Slot), Problem> {
        let failed = |error| Problem::File(self.usage_path.clone(), error);
        let file = File::open(&self.usage_path, libc::O_RDWR).map_err(failed)?;
        let (number, slot) = self.lock_any_slot(&file).ok_or(Problem::Crowded)?;
        file.pin_locks().map_err(failed)?;
        slot.clear(|_| 0);
        if let Some(own) = self.whereabouts.and_then(|all| all.get(number)) {
            own.clear();
        }
        slot.opener.store(sys::thread_number(), SeqCst);
        slot.pid.store(sys::pid(), SeqCst);
        self.usage.slot_count.fetch_max(number as u32 + 1, SeqCst);
        Ok((number, slot))
    }

    fn lock_any_slot(&self, file: &File) -> Option<(usize, &'static Slot)> {
        let all = self.usage.slots.iter().enumerate();
        let empty = all.clone().filter(|(_, slot)| !slot.holds_memory());
        // A dead process's slot comes last: its memory may still be on the card.
        for (number, slot) in empty.chain(all) {
            if file.try_lock(Usage::slot_offset(number)) {
                return Some((number, slot));
            }
        }
        None
    }

    /// Clears the slots of processes that have ended, once NVML has dropped them: a lock falls long
    /// before the memory does, and until then a neighbour would go short.
    pub fn sweep(&self, own: Option<&Slot>) -> Sweep {
        let holders = self.usage.taken_slots().enumerate().filter(|(_, slot)| slot.holds_memory());
        let own = own.map(ptr::from_ref);
        let mut others = holders.filter(|(_, slot)| Some(ptr::from_ref(*slot)) != own).peekable();
        if others.peek().is_none() {
            return Sweep::Done;
        }
        let Ok(file) = File::open(&self.usage_path, libc::O_RDWR) else { return Sweep::Done };
        let mut sweep = Sweep::Done;
        for (number, slot) in others {
            let byte = Usage::slot_offset(number);
            if file.is_locked(byte) {
                slot.keep_at_most(|slice| exports::open_pages(slot, slice));
            } else if self.is_on_a_card(slot) {
                sweep = Sweep::MemoryLingers;
            } else if file.try_lock(byte) {
                slot.clear(|slice| exports::open_pages(slot, slice));
                file.unlock(byte);
            }
        }
        sweep
    }

    /// After `exec`, the pid may be on the card again, with a new slot and new memory.
    fn is_on_a_card(&self, slot: &Slot) -> bool {
        let pid = slot.pid.load(SeqCst);
        pid != 0
            && self.usage.taken_slots().filter(|slot| slot.pid.load(SeqCst) == pid).count() == 1
            && self.limits.cards().any(|card| nvml::lists(slot, card))
    }

    fn line_in(&self, file: &str) -> Option<String> {
        sys::text_of(path_in(&self.path, file).to_str().ok()?)
    }

    pub fn outsiders(&self) -> Option<String> {
        self.line_in(OUTSIDERS_FILE)
    }

    pub fn fault(&self) -> Option<String> {
        self.line_in(FAULT_FILE)
    }

    pub fn mps_folder(&self) -> Option<String> {
        self.line_in(gpuslice_abi::MPS_FILE)
    }

    pub fn advice(&self) -> Option<String> {
        self.line_in(ADVICE_FILE)
    }

    pub fn why_no_growth(&self) -> Option<String> {
        self.line_in(NO_GROWTH_FILE)
    }

    /// The FIFO is opened for reading too, so that the write cannot raise SIGPIPE.
    fn ring_with(&self, byte: u8) {
        if let Ok(bell) = File::open(&self.bell_path, libc::O_RDWR) {
            bell.write_byte(byte);
        }
    }

    pub fn ring(&self) {
        self.ring_with(b'!');
    }

    pub fn ring_mover(&self) {
        self.ring_with(MOVER_RING);
    }

    pub fn ring_for_growth(&self) {
        self.ring_with(GROWTH_RING);
    }
}
