//! Launches that share a mark, and the stream that holds them.

use super::handles::Event;
use super::pricing::Shape;
use crate::tuning::PATIENCE;
use alloc::{collections::VecDeque, vec::Vec};
use core::ops::Range;
use gpuslice_abi::Nanos;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// Any number of launches. With none, its mark is where a sample begins.
    #[default]
    Work,
    /// One launch between two marks. It `is_first` if its kernel had no price yet.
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
    /// As a sample it says nothing: the launch failed, or other streams' unmarked work may run in it.
    pub is_spoilt: bool,
    pub opened_at: Nanos,

    pub mark: Event,
    pub recorded_at: Nanos,
    /// The look in progress asks about its mark.
    pub is_asked: bool,
    /// From the mark ahead of it to when its own was reached, or was last found pending.
    pub span: Range<Nanos>,
    /// An untimed mark may have been reached so much later. With that of the mark ahead, it is the span's `blur`.
    pub unseen: Nanos,
    pub blur: Nanos,
    /// The work that its stream had run without a break before it.
    pub work_before: Nanos,

    /// From here to its mark, its stream surely has work. It moves on as that time is counted.
    pub uncounted_from: Nanos,
    /// The time counted so far, and the part of it that did not go to others.
    pub counted: Nanos,
    pub own: Nanos,
    /// The last of its time was counted for it, and not for an older batch that ran beside or behind it.
    pub has_its_end: bool,
    /// It found the queue empty, and so may have waited for its context to be switched in.
    pub may_have_waited: bool,
}

impl Batch {
    pub fn empty(kind: Kind, now: Nanos) -> Self {
        Self { kind, opened_at: now, ..Self::default() }
    }

    pub fn is_first_sample(&self) -> bool {
        matches!(self.kind, Kind::Sample { is_first: true, .. })
    }

    /// The card time that it has surely taken, where others can keep a context waiting for `longest_wait`.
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
    /// All that is left has stood behind a dependency for a while.
    pub is_parked: bool,
    /// Of the last batch that has ended: when it did, and the unbroken work up to there.
    reached: Range<Nanos>,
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

    /// The first batch, if a look that began at `now` has found its mark pending.
    pub fn note_pending(&mut self, now: Nanos) -> Option<&mut Batch> {
        let batch = self.marked.front_mut().filter(|batch| batch.is_asked)?;
        batch.is_asked = false;
        batch.span = self.reached.start.max(batch.opened_at)..now;
        self.is_parked = batch.kind == Kind::Dependency && now.saturating_sub(batch.span.start) > PATIENCE;
        Some(batch)
    }
}
