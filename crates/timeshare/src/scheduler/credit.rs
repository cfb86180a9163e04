//! How far each slice is behind or ahead of its entitlement.

use super::policy::Entitlement;
use crate::tuning::*;
use crate::{Rate, WHOLE_CARD};
use gpuslice_abi::Nanos;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct TokenBucket {
    pub entitlement: Entitlement,
    /// Card time in nanoseconds; below zero it is debt.
    pub credit: i64,
    pub wants_card: bool,
    pub high_priority: bool,
}

impl TokenBucket {
    pub fn income(&self, elapsed: Nanos) -> i64 {
        scale(elapsed as i64, self.entitlement.rate, WHOLE_CARD)
    }

    pub fn savings(&self) -> i64 {
        self.income(SAVINGS).max(if self.high_priority { HIGH_SAVINGS as i64 } else { 0 })
    }

    /// The time it takes to earn `credit`, which compares slices of different shares.
    fn time_to_earn(&self, credit: i64) -> i64 {
        scale(credit, WHOLE_CARD, self.entitlement.rate)
    }

    pub fn turn_length(&self) -> Nanos {
        (self.income(SLOWEST_ROUND) as Nanos)
            .clamp(LIGHT_DEPTH, TURN)
            .max(self.income(FASTEST_ROUND) as Nanos)
    }

    /// Since when it has had the credit for a whole turn. This order spreads a large share's turns evenly.
    pub fn overdue(&self) -> i64 {
        self.time_to_earn(self.credit - self.turn_length() as i64)
    }

    fn takes_spare_time(&self) -> bool {
        self.entitlement.borrows && (self.wants_card || self.credit < self.savings() / 2)
    }
}

fn scale(value: i64, times: Rate, over: Rate) -> i64 {
    (i128::from(value) * i128::from(times) / i128::from(over)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

fn sum_of_rates(buckets: &[TokenBucket], among: impl Fn(&TokenBucket) -> bool) -> Rate {
    buckets.iter().filter(|bucket| among(bucket)).map(|bucket| bucket.entitlement.rate).sum()
}

/// Pays each slice for `elapsed` and takes what it `spent`, by what it wanted during that time.
pub(super) fn settle(buckets: &mut [TokenBucket], elapsed: Nanos, spent: impl Iterator<Item = i64>) {
    let mut spare = 0;
    for (bucket, spent) in buckets.iter_mut().zip(spent) {
        let income = bucket.income(elapsed);
        bucket.credit =
            bucket.credit.saturating_add(income).saturating_sub(spent).max(-(DEEPEST_DEBT as i64));
        if !bucket.wants_card {
            // Arrears fade rather than vanish: a short pause between two steps must not cost them.
            let excess = (bucket.credit - bucket.savings()).clamp(0, income + elapsed as i64);
            bucket.credit -= excess;
            spare += if bucket.entitlement.lends { excess } else { 0 };
        }
    }
    let takers = sum_of_rates(buckets, TokenBucket::takes_spare_time);
    for bucket in buckets.iter_mut().filter(|bucket| bucket.takes_spare_time()) {
        bucket.credit += scale(spare, bucket.entitlement.rate, takers);
    }
    forgive(buckets);
}

/// Hand-overs cost time, so on a full card everyone falls behind. Writing off the lag that all
/// have in common keeps the ratios. The wait for one long turn is no such lag.
fn forgive(buckets: &mut [TokenBucket]) {
    let beyond_savings = |bucket: &TokenBucket| {
        bucket.time_to_earn(bucket.credit - bucket.savings().max(bucket.income(LONGEST_TURN)))
    };
    let common =
        buckets.iter().filter(|bucket| bucket.wants_card).map(beyond_savings).min().unwrap_or(0).max(0);
    for bucket in buckets.iter_mut().filter(|bucket| bucket.wants_card) {
        let most = bucket.income(ARREARS).max(bucket.savings());
        bucket.credit = (bucket.credit - bucket.income(common as Nanos)).min(most);
    }
}

/// The least time until a slice that is in debt is out of it.
pub(super) fn next_solvency(buckets: &[TokenBucket]) -> Option<Nanos> {
    let spare =
        sum_of_rates(buckets, |bucket| bucket.entitlement.lends && !bucket.wants_card && bucket.credit >= 0);
    let takers = sum_of_rates(buckets, TokenBucket::takes_spare_time);
    let reached_in = |bucket: &TokenBucket| {
        let own = bucket.entitlement.rate;
        let rate = own + if bucket.takes_spare_time() { spare * own / takers } else { 0 };
        (bucket.credit < 0).then(|| scale(-bucket.credit, WHOLE_CARD, rate) as Nanos)
    };
    buckets.iter().filter_map(reached_in).min()
}
