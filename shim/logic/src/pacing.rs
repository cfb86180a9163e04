//! How much work may be queued. A closed gate only helps if the queue behind it is short.

use gpuslice_abi::{MICROS, MILLIS, Nanos};

/// Launches are marked in batches of about this length, and two are in flight on a stream.
pub const BATCH: Nanos = 500 * MICROS;
/// Bounds the harm when short kernels are followed by long ones.
const LARGEST_BATCH: u64 = 64;
/// From this length on, a launch waits until the one before it is nearly done.
const LONG_LAUNCH: Nanos = 2 * MILLIS;

const PATIENCE: Nanos = 500 * MILLIS;
const LONGEST_BELIEVABLE_BATCH: Nanos = 15_000 * MILLIS;

pub fn batch_size(per_launch: Nanos) -> u64 {
    (BATCH / per_launch.max(1)).clamp(1, LARGEST_BATCH)
}

/// Follows a rise at once, since that is the costly error.
pub fn next_estimate(per_launch: Nanos, sample: Nanos) -> Nanos {
    if sample / 2 > per_launch { sample } else { per_launch.midpoint(sample) }
}

/// Whether a batch may follow the one in flight, which is expected to take `remaining` more.
pub fn may_follow(per_launch: Nanos, remaining: Nanos) -> bool {
    per_launch < LONG_LAUNCH || remaining <= BATCH
}

/// How many launches may pass in all while the work in flight makes no progress. A running kernel
/// may be waiting for one that has not been launched; if it is merely long, few get through.
pub fn passes_for_stall(stalled_for: Nanos, longest_batch: Nanos) -> u64 {
    let patience = PATIENCE + 2 * longest_batch.min(LONGEST_BELIEVABLE_BATCH);
    stalled_for.checked_sub(patience).map_or(0, |overdue| 1 << (overdue / PATIENCE).min(63))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_last_about_half_a_millisecond() {
        assert_eq!([0, 5 * MICROS, 200 * MICROS, 20 * MILLIS].map(batch_size), [64, 64, 2, 1]);
    }

    #[test]
    fn the_estimate_rises_at_once_and_falls_by_halves() {
        assert_eq!(next_estimate(5 * MICROS, 20 * MILLIS), 20 * MILLIS);
        assert_eq!(next_estimate(20 * MILLIS, 0), 10 * MILLIS);
    }

    #[test]
    fn a_long_kernel_is_followed_only_near_its_end() {
        assert!(may_follow(200 * MICROS, 10 * MILLIS));
        assert!(!may_follow(20 * MILLIS, 10 * MILLIS));
        assert!(may_follow(20 * MILLIS, 0));
    }

    #[test]
    fn a_stall_lets_ever_more_through_but_a_known_long_kernel_none() {
        let passes = [499, 500, 1000, 2000, 1_000_000].map(|ms| passes_for_stall(ms * MILLIS, 0));
        assert_eq!(passes, [0, 1, 2, 8, 1 << 63]);
        assert_eq!(passes_for_stall(3000 * MILLIS, 2000 * MILLIS), 0);
        assert!(passes_for_stall(60_000 * MILLIS, u64::MAX) > 0);
    }
}
