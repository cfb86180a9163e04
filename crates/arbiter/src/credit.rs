//! How far each slice is behind or ahead of its entitlement.

use crate::policy::Entitlement;
use crate::{MILLIS, Nanos, Rate, WHOLE_CARD};

/// An idle slice saves up this much of its income. More would let it pass its share in a second.
const SAVINGS: Nanos = 40 * MILLIS;
/// A slice that was kept from the card catches up on no more than this much income.
const ARREARS: Nanos = 2000 * MILLIS;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Purse {
    pub entitlement: Entitlement,
    /// Card time in nanoseconds; below zero it is debt.
    pub credit: i64,
    pub wants_card: bool,
}

impl Purse {
    pub fn income(&self, elapsed: Nanos) -> i64 {
        scale(elapsed as i64, self.entitlement.rate, WHOLE_CARD)
    }

    /// The time it took to earn the credit, which compares slices of different shares.
    pub fn lag(&self) -> i64 {
        scale(self.credit, WHOLE_CARD, self.entitlement.rate)
    }

    fn takes_spare_time(&self) -> bool {
        self.entitlement.pooled && (self.wants_card || self.credit < 0)
    }
}

fn scale(value: i64, times: Rate, over: Rate) -> i64 {
    (i128::from(value) * i128::from(times) / i128::from(over)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// Pays each slice for `elapsed` and takes what it `spent`, by what it wanted during that time.
pub(crate) fn settle(purses: &mut [Purse], elapsed: Nanos, spent: impl Iterator<Item = Nanos>) {
    let mut spare = 0;
    for (purse, spent) in purses.iter_mut().zip(spent) {
        let income = purse.income(elapsed);
        purse.credit = purse.credit.saturating_add(income).saturating_sub_unsigned(spent);
        if !purse.wants_card {
            // Arrears fade rather than vanish: a short pause between two steps must not cost them.
            let excess = purse.credit.saturating_sub(purse.income(SAVINGS)).clamp(0, income + elapsed as i64);
            purse.credit -= excess;
            spare += if purse.entitlement.pooled { excess } else { 0 };
        }
    }
    let takers = purses.iter().filter(|purse| purse.takes_spare_time()).count() as i64;
    for purse in purses.iter_mut().filter(|purse| purse.takes_spare_time()) {
        purse.credit += spare / takers;
    }
    forgive(purses);
}

/// Hand-overs cost time, so on a full card everyone falls behind. Writing off the lag that all
/// have in common keeps the ratios.
fn forgive(purses: &mut [Purse]) {
    let least_lag = purses.iter().filter(|purse| purse.wants_card).map(Purse::lag).min().unwrap_or(0);
    let common = least_lag.saturating_sub_unsigned(SAVINGS).max(0) as Nanos;
    for purse in purses.iter_mut().filter(|purse| purse.wants_card) {
        purse.credit = (purse.credit - purse.income(common)).min(purse.income(ARREARS));
    }
}

/// The least time until a slice in debt is out of it.
pub(crate) fn next_solvency(purses: &[Purse]) -> Option<Nanos> {
    let idle_pool = purses.iter().filter(|purse| purse.entitlement.pooled && !purse.takes_spare_time());
    let spare: Rate = idle_pool.map(|purse| purse.entitlement.rate).sum();
    let repaid_in = |purse: &Purse| {
        let rate = purse.entitlement.rate + if purse.entitlement.pooled { spare } else { 0 };
        scale(purse.credit, WHOLE_CARD, rate).unsigned_abs()
    };
    purses.iter().filter(|purse| purse.credit < 0).map(repaid_in).min()
}
