//! Contexts: which slice each is on, what it costs, and what ends with it.

use crate::cuda::{CUcontext, CUdevice, OUT_OF_MEMORY, Outcome, Ptr};
use crate::lock::Mutex;
use crate::tenant::{self, Slice, Tenant};
use crate::{driver, memory, suspension, sys};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::*};
use gpuslice_abi::{MILLIS, Nanos};

/// Others may be making theirs, which takes seconds on a cold card.
const CREATION_PATIENCE: Nanos = 10_000 * MILLIS;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Primary,
    Created,
    /// Made past the hooks: a green context, or a primary one through the driver's private tables.
    Found,
}

#[derive(Default)]
pub struct Contexts {
    known: Mutex<BTreeMap<CUcontext, (CUdevice, Origin)>>,
    /// Held while a context is made or ended, so that each measurement is of one.
    changing: Mutex<()>,
    /// The handle while there is just one, which spares most programs a lookup.
    only: AtomicUsize,
    only_device: AtomicI32,
    several: AtomicBool,
}

impl Tenant {
    fn note_contexts(&self) {
        let (contexts, known) = (&self.contexts, self.contexts.known.lock());
        let only = known.first_key_value().filter(|_| known.len() == 1);
        only.inspect(|(_, (device, _))| contexts.only_device.store(*device, Relaxed));
        contexts.only.store(only.map_or(0, |(context, _)| *context), Release);
        contexts.several.store(known.len() > 1, Relaxed);
    }

    #[inline(always)]
    pub fn has_several_contexts(&self) -> bool {
        self.contexts.several.load(Relaxed)
    }

    #[inline]
    pub fn slice_of(&self, context: CUcontext) -> Outcome<&Slice> {
        if self.contexts.only.load(Acquire) == context {
            return self.slice_on(self.contexts.only_device.load(Relaxed));
        }
        self.look_up_slice(context)
    }

    fn look_up_slice(&self, context: CUcontext) -> Outcome<&Slice> {
        let known = self.contexts.known.lock().get(&context).copied();
        if let Some((device, _)) = known {
            return self.slice_on(device);
        }
        let slice = self.slice_on(driver::device_of(context)?)?;
        self.contexts.known.lock().entry(context).or_insert((slice.device, Origin::Found));
        self.note_contexts();
        self.measure(slice, None);
        Ok(slice)
    }

    /// How many contexts take memory on a slice. A found one may be part of another.
    pub fn context_count(&self, slice: &Slice) -> u64 {
        let known = self.contexts.known.lock();
        let on_card = || known.values().filter(|(device, _)| *device == slice.device);
        on_card().filter(|(_, origin)| *origin != Origin::Found).count().max(on_card().count().min(1)) as u64
    }

    fn forget(&self, context: CUcontext) {
        let known = self.contexts.known.lock().remove(&context);
        if let Some(slice) = known.and_then(|(device, _)| self.slice_on(device).ok()) {
            self.note_contexts();
            self.release_context(slice, context);
        }
    }

    fn primaries(&self, device: CUdevice) -> Vec<CUcontext> {
        let known = self.contexts.known.lock();
        let primary = known.iter().filter(|(_, known)| known.0 == device && known.1 != Origin::Created);
        primary.map(|(&context, _)| context).collect()
    }

    /// Makes a context, measures it, and undoes it if it does not fit.
    fn make(
        &self,
        made: Ptr<CUcontext>,
        slice: &Slice,
        origin: Origin,
        call: impl FnOnce() -> Outcome,
    ) -> Outcome {
        suspension::room::pin_unless_host_allows_copy()?;
        // What the driver has taken since the last measurement is not this context's cost.
        if self.context_count(slice) > 0 {
            self.measure(slice, None);
        }
        let expected = || match slice.usage.context_bytes.load(Relaxed) {
            // The estimate is high, and must not refuse a context that would fit.
            0 => slice.limits.context_estimate.load(Relaxed).min(slice.quota().saturating_sub(slice.used())),
            measured => measured,
        };
        let claim = self.persist(slice, 0, CREATION_PATIENCE, || slice.claim_now(expected()));
        let claim = claim.ok_or_else(|| self.no_room_for_context(slice, expected()))?;
        call()?;
        let context = made.get().unwrap_or(0);
        self.contexts.known.lock().insert(context, (slice.device, origin));
        self.note_contexts();
        let cost = self.measure(slice, Some(claim));
        slice.usage.context_bytes.store(cost, Relaxed);
        if self.fits(slice) {
            return Ok(());
        }
        let _ = if origin == Origin::Primary {
            driver::release_primary(slice.device)
        } else {
            driver::destroy_context(context)
        };
        self.forget(context);
        made.set(0);
        Err(self.no_room_for_context(slice, cost))
    }

    fn no_room_for_context(&self, slice: &Slice, cost: u64) -> i32 {
        slice.usage.report_refusal(cost);
        if self.first_refusal() {
            let [cost, used, quota] = [cost, slice.used(), slice.quota()].map(memory::mib);
            sys::warn(format_args!(
                "out of memory: every CUDA context takes {cost} MiB on this card, and {used} MiB of the slice's \
                 {quota} MiB are in use; ask for a larger slice"
            ));
        }
        OUT_OF_MEMORY
    }
}

pub fn create(made: Ptr<CUcontext>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let _alone = tenant.contexts.changing.lock();
    tenant.make(made, tenant.slice_on(device)?, Origin::Created, call)
}

pub fn retain_primary(made: Ptr<CUcontext>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let slice = tenant.slice_on(device)?;
    let _alone = tenant.contexts.changing.lock();
    if driver::primary_is_active(device) { call() } else { tenant.make(made, slice, Origin::Primary, call) }
}

/// For a call that may end the `doomed` contexts. `has_ended` is asked once it has succeeded.
fn end(
    doomed: impl FnOnce(&Tenant) -> Vec<CUcontext>,
    has_ended: impl Fn(&Tenant, CUcontext) -> bool,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let Some(tenant) = tenant::joined() else { return call() };
    let _alone = tenant.contexts.changing.lock();
    let doomed = doomed(tenant);
    tenant.while_ending(&doomed, call, |context| has_ended(tenant, context))?;
    doomed
        .into_iter()
        .filter(|&context| has_ended(tenant, context))
        .for_each(|context| tenant.forget(context));
    Ok(())
}

pub fn destroy(context: CUcontext, call: impl FnOnce() -> Outcome) -> Outcome {
    end(|_| vec![context], |_, _| true, call)
}

/// A green context holds its card's primary one, and may be the last to do so.
pub fn destroy_green(green: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let own = driver::context_from_green(green).ok();
    let doomed = |tenant: &Tenant| {
        tenant.slices.iter().flat_map(|slice| tenant.primaries(slice.device)).chain(own).collect()
    };
    let has_ended = |tenant: &Tenant, context| {
        Some(context) == own
            || tenant.slice_of(context).is_ok_and(|slice| !driver::primary_is_active(slice.device))
    };
    end(doomed, has_ended, call)
}

/// For a release or a reset.
pub fn drop_primary(device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    end(|tenant| tenant.primaries(device), |_, _| !driver::primary_is_active(device), call)
}
