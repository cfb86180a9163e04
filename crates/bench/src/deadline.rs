//! A time at which every wait of this process for a child ends, whatever its own limit.

use std::sync::Mutex;
use std::time::{Duration, Instant};

static DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

pub fn set(deadline: Instant) {
    *DEADLINE.lock().expect("no holder panics") = Some(deadline);
}

pub fn time_left() -> Duration {
    let deadline = *DEADLINE.lock().expect("no holder panics");
    deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
}

pub fn has_passed() -> bool {
    time_left().is_zero()
}

pub fn is_set() -> bool {
    time_left() != Duration::MAX
}

/// Returns true once `limit` has passed since `began`, or the whole run's deadline has.
pub fn is_over(began: Instant, limit: Duration) -> bool {
    began.elapsed() > limit || has_passed()
}
