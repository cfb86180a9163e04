//! The constants that trade one good for another, each with its reason.

use gpuslice_abi::{MICROS, MILLIS, Nanos, PERCENT, Rate};

// The card

/// The time slice that CUDA asks the kernel driver to give a context.
pub const TIME_SLICE: Nanos = 2048 * MICROS;
/// Work that is queued this deep may be switched out before it ends.
pub const INTERRUPTIBLE: Nanos = MILLIS;
/// The part of its time that a card loses by switching between busy contexts, as measured on an H200.
pub const SWITCHING_LOSS: Rate = 11 * PERCENT;
/// The time that a card loses by one switch to a light slice and back.
pub const VISIT_COST: Nanos = 280 * MICROS;

// Credit

/// An idle slice keeps this much of its income as credit. More would take too much from a busy neighbour.
pub const RESERVE: Nanos = 40 * MILLIS;
/// Card time that a high-priority slice keeps whatever its share, as requests come in bursts.
pub const HIGH_RESERVE: Nanos = 25 * MILLIS;
/// For how long savings let a slice have the whole card.
pub const LONGEST_BURST: Nanos = 1000 * MILLIS;
/// A slice that was kept from the card catches up on no more than this much income.
pub const LONGEST_CATCH_UP: Nanos = 2000 * MILLIS;
/// A slice's first debt above this is cut down to it, so that one long wait or one stuck kernel does not shut the
/// slice out for hours. Later debts are not cut, or a program of very long kernels would pass its share.
pub const FIRST_DEBT_LIMIT: Nanos = 15_000 * MILLIS;
/// The scheduler predicts each slice's credit for the moment when the card is next free, but at most this far ahead.
pub const LONGEST_FORECAST: Nanos = 15_000 * MILLIS;
/// The most that a slice owes at a launch. The rest of a larger charge falls due while the kernel runs.
pub const MOST_DUE_AT_ONCE: Nanos = 15_000 * MILLIS;
/// A day. Tenants write their own charges, so no charge or debt counts for more, and sums cannot overflow.
pub const LARGEST_CHARGE: Nanos = 86_400_000 * MILLIS;

// Turns

/// The usual card time of a turn, and the longest that its gate stays open. Hand-overs cost about 1% of it.
pub const TURN: Nanos = 20 * MILLIS;
/// Small shares get shorter turns, so that theirs comes round this often. So do the windows without a daemon.
pub const SLOWEST_ROUND: Nanos = 400 * MILLIS;
/// Large shares get longer turns, so that a whole training step fits in one.
pub const FASTEST_ROUND: Nanos = 80 * MILLIS;
/// The longest turn, which a slice gets to catch up. A CPU limit lets a slice's threads run once in this period.
pub const LONGEST_TURN: Nanos = 100 * MILLIS;
/// The next turn opens so long before the card runs dry. A late start idles the card, and an early one risks a switch.
pub const LEAD: Nanos = 400 * MICROS;
/// A turn that has not been started after this long goes to the next slice.
pub const ABSENCE: Nanos = 2 * MILLIS;
/// A waiting thread renews its request this often.
pub const RENEWAL: Nanos = 40 * MILLIS;
/// Work that goes on for longer behind a closed gate is no longer waited for.
pub const DRAIN_LIMIT: Nanos = 500 * MILLIS;
/// A slice that wakes after this long is serving a request, and is not between two steps of a loop.
pub const REST: Nanos = 5 * MILLIS;
/// How often budgets are topped up while a card is in use.
pub const TICK: Nanos = 20 * MILLIS;
/// For how long a slice counts as active, and a tenant's cards as coupled.
pub const ACTIVITY_WINDOW: Nanos = 1000 * MILLIS;

// Queues

/// The work that a slice may queue without a turn. A slice that queues more would fill the card.
pub const LIGHT_DEPTH: Nanos = 4 * MILLIS;
/// The work that a slice may queue in a turn. Beside a newcomer, this much drains within 100 ms.
pub const DEPTH: Nanos = 40 * MILLIS;
/// The work that a slice may queue beside a high-priority one, which waits for all that is queued.
pub const SHORT_DEPTH: Nanos = MILLIS;
/// The most launches in flight on a stream. This bounds the harm when a kernel's data make it far slower.
pub const MOST_IN_FLIGHT: u32 = 512;
/// A slice that leaves the card idle for this long in a turn is light again.
pub const IDLE_UNTIL_LIGHT: Nanos = MILLIS;
/// A holder that has run dry keeps its turn this long, which outlasts a synchronisation.
pub const LINGER: Nanos = 150 * MICROS;

// The meter

/// A batch gets its mark once it is priced at this much, or is twice as old.
pub const BATCH: Nanos = MILLIS;
/// How often the marks are read while the answer matters.
pub const POLL_PERIOD: Nanos = MILLIS;
/// One launch is timed in this much of a kernel's card time, so the events cost about 0.2% of it.
pub const SAMPLE_PERIOD: Nanos = 2 * MILLIS;
/// However short a kernel is, one launch in so many is timed. That adds under 1% to a launch.
pub const RAREST_SAMPLE: u64 = 128;
/// An estimate is the mean of about so many launches.
pub const AVERAGED_LAUNCHES: u64 = 4096;
/// The most launches in flight whose kernels have not been timed yet.
pub const MOST_UNPRICED: u32 = 3;
/// How often the estimated charges are corrected by the times that the marks have measured.
pub const REVIEW_PERIOD: Nanos = 100 * MILLIS;
/// Beside others, marks may show so much more than the prices, since the cost of switches is only estimated.
pub const TOLERANCE: Rate = 20 * PERCENT;
/// A launch that takes longer has loaded code, or lost its CPU.
pub const SLOW_CALL: Nanos = 50 * MICROS;
/// A sample counts as exact if its marks are dated this closely.
pub const EXACT_DATING: Nanos = 15 * MICROS;

// Stalls

/// Work has stalled once it has run for half as long again as its price, and this much more.
pub const STALL_MARGIN: Nanos = 2 * MILLIS;
/// The stalled kernel itself may be merely long, so its first repeat passes only after this, and others once a second.
pub const FIRST_TRICKLE: Nanos = 50 * MILLIS;
