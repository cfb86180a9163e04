//! Decides what size a growing slice should have, and whether that delays a waiting job.

use crate::quantity::Bytes;
use std::collections::BTreeSet;

/// A slice grows and shrinks in blocks, so that small allocations seldom wait for the daemon.
pub const BLOCK: Bytes = Bytes::mib(128);

/// The sizes between which a slice moves.
#[derive(Debug, Clone, Copy)]
pub struct Range {
    /// The slice never shrinks below the size that it asked for.
    pub request: Bytes,
    pub limit: Bytes,
}

impl Range {
    fn covering(self, need: Bytes, step: Bytes) -> Bytes {
        let beyond = need.min(self.limit).saturating_sub(self.request).0.next_multiple_of(step.0);
        Bytes(self.request.0 + beyond).min(self.limit).max(self.request)
    }

    /// Returns a size that covers the need, in whole blocks above the request.
    pub fn roomy(self, need: Bytes) -> Bytes {
        self.covering(need, BLOCK)
    }

    /// Returns a size that covers the need to the MiB, for a card that has no room for the rest of the block.
    pub fn tight(self, need: Bytes) -> Bytes {
        self.covering(need, Bytes::mib(1))
    }
}

/// Returns whether growth would make a job that waits for `wanted` outwait more of the `others` on a card.
/// `room` is what the card has beside the slice now, and `growth` is what the slice would take of that.
pub fn delays(wanted: Bytes, room: Bytes, growth: Bytes, others: &[Bytes]) -> bool {
    let Some(spare) = room.0.checked_sub(wanted.0) else { return false };
    // The set has the memory of each choice of the others beside which the job could start.
    let mut tolerated = BTreeSet::from([0]);
    for other in others {
        let with_it = tolerated.iter().map(|held| held + other.0).take_while(|held| *held <= spare);
        tolerated.extend(Vec::from_iter(with_it));
    }
    tolerated.last().is_some_and(|most| most + growth.0 > spare)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn growth_delays_a_job_just_when_some_order_of_endings_would_start_it_later(
            [wanted, room, growth] in [1..40u64, 0..80u64, 1..20u64],
            others in prop::collection::vec(1..30u64, 0..6),
        ) {
            let held = |staying: u32| (0..).zip(&others).filter(|(at, _)| staying >> at & 1 == 1).map(|(_, size)| size).sum::<u64>();
            let is_lost = |staying| held(staying) + wanted <= room && held(staying) + wanted + growth > room;
            let others = Vec::from_iter(others.iter().copied().map(Bytes));
            prop_assert_eq!(delays(Bytes(wanted), Bytes(room), Bytes(growth), &others), (0..1 << others.len()).any(is_lost));
        }

        #[test]
        fn a_size_covers_the_need_as_far_as_the_range_goes_and_wastes_under_a_block(
            [request, limit] in [1..3000u64, 1..3000u64],
            need in prop_oneof![0..4000u64 << 20, Just(u64::MAX)],
        ) {
            let range = Range { request: Bytes::mib(request), limit: Bytes::mib(limit) };
            let due = Bytes(need).min(range.limit).max(range.request);
            let (tight, roomy) = (range.tight(Bytes(need)), range.roomy(Bytes(need)));
            prop_assert!(due <= tight && tight.0 - due.0 < 1 << 20);
            prop_assert!(tight <= roomy && roomy.0 - due.0 < BLOCK.0 && roomy <= range.limit.max(range.request));
        }
    }
}
