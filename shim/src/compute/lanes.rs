//! Finds a stream's lane without a lock. Lanes are reused but never freed.

use super::Compute;
use super::lane::{Key, Lane};
use crate::cuda::{CUstream, LEGACY_STREAM, Outcome, PER_THREAD_STREAM};
use crate::driver::{self, Relaxed};
use crate::sys;
use crate::tenant::Tenant;
use alloc::boxed::Box;
use core::iter;
use core::sync::atomic::{AtomicPtr, Ordering::*};

const SHORTCUTS: usize = 256;

struct Entry {
    lane: Lane,
    next: Link,
}

#[derive(Default)]
struct Link(AtomicPtr<Entry>);

impl Link {
    #[inline]
    fn get(&self) -> Option<&'static Entry> {
        // SAFETY: it is null or a box that is never freed.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    fn set(&self, entry: Option<&'static Entry>) {
        self.0.store(entry.map_or(core::ptr::null(), core::ptr::from_ref).cast_mut(), Release);
    }
}

pub struct Lanes {
    first: Link,
    shortcuts: [Link; SHORTCUTS],
}

impl Default for Lanes {
    fn default() -> Self {
        Self { first: Link::default(), shortcuts: core::array::from_fn(|_| Link::default()) }
    }
}

impl Lanes {
    fn entries(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        iter::successors(self.first.get(), |entry| entry.next.get())
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static Lane> + use<> {
        self.entries().map(|entry| &entry.lane)
    }

    #[inline]
    fn find(&self, key: Key) -> Option<&'static Lane> {
        let hash = (key.stream ^ key.scope).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
        let shortcut = self.shortcuts.get(hash)?;
        let matches = |entry: &&Entry| entry.lane.has_key(key);
        let found = shortcut
            .get()
            .filter(matches)
            .or_else(|| self.entries().find(matches).inspect(|&entry| shortcut.set(Some(entry))));
        found.map(|entry| &entry.lane)
    }

    /// Only behind the fence. Retired lanes leave the list; a reader that is on one still finds its way on.
    fn add(&self, lane: Lane) -> &'static Lane {
        let entry: &Entry = Box::leak(Box::new(Entry { lane, next: Link::default() }));
        let mut end = &self.first;
        for kept in self.entries().filter(|entry| !entry.lane.is_retired()).chain([entry]) {
            end.set(Some(kept));
            end = &kept.next;
        }
        &entry.lane
    }
}

#[inline]
fn key_of(stream: CUstream) -> Outcome<Key> {
    Ok(match stream {
        LEGACY_STREAM => Key { stream, scope: driver::current_context()? },
        PER_THREAD_STREAM => Key { stream: sys::thread_id(), scope: driver::current_context()? },
        _ => Key { stream, scope: 0 },
    })
}

impl Compute {
    /// The watcher marks the launches that end a burst, unless that could change what the program
    /// sees: its per-thread stream is another, a mark can fall into a capture, and one on the legacy
    /// stream would make blocking streams wait for each other.
    #[inline]
    pub(super) fn watcher_may_mark(&self, lane: &Lane) -> bool {
        match lane.stream() {
            0 | PER_THREAD_STREAM => false,
            _ if lane.is_suspended() => false,
            LEGACY_STREAM if self.has_blocking_stream.load(SeqCst) => false,
            _ => self.captures.load(SeqCst) == 0,
        }
    }
}

impl Tenant {
    /// None for a stream that the driver does not know either.
    #[inline]
    pub(super) fn lane_of(&'static self, stream: CUstream) -> Outcome<Option<&'static Lane>> {
        let Ok(key) = key_of(stream) else { return Ok(None) };
        self.compute.lanes.find(key).map_or_else(|| self.open_lane(stream, key), |lane| Ok(Some(lane)))
    }

    #[cold]
    fn open_lane(&'static self, stream: CUstream, key: Key) -> Outcome<Option<&'static Lane>> {
        let Ok(context) = driver::context_of(stream) else { return Ok(None) };
        let (compute, slice, _relaxed) = (&self.compute, self.slice_of(context)?, Relaxed::enter());
        let fence = compute.fence();
        if let Some(lane) = compute.lanes.find(key) {
            return Ok(Some(lane));
        }
        compute.watcher.start()?;
        if stream != LEGACY_STREAM && !compute.has_blocking_stream.load(SeqCst) && driver::is_blocking(stream)
        {
            fence.mark_tails();
            compute.has_blocking_stream.store(true, SeqCst);
        }
        let lane = match compute.lanes.iter().find(|lane| lane.context == context && lane.is_spare()) {
            Some(spare) => spare,
            None => compute.lanes.add(driver::within(context, || Lane::new(context, slice))?),
        };
        lane.open(stream, key);
        Ok(Some(lane))
    }

    /// A destroyed stream runs on, so its last launches get their mark first.
    pub(super) fn close_lane(&self, stream: CUstream) {
        if let Some(lane) = self.compute.lanes.find(Key { stream, scope: 0 }).filter(|_| stream != 0) {
            let _fence = self.compute.fence();
            if !self.compute.is_captured(stream) {
                lane.mark_tail();
            }
            lane.close();
        }
    }
}
