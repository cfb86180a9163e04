//! Streams and events.

use crate::contexts;
use crate::driver::{Device, Driver, driver};
use crate::engine::{self, Fence, Op};
use crate::ffi::{Address, Error, Handle, Outcome, PER_THREAD_FORM, Ptr, require};
use crate::graphs::Node;
use gpuslice_sim::{Nanos, costing};
use std::{collections::VecDeque, sync::Arc};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
pub const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
/// Measured.
const QUERY_COST: Nanos = 1_400;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    OfThread(libc::pthread_t),
    Created {
        blocking: bool,
    },
    /// Documented: its work runs on.
    Destroyed,
}

pub struct Stream {
    pub context: Handle,
    pub device: &'static Device,
    pub kind: Kind,
    /// Its hardware queue, among those of its context.
    pub queue: usize,
    /// Not yet given to the card, because the first of them waits for something.
    pub held: VecDeque<Op>,
    /// Where its last work ends in the card's queue.
    pub tail: Nanos,
    pub capture: Option<Handle>,
    pub green: Option<Handle>,
}

pub struct Event {
    pub context: Handle,
    timed: bool,
    fence: Option<Arc<Fence>>,
    capture: Option<Handle>,
}

impl Driver {
    pub fn add_stream(&mut self, context: Handle, kind: Kind) -> Outcome<Handle> {
        let device = self.contexts.get(context)?.device;
        let queue = self.emptiest_queue(context);
        Ok(self.streams.add(Stream {
            context,
            device,
            kind,
            queue,
            held: VecDeque::new(),
            tail: 0,
            capture: None,
            green: None,
        }))
    }

    /// Documented: streams share hardware queues once there are more than the variable says, or than 8.
    fn emptiest_queue(&self, context: Handle) -> usize {
        let asked = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|count| count.parse().ok());
        let mut users = vec![0; asked.unwrap_or(8usize).clamp(1, 32)];
        for stream in self.streams.0.values().filter(|stream| stream.context == context) {
            users[stream.queue] += 1;
        }
        (0..users.len()).min_by_key(|&queue| users[queue]).unwrap_or(0)
    }

    /// The stream that a caller's handle means, in this thread and this form of the call.
    pub fn resolve(&mut self, handle: Handle) -> Outcome<Handle> {
        let kind = match handle {
            0 if !PER_THREAD_FORM.get() => Kind::Legacy,
            LEGACY => Kind::Legacy,
            // SAFETY: it takes nothing and cannot fail.
            0 | PER_THREAD => Kind::OfThread(unsafe { libc::pthread_self() }),
            _ if self.streams.get(handle)?.kind == Kind::Destroyed => return Err(Error::InvalidHandle),
            _ => return Ok(handle),
        };
        let context = contexts::current();
        let known =
            self.streams.0.iter().find(|(_, stream)| stream.kind == kind && stream.context == context);
        known.map(|(&handle, _)| handle).map_or_else(|| self.add_stream(context, kind), Ok)
    }

    fn event_fence(&mut self, event: Handle) -> Outcome<Option<Arc<Fence>>> {
        self.refuse_during_capture()?;
        let event = self.events.get(event)?;
        if event.capture.is_some() { Err(Error::CapturedEvent) } else { Ok(event.fence.clone()) }
    }
}

fn create(made: Ptr<Handle>, flags: u32) -> Outcome {
    made.set(
        driver()?.add_stream(contexts::current(), Kind::Created { blocking: flags & NON_BLOCKING == 0 })?,
    )
}

fn record(event: Handle, stream: Handle) -> Outcome {
    let driver = &mut *driver()?;
    let handle = driver.resolve(stream)?;
    let (stream, event) = (driver.streams.get(handle)?, driver.events.get(event)?);
    if stream.context != event.context {
        return Err(Error::InvalidHandle);
    }
    let fence = Fence::on(stream.device, event.timed);
    (event.fence, event.capture) = (Some(fence.clone()), stream.capture);
    driver.enqueue(handle, Node::Op(Op::Signal(fence)))
}

fn elapsed(start: Handle, end: Handle) -> Outcome<f32> {
    // Assumed: as costly as a query.
    costing(QUERY_COST, || {
        let mut driver = driver()?;
        let [start, end] = [start, end].map(|event| {
            let fence = driver.event_fence(event)?.filter(|fence| fence.timed).ok_or(Error::InvalidHandle)?;
            if fence.reached_at.get().is_none() {
                driver.remaining(&fence);
            }
            fence.reached_at.get().map(|&time| time as f64).ok_or(Error::NotReady)
        });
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
        let stream = Some(driver.streams.get(stream)?).filter(|stream| stream.green.is_none() || !crate::driver::release().hides_green_streams());
        context.set(stream.ok_or(Error::NotSupported)?.context)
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
        // Assumed: as costly as a query.
        costing(QUERY_COST, || record(event, stream))
    }
    fn cuEventQuery(event: Handle) {
        costing(QUERY_COST, || {
            let mut driver = driver()?;
            ready(driver.event_fence(event)?.is_none_or(|fence| driver.remaining(&fence) == Some(0)))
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
