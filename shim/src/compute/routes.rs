//! Which slice and context a stream's handle leads to.

use super::{queues, watcher};
use crate::driver::cuda::{CUcontext, CUstream, LEGACY_STREAM, Outcome, PER_THREAD_STREAM};
use crate::driver::{self, Relaxed};
use crate::memory::place;
use crate::sys::{self, Mutex, PerProcess};
use crate::tenant::Slice;
use alloc::collections::BTreeMap;
use gpuslice_timeshare::launcher::Stream;

#[derive(Clone, Copy)]
pub struct Route {
    pub slice: &'static Slice,
    pub stream: Stream,
}

/// The key is a stream's handle, with the current context for a default stream and zero for any other.
static ROUTES: PerProcess<Mutex<BTreeMap<(CUstream, CUcontext), Route>>> = PerProcess::new();

pub fn forget_stream(handle: CUstream) -> Option<Route> {
    ROUTES.lock().remove(&(handle, 0))
}

pub fn forget_streams() {
    ROUTES.lock().clear();
}

/// Returns whether the stream still exists, and its handle means it in this thread.
pub fn is_usable(stream: Stream) -> bool {
    match stream.handle {
        LEGACY_STREAM | PER_THREAD_STREAM => {
            driver::current_context() == Ok(stream.context) && [0, sys::thread_id()].contains(&stream.thread)
        }
        handle => ROUTES.lock().get(&(handle, 0)).is_some_and(|route| route.stream == stream),
    }
}

/// Returns None for a stream that the driver does not know either.
#[inline]
pub fn route(handle: CUstream) -> Outcome<Option<Route>> {
    let Ok(scope) = (if handle <= PER_THREAD_STREAM { driver::current_context() } else { Ok(0) }) else {
        return Ok(None);
    };
    let known = ROUTES.lock().get(&(handle, scope)).copied();
    let found = if known.is_some() { known } else { find(handle, scope)? };
    let Some(mut route) = found else { return Ok(None) };
    if handle == PER_THREAD_STREAM {
        route.stream.thread = sys::thread_id();
        queues::note_thread_stream(route.stream.thread);
    }
    Ok(Some(route))
}

#[cold]
fn find(handle: CUstream, scope: CUcontext) -> Outcome<Option<Route>> {
    let _relaxed = Relaxed::enter();
    let Ok(context) = driver::context_of(handle) else { return Ok(None) };
    let slice = place::slice_of(context)?;
    watcher::start(slice)?;
    // The launcher must learn the number of streams, even if the program has created none.
    queues::count(|_| {});
    let route = Route { slice, stream: Stream { context, handle, thread: 0 } };
    ROUTES.lock().insert((handle, scope), route);
    Ok(Some(route))
}
