//! Stream capture, with the documented ways to break one: a shim must avoid them all.

use crate::driver::driver;
use crate::ffi::{Error, Handle, Ptr, require};
use crate::operations::capture::{RELAXED, THREAD_MODE, this_thread};
use crate::state::graphs::{Capture, Graph};
use crate::state::streams::Kind;

/// Values of `CUstreamCaptureStatus`.
const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;
const INVALIDATED: u32 = 2;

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
        if broken {
            made.set(0)?;
            return Err(Error::CaptureInvalidated);
        }
        made.set(driver.graphs.add(Graph::of(nodes)))
    }
    fn cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: Handle, status: Ptr<u32>) {
        let driver = &mut *driver()?;
        let stream = driver.resolve(stream)?;
        let stream = driver.streams.get(stream)?;
        match (stream.kind, stream.context, stream.capture) {
            (Kind::Legacy, context, _) if driver.capture_that_blocks_legacy(context).is_some() => Err(Error::CaptureImplicit),
            (_, _, Some(capture)) => status.set(if driver.captures.get(capture)?.broken { INVALIDATED } else { ACTIVE }),
            (_, _, None) => status.set(NOT_CAPTURING),
        }
    }
    fn cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) {
        require(mode.get()? <= RELAXED)?;
        mode.set(THREAD_MODE.replace(mode.get()?))
    }
}
