//! What is known of the work on one stream.
//!
//! A mark is an event of the shim's own, with the number of launches that lie before it. All counters
//! only grow, so launching threads and the watcher share them without a lock.

use super::{Work, gate::Stall};
use crate::cuda::{CUcontext, CUevent, CUstream, Outcome};
use crate::tenant::Slice;
use crate::{driver, sys};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use gpuslice_abi::Nanos;
use gpuslice_shim_logic::pacing;

/// What a launch knows its lane by: a stream's handle, or for default streams their context too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub stream: usize,
    pub scope: usize,
}

struct Mark {
    event: CUevent,
    covers: AtomicU64,
}

pub struct Lane {
    pub context: CUcontext,
    pub slice: &'static Slice,
    /// Zero once the stream is destroyed; the lane then serves the next new stream of its context.
    stream: AtomicUsize,
    key: [AtomicUsize; 2],
    /// The context is gone, and the events with it.
    retired: AtomicBool,
    launched: AtomicU64,
    finished: AtomicU64,
    batches: [Mark; 2],
    tail: Mark,
    /// Covers a count of obstacles, not of launches.
    obstacle: Mark,
    obstacles_passed: AtomicU64,
    launched_before_obstacle: AtomicU64,
    progress_at: AtomicU64,
    per_launch: AtomicU64,
    launched_at_last_look: AtomicU64,
    pub stall: Stall,
}

impl Mark {
    fn new() -> Outcome<Self> {
        Ok(Self { event: driver::create_event()?, covers: AtomicU64::new(0) })
    }

    fn covers(&self) -> u64 {
        self.covers.load(SeqCst)
    }

    /// If recording fails, the event reads as reached, and the work is written off.
    fn place(&self, stream: CUstream, covers: u64) {
        let _ = driver::record(self.event, stream);
        self.covers.fetch_max(covers, SeqCst);
    }
}

impl Lane {
    /// `context` must be current.
    pub fn new(context: CUcontext, slice: &'static Slice) -> Outcome<Self> {
        let zero = AtomicU64::default;
        Ok(Self {
            context,
            slice,
            stream: AtomicUsize::new(0),
            key: Default::default(),
            retired: AtomicBool::new(false),
            launched: zero(),
            finished: zero(),
            batches: [Mark::new()?, Mark::new()?],
            tail: Mark::new()?,
            obstacle: Mark::new()?,
            obstacles_passed: zero(),
            launched_before_obstacle: zero(),
            progress_at: zero(),
            per_launch: AtomicU64::new(pacing::BATCH),
            launched_at_last_look: zero(),
            stall: Stall::default(),
        })
    }

    pub fn stream(&self) -> CUstream {
        self.stream.load(Relaxed)
    }

    #[inline]
    pub fn has_key(&self, key: Key) -> bool {
        let [stream, scope] = &self.key;
        stream.load(Acquire) == key.stream && scope.load(Relaxed) == key.scope
    }

    pub fn open(&self, stream: CUstream, key: Key) {
        let [key_stream, key_scope] = &self.key;
        self.per_launch.store(pacing::BATCH, Relaxed);
        self.stream.store(stream, Relaxed);
        key_scope.store(key.scope, Relaxed);
        key_stream.store(key.stream, Release);
    }

    pub fn close(&self) {
        self.open(0, Key { stream: 0, scope: 0 });
    }

    pub fn retire(&self) {
        self.close();
        self.retired.store(true, SeqCst);
        self.finished.store(u64::MAX, SeqCst);
        self.obstacles_passed.store(u64::MAX, SeqCst);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    pub fn is_spare(&self) -> bool {
        self.stream() == 0 && !self.is_retired() && !self.has_marked_work() && !self.is_obstructed()
    }

    fn marks(&self) -> [&Mark; 3] {
        let [first, second] = &self.batches;
        [first, second, &self.tail]
    }

    fn marked(&self) -> u64 {
        self.marks().into_iter().map(Mark::covers).fold(0, u64::max)
    }

    fn is_pending(&self, mark: &Mark) -> bool {
        mark.covers() > self.finished.load(SeqCst)
    }

    pub fn has_marked_work(&self) -> bool {
        self.marked() > self.finished.load(SeqCst)
    }

    pub fn launched(&self) -> u64 {
        self.launched.load(SeqCst)
    }

    pub fn has_work(&self) -> bool {
        self.launched.load(SeqCst) > self.finished.load(SeqCst)
    }

    /// The older and the newer batch mark.
    fn batch_marks(&self) -> (&Mark, &Mark) {
        let [first, second] = &self.batches;
        if first.covers() <= second.covers() { (first, second) } else { (second, first) }
    }

    fn unbatched(&self) -> u64 {
        self.launched.load(SeqCst).saturating_sub(self.batch_marks().1.covers())
    }

    fn batch_is_full(&self) -> bool {
        self.unbatched() >= pacing::batch_size(self.per_launch.load(Relaxed))
    }

    #[inline]
    pub fn is_between_batches(&self) -> bool {
        self.unbatched() == 0 || self.batch_is_full()
    }

    /// A pending mark is never moved: that would hide progress, and look like a stall.
    pub fn end_batch(&self) {
        let (older, _) = self.batch_marks();
        if self.unbatched() > 0 && !self.is_pending(older) {
            older.place(self.stream(), self.launched.load(SeqCst));
        }
    }

    pub fn mark_tail(&self) {
        let launched = self.launched.load(SeqCst);
        if launched > self.marked() {
            self.tail.place(self.stream(), launched);
        }
    }

    /// With `eager`, nobody else will mark this launch.
    #[inline]
    pub fn count_launch(&self, work: Work, eager: bool) {
        if self.launched.fetch_add(1, SeqCst) == self.finished.load(SeqCst) {
            self.progress_at.store(sys::now(), Relaxed);
        }
        if work == Work::Graph || self.batch_is_full() {
            self.end_batch();
        }
        if eager {
            self.mark_tail();
        }
    }

    pub fn mark_obstacle(&self) {
        self.launched_before_obstacle.store(self.launched.load(SeqCst), SeqCst);
        self.obstacle.place(self.stream(), self.obstacle.covers() + 1);
    }

    pub fn is_obstructed(&self) -> bool {
        self.obstacle.covers() > self.obstacles_passed.load(SeqCst)
    }

    /// Whether all that is left lies behind an obstacle, and so uses no time.
    pub fn is_parked(&self) -> bool {
        self.is_obstructed() && self.finished.load(SeqCst) >= self.launched_before_obstacle.load(SeqCst)
    }

    /// Asks the driver how far the stream has got. The thread must be in relaxed capture mode.
    pub fn poll(&self, now: Nanos) {
        let obstacles = self.obstacle.covers();
        if self.is_obstructed() && driver::is_reached(self.obstacle.event) {
            self.obstacles_passed.fetch_max(obstacles, SeqCst);
        }
        let mut marks = self.marks().map(|mark| (mark.covers(), mark.event));
        marks.sort_unstable();
        let pending = marks.into_iter().filter(|(covers, _)| *covers > self.finished.load(SeqCst));
        let Some((reached, _)) = pending.take_while(|(_, event)| driver::is_reached(*event)).last() else {
            return;
        };
        let newly_finished = reached.saturating_sub(self.finished.fetch_max(reached, SeqCst));
        if let Some(newly_finished) = core::num::NonZero::new(newly_finished) {
            let took = now.saturating_sub(self.progress_at.swap(now, Relaxed));
            self.per_launch
                .store(pacing::next_estimate(self.per_launch.load(Relaxed), took / newly_finished), Relaxed);
            self.slice.note_progress(now, took);
        }
    }

    pub fn progress_at(&self) -> Nanos {
        self.progress_at.load(Relaxed)
    }

    /// When the work in flight should be done.
    pub fn expected_end(&self) -> Nanos {
        let in_flight = self.launched.load(SeqCst).saturating_sub(self.finished.load(SeqCst));
        self.progress_at().saturating_add(in_flight.saturating_mul(self.per_launch.load(Relaxed)))
    }

    pub fn has_room(&self, now: Nanos) -> bool {
        let remaining = self.expected_end().saturating_sub(now);
        !self.is_pending(self.batch_marks().0) && pacing::may_follow(self.per_launch.load(Relaxed), remaining)
    }

    /// For the watcher: whether nothing was launched since it last asked.
    pub fn has_gone_quiet(&self) -> bool {
        let launched = self.launched.load(SeqCst);
        self.launched_at_last_look.swap(launched, Relaxed) == launched
    }
}
