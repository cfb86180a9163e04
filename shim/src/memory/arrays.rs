//! Arrays. Only the driver knows their padding, so the size of their data is earmarked and the rest measured.

use super::measure::{self, Item};
use super::{place::here, quota};
use crate::driver::cuda::{ArrayShape, CUDA_ARRAY3D_DESCRIPTOR, Outcome, Ptr};
use core::ffi::c_uint;

const SPARSE: c_uint = 0x40;
const DEFERRED_MAPPING: c_uint = 0x80;

/// Returns a lower bound of the array's size, which is zero for packed and planar formats.
fn data_bytes<const SIDES: usize>(shape: &ArrayShape<SIDES>) -> u64 {
    let channel_bytes = match shape.format {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => 0,
    };
    let element = channel_bytes * u64::from(shape.channels);
    shape.extent.iter().fold(element, |bytes, &side| bytes.saturating_mul(side.max(1) as u64))
}

fn create(
    made: Ptr<usize>,
    bytes: u64,
    destroy: fn(usize) -> Outcome,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let (context, slice) = here()?;
    let earmark = quota::earmark(slice, bytes)?;
    call()?;
    let array = made.get().unwrap_or(0);
    measure::estimate(slice, context, Item::Object(array), bytes);
    quota::settle(slice, Some(earmark), || {
        quota::ignore_failed_undo(destroy(array));
        measure::estimate(slice, context, Item::Object(array), 0);
        made.set(0);
    })
}

pub fn flat(made: Ptr<usize>, shape: Ptr<ArrayShape<2>>, call: impl FnOnce() -> Outcome) -> Outcome {
    create(made, shape.get().as_ref().map_or(0, data_bytes), crate::driver::destroy_array, call)
}

pub fn deep(
    made: Ptr<usize>,
    shape: Ptr<CUDA_ARRAY3D_DESCRIPTOR>,
    destroy: fn(usize) -> Outcome,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let backed = shape.get().filter(|deep| deep.flags & (SPARSE | DEFERRED_MAPPING) == 0);
    create(made, backed.map_or(0, |deep| data_bytes(&deep.shape)), destroy, call)
}
