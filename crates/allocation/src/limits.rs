//! The most that a user or a group may hold at once, over all cards.

use crate::card::Amount;
use crate::quantity::Bytes;
use std::collections::BTreeSet;

/// A field of None sets no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub memory: Option<Bytes>,
    /// The sum of the shares, in percent of one card.
    pub core: Option<u32>,
    pub slices: Option<u32>,
}

/// The user or users to whom a limit applies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    User(u32),
    Group(String),
    Everyone,
}

/// A limit that a request would exceed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Excess {
    pub holder: Holder,
    pub words: String,
}

/// A limit on the number of cards on which a user may be at once.
pub struct CardLimit {
    pub most: usize,
    /// The indices of the cards that the user is on.
    pub held: BTreeSet<u32>,
    pub words: String,
}

/// The limits of all users, with what they hold now.
pub trait UserLimits {
    fn check(&self, uid: u32, more: Amount) -> Result<(), Excess>;
    /// Returns whether the user may take so much once all jobs have ended that end by themselves.
    fn allows_later(&self, uid: u32, more: Amount) -> bool;
    fn covers(&self, holder: &Holder, uid: u32) -> bool;
    fn card_limit(&self, uid: u32) -> Option<CardLimit>;
}

impl Limits {
    /// Only what grows is checked, so whoever is over a limit may still shrink.
    /// The error is a sentence that lacks its subject, the holder's name.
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
