//! Plain and managed allocations, and the pages that they lie in.

use crate::device::{Holding, PAGE};
use crate::ffi::{Address, Handle};
use std::collections::{BTreeMap, BTreeSet};

pub const ALIGNMENT: u64 = 512;

pub struct Pages {
    pub context: Handle,
    pub _holding: Holding,
    pub managed: bool,
    /// The size of each block, by its address.
    pub blocks: BTreeMap<Address, u64>,
}

#[derive(Default)]
pub struct Blocks {
    pub pages: BTreeMap<Address, Pages>,
    /// Shared pages that may have a gap.
    pub roomy: BTreeSet<Address>,
}

pub struct Block {
    pub context: Handle,
    pub start: Address,
    pub bytes: u64,
    pub is_managed: bool,
}

impl Blocks {
    pub fn containing(&self, address: Address) -> Option<Block> {
        let (_, pages) = self.pages.range(..=address).next_back()?;
        let (&start, &bytes) = pages.blocks.range(..=address).next_back()?;
        (address < start + bytes).then_some(Block {
            context: pages.context,
            start,
            bytes,
            is_managed: pages.managed,
        })
    }

    pub fn has_managed(&self) -> bool {
        self.pages.values().any(|pages| pages.managed)
    }
}

impl Pages {
    /// Finds room for `bytes` in the shared page at `start`: behind the last block, or else in the first gap.
    pub fn find_gap(&self, start: Address, bytes: u64) -> Option<Address> {
        let end = self.blocks.last_key_value().map_or(start, |(address, size)| address + size);
        if end + bytes <= start + PAGE {
            return Some(end);
        }
        let gap_starts = [start].into_iter().chain(self.blocks.iter().map(|(address, size)| address + size));
        gap_starts.zip(self.blocks.keys()).find(|(from, to)| from + bytes <= **to).map(|(from, _)| from)
    }
}
