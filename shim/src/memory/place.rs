//! The slice that a call's memory is charged to.

use super::measure::measure;
use crate::driver;
use crate::driver::cuda::{CUcontext, MANAGED, MemoryProperties, Outcome};
use crate::tenant::contexts::{self, Origin};
use crate::tenant::{self, Slice};

#[inline]
pub fn slice_of(context: CUcontext) -> Outcome<&'static Slice> {
    match contexts::slice_of(context) {
        Some(slice) => Ok(slice),
        None => adopt(context),
    }
}

/// Enters and charges a context that was made past the hooks.
#[cold]
fn adopt(context: CUcontext) -> Outcome<&'static Slice> {
    let slice = tenant::slice_on(driver::device_of(context)?)?;
    contexts::add(context, slice, Origin::Found);
    measure(slice, None);
    Ok(slice)
}

/// The current context, with its slice.
#[inline]
pub(super) fn here() -> Outcome<(CUcontext, &'static Slice)> {
    let context = driver::current_context()?;
    Ok((context, slice_of(context)?))
}

/// Returns the slice on which such memory lies, or None for memory of the host.
pub(super) fn slice_at(properties: MemoryProperties) -> Outcome<Option<&'static Slice>> {
    const ON_DEVICE: u32 = 1;
    match properties {
        MemoryProperties { location_kind: ON_DEVICE, location_id, .. } => {
            tenant::slice_on(location_id).map(Some)
        }
        MemoryProperties { kind: MANAGED, .. } => Ok(tenant::slices().first()),
        _ => Ok(None),
    }
}
