//! The driver's answers about a card's size, cut to the slice. They do not wake a suspended process.

use super::{place, quota};
use crate::driver::cuda::{CUdevice, INVALID_DEVICE, Outcome, Ptr};
use crate::suspension::barrier;
use crate::tenant::{self, Slice, auto};

pub fn info(free: Ptr<usize>, total: Ptr<usize>, call: impl FnOnce() -> Outcome) -> Outcome {
    let slice = match barrier::enter_if_on_card() {
        Some(_on_card) => {
            call()?;
            let (_, slice) = place::here()?;
            quota::tidy(slice);
            slice
        }
        None => tenant::slices().first().ok_or(INVALID_DEVICE)?,
    };
    let left = slice.quota().saturating_sub(slice.used()) as usize;
    let on_card = free.get().filter(|_| !slice.folder.makes_room(slice.number));
    free.set(on_card.map_or(left, |on_card| on_card.min(left)));
    total.set(slice.quota() as usize);
    Ok(())
}

pub fn total(bytes: Ptr<usize>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    if let Some(planned) = auto::planned_bytes() {
        call()?;
        bytes.set(planned as usize);
        return Ok(());
    }
    match barrier::enter_if_on_card() {
        Some(_on_card) => call()?,
        None => {
            tenant::slice_on(device)?;
        }
    }
    bytes.set(tenant::slice_on(device).map_or(0, Slice::quota) as usize);
    Ok(())
}
