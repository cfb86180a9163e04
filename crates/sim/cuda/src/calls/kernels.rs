//! Launches.

use crate::driver::driver;
use crate::ffi::{Error, Handle, Outcome, Ptr};
use crate::operations::engine;
use crate::operations::kernels::Arguments;
use crate::state::graphs::Node;
use crate::state::work::Op;
use gpuslice_sim::{Nanos, costing};

/// Measured: a launch takes its caller this long.
const LAUNCH_COST: Nanos = 4_200;

#[repr(C)]
#[derive(Clone, Copy)]
struct Configuration {
    sides: [u32; 6],
    shared_bytes: u32,
    stream: Handle,
}

fn launch(function: Handle, sides: [u32; 6], stream: Handle, arguments: Arguments) -> Outcome {
    costing(LAUNCH_COST, || {
        engine::wait_for_queue_space()?;
        let driver = &mut *driver()?;
        let stream = driver.resolve(stream)?;
        let context = driver.streams.get(stream)?.context;
        let op = driver.prepare_kernel(context, function, sides, arguments)?;
        driver.enqueue(stream, Node::Op(op))
    })
}

fn launch_grid(function: Handle, width: u32, height: u32, stream: Handle) -> Outcome {
    let [x, y, z] = driver()?.modules.functions.get(function)?.block;
    launch(function, [width, height, 1, x, y, z], stream, Ptr::NULL)
}

api! {
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, _shared: u32, stream: Handle,
        arguments: Arguments, _extra: usize,
    ) {
        launch(function, [gx, gy, gz, bx, by, bz], stream, arguments)
    }
    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, _shared: u32, stream: Handle,
        arguments: Arguments,
    ) {
        launch(function, [gx, gy, gz, bx, by, bz], stream, arguments)
    }
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        configuration: Ptr<Configuration>, function: Handle, arguments: Arguments, _extra: usize,
    ) {
        let Configuration { sides, stream, .. } = configuration.get()?;
        launch(function, sides, stream, arguments)
    }
    fn cuLaunchGridAsync(function: Handle, width: u32, height: u32, stream: Handle) {
        launch_grid(function, width, height, stream)
    }
    fn cuLaunchGrid(function: Handle, width: u32, height: u32) {
        launch_grid(function, width, height, 0)
    }
    fn cuLaunch(function: Handle) {
        launch_grid(function, 1, 1, 0)
    }
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        engine::submit(stream, Op::Call(function.ok_or(Error::InvalidValue)?, data))
    }
}
