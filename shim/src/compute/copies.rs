//! Which copies and fills take the card's time.

use super::launches::{Work, interrupt, is_unlimited, launch};
use crate::driver;
use crate::driver::cuda::{CUdeviceptr, CUstream, CopyArea, CopySide, Outcome, Ptr};
use gpuslice_timeshare::launcher::{Break, Shape};

/// A fill or a copy on the card, of `count` elements.
#[inline(always)]
pub fn transfer(count: usize) -> Work {
    Work::Other(Shape::of(0).sized(count as u64))
}

/// Copies over the bus use the copy engines, not the time that is shared out.
fn copy_if(
    is_on_card: impl FnOnce() -> bool,
    bytes: usize,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    if is_unlimited() {
        call()
    } else if is_on_card() {
        launch(stream, transfer(bytes), call)
    } else {
        interrupt(stream, Break::Dependency, call)
    }
}

pub fn copy(ends: [CUdeviceptr; 2], bytes: usize, stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    copy_if(|| ends.into_iter().all(driver::is_on_card), bytes, stream, call)
}

pub fn copy_area<const BEFORE: usize, const AFTER: usize, const SIDES: usize>(
    area: Ptr<CopyArea<BEFORE, AFTER, SIDES>>,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    const HOST: u32 = 1;
    const UNIFIED: u32 = 4;
    let Some(CopyArea { ends, extent }) = area.get() else { return call() };
    let on_card = |side: &CopySide<BEFORE, AFTER>| match side.memory_kind {
        UNIFIED => driver::is_on_card(side.device),
        kind => kind != HOST,
    };
    let bytes = extent.into_iter().fold(1, usize::saturating_mul);
    copy_if(|| ends.iter().all(on_card), bytes, stream, call)
}

/// A batch is charged whole if any of its copies stays on the card.
pub fn copy_batch(
    ends: [Ptr<CUdeviceptr>; 2],
    sizes: Ptr<usize>,
    count: usize,
    stream: CUstream,
    call: impl Fn() -> Outcome,
) -> Outcome {
    let bytes = (0..count).map_while(|index| sizes.offset(index).get()).fold(0, usize::saturating_add);
    let stays = |index| ends.iter().all(|end| end.offset(index).get().is_some_and(driver::is_on_card));
    copy_if(|| (0..count).any(stays), bytes, stream, call)
}
