//! The time for which this process's queued work is off the card, because a neighbour has it.
//!
//! Marks span that time too. A *probe*, a mark on an empty side stream, is reached at once only if the
//! context is on the card. Each probe stands for the time until the next, which is right on average.
//!
//! A probe can share a hardware queue with the program's work, and then waits for that instead. So
//! none is believed until one has been reached ahead of work that was queued before it, nor is one
//! that takes longer than neighbours can explain.

use crate::tuning::{LATELY, LOOK, PROMPT};
use core::ops::Range;
use gpuslice_abi::Nanos;

/// A probe says nothing about later times.
pub(super) const REACH: Nanos = 5 * LOOK;

#[derive(Clone, Copy)]
struct Probe {
    sent_at: Nanos,
    /// The work has not been on the card yet. The start of that wait is known, so its end counts exactly too.
    is_first: bool,
    reached_at: Option<Nanos>,
}

#[derive(Default)]
pub(super) struct Residency {
    last: Option<Probe>,
    overtook_at: Option<Nanos>,
    /// Time that was charged because the probes were not yet believed.
    doubted: Nanos,
}

impl Residency {
    pub fn is_probing(&self, now: Nanos) -> bool {
        self.last.is_some_and(|last| now.saturating_sub(last.sent_at) < REACH)
    }

    pub fn is_due(&self, now: Nanos) -> bool {
        self.last.is_none_or(|last| now.saturating_sub(last.sent_at) >= LOOK * 3 / 4)
    }

    pub fn note_sent(&mut self, sent_at: Nanos) {
        let is_first = !self.is_probing(sent_at)
            || self.last.is_some_and(|last| last.is_first && last.reached_at.is_none());
        self.last = Some(Probe { sent_at, is_first, reached_at: None });
    }

    pub fn note_reached(&mut self, sent_at: Nanos, reached_at: Nanos) {
        self.last
            .iter_mut()
            .filter(|last| last.sent_at == sent_at)
            .for_each(|last| last.reached_at = Some(reached_at));
    }

    pub fn stop(&mut self) {
        self.last = None;
    }

    /// Returns the time that is now to be refunded.
    pub fn note_overtaking(&mut self, now: Nanos) -> Nanos {
        self.overtook_at = Some(now);
        core::mem::take(&mut self.doubted)
    }

    /// How much of the `solid` time since the last look was spent off the card. `overdue` is for how
    /// long the oldest probe has been pending, and `grace` how long neighbours can keep one.
    pub fn away(&mut self, since: Range<Nanos>, solid: Nanos, overdue: Nanos, grace: Nanos) -> Nanos {
        let away =
            self.last.filter(|_| overdue < 2 * grace).map_or(0, |Probe { sent_at, is_first, reached_at }| {
                let until = match reached_at {
                    _ if reached_at.unwrap_or(since.end) < sent_at + PROMPT => 0,
                    Some(reached_at) if is_first => reached_at,
                    _ => since.end,
                };
                until.min(sent_at + REACH).saturating_sub(since.start).min(solid)
            });
        let is_believed = self.overtook_at.is_some_and(|at| since.end.saturating_sub(at) < LATELY);
        let believed = if is_believed { away } else { 0 };
        self.doubted = (self.doubted + away - believed).min(2 * grace);
        believed
    }
}
