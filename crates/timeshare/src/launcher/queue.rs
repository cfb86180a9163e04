//! The work that a process has in flight, and when it should end.

use super::batch::{Batch, Kind, Lane};
use super::handles::Stream;
use super::pricing::Shape;
use crate::tuning::{BATCH, MOST_IN_FLIGHT};
use alloc::collections::BTreeMap;
use core::mem;
use gpuslice_abi::Nanos;

#[derive(Default)]
pub(super) struct Queue {
    pub lanes: BTreeMap<Stream, Lane>,
    batches: u64,
    launched_at: Nanos,
    /// When the queue was last empty.
    filled_at: Nanos,
    /// When the work should end, or did.
    ends_at: Nanos,
    /// Work is still running that should have ended.
    is_late: bool,
    /// The number of first samples in flight.
    unpriced: u32,
}

impl Queue {
    pub fn ends_at(&self) -> Nanos {
        self.ends_at
    }

    pub fn is_late(&self) -> bool {
        self.is_late
    }

    pub fn unpriced(&self) -> u32 {
        self.unpriced
    }

    /// The card time that is still to come.
    pub fn depth(&self, now: Nanos) -> Nanos {
        self.ends_at.saturating_sub(now)
    }

    /// Returns for how long the process has had no work.
    pub fn idle(&self, now: Nanos) -> Nanos {
        if self.is_late { 0 } else { now.saturating_sub(self.ends_at) }
    }

    /// Returns for how long the process has had work without a break.
    pub fn age(&self, now: Nanos) -> Nanos {
        if self.idle(now) > 0 { 0 } else { now.saturating_sub(self.filled_at) }
    }

    pub fn is_full(&self, stream: Stream) -> bool {
        self.lanes.get(&stream).is_some_and(|lane| !lane.is_parked && lane.marked_launches >= MOST_IN_FLIGHT)
    }

    pub fn has_marks(&self) -> bool {
        self.lanes.values().any(|lane| !lane.marked.is_empty())
    }

    fn running(&self) -> impl Iterator<Item = &Batch> {
        self.lanes.values().flat_map(Lane::running)
    }

    pub fn unmarked_price(&self) -> Nanos {
        self.lanes.values().filter(|lane| !lane.is_parked).map(|lane| lane.open.price).sum()
    }

    /// Returns what needs a mark ahead of a launch of `kind`: a dependency, or all that comes before a sample.
    pub fn prepare(&mut self, stream: Stream, kind: Kind, now: Nanos) -> Option<Batch> {
        let lane = self.lanes.entry(stream).or_default();
        let has_dependency = mem::take(&mut lane.has_dependency);
        let before = match kind {
            _ if has_dependency => Some(Batch::empty(Kind::Dependency, now)),
            Kind::Sample { .. } if lane.open.launches > 0 => Some(mem::take(&mut lane.open)),
            Kind::Sample { .. } => Some(Batch::empty(Kind::Work, now)),
            _ => None,
        };
        if lane.open.launches == 0 {
            self.batches += 1;
            self.unpriced += u32::from(matches!(kind, Kind::Sample { is_first: true, .. }));
            lane.open = Batch { number: self.batches, ..Batch::empty(kind, now) };
        }
        before
    }

    /// Adds a prepared launch. Returns its batch if a mark is to follow, as when its price has reached `most`.
    pub fn add(
        &mut self,
        stream: Stream,
        shape: Shape,
        price: Nanos,
        most: Nanos,
        now: Nanos,
    ) -> Option<Batch> {
        if self.idle(now) > 0 {
            self.filled_at = now;
        }
        self.launched_at = now;
        self.ends_at = self.ends_at.max(now).saturating_add(price);
        self.is_late = false;
        let open = &mut self.lanes.get_mut(&stream)?.open;
        if open.shapes.last() != Some(&shape) {
            open.shapes.push(shape);
        }
        open.launches += 1;
        open.price = open.price.saturating_add(price);
        let is_old = now.saturating_sub(open.opened_at) >= 2 * BATCH;
        let is_full = open.price >= most || open.launches >= MOST_IN_FLIGHT / 2;
        if open.kind != Kind::Work || is_full || is_old { Some(mem::take(open)) } else { None }
    }

    /// Works out anew when the queue will be empty, after a look that found a batch to end at `last_end`.
    pub fn forecast(&mut self, last_end: Option<Nanos>, now: Nanos) {
        self.lanes.retain(|_, lane| lane.open.launches > 0 || !lane.marked.is_empty() || lane.has_dependency);
        let marked = self.running().map(Batch::remaining).reduce(Nanos::saturating_add);
        let unmarked = self.unmarked_price();
        // Unmarked work may have run long ago, so it only keeps the end from moving forward.
        let with_unmarked = |end: Nanos| self.ends_at.max(end).min(end.saturating_add(unmarked));
        self.ends_at = match (marked, last_end) {
            (Some(0), _) => self.ends_at.min(now),
            (Some(marked), _) => with_unmarked(now.saturating_add(marked)),
            (None, Some(last_end)) => with_unmarked(last_end.max(self.launched_at)),
            (None, None) => self.ends_at.min(now.saturating_add(unmarked)),
        };
        self.is_late = marked == Some(0);
        self.unpriced = self.running().filter(|batch| batch.is_first_sample()).count() as u32;
    }
}
