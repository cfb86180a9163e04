//! A context's events, and their place on the host's clock. The driver gives only the time between two.

use super::handles::Event;
use alloc::vec::Vec;
use core::ops::Range;
use gpuslice_abi::Nanos;

/// The card's clock is taken to run fast by one part in so many, more than a crystal drifts. So a
/// mark is never dated late, and each one that is reached at once sets the clock right.
const DRIFT: i64 = 10_000;

#[derive(Default)]
pub(super) struct Events {
    /// The last timed event that was read, and its time.
    anchor: Option<(Event, Nanos)>,
    spare_timed: Vec<Event>,
    spare_untimed: Vec<Event>,
    /// The context may be ending, so its events are left alone.
    pub is_suspended: bool,
}

impl Events {
    pub fn anchor(&self) -> Option<Event> {
        self.anchor.map(|(event, _)| event)
    }

    pub fn take_spare(&mut self, is_timed: bool) -> Option<Event> {
        if is_timed { self.spare_timed.pop() } else { self.spare_untimed.pop() }
    }

    /// Takes back an event that the host saw reached `within` a span, and narrows the span if it is timed.
    pub fn date(&mut self, event: Event, since_anchor: Option<i64>, within: Range<Nanos>) -> Range<Nanos> {
        if !event.is_timed {
            self.spare_untimed.push(event);
            return within.start.min(within.end)..within.end;
        }
        let measured = match (self.anchor, since_anchor) {
            (Some((_, at)), Some(span)) => at.saturating_add_signed(span - span / DRIFT),
            _ => 0,
        };
        let time = measured.max(within.start).min(within.end);
        if let Some(previous) = self.anchor() {
            self.spare_timed.push(previous);
        }
        self.anchor = Some((event, time));
        time..time
    }
}
