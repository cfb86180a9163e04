//! The scheduler may see a pod end a moment before we do, so a refusal waits briefly for such news. No I/O.

use std::time::{Duration, Instant};

const WAIT: Duration = Duration::from_millis(25);
/// The scheduler asks about one pod at a time. A wait for each pod of a backlog would hold up all other pods.
const BETWEEN_WAITS: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct WatchLag {
    last_wait: Option<Instant>,
}

impl WatchLag {
    /// How long this refusal may wait, if at all.
    pub fn allow_wait(&mut self, now: Instant) -> Option<Duration> {
        if self.last_wait.is_some_and(|last| now < last + BETWEEN_WAITS) {
            return None;
        }
        self.last_wait = Some(now);
        Some(WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_spends_a_tenth_of_the_time_on_waits() {
        let mut lag = WatchLag::default();
        let start = Instant::now();
        let waits = (0..1000).filter_map(|millis| lag.allow_wait(start + Duration::from_millis(millis)));
        assert_eq!(waits.sum::<Duration>(), Duration::from_millis(100));
    }
}
