//! Works out a launch's shape from its grid and the sizes among its arguments, which hint at how long it will take.

use crate::driver::cuda::{CUfunction, Ptr};
use crate::driver::{Relaxed, kernels};
use crate::memory::code;
use crate::sys::{Mutex, PerProcess};
use alloc::collections::BTreeMap;
use core::ffi::{c_uint, c_void};
use gpuslice_timeshare::launcher::Shape;

/// Later arguments are not looked at.
const MOST_ARGUMENTS: usize = 16;

#[derive(Clone, Copy)]
pub struct Kernel {
    pub function: CUfunction,
    /// The grid's sides, the block's, and the shared memory.
    pub sizes: [c_uint; 7],
    pub arguments: Ptr<*mut c_void>,
}

/// One bit for each argument of four bytes, and for each of eight.
#[derive(Clone, Copy, Default)]
struct Layout {
    words: u16,
    double_words: u16,
}

#[derive(Default)]
struct Layouts {
    known: BTreeMap<CUfunction, Layout>,
    /// The driver reuses the handles of what has been unloaded.
    unloads: u64,
}

impl Layout {
    /// The layout is empty before CUDA 12.4, whose drivers do not describe arguments.
    #[cold]
    fn of(function: CUfunction) -> Self {
        let _relaxed = Relaxed::enter();
        let sizes = kernels::argument_sizes(function).take(MOST_ARGUMENTS);
        sizes.enumerate().fold(Self::default(), |layout, (index, size)| Self {
            words: layout.words | u16::from(size == 4) << index,
            double_words: layout.double_words | u16::from(size == 8) << index,
        })
    }
}

static LAYOUTS: PerProcess<Mutex<Layouts>> = PerProcess::new();

#[inline]
fn layout_of(function: CUfunction) -> Layout {
    let unloads = code::unloads();
    let mut layouts = LAYOUTS.lock();
    if layouts.unloads != unloads {
        *layouts = Layouts { known: BTreeMap::new(), unloads };
    }
    if let Some(&layout) = layouts.known.get(&function) {
        return layout;
    }
    drop(layouts);
    let layout = Layout::of(function);
    // A handle that the driver refused may be a kernel's later, and an empty layout is always safe.
    LAYOUTS.lock().known.insert(function, layout);
    layout
}

#[inline]
pub fn shape_of(Kernel { function, sizes: [x, y, z, rest @ ..], arguments }: Kernel) -> Shape {
    let product =
        |sides: &[c_uint]| sides.iter().fold(1u64, |all, &side| all.saturating_mul(side.max(1).into()));
    let mut shape = Shape::of(function).sized(product(&[x, y, z])).sized(product(&rest));
    let Layout { words, double_words } =
        if arguments.is_null() { Layout::default() } else { layout_of(function) };
    let mut left = words | double_words;
    while left != 0 {
        let index = left.trailing_zeros();
        let size = match words >> index & 1 {
            1 => arguments.argument::<u32>(index as usize).map(u64::from),
            _ => arguments.argument::<u64>(index as usize),
        };
        shape = shape.sized(size.unwrap_or(0));
        left &= left - 1;
    }
    if [x, y, z] == [1; 3] { shape.of_one_block() } else { shape }
}
