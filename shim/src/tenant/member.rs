//! This process as a member of its tenant.

use super::folder::{Folder, Sweep};
use super::host_id;
use crate::driver::cuda::{CUdevice, INVALID_DEVICE, OPERATING_SYSTEM, Outcome};
use crate::driver::{self, nvml};
use crate::sys::{self, Mutex, PerProcess};
use alloc::{boxed::Box, ffi::CString, vec::Vec};
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use gpuslice_abi::{CardId, MAX_SLICES, Presence, SliceLimits, SliceUsage, Slot, Whereabouts};

pub struct Tenant {
    pub folder: &'static Folder,
    pub slot: &'static Slot,
    pub slot_number: usize,
    /// Only a process of a suspendable tenant has this and the next field.
    pub whereabouts: Option<&'static Whereabouts>,
    pub remembered: Option<Remembered>,
    /// The slices that this process can see.
    slices: Vec<Slice>,
    has_refused: AtomicBool,
}

/// NVML's answers, kept for the time in which the process is away and cannot ask.
pub struct Remembered {
    pub card: nvml::nvmlDevice_t,
    pub driver_version: CString,
}

impl Remembered {
    fn ask(folder: &Folder) -> Option<Self> {
        let card = nvml::device(folder.limits.cards().next()?).ok()?;
        Some(Self { card, driver_version: nvml::driver_version()? })
    }
}

pub struct Slice {
    /// The slice's place in the shared files.
    pub number: usize,
    pub device: CUdevice,
    pub card: CardId,
    pub limits: &'static SliceLimits,
    pub usage: &'static SliceUsage,
    pub own: &'static Presence,
    pub slot: &'static Slot,
    pub folder: &'static Folder,
}

static TENANT: AtomicPtr<Tenant> = AtomicPtr::new(ptr::null_mut());

#[inline(always)]
pub fn joined() -> Option<&'static Tenant> {
    // SAFETY: it is null or a box that is never freed.
    unsafe { TENANT.load(Acquire).as_ref() }
}

/// The list is empty until the process has joined.
#[inline]
pub fn slices() -> &'static [Slice] {
    joined().map_or(&[], |tenant| &tenant.slices)
}

/// A card on which the tenant has no slice is as good as absent.
#[inline]
pub fn slice_on(device: CUdevice) -> Outcome<&'static Slice> {
    slices().iter().find(|slice| slice.device == device).ok_or(INVALID_DEVICE)
}

pub fn slice_numbered(number: usize) -> Option<&'static Slice> {
    slices().iter().find(|slice| slice.number == number)
}

pub fn has_refused() -> bool {
    joined().is_some_and(|tenant| tenant.has_refused.load(Relaxed))
}

/// Returns whether this refusal is the first. Only that one is explained, since a program may meet thousands.
pub fn note_first_refusal() -> bool {
    let Some(tenant) = joined() else { return false };
    !tenant.has_refused.swap(true, Relaxed)
}

/// Makes a forked child start with nothing of its parent's. Call this before anything is kept of the process.
pub fn watch_forks() {
    extern "C" fn forget_parent() {
        TENANT.store(ptr::null_mut(), Release);
        sys::note_fork();
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, SeqCst) {
        sys::in_forked_child(forget_parent);
    }
}

/// Joins the tenant, once the driver is initialised. Returns None if another thread has joined first.
pub fn join(folder: &'static Folder) -> Outcome<Option<&'static Tenant>> {
    static JOINING: PerProcess<Mutex<()>> = PerProcess::new();
    // All of these may wait for the loader, so no lock is held.
    driver::NVML.load();
    driver::resolve_all();
    nvml::initialize();
    let _alone = JOINING.lock();
    if joined().is_some() {
        return Ok(None);
    }
    let (slot_number, slot) = folder.take_slot().ok_or(OPERATING_SYSTEM)?;
    let slices = (0..driver::device_count()?).filter_map(|device| Slice::on(device, folder, slot)).collect();
    let whereabouts = folder.whereabouts.and_then(|all| all.get(slot_number));
    let remembered = whereabouts.and_then(|_| Remembered::ask(folder));
    if let (Some(card), Some(identity)) = (folder.card_names().first(), folder.identity()) {
        host_id::set(card, identity);
    }
    let tenant =
        Tenant { folder, slot, slot_number, whereabouts, remembered, slices, has_refused: false.into() };
    TENANT.store(Box::into_raw(Box::new(tenant)), Release);
    Ok(joined())
}

impl Slice {
    fn on(device: CUdevice, folder: &'static Folder, slot: &'static Slot) -> Option<Self> {
        let uuid = driver::device_uuid(device).ok()?;
        let (number, card) = folder.limits.cards().enumerate().find(|(_, card)| card.uuid == uuid)?;
        let limits = folder.limits.slices.get(number)?;
        let usage = folder.usage.slices.get(number)?;
        let own = slot.slices.get(number)?;
        Some(Self { number, device, card, limits, usage, own, slot, folder })
    }

    pub fn quota(&self) -> u64 {
        self.limits.quota.load(Relaxed)
    }

    pub fn used(&self) -> u64 {
        self.folder.used(self.number)
    }

    pub fn sweep(&self) -> Sweep {
        self.folder.sweep(Some(self.slot))
    }
}

/// A value that a floor above keeps for each slice, in this process.
pub struct PerSlice<T>(PerProcess<[T; MAX_SLICES]>);

impl<T: Default> PerSlice<T> {
    pub const fn new() -> Self {
        Self(PerProcess::new())
    }

    #[inline(always)]
    #[allow(clippy::indexing_slicing, reason = "the remainder is in range")]
    pub fn of(&self, slice: &Slice) -> &T {
        &self.0[slice.number % MAX_SLICES]
    }
}
