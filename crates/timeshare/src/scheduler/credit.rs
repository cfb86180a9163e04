//! How far each slice is behind or ahead of its entitlement.

use super::policy::{Entitlement, Spare};
use crate::tuning::*;
use gpuslice_abi::{Nanos, Rate, WHOLE_CARD};

/// Amounts are card time in nanoseconds.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct TokenBucket {
    pub entitlement: Entitlement,
    /// Credit below zero is debt.
    pub credit: i64,
    pub wants_card: bool,
    pub high_priority: bool,
    /// The tenant is busy on another card and may come back to this one, so the slice keeps its credit.
    pub is_awaited: bool,
    /// Its tenant's cards have run into debt by waiting for each other.
    pub has_joint_debt: bool,
    /// Income that the slice left unused. Savings buy only time that no slice with credit wants.
    savings: i64,
    /// For how long the slice has wanted the card or been in debt since it last saved.
    burst: Nanos,
    has_been_settled: bool,
    write_off: WriteOff,
}

/// The state of a slice's one write-off of debt above `FIRST_DEBT_LIMIT`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum WriteOff {
    #[default]
    Unused,
    /// The kernel that caused the debt may still be running, and adding to it.
    UnderWay,
    Used,
}

fn scale(value: i64, times: Rate, over: Rate) -> i64 {
    (i128::from(value) * i128::from(times) / i128::from(over)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

impl TokenBucket {
    pub fn income(&self, elapsed: Nanos) -> i64 {
        scale(elapsed as i64, self.entitlement.rate, WHOLE_CARD)
    }

    /// Returns the credit that the slice keeps while it is idle.
    pub fn reserve(&self) -> i64 {
        self.income(RESERVE).max(if self.high_priority { HIGH_RESERVE as i64 } else { 0 })
    }

    /// The time it takes to earn `credit`, which compares slices of different shares.
    fn time_to_earn(&self, credit: i64) -> i64 {
        scale(credit, WHOLE_CARD, self.entitlement.rate)
    }

    pub fn turn_length(&self) -> Nanos {
        let usual = (self.income(SLOWEST_ROUND) as Nanos).clamp(LIGHT_DEPTH, TURN);
        usual.max(self.income(FASTEST_ROUND) as Nanos)
    }

    /// Returns for how long the slice has had the credit for a whole turn. Giving turns in this order spreads a large
    /// share's turns evenly.
    pub fn overdue(&self) -> i64 {
        self.time_to_earn(self.credit - self.turn_length() as i64)
    }

    /// Returns what the slice will still owe after `wait`.
    pub fn debt_after(&self, wait: Nanos) -> i64 {
        (-self.credit - self.income(wait)).max(0)
    }

    pub fn solvent_in(&self) -> Option<Nanos> {
        (self.credit < 0).then(|| self.time_to_earn(-self.credit) as Nanos)
    }

    /// Returns how much of the card's spare time the slice may take before it has to ask again.
    pub fn spare_allowance(&self) -> i64 {
        if self.entitlement.spare == Spare::Borrowed { TICK as i64 } else { self.savings.min(TICK as i64) }
    }

    pub fn set_entitlement(&mut self, entitlement: Entitlement) {
        let has_shrunk = entitlement.rate < self.entitlement.rate;
        self.entitlement = entitlement;
        // Credit that was earned at a larger share would let the slice pass its new one.
        if has_shrunk {
            self.credit = self.credit.min(self.reserve());
        }
        if has_shrunk || entitlement.spare != Spare::Saved {
            self.savings = 0;
        }
    }

    /// Pays the slice its income for `elapsed`, and takes what it `spent`.
    pub fn settle(&mut self, elapsed: Nanos, spent: i64) {
        // A new slice earns nothing for the time before it arrived, which is long on an idle card.
        let elapsed = if self.has_been_settled { elapsed } else { 0 };
        self.has_been_settled = true;
        let income = self.income(elapsed);
        self.credit = self.credit.saturating_add(income).saturating_sub(spent);
        self.limit_debt();
        // Credit above the reserve is taken away gradually, so that a short pause between two steps does not lose it.
        let unused = (self.credit - self.reserve()).clamp(0, income + elapsed as i64);
        if !self.wants_card && !self.is_awaited && unused > 0 {
            self.credit -= unused;
            self.save(unused);
        } else if self.wants_card || self.credit < 0 {
            self.burst += elapsed.min(TICK * 2);
        }
        if self.burst > LONGEST_BURST {
            self.savings = 0;
        }
    }

    fn limit_debt(&mut self) {
        let first_limit = FIRST_DEBT_LIMIT as i64;
        if self.has_joint_debt {
            // The wait for a peer that is held back is the gate's doing.
            self.credit = self.credit.max(-first_limit);
        } else if self.write_off == WriteOff::Used {
            self.credit = self.credit.max(-(LARGEST_CHARGE as i64));
        } else if self.credit < -first_limit {
            self.credit = -first_limit;
            self.write_off = WriteOff::UnderWay;
        } else if self.write_off == WriteOff::UnderWay && self.credit > -first_limit / 2 {
            // Half of the debt is paid, so the slice has got over it.
            self.write_off = WriteOff::Used;
        }
    }

    fn save(&mut self, unused: i64) {
        if self.entitlement.spare == Spare::Saved {
            self.savings = (self.savings + unused).min(LONGEST_BURST as i64 - self.income(LONGEST_BURST));
            self.burst = 0;
        }
    }
}

/// Gives out time that no slice with credit wants: debts that would outlast `wait` are paid from
/// savings. Each slice that borrows gets the same span of its income, until the first of them can launch.
pub(super) fn share_spare_time(buckets: &mut [TokenBucket], wait: Nanos) {
    for bucket in buckets.iter_mut() {
        let drawn = bucket.debt_after(wait).min(bucket.savings);
        bucket.savings -= drawn;
        bucket.credit += drawn;
    }
    let borrows = |bucket: &TokenBucket| bucket.entitlement.spare == Spare::Borrowed;
    let behind = |bucket: &TokenBucket| bucket.time_to_earn(bucket.debt_after(wait) + 1) as Nanos;
    let borrowers = || buckets.iter().filter(|bucket| borrows(bucket));
    let first_waiting = borrowers().filter(|bucket| bucket.wants_card).map(behind).min();
    let loan = first_waiting.or(borrowers().map(behind).max()).unwrap_or(0);
    for bucket in buckets.iter_mut().filter(|bucket| borrows(bucket)) {
        let topped_up = (bucket.credit + bucket.income(loan)).min(bucket.reserve());
        // A slice that has more than its reserve keeps that.
        bucket.credit = bucket.credit.max(topped_up);
    }
}

/// Hand-overs cost time, so on a full card everyone falls behind. Writing off the lag that all
/// have in common keeps the ratios. The wait for one long turn is no such lag.
pub(super) fn forgive(buckets: &mut [TokenBucket]) {
    let lag = |bucket: &TokenBucket| {
        bucket.time_to_earn(bucket.credit - bucket.reserve().max(bucket.income(LONGEST_TURN)))
    };
    let common = buckets.iter().filter(|bucket| bucket.wants_card).map(lag).min().unwrap_or(0).max(0);
    for bucket in buckets.iter_mut().filter(|bucket| bucket.wants_card) {
        let most = bucket.income(LONGEST_CATCH_UP).max(bucket.reserve());
        bucket.credit = (bucket.credit - bucket.income(common as Nanos)).min(most);
    }
}
