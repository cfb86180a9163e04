//! Stream capture, with the documented ways to break one: a shim must avoid them all.

use crate::driver::{Driver, driver};
use crate::ffi::{Error, Handle, Outcome, Ptr, require};
use crate::graphs::{Graph, Node};
use crate::streams::Kind;
use std::cell::Cell;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub struct Capture {
    origin: Handle,
    mode: u32,
    thread: libc::pthread_t,
    nodes: Vec<Node>,
    broken: bool,
}

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::pthread_self() }
}

impl Driver {
    /// For the calls that the driver deems unsafe beside a capture, such as queries and allocations.
    pub fn refuse_during_capture(&mut self) -> Outcome {
        let mode = THREAD_MODE.get();
        let mut outcome = Ok(());
        for capture in
            self.captures.0.values_mut().filter(|capture| mode != RELAXED && capture.mode != RELAXED)
        {
            if capture.thread == this_thread() || (mode == GLOBAL && capture.mode == GLOBAL) {
                capture.broken = true;
                outcome = Err(Error::CaptureUnsupported);
            }
        }
        outcome
    }

    pub fn refuse_if_captured(&mut self, stream: Handle) -> Outcome {
        let Some(capture) = self.streams.get(stream)?.capture else { return Ok(()) };
        self.captures.get(capture)?.broken = true;
        Err(Error::CaptureUnsupported)
    }

    /// Assumed: a capture ends with the stream on which it began.
    pub fn abandon_capture(&mut self, origin: Handle) {
        self.captures.0.retain(|_, capture| capture.origin != origin);
        for stream in self.streams.0.values_mut() {
            stream.capture.take_if(|capture| !self.captures.0.contains_key(capture));
        }
    }

    /// The legacy stream waits for blocking streams, which it cannot while one is captured.
    fn capture_that_blocks_legacy(&self, context: Handle) -> Option<Handle> {
        let blocking = |kind| matches!(kind, Kind::Created { blocking: true } | Kind::OfThread(_));
        self.streams
            .0
            .values()
            .filter(|stream| stream.context == context && blocking(stream.kind))
            .find_map(|stream| stream.capture)
    }

    /// Adds a node to the stream's capture, and says whether it has one.
    pub fn capture(&mut self, stream: Handle, node: impl FnOnce() -> Node) -> Outcome<bool> {
        let stream = self.streams.get(stream)?;
        let (context, kind, capture) = (stream.context, stream.kind, stream.capture);
        if kind == Kind::Legacy
            && let Some(capture) = self.capture_that_blocks_legacy(context)
        {
            self.captures.get(capture)?.broken = true;
            return Err(Error::CaptureImplicit);
        }
        let Some(capture) = capture else { return Ok(false) };
        let capture = self.captures.get(capture)?;
        capture.nodes.push(node());
        if capture.broken { Err(Error::CaptureInvalidated) } else { Ok(true) }
    }
}

api! {
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) {
        require(mode <= RELAXED)?;
        let driver = &mut *driver()?;
        let origin = driver.resolve(stream)?;
        let stream = driver.streams.get(origin)?;
        match (stream.kind, stream.capture) {
            (Kind::Legacy, _) => return Err(Error::CaptureUnsupported),
            (_, Some(_)) => return Err(Error::IllegalState),
            _ => {}
        }
        let capture = Capture { origin, mode, thread: this_thread(), nodes: Vec::new(), broken: false };
        stream.capture = Some(driver.captures.add(capture));
        Ok(())
    }
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Handle, made: Ptr<Handle>) {
        let driver = &mut *driver()?;
        let stream = driver.resolve(stream)?;
        let handle = driver.streams.get(stream)?.capture.ok_or(Error::IllegalState)?;
        require(driver.captures.get(handle)?.origin == stream)?;
        let Capture { nodes, broken, .. } = driver.captures.remove(handle)?;
        for stream in driver.streams.0.values_mut() {
            stream.capture.take_if(|capture| *capture == handle);
        }
        made.set(if broken { 0 } else { driver.graphs.add(Graph::of(nodes)) })?;
        if broken { Err(Error::CaptureInvalidated) } else { Ok(()) }
    }
    fn cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: Handle, status: Ptr<u32>) {
        let driver = &mut *driver()?;
        let stream = driver.resolve(stream)?;
        let stream = driver.streams.get(stream)?;
        match (stream.kind, stream.context, stream.capture) {
            (Kind::Legacy, context, _) if driver.capture_that_blocks_legacy(context).is_some() => Err(Error::CaptureImplicit),
            (_, _, Some(capture)) => status.set(1 + u32::from(driver.captures.get(capture)?.broken)),
            (_, _, None) => status.set(0),
        }
    }
    fn cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) {
        require(mode.get()? <= RELAXED)?;
        mode.set(THREAD_MODE.replace(mode.get()?))
    }
}
