//! Streams and events.

use crate::driver::{Driver, driver};
use crate::ffi::{Address, Error, Handle, Outcome, Ptr, require};
use crate::operations::engine;
use crate::process::release;
use crate::state::contexts;
use crate::state::graphs::Node;
use crate::state::streams::{Event, Kind, NON_BLOCKING};
use crate::state::work::{Fence, Op};
use gpuslice_sim::{Nanos, costing};

const DISABLE_TIMING: u32 = 2;
/// Measured: an event's query takes its caller this long.
const QUERY_COST: Nanos = 1_400;

fn create(made: Ptr<Handle>, flags: u32) -> Outcome {
    let kind = Kind::Created { blocking: flags & NON_BLOCKING == 0 };
    made.set(driver()?.add_stream(contexts::current(), kind)?)
}

fn record(event: Handle, stream: Handle) -> Outcome {
    let driver = &mut *driver()?;
    let handle = driver.resolve(stream)?;
    let stream = driver.streams.get(handle)?;
    let event = driver.events.get(event)?;
    if stream.context != event.context {
        return Err(Error::InvalidHandle);
    }
    let fence = Fence::on(stream.device, event.timed);
    event.fence = Some(fence.clone());
    event.capture = stream.capture;
    driver.enqueue(handle, Node::Op(Op::Signal(fence)))
}

/// Returns the time at which a timed event was reached, in nanoseconds.
fn time_of(driver: &mut Driver, event: Handle) -> Outcome<f64> {
    let fence = driver.event_fence(event)?.filter(|fence| fence.timed).ok_or(Error::InvalidHandle)?;
    if fence.reached_at.get().is_none() {
        // Asking applies the effects that are due, which may date the fence.
        driver.remaining(&fence);
    }
    fence.reached_at.get().map(|&time| time as f64).ok_or(Error::NotReady)
}

fn elapsed(start: Handle, end: Handle) -> Outcome<f32> {
    // Assumed: this call costs as much as a query.
    costing(QUERY_COST, || {
        let mut driver = driver()?;
        let start = time_of(&mut driver, start);
        let end = time_of(&mut driver, end);
        Ok(((end? - start?) / 1e6) as f32)
    })
}

fn ready(done: bool) -> Outcome {
    done.then_some(()).ok_or(Error::NotReady)
}

api! {
    fn cuStreamCreate(made: Ptr<Handle>, flags: u32) {
        create(made, flags)
    }
    fn cuStreamCreateWithPriority(made: Ptr<Handle>, flags: u32, _priority: i32) {
        create(made, flags)
    }
    fn cuStreamDestroy | cuStreamDestroy_v2(handle: Handle) {
        let mut driver = driver()?;
        let stream = driver.streams.get(handle)?;
        require(matches!(stream.kind, Kind::Created { .. }))?;
        stream.kind = Kind::Destroyed;
        driver.abandon_capture(handle);
        driver.streams.0.retain(|_, stream| stream.kind != Kind::Destroyed || !stream.held.is_empty());
        Ok(())
    }
    fn cuStreamGetCtx | cuStreamGetCtx_ptsz(stream: Handle, context: Ptr<Handle>) {
        let mut driver = driver()?;
        let stream = driver.resolve(stream)?;
        let stream = driver.streams.get(stream)?;
        if stream.green.is_some() && release().hides_green_streams() {
            return Err(Error::NotSupported);
        }
        context.set(stream.context)
    }
    fn cuStreamGetCtx_v2 | cuStreamGetCtx_v2_ptsz(stream: Handle, context: Ptr<Handle>, green: Ptr<Handle>) {
        let mut driver = driver()?;
        let stream = driver.resolve(stream)?;
        let stream = driver.streams.get(stream)?;
        green.set(stream.green.unwrap_or(0))?;
        context.set(stream.context)
    }
    fn cuStreamGetFlags | cuStreamGetFlags_ptsz(stream: Handle, flags: Ptr<u32>) {
        let mut driver = driver()?;
        let stream = driver.resolve(stream)?;
        flags.set((driver.streams.get(stream)?.kind == Kind::Created { blocking: false }).into())
    }
    fn cuStreamQuery | cuStreamQuery_ptsz(stream: Handle) {
        let mut driver = driver()?;
        let fence = driver.fence(stream)?;
        ready(driver.remaining(&fence) == Some(0))
    }
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Handle) {
        engine::synchronize_stream(stream)
    }
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Handle, event: Handle, _flags: u32) {
        let driver = &mut *driver()?;
        let stream = driver.resolve(stream)?;
        match driver.events.get(event)? {
            // Documented: waiting for a captured event joins its capture.
            &mut Event { capture: Some(capture), .. } => {
                driver.captures.get(capture)?;
                driver.streams.get(stream)?.capture = Some(capture);
                Ok(())
            }
            Event { fence: Some(fence), .. } => {
                let op = Op::Await(fence.clone());
                driver.enqueue(stream, Node::Op(op))
            }
            Event { fence: None, .. } => Ok(()),
        }
    }
    fn cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz(stream: Handle, address: Address, at_least: u32, flags: u32) {
        require(flags == 0)?;
        engine::submit(stream, Op::AwaitValue { address, at_least })
    }
    fn cuEventCreate(made: Ptr<Handle>, flags: u32) {
        let mut driver = driver()?;
        driver.contexts.current()?;
        let timed = flags & DISABLE_TIMING == 0;
        made.set(driver.events.add(Event { context: contexts::current(), timed, fence: None, capture: None }))
    }
    fn cuEventDestroy | cuEventDestroy_v2(event: Handle) {
        driver()?.events.remove(event).map(drop)
    }
    fn cuEventRecord | cuEventRecord_ptsz(event: Handle, stream: Handle) {
        // Assumed: a record costs as much as a query.
        costing(QUERY_COST, || record(event, stream))
    }
    fn cuEventQuery(event: Handle) {
        costing(QUERY_COST, || {
            let mut driver = driver()?;
            let Some(fence) = driver.event_fence(event)? else { return Ok(()) };
            ready(driver.remaining(&fence) == Some(0))
        })
    }
    fn cuEventSynchronize(event: Handle) {
        let fence = driver()?.event_fence(event)?;
        engine::wait_for(fence.as_slice())
    }
    fn cuEventElapsedTime | cuEventElapsedTime_v2(milliseconds: Ptr<f32>, start: Handle, end: Handle) {
        milliseconds.set(elapsed(start, end)?)
    }
}
