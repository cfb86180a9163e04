//! This process as a member of its tenant.

use crate::cuda::{CUdevice, INVALID_DEVICE, NOT_INITIALIZED, OPERATING_SYSTEM, Outcome};
use crate::folder::{self, Folder};
use crate::lock::Mutex;
use crate::{auto, compute, contexts, driver, library, memory, nvml, suspension, sys};
use alloc::{boxed::Box, ffi::CString, vec::Vec};
use core::ffi::CStr;
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use gpuslice_abi::{Presence, SliceLimits, SliceUsage, Slot};
use gpuslice_shim_logic::visible;

const VISIBLE_DEVICES: &CStr = c"CUDA_VISIBLE_DEVICES";

pub struct Tenant {
    pub folder: &'static Folder,
    pub slot: &'static Slot,
    pub slot_number: usize,
    /// Those that this process can see.
    pub slices: Vec<Slice>,
    pub contexts: contexts::Contexts,
    pub memory: memory::Memory,
    pub compute: compute::Compute,
}

pub struct Slice {
    /// Its place in the shared files.
    pub number: usize,
    pub device: CUdevice,
    pub limits: &'static SliceLimits,
    pub usage: &'static SliceUsage,
    pub own: &'static Presence,
    pub folder: &'static Folder,
    pub memory: memory::SliceMemory,
    pub pacing: compute::Pacing,
}

static TENANT: AtomicPtr<Tenant> = AtomicPtr::new(ptr::null_mut());
static JOINING: Mutex<()> = Mutex::new(());
/// How many threads are in `cuInit`, and the program's own choice of cards meanwhile.
static INITIALIZING: Mutex<(u32, Option<CString>)> = Mutex::new((0, None));

#[inline]
pub fn joined() -> Option<&'static Tenant> {
    // SAFETY: it is null or a box that is never freed.
    unsafe { TENANT.load(Acquire).as_ref() }
}

/// Joins late if the driver was initialised past our `cuInit`.
#[inline]
pub fn get() -> Outcome<&'static Tenant> {
    joined().map_or_else(|| driver::device_count().and_then(|_| join(|| Ok(()))), Ok)
}

pub fn initialize(call: impl Fn() -> Outcome) -> Outcome {
    if joined().is_some() || !auto::enrol()? { call() } else { join(call).map(drop) }
}

/// A child starts with nothing: the parent's slot, books and locks stay the parent's.
extern "C" fn forget_parent() {
    TENANT.store(ptr::null_mut(), Release);
    suspension::gate::install(None);
    // SAFETY: the child has one thread, which holds neither.
    unsafe { (JOINING.reset(()), INITIALIZING.reset((0, None))) };
}

#[cold]
fn join(initialize_driver: impl FnOnce() -> Outcome) -> Outcome<&'static Tenant> {
    static WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
    if !WATCHING_FORKS.swap(true, SeqCst) {
        sys::in_forked_child(forget_parent);
    }
    let folder = folder::get().ok_or(OPERATING_SYSTEM)?;
    // All of these may wait for the loader, so no lock is held.
    with_own_cards_visible(folder, initialize_driver)?;
    library::NVML.load();
    library::resolve_all();
    nvml::initialize();
    let alone = JOINING.lock();
    if let Some(tenant) = joined() {
        return Ok(tenant);
    }
    let (slot_number, slot) = folder.take_slot().ok_or(OPERATING_SYSTEM)?;
    let slices = (0..driver::device_count()?).filter_map(|device| Slice::on(device, folder, slot)).collect();
    let (contexts, memory, compute) = Default::default();
    let whereabouts = folder.whereabouts.and_then(|all| all.get(slot_number));
    let tenant = Tenant { folder, slot, slot_number, slices, contexts, memory, compute };
    suspension::gate::install(whereabouts);
    TENANT.store(Box::into_raw(Box::new(tenant)), Release);
    drop(alone);
    let tenant = joined().ok_or(NOT_INITIALIZED)?;
    if whereabouts.is_some() {
        suspension::start(tenant);
    }
    Ok(tenant)
}

/// Launchers set `CUDA_VISIBLE_DEVICES=0` and mean the tenant's first card, not the machine's.
fn with_own_cards_visible(folder: &Folder, call: impl FnOnce() -> Outcome) -> Outcome {
    let mut initializing = INITIALIZING.lock();
    initializing.0 += 1;
    if initializing.0 == 1 {
        initializing.1 = sys::variable(VISIBLE_DEVICES).map(CString::from);
        let asked = auto::visible_cards().or(initializing.1.as_deref()).map(CStr::to_string_lossy);
        show(CString::new(visible::translate(asked.as_deref(), &folder.card_names())).ok().as_deref());
    }
    drop(initializing);
    let result = call();
    let mut initializing = INITIALIZING.lock();
    initializing.0 = initializing.0.saturating_sub(1);
    if initializing.0 == 0 {
        show(initializing.1.as_deref());
    }
    result
}

fn show(cards: Option<&CStr>) {
    if sys::variable(VISIBLE_DEVICES) != cards {
        sys::set_variable(VISIBLE_DEVICES, cards);
    }
}

impl Slice {
    fn on(device: CUdevice, folder: &'static Folder, slot: &'static Slot) -> Option<Self> {
        let uuid = driver::device_uuid(device).ok()?;
        let (number, limits) = folder.limits.granted().enumerate().find(|(_, slice)| slice.uuid() == uuid)?;
        let (usage, own) = (folder.usage.slices.get(number)?, slot.slices.get(number)?);
        let (memory, pacing) = Default::default();
        Some(Self { number, device, limits, usage, own, folder, memory, pacing })
    }
}

impl Tenant {
    /// Any other card is as good as absent.
    pub fn slice_on(&self, device: CUdevice) -> Outcome<&Slice> {
        self.slices.iter().find(|slice| slice.device == device).ok_or(INVALID_DEVICE)
    }

    pub fn slice_numbered(&self, number: usize) -> Option<&Slice> {
        self.slices.iter().find(|slice| slice.number == number)
    }
}
