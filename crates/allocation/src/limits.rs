//! The most that a user or a group may hold at once, over all cards.

use crate::card::Amount;
use crate::quantity::Bytes;

/// None is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub memory: Option<Bytes>,
    /// In percent of one card.
    pub core: Option<u32>,
    pub slices: Option<u32>,
}

impl Limits {
    /// Only what grows is checked, so whoever is over a limit may still shrink. The error goes on from the holder's name.
    pub fn check(&self, before: Amount, after: Amount) -> Result<(), String> {
        fn passed<T: Ord + Copy>(limit: Option<T>, before: T, after: T) -> Option<T> {
            limit.filter(|&limit| after > limit && after > before)
        }
        if let Some(limit) = passed(self.memory, before.memory, after.memory) {
            return Err(format!(
                "may hold {limit} of memory, holds {} and would hold {}",
                before.memory, after.memory
            ));
        }
        if let Some(limit) = passed(self.core, before.core, after.core) {
            return Err(format!(
                "may hold {limit}% of a card's time, holds {}% and would hold {}%",
                before.core, after.core
            ));
        }
        match passed(self.slices, before.slices, after.slices) {
            Some(limit) => Err(format!(
                "may hold {limit} slice(s), holds {} and would hold {}",
                before.slices, after.slices
            )),
            None => Ok(()),
        }
    }
}
