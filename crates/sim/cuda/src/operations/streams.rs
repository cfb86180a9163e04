//! Makes streams, and finds the stream or the fence that a handle means.

use crate::driver::Driver;
use crate::ffi::{Error, Handle, Outcome, PER_THREAD_FORM};
use crate::state::contexts;
use crate::state::streams::{Kind, Stream};
use crate::state::work::Fence;
use std::{collections::VecDeque, sync::Arc};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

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
            // SAFETY: the call takes nothing and cannot fail.
            0 | PER_THREAD => Kind::OfThread(unsafe { libc::pthread_self() }),
            _ if self.streams.get(handle)?.kind == Kind::Destroyed => return Err(Error::InvalidHandle),
            _ => return Ok(handle),
        };
        let context = contexts::current();
        let known =
            self.streams.0.iter().find(|(_, stream)| stream.kind == kind && stream.context == context);
        match known {
            Some((&handle, _)) => Ok(handle),
            None => self.add_stream(context, kind),
        }
    }

    pub fn event_fence(&mut self, event: Handle) -> Outcome<Option<Arc<Fence>>> {
        self.refuse_during_capture()?;
        let event = self.events.get(event)?;
        if event.capture.is_some() { Err(Error::CapturedEvent) } else { Ok(event.fence.clone()) }
    }
}
