//! Which processes are ended for breaking their limits. No I/O.

use super::findings::TOLERANCE;
use std::{cmp::Reverse, str::FromStr};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnViolation {
    Report,
    /// Ends a process once its tenant's excess takes memory that others were promised.
    #[default]
    Protect,
    /// Ends every process without the shim, and all of a tenant that stays over its quota.
    End,
}

impl FromStr for OnViolation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "report" => Ok(Self::Report),
            "protect" => Ok(Self::Protect),
            "end" => Ok(Self::End),
            _ => Err("give report, protect or end"),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Holder {
    pub pid: i32,
    pub bytes: u64,
    pub lacks_shim: bool,
}

/// A tenant's use of one card. The quota is zero where the tenant has no slice.
#[derive(Debug, Clone)]
pub struct TenantUse {
    pub quota: u64,
    /// The list has only processes that are confirmed to be the tenant's own.
    pub holders: Vec<Holder>,
    /// The tenant has been over its quota for longer than any call takes to be undone.
    pub is_over_quota: bool,
}

impl TenantUse {
    fn excess(&self) -> u64 {
        self.holders.iter().map(|holder| holder.bytes).sum::<u64>().saturating_sub(self.quota)
    }
}

/// The pids to end so that all quotas can be met again. The card has `unpromised` bytes beyond the `booked`
/// ones and what programs outside gpuslice hold.
pub fn victims(booked: u64, unpromised: u64, mut tenants: Vec<TenantUse>) -> Vec<i32> {
    let mut victims = Vec::new();
    while tenants.iter().map(TenantUse::excess).sum::<u64>() > unpromised {
        let is_guilty = |tenant: &&mut TenantUse| {
            tenant.is_over_quota && tenant.excess() > TOLERANCE && booked > tenant.quota
        };
        let Some(worst) = tenants.iter_mut().filter(is_guilty).max_by_key(|tenant| tenant.excess()) else {
            break;
        };
        // The next victim is sorted last. Processes without the shim are ended before the others.
        // Within each kind, it is the smallest that covers the excess, or else the largest.
        let excess = worst.excess();
        worst
            .holders
            .sort_by_key(|holder| (holder.lacks_shim, holder.bytes.min(excess), Reverse(holder.bytes)));
        if let Some(victim) = worst.holders.pop() {
            victims.push(victim.pid);
        }
    }
    victims
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    const GIB: u64 = 1 << 30;

    /// Each holder is given by its pid and GiB. A negative pid has no shim.
    fn tenant(quota: u64, holders: &[(i32, u64)]) -> TenantUse {
        let holder = |&(pid, gib): &(i32, u64)| Holder { pid, bytes: gib * GIB, lacks_shim: pid < 0 };
        TenantUse { quota: quota * GIB, holders: holders.iter().map(holder).collect(), is_over_quota: true }
    }

    #[test]
    fn the_worst_tenant_loses_first_what_has_no_shim() {
        let tenants = vec![tenant(4, &[(1, 4), (-2, 3)]), tenant(4, &[(3, 5)]), tenant(4, &[(4, 4)])];
        let ended = |unpromised| victims(12 * GIB, unpromised * GIB, tenants.clone());
        assert_eq!([4, 2, 0].map(ended), [vec![], vec![-2], vec![-2, 3]]);
    }

    #[test]
    fn a_tenant_that_is_alone_on_its_card_harms_nobody() {
        assert_eq!(victims(4 * GIB, 0, vec![tenant(4, &[(1, 9)])]), [0; 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_quota_can_be_met_afterwards_and_no_honest_tenant_loses_a_process(
            uses in prop::collection::vec((1..8u64, prop::collection::vec(0..6u64, 0..4)), 2..6),
            unpromised in 0..10u64,
        ) {
            let of = |(number, (quota, sizes)): (i32, &(u64, Vec<u64>))| tenant(*quota, &Vec::from_iter((number * 10..).zip(sizes.iter().copied())));
            let mut tenants: Vec<_> = (0..).zip(&uses).map(of).collect();
            let ended = victims(tenants.iter().map(|tenant| tenant.quota).sum(), unpromised * GIB, tenants.clone());
            prop_assert!(ended.iter().all(|pid| tenants[*pid as usize / 10].excess() > 0));
            prop_assert_eq!(ended.is_empty(), tenants.iter().map(TenantUse::excess).sum::<u64>() <= unpromised * GIB);
            tenants.iter_mut().for_each(|tenant| tenant.holders.retain(|holder| !ended.contains(&holder.pid)));
            prop_assert!(tenants.iter().map(TenantUse::excess).sum::<u64>() <= unpromised * GIB);
        }
    }
}
