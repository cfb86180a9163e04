//! Every constant that trades one good for another, with its reason.

use gpuslice_abi::{MICROS, MILLIS, Nanos};

// The card

/// How long one busy neighbour keeps a context off the card: the driver's time slice and a switch.
pub const NEIGHBOURS_SLICE: Nanos = 2500 * MICROS;
/// Work that is queued this deep may be switched out before it ends.
pub const INTERRUPTIBLE: Nanos = 1500 * MICROS;

// Credit

/// An idle slice saves up this much of its income. More would let it pass its share in a second.
pub const SAVINGS: Nanos = 40 * MILLIS;
/// Card time that a high-priority slice may save whatever its share, as requests come in bursts.
pub const HIGH_SAVINGS: Nanos = 25 * MILLIS;
/// A slice that was kept from the card catches up on no more than this much income.
pub const ARREARS: Nanos = 2000 * MILLIS;
/// More debt than any turn leaves.
pub const OVERDRAFT: Nanos = 2 * LONGEST_TURN;
/// A kernel that ran for a day must not shut its slice out for a week.
pub const DEEPEST_DEBT: Nanos = 15_000 * MILLIS;

// Turns

/// The usual card time of a turn, and the longest that its gate stays open. Hand-overs cost about 1% of it.
pub const TURN: Nanos = 20 * MILLIS;
/// Small shares get shorter turns, so that theirs comes round this often. So do the windows without a daemon.
pub const SLOWEST_ROUND: Nanos = 400 * MILLIS;
/// Large shares get longer turns, so that a whole training step fits in one.
pub const FASTEST_ROUND: Nanos = 80 * MILLIS;
/// For a slice in arrears. A CPU limit lets its threads run once in this period.
pub const LONGEST_TURN: Nanos = 100 * MILLIS;
/// The next turn opens before the card runs dry, by a time within these bounds that follows how soon
/// threads wake. A late start idles the card for all the delay, while an early one only risks a switch.
pub const SHORTEST_LEAD: Nanos = 200 * MICROS;
pub const LONGEST_LEAD: Nanos = 3 * MILLIS;
/// A turn that has not been started after this long goes to the next slice.
pub const ABSENCE: Nanos = 4 * MILLIS;
/// A waiting thread renews its request this often. After a longer silence its process was stopped.
pub const RENEWAL: Nanos = 40 * MILLIS;
pub const STOPPED: Nanos = 50 * MILLIS;
/// Work that goes on for longer behind a closed gate is no longer waited for.
pub const DRAIN_LIMIT: Nanos = 500 * MILLIS;
/// A slice that wakes after this long is serving a request, and is not between two steps of a loop.
pub const REST: Nanos = 5 * MILLIS;
/// How often budgets are topped up while a card is in use.
pub const TICK: Nanos = 20 * MILLIS;
/// For how long a slice counts as active, and a tenant's cards as coupled.
pub const LATELY: Nanos = 1000 * MILLIS;
/// The percentage of its time that a card has shown to be left when it switches between busy contexts.
pub const SWITCHING_YIELD: u64 = 89;
/// For how long turns are tried against that, and for how long they are suspended if they do worse.
pub const TRIAL: Nanos = 500 * MILLIS;
pub const LONGEST_TRUCE: Nanos = 8000 * MILLIS;

// Queues

/// What a slice may queue without a turn. One that outruns it would fill the card.
pub const LIGHT_DEPTH: Nanos = 4 * MILLIS;
/// What it may queue in a turn. Beside a newcomer, this much drains within 100 ms.
pub const DEPTH: Nanos = 40 * MILLIS;
/// The same beside a high-priority slice, which waits for all that is queued.
pub const SHORT_DEPTH: Nanos = MILLIS;
/// Launches in flight on a stream. It bounds the harm when a kernel's data make it far slower.
pub const MOST_IN_FLIGHT: u32 = 512;
/// A slice that leaves the card idle for this long in a turn is light again.
pub const GAPS: Nanos = MILLIS;
/// A holder that has run dry keeps its turn this long, which outlasts a synchronisation.
pub const LINGER: Nanos = 150 * MICROS;

// The meter

/// A batch gets its mark once it is priced at this much, or is twice as old.
pub const BATCH: Nanos = MILLIS;
/// How often the marks are read while the answer matters.
pub const LOOK: Nanos = MILLIS;
/// One launch is timed in this much of a kernel's card time, so the events cost about 0.2% of it.
pub const SAMPLE_PERIOD: Nanos = 2 * MILLIS;
/// However short a kernel is, one launch in so many is timed. That adds under 1% to a launch.
pub const RAREST_SAMPLE: u64 = 128;
/// An estimate is the mean of about so many launches.
pub const MEMORY: u64 = 4096;
/// The price of a kernel that has not been timed, and how many such launches may be in flight.
pub const UNTIMED_PRICE: Nanos = MILLIS;
pub const MOST_UNTIMED: u32 = 3;
/// A launch that takes longer has loaded code, or lost its CPU.
pub const SLOW_CALL: Nanos = 50 * MICROS;
/// A mark on an empty stream that takes longer has waited for its context to be switched in.
pub const PROMPT: Nanos = 30 * MICROS;
/// From this length on, a kernel may have a mark to itself, which then costs the card a few percent.
pub const WORTH_A_MARK: Nanos = 25 * MICROS;

// Stalls

/// Work has stalled once it has run for half as long again as its price, and this much more.
pub const PATIENCE: Nanos = 2 * MILLIS;
/// The stalled kernel itself may be merely long, so its repeats pass only this often.
pub const TRICKLE: Nanos = 1000 * MILLIS;
pub const FIRST_TRICKLE: Nanos = 50 * MILLIS;
/// A kernel cannot be timed behind a stall or an obstacle. After so many launches, it passes once in `FIRST_TRICKLE`.
pub const UNTIMED_REPEATS: u32 = 4;
