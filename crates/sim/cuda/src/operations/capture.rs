//! Adds work to a capture, or breaks the capture where NVIDIA documents that.

use crate::driver::Driver;
use crate::ffi::{Error, Handle, Outcome};
use crate::state::graphs::Node;
use crate::state::streams::{Kind, Stream};
use std::cell::Cell;

const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

thread_local! {
    pub static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub fn this_thread() -> libc::pthread_t {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::pthread_self() }
}

impl Driver {
    /// Fails a call that the driver deems unsafe beside a capture, such as a query or an allocation, and breaks
    /// the captures that forbid it.
    pub fn refuse_during_capture(&mut self) -> Outcome {
        let mode = THREAD_MODE.get();
        if mode == RELAXED {
            return Ok(());
        }
        let mut outcome = Ok(());
        for capture in self.captures.0.values_mut().filter(|capture| capture.mode != RELAXED) {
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
    pub fn capture_that_blocks_legacy(&self, context: Handle) -> Option<Handle> {
        let blocking = |kind| matches!(kind, Kind::Created { blocking: true } | Kind::OfThread(_));
        self.streams
            .0
            .values()
            .filter(|stream| stream.context == context && blocking(stream.kind))
            .find_map(|stream| stream.capture)
    }

    /// Adds a node to the stream's capture, and says whether it has one.
    pub fn capture(&mut self, stream: Handle, node: impl FnOnce() -> Node) -> Outcome<bool> {
        let Stream { context, kind, capture, .. } = *self.streams.get(stream)?;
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
