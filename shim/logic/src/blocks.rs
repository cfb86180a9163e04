//! What plain allocations cost: the driver takes whole pages, and small blocks share them.

use crate::{PAGE, whole_pages};
use alloc::collections::BTreeMap;

const LARGEST_SHARED: u64 = 1 << 20;

/// What a block of this size is sure to cost. A small one may need a page too: its address tells.
pub fn certain_cost(bytes: u64) -> u64 {
    if bytes <= LARGEST_SHARED { 0 } else { whole_pages(bytes) }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub context: usize,
    pub bytes: u64,
    pub managed: bool,
}

/// The blocks on one card.
#[derive(Default)]
pub struct Blocks {
    live: BTreeMap<u64, Block>,
    /// How many blocks lie on each shared page of each context.
    shared: BTreeMap<(usize, u64), u32>,
    managed: u64,
}

impl Blocks {
    /// Returns what the block adds to the memory held.
    pub fn add(&mut self, address: u64, block: Block) -> u64 {
        self.live.insert(address, block);
        let cost = match certain_cost(block.bytes) {
            0 => {
                let sharers = self.shared.entry((block.context, address / PAGE)).or_default();
                *sharers += 1;
                if *sharers == 1 { PAGE } else { 0 }
            }
            pages => pages,
        };
        self.managed += if block.managed { cost } else { 0 };
        cost
    }

    /// Comes before the driver's free, after which another thread may be given the same address.
    pub fn detach(&mut self, address: u64) -> Option<Block> {
        self.live.remove(&address)
    }

    /// For a detached block that the driver would not free.
    pub fn reattach(&mut self, address: u64, block: Block) {
        self.live.insert(address, block);
    }

    /// Returns what freeing a detached block gives back.
    pub fn release(&mut self, address: u64, block: Block) -> u64 {
        let page = (block.context, address / PAGE);
        let refund = match (certain_cost(block.bytes), self.shared.get_mut(&page)) {
            (0, Some(sharers)) if *sharers > 1 => {
                *sharers -= 1;
                0
            }
            (0, _) => self.shared.remove(&page).map_or(0, |_| PAGE),
            (pages, _) => pages,
        };
        self.managed = self.managed.saturating_sub(if block.managed { refund } else { 0 });
        refund
    }

    /// Returns what the end of a context gives back.
    pub fn release_context(&mut self, context: usize) -> u64 {
        let owned: alloc::vec::Vec<_> =
            self.live.extract_if(.., |_, block| block.context == context).collect();
        owned.into_iter().map(|(address, block)| self.release(address, block)).sum()
    }

    /// The part of the cost that is managed memory, which NVML does not count.
    pub fn managed(&self) -> u64 {
        self.managed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};
    use std::collections::BTreeSet;

    #[test]
    fn an_odd_size_costs_whole_pages_and_a_huge_one_does_not_wrap() {
        assert_eq!(certain_cost((1 << 20) + 4096), PAGE);
        assert_eq!(certain_cost(PAGE + 1), 2 * PAGE);
        assert_eq!(certain_cost(u64::MAX - 5), u64::MAX);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_charge_is_the_pages_that_live_blocks_touch(steps in prop::collection::vec((0..32u64, 0..20u8), 0..200)) {
            let (mut blocks, mut live, mut charged) = (Blocks::default(), BTreeMap::new(), 0);
            for (place, action) in steps {
                // Four small places to a page, then large ones; pages alternate between two contexts.
                let (address, bytes) = if place < 24 { (place * PAGE / 4, 512 + place) } else { (place * 8 * PAGE, place << 18) };
                let block = Block { context: (address / PAGE % 2) as usize, bytes, managed: false };
                if action == 0 {
                    charged -= blocks.release_context(block.context);
                    live.retain(|_, other: &mut Block| other.context != block.context);
                } else if let Some(found) = blocks.detach(address) {
                    if action == 1 {
                        blocks.reattach(address, found);
                    } else {
                        charged -= blocks.release(address, found);
                        live.remove(&address);
                    }
                } else {
                    charged += blocks.add(address, block);
                    live.insert(address, block);
                }
                let touched = live.iter().flat_map(|(address, block)| address / PAGE..(address + block.bytes).div_ceil(PAGE));
                prop_assert_eq!(charged, touched.collect::<BTreeSet<_>>().len() as u64 * PAGE);
            }
        }
    }
}
