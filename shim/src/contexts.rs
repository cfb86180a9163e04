//! Contexts: which slice each is on, what it costs, and what ends with it.

use crate::cuda::{CUcontext, CUdevice, OUT_OF_MEMORY, Outcome, Ptr};
use crate::lock::Mutex;
use crate::tenant::{self, Slice, Tenant};
use crate::{driver, memory, sys};
use alloc::collections::BTreeMap;
use core::sync::atomic::Ordering::Relaxed;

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
}

impl Tenant {
    pub fn slice_of(&self, context: CUcontext) -> Outcome<&Slice> {
        let known = self.contexts.known.lock().get(&context).copied();
        if let Some((device, _)) = known {
            return self.slice_on(device);
        }
        let slice = self.slice_on(driver::device_of(context)?)?;
        self.contexts.known.lock().entry(context).or_insert((slice.device, Origin::Found));
        self.measure(slice);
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
            slice.account.refund(slice.books.lock().blocks.release_context(context));
            self.measure(slice);
        }
    }

    fn primaries(&self, device: CUdevice) -> alloc::vec::Vec<CUcontext> {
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
        let last_cost = slice.usage.context_bytes.load(Relaxed);
        let claim =
            self.try_claim(slice, last_cost).ok_or_else(|| self.no_room_for_context(slice, last_cost))?;
        call()?;
        let context = made.get().unwrap_or(0);
        self.contexts.known.lock().insert(context, (slice.device, origin));
        let cost = self.measure_claimed(slice, Some(claim));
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
        if self.first_refusal() {
            let [cost, used, quota] = [cost, slice.account.held_by_tenant(), slice.quota()].map(memory::mib);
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

/// For calls that may end contexts. `ended` says which did.
fn end<List: IntoIterator<Item = CUcontext>>(
    call: impl FnOnce() -> Outcome,
    ended: impl FnOnce(&Tenant) -> List,
) -> Outcome {
    let Some(tenant) = tenant::joined() else { return call() };
    let _alone = tenant.contexts.changing.lock();
    let fence = tenant.compute.fence();
    call()?;
    for context in ended(tenant) {
        fence.forget_context(context);
        tenant.forget(context);
    }
    Ok(())
}

pub fn destroy(context: CUcontext, call: impl FnOnce() -> Outcome) -> Outcome {
    end(call, |_| [context])
}

pub fn destroy_green(green: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let context = driver::context_from_green(green).ok();
    end(call, |_| context)
}

/// For a release or a reset.
pub fn drop_primary(device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    end(
        call,
        |tenant| if driver::primary_is_active(device) { alloc::vec![] } else { tenant.primaries(device) },
    )
}
