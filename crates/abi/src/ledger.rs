//! One quota for many processes, without a lock.
//!
//! A process writes only its own counters. It publishes a claim and then adds up everyone's, so of
//! two racing claims at least one sees the other.

use crate::{Presence, Usage};
use core::cmp::Ordering;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// One process's part of the ledger of one slice.
#[derive(Clone, Copy)]
pub struct Account<'a> {
    usage: &'a Usage,
    slice: usize,
    own: &'a Presence,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortfall {
    /// What is held leaves no room.
    Full,
    /// Only other claims are in the way, and they may yet be withdrawn.
    Contended,
}

/// Room under the quota, given back when dropped.
#[must_use]
pub struct Claim<'a> {
    own: &'a Presence,
    bytes: u64,
}

impl<'a> Account<'a> {
    pub fn new(usage: &'a Usage, slot: usize, slice: usize) -> Option<Self> {
        Some(Self { usage, slice, own: usage.slots.get(slot)?.slices.get(slice)? })
    }

    pub fn presence(&self) -> &'a Presence {
        self.own
    }

    pub fn held_by_tenant(&self) -> u64 {
        self.usage.held(self.slice)
    }

    pub fn claim(&self, bytes: u64, quota: u64) -> Result<Claim<'a>, Shortfall> {
        if bytes == 0 {
            return Ok(Claim { own: self.own, bytes });
        }
        // A hopeless request is never published, so it cannot get in the way of one that fits.
        if self.held_by_tenant().saturating_add(bytes) > quota {
            return Err(Shortfall::Full);
        }
        self.own.claimed.fetch_add(bytes, SeqCst);
        let claim = Claim { own: self.own, bytes };
        // Bytes enter `held` before they leave `claimed`: read in this order, they are never missed.
        let promised = self.usage.presences(self.slice).fold(0u64, |sum, process| {
            sum.saturating_add(process.claimed.load(SeqCst)).saturating_add(process.held.load(SeqCst))
        });
        if promised <= quota { Ok(claim) } else { Err(Shortfall::Contended) }
    }

    /// Follows an amount that the driver has changed already, whether or not it fits.
    pub fn adjust(&self, before: u64, after: u64) {
        match after.cmp(&before) {
            Ordering::Greater => _ = self.own.held.fetch_add(after - before, SeqCst),
            Ordering::Less => self.refund(before - after),
            Ordering::Equal => {}
        }
    }

    pub fn refund(&self, bytes: u64) {
        subtract(&self.own.held, bytes);
    }
}

impl Claim<'_> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Turns the claim into what the call really took.
    pub fn commit(self, taken: u64) {
        self.own.held.fetch_add(taken, SeqCst);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        subtract(&self.own.claimed, self.bytes);
    }
}

fn subtract(counter: &AtomicU64, bytes: u64) {
    let _ = counter.fetch_update(SeqCst, SeqCst, |count| Some(count.saturating_sub(bytes)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    const QUOTA: u64 = 1000;

    fn usage_of(processes: u32) -> Usage {
        let usage = Usage::default();
        usage.slot_count.store(processes, SeqCst);
        usage
    }

    #[test]
    fn a_claim_blocks_others_until_it_is_dropped() {
        let usage = usage_of(2);
        let [first, second] = [0, 1].map(|slot| Account::new(&usage, slot, 0).unwrap());
        let claim = first.claim(600, QUOTA).unwrap();
        assert_eq!(second.claim(600, QUOTA).err(), Some(Shortfall::Contended));
        drop(claim);
        second.claim(600, QUOTA).unwrap().commit(600);
        assert_eq!(first.claim(600, QUOTA).err(), Some(Shortfall::Full));
    }

    #[test]
    fn racing_processes_never_pass_the_quota() {
        let usage = usage_of(4);
        let on_card = AtomicU64::new(0);
        std::thread::scope(|scope| {
            for slot in 0..4 {
                let (account, on_card) = (Account::new(&usage, slot, 0).unwrap(), &on_card);
                scope.spawn(move || {
                    for _ in 0..50_000 {
                        let Ok(claim) = account.claim(600, QUOTA) else { continue };
                        assert_eq!(on_card.fetch_add(600, SeqCst), 0);
                        claim.commit(600);
                        on_card.fetch_sub(600, SeqCst);
                        account.refund(600);
                    }
                });
            }
        });
        assert_eq!(usage.held(0), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn exactly_what_fits_is_granted(
            steps in prop::collection::vec((0..3usize, 0..4u8, prop_oneof![9 => 1..700u64, 1 => any::<u64>()]), 0..200),
        ) {
            let usage = usage_of(3);
            let mut held = [0u64; 3];
            for (slot, action, bytes) in steps {
                let account = Account::new(&usage, slot, 0).unwrap();
                let fits = held.iter().sum::<u64>().saturating_add(bytes) <= QUOTA;
                match action {
                    0 => {
                        prop_assert_eq!(account.claim(bytes, QUOTA).map(|claim| claim.commit(bytes)).is_ok(), fits);
                        held[slot] += if fits { bytes } else { 0 };
                    }
                    1 => prop_assert_eq!(account.claim(bytes, QUOTA).is_ok(), fits),
                    2 => {
                        account.refund(bytes);
                        held[slot] = held[slot].saturating_sub(bytes);
                    }
                    _ => {
                        usage.slots[slot].clear();
                        held[slot] = 0;
                    }
                }
                prop_assert_eq!(usage.held(0), held.iter().sum::<u64>());
            }
        }
    }
}
