//! Spreads the charge for a very long kernel over the time in which it runs.
//!
//! A launch is charged ahead, and only its own process can give a refund. Without instalments, a process that is
//! killed would leave its slice owing for work that never ran.

use crate::tuning::{LARGEST_CHARGE, MOST_DUE_AT_ONCE};
use gpuslice_abi::Nanos;

#[derive(Default)]
pub(super) struct Instalments {
    /// Card time that is charged, but not yet due.
    deferred: i64,
}

impl Instalments {
    /// Returns the card time that has fallen due in the `elapsed` time. A negative `charged` is a refund.
    pub fn due(&mut self, charged: i64, is_busy: bool, elapsed: Nanos) -> i64 {
        let most = MOST_DUE_AT_ONCE as i64;
        if !is_busy && charged == 0 {
            self.deferred = 0;
            return 0;
        }
        let owed = self.deferred.saturating_add(charged).min(LARGEST_CHARGE as i64);
        if owed <= 0 {
            self.deferred = 0;
            return owed.max(-most);
        }
        let at_once = charged.clamp(0, most);
        let due = owed.min(at_once + elapsed.min(MOST_DUE_AT_ONCE) as i64);
        self.deferred = owed - due;
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// Returns the seconds that fall due over looks a second apart. Each look has the charge and whether the slice is busy.
    fn total(looks: &[(i64, bool)]) -> i64 {
        let mut instalments = Instalments::default();
        let due =
            |&(seconds, is_busy): &(i64, bool)| instalments.due(seconds * SECOND, is_busy, SECOND as Nanos);
        looks.iter().map(due).sum::<i64>() / SECOND
    }

    #[test]
    fn a_long_kernel_is_due_only_as_far_as_it_runs() {
        let launch = [(600, true)];
        let running = [(0, true); 700];
        assert_eq!(total(&[&launch[..], &running].concat()), 600);
        let killed = [(0, false)];
        assert_eq!(total(&[&launch[..], &killed, &running].concat()), 16);
        let ended_after_two_seconds = [(-598, false)];
        assert_eq!(total(&[&launch[..], &ended_after_two_seconds, &running].concat()), 2);
    }

    #[test]
    fn usual_charges_and_refunds_are_due_at_once() {
        for seconds in [-15, -1, 0, 1, 15] {
            assert_eq!(total(&[(seconds, true)]), seconds);
            assert_eq!(total(&[(seconds, false)]), seconds);
        }
    }
}
