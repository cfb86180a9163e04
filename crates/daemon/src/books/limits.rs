//! Compares what users hold with what the settings allow them.

use super::users::{Holdings, Users};
use crate::error::Error;
use crate::tenants::record::{Kind, Record};
use gpuslice_admin::{Application, api::in_words};
use gpuslice_allocation::{
    Amount, Bytes, Card, CardLimit, Excess, Holder, Memory, Request, Share, UserLimits,
};
use std::collections::{BTreeMap, BTreeSet};

/// Adds up what each user holds. Pods are left out, since they have quotas of their own.
pub fn holdings<'a>(records: impl Iterator<Item = &'a Record>) -> Holdings {
    let mut held = Holdings::new();
    for record in records.filter(|record| record.kind.container().is_none()) {
        let sum = held.entry(record.uid).or_default();
        *sum = sum.plus(record.amount());
    }
    held
}

pub struct HeldByUsers<'a> {
    users: &'a Users,
    now: Holdings,
    /// The part of `now` that is in slices which stay until they are deleted.
    lasting: Holdings,
    /// The cards that each user is on, by index.
    cards: BTreeMap<u32, BTreeSet<u32>>,
}

impl<'a> HeldByUsers<'a> {
    pub fn new<'r>(
        users: &'a Users,
        records: impl Iterator<Item = &'r Record> + Clone,
        offers: &[Card],
    ) -> Self {
        let mut cards = BTreeMap::<u32, BTreeSet<u32>>::new();
        for record in records.clone().filter(|record| users.max_cards(record.uid).is_some()) {
            let own = offers.iter().filter(|card| record.slice_on(&card.uuid).is_some());
            cards.entry(record.uid).or_default().extend(own.map(|card| card.load.index));
        }
        Self {
            users,
            cards,
            now: holdings(records.clone()),
            lasting: holdings(records.filter(|record| record.kind != Kind::Command)),
        }
    }
}

impl UserLimits for HeldByUsers<'_> {
    fn check(&self, uid: u32, more: Amount) -> Result<(), Excess> {
        self.users.check_limits(uid, Amount::default(), more, &self.now)
    }

    fn allows_later(&self, uid: u32, more: Amount) -> bool {
        self.users.check_limits(uid, Amount::default(), more, &self.lasting).is_ok()
    }

    fn covers(&self, holder: &Holder, uid: u32) -> bool {
        self.users.covers(holder, uid)
    }

    fn card_limit(&self, uid: u32) -> Option<CardLimit> {
        let most = self.users.max_cards(uid)?;
        let held = self.cards.get(&uid).cloned().unwrap_or_default();
        let name = self.users.name(uid);
        let words = format!("user {name} may be on {most} card(s) at once, and is on {} already", held.len());
        Some(CardLimit { most: most as usize, held, words })
    }
}

pub fn wishes_suspendable(asked: &Application, uid: u32, users: &Users) -> bool {
    let is_imposed = users.suspend_idle_after(uid).is_some();
    let is_wished = is_imposed || asked.suspendable.unwrap_or_else(|| users.is_suspendable(uid));
    is_wished && asked.cards.get() == 1 && !asked.without_shim
}

/// Fills in what a job leaves out, within its user's limits. `largest` is the most that one of its cards offers.
pub fn with_defaults(asked: &Application, uid: u32, users: &Users, largest: Bytes) -> Request {
    let limits = users.tightest(uid);
    let count = asked.cards.get();
    let memory = asked.memory.unwrap_or_else(|| {
        let default = users.default_memory(uid);
        let users_most = limits.memory.map(|most| Bytes(most.0 / u64::from(count)).whole_mib());
        let jobs_most = asked.memory_limit.map(|limit| limit.on_card(largest));
        match users_most.into_iter().chain(jobs_most).min() {
            Some(most) if default.on_card(largest) > most => Memory::Amount(most),
            _ => default,
        }
    });
    // A slice without a share could take all of a card's time, and no limit on time would count it.
    let core = asked.core.or_else(|| {
        let Some(most) = limits.core else { return users.default_core(uid) };
        let like_memory = (memory.on_card(largest).0.saturating_mul(100) / largest.0.max(1)) as u32;
        let wanted = users.default_core(uid).map_or(like_memory, u32::from);
        Share::try_from(wanted.min(most / count).clamp(1, 100)).ok()
    });
    Request { memory, core, cards: asked.cards, suspendable: wishes_suspendable(asked, uid, users) }
}

/// Returns the job's time limit in seconds: the one that it asks for, or else its user's default.
pub fn time_limit(asked: Option<u64>, uid: u32, users: &Users) -> Result<Option<u64>, Error> {
    match asked.zip(users.max_time(uid)) {
        Some((asked, most)) if asked > most => Err(Error::NeverFits(format!(
            "user {} may keep a slice for {} at most; ask for that or less",
            users.name(uid),
            in_words(most)
        ))),
        _ => Ok(asked.or(users.default_time(uid))),
    }
}

/// One bit for each card that the user may have.
pub fn allowed_cards(uid: u32, users: &Users) -> u64 {
    users.cards(uid).map_or(u64::MAX, |cards| cards.iter().fold(0, |bits, index| bits | 1 << index))
}
