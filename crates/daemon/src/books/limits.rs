//! What users hold, held against what the settings allow them.

use super::users::{Holdings, Users};
use crate::tenants::record::{Kind, Record};
use gpuslice_admin::Application;
use gpuslice_allocation::{Amount, Bytes, Excess, Holder, Memory, Request, Share, UserLimits};

/// Pods have quotas of their own.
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
    /// In slices that stay until they are deleted.
    lasting: Holdings,
}

impl<'a> HeldByUsers<'a> {
    pub fn new<'r>(users: &'a Users, records: impl Iterator<Item = &'r Record> + Clone) -> Self {
        Self {
            users,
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
}

pub fn wishes_suspendable(asked: &Application, uid: u32, users: &Users) -> bool {
    asked.suspendable.unwrap_or_else(|| users.is_suspendable(uid))
        && asked.cards.get() == 1
        && !asked.without_shim
}

/// Fills in what a job leaves out, within its user's limits. `largest` is the most that one of its cards offers.
pub fn with_defaults(asked: &Application, uid: u32, users: &Users, largest: Bytes) -> Request {
    let (limits, count) = (users.tightest(uid), asked.cards.get());
    let memory = asked.memory.unwrap_or_else(|| {
        let (default, most) = (
            users.default_memory(uid),
            limits.memory.map(|most| Bytes(most.0 / u64::from(count)).whole_mib()),
        );
        most.filter(|most| default.on_card(largest) > *most).map_or(default, Memory::Amount)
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
