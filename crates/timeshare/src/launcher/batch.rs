//! Launches that share a mark, and the stream that holds them.

use super::handles::Event;
use super::pricing::Shape;
use crate::tuning::STALL_MARGIN;
use alloc::{collections::VecDeque, vec::Vec};
use core::ops::Range;
use gpuslice_abi::Nanos;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// Any number of launches. With none, its mark is where a sample begins.
    #[default]
    Work,
    /// One launch between two marks. `is_first` says that its kernel had no price yet.
    Sample { shape: Shape, is_first: bool },
    /// No launch: its mark shows when the stream has passed a dependency.
    Dependency,
    /// No launch, right behind another mark: it shows what a mark costs.
    Blank,
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    pub kind: Kind,
    /// Batches are numbered as they are opened.
    pub number: u64,
    pub launches: u32,
    pub shapes: Vec<Shape>,
    pub price: Nanos,
    /// The batch is useless as a sample: the launch failed, or other streams' unmarked work may run in it.
    pub is_spoilt: bool,
    pub opened_at: Nanos,

    pub mark: Event,
    pub recorded_at: Nanos,
    /// The look in progress asks the driver about this batch's mark.
    pub is_asked: bool,
    /// The time from the mark ahead of the batch until its own mark was reached, or was last found pending.
    pub span: Range<Nanos>,
    /// An untimed mark may have been reached up to this long after the end of `span`.
    pub unseen: Nanos,
    /// The uncertainty of `span`: the sum of `unseen` for this mark and for the mark ahead.
    pub blur: Nanos,
    /// The work that its stream had run without a break before it.
    pub work_before: Nanos,

    /// From this time until the mark, the stream surely has work. It moves forward as the meter counts that time.
    pub uncounted_from: Nanos,
    /// The time counted so far, and the part of it that did not go to others.
    pub counted: Nanos,
    pub own: Nanos,
    /// The latest part of the span was counted for this batch, and not for an older one that ran beside it.
    pub has_its_end: bool,
    /// The batch found the queue empty, and so may have waited for its context to be switched in.
    pub may_have_waited: bool,
}

impl Batch {
    pub fn empty(kind: Kind, now: Nanos) -> Self {
        Self { kind, opened_at: now, ..Self::default() }
    }

    pub fn is_first_sample(&self) -> bool {
        matches!(self.kind, Kind::Sample { is_first: true, .. })
    }

    /// Returns the card time that the batch has surely taken, if others can delay a context by `longest_wait`.
    pub fn taken(&self, longest_wait: Nanos) -> Nanos {
        if self.may_have_waited { self.own.min(self.counted.saturating_sub(longest_wait)) } else { self.own }
    }

    pub fn remaining(&self) -> Nanos {
        self.price.saturating_sub(self.own)
    }
}

/// A stream with work or a dependency on it.
#[derive(Default)]
pub(super) struct Lane {
    /// The launches since the last mark.
    pub open: Batch,
    pub marked: VecDeque<Batch>,
    pub marked_launches: u32,
    /// A dependency lies ahead of the next launch.
    pub has_dependency: bool,
    /// The stream's remaining work has waited behind a dependency for a while, and so does not count as running.
    pub is_parked: bool,
    /// The times between which the last batch ended.
    reached: Range<Nanos>,
    /// The work that the stream had run without a break by then.
    unbroken_work: Nanos,
}

impl Lane {
    pub fn running(&self) -> impl Iterator<Item = &Batch> {
        self.marked.iter().filter(|batch| batch.launches > 0 && !self.is_parked)
    }

    /// Takes the first batch, whose mark has been reached. `date` says between which times.
    pub fn take_ended(&mut self, date: impl FnOnce(&Batch) -> Range<Nanos>) -> Option<Batch> {
        let mut batch = self.marked.pop_front()?;
        let mut reached = date(&batch);
        let began_at = self.reached.start.max(batch.opened_at);
        // Where the host's dates leave room, work is taken to have run as priced.
        let likely = match batch.kind {
            Kind::Work => began_at.saturating_add(batch.price).min(reached.end),
            Kind::Dependency => reached.start.midpoint(reached.end),
            Kind::Sample { .. } | Kind::Blank => 0,
        };
        reached.start = reached.start.max(self.reached.start).max(likely);
        batch.span = began_at..reached.start;
        batch.unseen = reached.end.saturating_sub(reached.start);
        batch.blur = batch.unseen + self.reached.end.saturating_sub(self.reached.start);
        batch.work_before = if self.reached.start > batch.opened_at { self.unbroken_work } else { 0 };
        self.unbroken_work = batch.work_before + batch.price;
        self.reached = reached;
        self.marked_launches = self.marked_launches.saturating_sub(batch.launches);
        self.is_parked = false;
        Some(batch)
    }

    /// Notes that a look which began at `now` has not found the first batch's mark reached, and returns that batch.
    pub fn note_pending(&mut self, now: Nanos) -> Option<&mut Batch> {
        let batch = self.marked.front_mut().filter(|batch| batch.is_asked)?;
        batch.is_asked = false;
        batch.span = self.reached.start.max(batch.opened_at)..now;
        self.is_parked =
            batch.kind == Kind::Dependency && now.saturating_sub(batch.span.start) > STALL_MARGIN;
        Some(batch)
    }
}
