//! How far each slice is behind or ahead of its entitlement.

use crate::policy::Entitlement;
use crate::{MILLIS, Nanos, Rate, WHOLE_CARD};

/// An idle slice saves up this much of its income. More would let it pass its share in a second.
const SAVINGS: Nanos = 40 * MILLIS;
/// Card time that a high-priority slice may save whatever its share, as requests come in bursts.
const HIGH_SAVINGS: i64 = 25 * MILLIS as i64;
/// A slice that was kept from the card catches up on no more than this much income.
const ARREARS: Nanos = 2000 * MILLIS;
/// In card time. A kernel that ran for a day must not shut its slice out for a week.
const DEEPEST_DEBT: i64 = 15_000 * MILLIS as i64;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Purse {
    pub entitlement: Entitlement,
    /// Card time in nanoseconds; below zero it is debt.
    pub credit: i64,
    pub wants_card: bool,
    pub high_priority: bool,
}

impl Purse {
    pub fn income(&self, elapsed: Nanos) -> i64 {
        scale(elapsed as i64, self.entitlement.rate, WHOLE_CARD)
    }

    pub fn savings(&self) -> i64 {
        self.income(SAVINGS).max(if self.high_priority { HIGH_SAVINGS } else { 0 })
    }

    /// The time it takes to earn `credit`, which compares slices of different shares.
    pub fn time_to_earn(&self, credit: i64) -> i64 {
        scale(credit, WHOLE_CARD, self.entitlement.rate)
    }

    fn takes_spare_time(&self) -> bool {
        self.entitlement.borrows && (self.wants_card || self.credit < 0)
    }
}

fn scale(value: i64, times: Rate, over: Rate) -> i64 {
    (i128::from(value) * i128::from(times) / i128::from(over)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

fn sum_of_rates(purses: &[Purse], among: impl Fn(&Purse) -> bool) -> Rate {
    purses.iter().filter(|purse| among(purse)).map(|purse| purse.entitlement.rate).sum()
}

/// Pays each slice for `elapsed` and takes what it `spent`, by what it wanted during that time.
pub(crate) fn settle(purses: &mut [Purse], elapsed: Nanos, spent: impl Iterator<Item = Nanos>) {
    let mut spare = 0;
    for (purse, spent) in purses.iter_mut().zip(spent) {
        let income = purse.income(elapsed);
        purse.credit = purse.credit.saturating_add(income).saturating_sub_unsigned(spent).max(-DEEPEST_DEBT);
        if !purse.wants_card {
            // Arrears fade rather than vanish: a short pause between two steps must not cost them.
            let excess = (purse.credit - purse.savings()).clamp(0, income + elapsed as i64);
            purse.credit -= excess;
            spare += if purse.entitlement.lends { excess } else { 0 };
        }
    }
    let takers = sum_of_rates(purses, Purse::takes_spare_time);
    for purse in purses.iter_mut().filter(|purse| purse.takes_spare_time()) {
        purse.credit += scale(spare, purse.entitlement.rate, takers);
    }
    forgive(purses);
}

/// Hand-overs cost time, so on a full card everyone falls behind. Writing off the lag that all
/// have in common keeps the ratios.
fn forgive(purses: &mut [Purse]) {
    let beyond_savings = |purse: &Purse| purse.time_to_earn(purse.credit - purse.savings());
    let common = purses.iter().filter(|purse| purse.wants_card).map(beyond_savings).min().unwrap_or(0).max(0);
    for purse in purses.iter_mut().filter(|purse| purse.wants_card) {
        let most = purse.income(ARREARS).max(purse.savings());
        purse.credit = (purse.credit - purse.income(common as Nanos)).min(most);
    }
}

/// The least time until a slice's credit reaches what it `needs`, among those that have less.
pub(crate) fn next_solvency(purses: &[Purse], needs: impl Fn(usize) -> i64) -> Option<Nanos> {
    let spare =
        sum_of_rates(purses, |purse| purse.entitlement.lends && !purse.wants_card && purse.credit >= 0);
    let takers = sum_of_rates(purses, Purse::takes_spare_time);
    let reached_in = |(seat, purse): (usize, &Purse)| {
        let own = purse.entitlement.rate;
        let rate = own + if purse.takes_spare_time() { spare * own / takers } else { 0 };
        (purse.credit < needs(seat)).then(|| scale(needs(seat) - purse.credit, WHOLE_CARD, rate) as Nanos)
    };
    purses.iter().enumerate().filter_map(reached_in).min()
}
