//! Who may use a card now, given the time and what was observed. No I/O and no clock.
//!
//! Each slice earns credit at its rate and pays for its busy time. One slice holds the card at a
//! time, and the next turn starts only when the holder's work has drained: a card that switches
//! between contexts by itself loses a tenth of its time and favours long kernels.

mod credit;
mod policy;
mod seat;
mod turns;

pub use policy::{Policy, Rules, Terms, UnknownPolicy};
pub use seat::{Lead, Observed};
pub use turns::{Arbiter, Decision, MOST_SEATS};

/// A time on a monotonic clock, or a duration.
pub type Nanos = u64;
const MILLIS: Nanos = 1_000_000;
const LONGEST_TURN: Nanos = 20 * MILLIS;
/// More debt than any ordinary overshoot.
const OVERDRAFT: i64 = 5 * LONGEST_TURN as i64;

/// A part of a card's time, in millionths.
pub type Rate = u64;
pub const WHOLE_CARD: Rate = 1_000_000;
