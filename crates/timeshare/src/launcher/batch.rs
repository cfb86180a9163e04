//! Launches that share a mark, and the stream that holds them.

use super::{Event, Shape};
use crate::tuning::BATCH;
use alloc::{collections::VecDeque, vec::Vec};
use gpuslice_abi::Nanos;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    #[default]
    Work,
    /// One launch between two marks.
    Sample { shape: Shape, is_untimed: bool },
    /// No launch: its mark is where a sample begins.
    Start,
    /// No launch: its mark shows when the stream has passed an obstacle.
    Obstacle,
    /// No launch, right behind another mark: it shows what a pair of marks costs.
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
    pub has_failed: bool,
    pub opened_at: Nanos,
    pub event: Event,
    pub recorded_at: Nanos,
    /// Its time is known well enough from the marks, because residency is measured while it runs.
    pub is_clocked: bool,
    /// From here to its mark, the stream is known to have had work. It moves on as that time is counted.
    pub solid_from: Nanos,
    /// The time before that, in which the stream may have run dry.
    pub loose: Option<Nanos>,
    /// The solid time counted so far, and the part of it for which the context was on the card.
    pub solid: Nanos,
    pub resident: Nanos,
    /// Part of it ran while this process did not, so its residency is a guess.
    pub was_unwatched: bool,
    /// What it has been charged beyond its price.
    pub surcharge: Nanos,
    /// The look in progress, or an earlier one, has asked about its mark.
    pub was_listed: bool,
    /// When its mark was last seen not to be reached.
    pub pending_at: Nanos,
}

impl Batch {
    pub fn is_sample(&self) -> bool {
        matches!(self.kind, Kind::Sample { .. })
    }

    pub fn is_untimed(&self) -> bool {
        matches!(self.kind, Kind::Sample { is_untimed: true, .. })
    }

    #[inline]
    pub fn is_full(&self, now: Nanos) -> bool {
        self.price >= BATCH || now.saturating_sub(self.opened_at) >= 2 * BATCH
    }

    /// The least card time that it has taken, where neighbours may have kept it waiting for `grace`.
    pub fn least(&self, grace: Nanos) -> Nanos {
        match () {
            _ if !self.is_clocked => self.resident.min(self.solid.saturating_sub(grace)),
            // Beside one neighbour, a card gives a little under half.
            _ if self.was_unwatched => self.resident * 2 / 5,
            _ => self.resident,
        }
    }

    pub fn most(&self) -> Nanos {
        let solid = if self.is_clocked && !self.was_unwatched { self.resident } else { self.solid };
        solid.saturating_add(self.loose.unwrap_or(0))
    }

    pub fn remaining(&self) -> Nanos {
        self.price.saturating_sub(self.most())
    }
}

/// A stream with work or an obstacle on it.
#[derive(Default)]
pub(super) struct Lane {
    /// The launches since the last mark.
    pub open: Batch,
    pub marked: VecDeque<Batch>,
    pub marked_launches: u32,
    /// When the card reached the last mark that has been read.
    pub reached_at: Nanos,
    /// An obstacle lies ahead of the next launch.
    pub is_obstructed: bool,
    /// All that is left has stood behind an obstacle for a while.
    pub is_parked: bool,
}

impl Lane {
    pub fn is_empty(&self) -> bool {
        self.open.launches == 0 && self.marked.is_empty() && !self.is_obstructed
    }

    pub fn running(&self) -> impl Iterator<Item = &Batch> {
        self.marked.iter().filter(|_| !self.is_parked)
    }
}
