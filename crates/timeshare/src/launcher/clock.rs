//! Puts a context's marks on the host's clock. The driver gives only the time between two events.

use super::Event;
use core::ops::Range;
use gpuslice_abi::Nanos;

/// The card's clock is taken to run fast by one part in so many, more than a crystal drifts. So a
/// mark is never dated late, and each one that is reached at once sets the clock right.
const DRIFT: i64 = 10_000;

#[derive(Default)]
pub(super) struct Clock {
    /// The last event that was read, and its time.
    anchor: Option<(Event, Nanos)>,
}

impl Clock {
    pub fn anchor(&self) -> Option<Event> {
        self.anchor.map(|(event, _)| event)
    }

    /// The time at which `event` was reached, which must lie `within`. It becomes the anchor.
    pub fn date(&mut self, event: Event, since_anchor: Option<i64>, within: Range<Nanos>) -> Nanos {
        let measured = self
            .anchor
            .zip(since_anchor)
            .map(|((_, at), span)| at.saturating_add_signed(span - span / DRIFT));
        let time = measured.unwrap_or(0).max(within.start).min(within.end);
        self.anchor = Some((event, time));
        time
    }
}
