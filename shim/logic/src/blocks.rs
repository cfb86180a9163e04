//! The cost of plain allocations: the driver takes whole pages, and small blocks share them.
//!
//! Small blocks are only counted by page. The driver says whether a free was valid, and the books
//! stay small however many blocks are live.

use crate::{PAGE, whole_pages};
use alloc::collections::BTreeMap;

const LARGEST_SHARED: u64 = 1 << 20;

/// Returns what a block of this size is sure to cost. Only its address tells whether a small one needs a new page.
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
    large: BTreeMap<u64, Block>,
    /// By page and context: the first block on the page, and how many lie on it.
    shared: BTreeMap<(u64, usize), (Block, u32)>,
}

impl Blocks {
    /// Returns what the block adds to the memory held.
    pub fn add(&mut self, address: u64, block: Block) -> u64 {
        if block.bytes > LARGEST_SHARED {
            self.large.insert(address, block);
            return whole_pages(block.bytes);
        }
        let (_, sharers) = self.shared.entry((address / PAGE, block.context)).or_insert((block, 0));
        *sharers += 1;
        if *sharers == 1 { PAGE } else { 0 }
    }

    /// Finds a block, and takes a large one off the books. This must come before the driver's free, after which
    /// another thread may be given the same address.
    pub fn detach(&mut self, address: u64) -> Option<Block> {
        if let Some(block) = self.large.remove(&address) {
            return Some(block);
        }
        let page = address / PAGE;
        let (&(found_page, _), &(block, _)) = self.shared.range((page, 0)..).next()?;
        (found_page == page).then_some(block)
    }

    /// Puts back a detached block that the driver would not free.
    pub fn reattach(&mut self, address: u64, block: Block) {
        if block.bytes > LARGEST_SHARED {
            self.large.insert(address, block);
        }
    }

    /// Returns what freeing a detached block gives back.
    pub fn release(&mut self, address: u64, block: Block) -> u64 {
        if block.bytes > LARGEST_SHARED {
            return whole_pages(block.bytes);
        }
        let page = (address / PAGE, block.context);
        match self.shared.get_mut(&page) {
            Some((_, sharers)) if *sharers > 1 => {
                *sharers -= 1;
                0
            }
            Some(_) => {
                self.shared.remove(&page);
                PAGE
            }
            None => 0,
        }
    }

    /// Gives each cost that the end of a context refunds, and whether it was managed memory.
    pub fn release_context(&mut self, context: usize) -> impl Iterator<Item = (u64, bool)> {
        let large = self.large.extract_if(.., move |_, block| block.context == context);
        let shared = self.shared.extract_if(.., move |(_, owner), _| *owner == context);
        let large = large.map(|(_, block)| (whole_pages(block.bytes), block.managed));
        large.chain(shared.map(|(_, (block, _))| (PAGE, block.managed)))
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
                    charged -= blocks.release_context(block.context).map(|(cost, _)| cost).sum::<u64>();
                    live.retain(|_, other: &mut Block| other.context != block.context);
                } else if let Some(found) = live.get(&address).map(|_| blocks.detach(address).unwrap()) {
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
