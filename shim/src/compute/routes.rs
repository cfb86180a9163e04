//! Which slice and context a stream's handle leads to.

use super::shapes::Layouts;
use crate::cuda::{CUcontext, CUstream, LEGACY_STREAM, Outcome, PER_THREAD_STREAM};
use crate::driver::{self, Relaxed};
use crate::sys;
use crate::tenant::{Slice, Tenant};
use alloc::collections::BTreeMap;
use gpuslice_timeshare::launcher::Stream;

#[derive(Clone, Copy)]
pub struct Route {
    pub slice: &'static Slice,
    pub stream: Stream,
}

#[derive(Default)]
pub struct Routes {
    /// By handle, and for the default streams by the current context too.
    streams: BTreeMap<(CUstream, CUcontext), Route>,
    pub layouts: Layouts,
}

impl Routes {
    pub fn forget_stream(&mut self, handle: CUstream) -> Option<Route> {
        self.streams.remove(&(handle, 0))
    }

    pub fn forget_streams(&mut self) {
        self.streams.clear();
    }

    /// Whether the stream still exists, and its handle means it in this thread.
    pub fn is_usable(&self, stream: Stream) -> bool {
        match stream.handle {
            LEGACY_STREAM | PER_THREAD_STREAM => {
                driver::current_context() == Ok(stream.context)
                    && [0, sys::thread_id()].contains(&stream.thread)
            }
            handle => self.streams.get(&(handle, 0)).is_some_and(|route| route.stream == stream),
        }
    }
}

impl Tenant {
    /// None for a stream that the driver does not know either.
    #[inline]
    pub(super) fn route(&'static self, handle: CUstream) -> Outcome<Option<Route>> {
        let Ok(scope) = (if handle <= PER_THREAD_STREAM { driver::current_context() } else { Ok(0) }) else {
            return Ok(None);
        };
        let known = self.compute.routes.lock().streams.get(&(handle, scope)).copied();
        let Some(mut route) =
            known.map_or_else(|| self.find_route(handle, scope), |route| Ok(Some(route)))?
        else {
            return Ok(None);
        };
        if handle == PER_THREAD_STREAM {
            route.stream.thread = sys::thread_id();
            self.note_thread_stream(route.stream.thread);
        }
        Ok(Some(route))
    }

    #[cold]
    fn find_route(&'static self, handle: CUstream, scope: CUcontext) -> Outcome<Option<Route>> {
        let _relaxed = Relaxed::enter();
        let Ok(context) = driver::context_of(handle) else { return Ok(None) };
        let slice = self.slice_of(context)?;
        slice.start_watcher()?;
        self.count_streams(|_| {});
        let route = Route { slice, stream: Stream { context, handle, thread: 0 } };
        self.compute.routes.lock().streams.insert((handle, scope), route);
        Ok(Some(route))
    }
}
