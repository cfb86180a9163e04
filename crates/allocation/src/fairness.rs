//! The order in which users' waiting jobs go. Times are in seconds, from any fixed instant.

use crate::card::{Amount, SLICES_PER_CARD};
use crate::quantity::Bytes;
use std::collections::BTreeMap;

/// The half-life of past use, in seconds.
const HALF_LIFE: f64 = 4.0 * 3600.0;
/// A user's present slices count as if they had been held for this much longer. Otherwise one user
/// would get all the room that comes free at one moment.
const LOOK_AHEAD: f64 = 5.0;
/// A user whose oldest waiting job has been the same for this long goes first, whatever they have used.
const LONGEST_NEGLECT: f64 = 1800.0;

/// The part of a card that a slice keeps from others: the largest of its memory, its time and its slot.
pub fn weight(slice: Amount, bookable: Bytes) -> f64 {
    let memory = slice.memory.0 as f64 / bookable.0.max(1) as f64;
    memory.max(f64::from(slice.core) / 100.0).max(f64::from(slice.slices) / f64::from(SLICES_PER_CARD))
}

#[derive(Debug, Clone, Copy, Default)]
struct Account {
    /// The user's use in card-seconds, as of the time `at`.
    used: f64,
    at: f64,
    last_start: f64,
}

impl Account {
    fn used_at(&self, now: f64) -> f64 {
        self.used * 0.5f64.powf((now - self.at).max(0.0) / HALF_LIFE)
    }
}

#[derive(Debug, Default)]
pub struct FairShare {
    /// The key is the user's uid.
    accounts: BTreeMap<u32, Account>,
}

impl FairShare {
    /// Charges come in the order of their times.
    pub fn charge(&mut self, uid: u32, card_seconds: f64, now: f64) {
        let account = self.accounts.entry(uid).or_default();
        account.used = account.used_at(now) + card_seconds;
        account.at = now;
    }

    /// Notes that the user's oldest waiting job has started.
    pub fn note_start(&mut self, uid: u32, now: f64) {
        self.accounts.entry(uid).or_default().last_start = now;
    }

    /// The user of the lower rank goes first. `holding` is the weight of the user's slices, and `waiting_since` is
    /// when their oldest waiting job came. The use of a user with an `entitlement` of 2 counts half.
    pub fn rank(&self, uid: u32, entitlement: f64, holding: f64, waiting_since: f64, now: f64) -> f64 {
        let account = self.accounts.get(&uid).copied().unwrap_or_default();
        let neglected_for = now - waiting_since.max(account.last_start);
        if neglected_for > LONGEST_NEGLECT {
            return -neglected_for;
        }
        (account.used_at(now) + holding * LOOK_AHEAD) / entitlement
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_use_counts_most_and_nobody_waits_for_ever() {
        let mut shares = FairShare::default();
        shares.charge(1, 3000.0, 0.0);
        shares.charge(2, 1000.0, 2.0 * HALF_LIFE);
        let now = 2.0 * HALF_LIFE;
        assert_eq!([1, 2].map(|uid| shares.rank(uid, 1.0, 0.0, now, now)), [750.0, 1000.0]);
        assert_eq!(shares.rank(2, 4.0, 0.0, now, now), 250.0);
        assert!(
            shares.rank(2, 1.0, 5.0, now - LONGEST_NEGLECT - 1.0, now) < shares.rank(3, 1.0, 0.0, now, now)
        );
    }
}
