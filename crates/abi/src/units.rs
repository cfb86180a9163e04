//! Times, and parts of a card's time.

/// A time on `CLOCK_MONOTONIC`, or a duration.
pub type Nanos = u64;
pub const MICROS: Nanos = 1_000;
pub const MILLIS: Nanos = 1_000_000;

/// A part of a card's time, in millionths.
pub type Rate = u64;
pub const WHOLE_CARD: Rate = 1_000_000;
pub const PERCENT: Rate = WHOLE_CARD / 100;

pub fn part_of(time: Nanos, rate: Rate) -> Nanos {
    time.saturating_mul(rate) / WHOLE_CARD
}
