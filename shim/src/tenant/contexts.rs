//! This process's contexts, and the slice that each is on.

use super::member::{self, Slice};
use crate::driver::cuda::{CUcontext, CUdevice};
use crate::sys::{Mutex, PerProcess};
use alloc::{collections::BTreeMap, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::*};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Primary,
    Created,
    /// The context was made past the hooks: it is a green one, or a primary one from the driver's private tables.
    Found,
}

type Known = BTreeMap<CUcontext, (CUdevice, Origin)>;

#[derive(Default)]
struct Contexts {
    known: Mutex<Known>,
    /// The handle while there is just one, which spares most programs a lookup.
    only: AtomicUsize,
    only_device: AtomicI32,
    several: AtomicBool,
}

static CONTEXTS: PerProcess<Contexts> = PerProcess::new();

fn change<T>(action: impl FnOnce(&mut Known) -> T) -> T {
    let mut known = CONTEXTS.known.lock();
    let answer = action(&mut known);
    let only = known.first_key_value().filter(|_| known.len() == 1);
    if let Some((_, (device, _))) = only {
        CONTEXTS.only_device.store(*device, Relaxed);
    }
    CONTEXTS.only.store(only.map_or(0, |(context, _)| *context), Release);
    CONTEXTS.several.store(known.len() > 1, Relaxed);
    answer
}

pub fn add(context: CUcontext, slice: &Slice, origin: Origin) {
    change(|known| {
        if origin != Origin::Found || !known.contains_key(&context) {
            known.insert(context, (slice.device, origin));
        }
    });
}

/// Returns the slice that the context was on.
pub fn remove(context: CUcontext) -> Option<&'static Slice> {
    let (device, _) = change(|known| known.remove(&context))?;
    member::slice_on(device).ok()
}

#[inline(always)]
pub fn are_several() -> bool {
    CONTEXTS.several.load(Relaxed)
}

/// Returns None for a context that has not been added.
#[inline]
pub fn slice_of(context: CUcontext) -> Option<&'static Slice> {
    let device = match CONTEXTS.only.load(Acquire) == context {
        true => CONTEXTS.only_device.load(Relaxed),
        false => CONTEXTS.known.lock().get(&context)?.0,
    };
    member::slice_on(device).ok()
}

/// Counts the contexts that take memory on a slice. Found ones may be part of another, so they count only where there
/// is no other, and then as one.
pub fn count(slice: &Slice) -> u64 {
    let known = CONTEXTS.known.lock();
    let on_card = || known.values().filter(|(device, _)| *device == slice.device);
    let made = on_card().filter(|(_, origin)| *origin != Origin::Found).count();
    let at_least = on_card().count().min(1);
    made.max(at_least) as u64
}

/// The slices on which this process has a context.
pub fn active_slices() -> impl Iterator<Item = &'static Slice> {
    member::slices().iter().filter(|slice| count(slice) > 0)
}

pub fn primaries(device: CUdevice) -> Vec<CUcontext> {
    let known = CONTEXTS.known.lock();
    let primary = known.iter().filter(|(_, known)| known.0 == device && known.1 != Origin::Created);
    primary.map(|(&context, _)| context).collect()
}
