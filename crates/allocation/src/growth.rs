//! What size a growing slice should have.

use crate::quantity::Bytes;

/// A slice grows and shrinks in blocks, so that small allocations seldom wait for the daemon.
pub const BLOCK: Bytes = Bytes::mib(128);

/// The sizes between which a slice moves.
#[derive(Debug, Clone, Copy)]
pub struct Range {
    /// What it asked for, which it never goes below.
    pub request: Bytes,
    pub limit: Bytes,
}

impl Range {
    fn covering(self, need: Bytes, step: Bytes) -> Bytes {
        let beyond = need.min(self.limit).saturating_sub(self.request).0.next_multiple_of(step.0);
        Bytes(self.request.0 + beyond).min(self.limit).max(self.request)
    }

    /// In whole blocks above the request.
    pub fn roomy(self, need: Bytes) -> Bytes {
        self.covering(need, BLOCK)
    }

    /// For where there is no room for the rest of the block.
    pub fn tight(self, need: Bytes) -> Bytes {
        self.covering(need, Bytes::mib(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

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
