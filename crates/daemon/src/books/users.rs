//! What the settings allow each user.

use crate::config::directory::{Account, Accounts};
use crate::config::file::{Config, UserRules};
use crate::error::Error;
use gpuslice_allocation::{Amount, Excess, Holder, Limits, Memory, Share};
use std::collections::BTreeMap;
use std::sync::Arc;

const USUAL_MEMORY: Memory = Memory::Millionths(250_000);

/// By user.
pub type Holdings = BTreeMap<u32, Amount>;

pub struct Users {
    pub config: Config,
    pub accounts: Accounts,
}

impl Users {
    /// Fails where the settings may have a section for the user, and the directory has never given their account.
    pub fn check_known(&self, uid: u32) -> Result<(), Error> {
        let Config { user, group, .. } = &self.config;
        let is_named = |section: &String| section.parse::<u32>().is_err();
        let needs_name = !group.is_empty() || user.keys().any(is_named);
        if !needs_name || user.contains_key(&uid.to_string()) {
            return Ok(());
        }
        match self.accounts.get(&uid) {
            Some(account) => account.clone().map(drop).map_err(Error::UnknownUser),
            None => Err(Error::UnknownUser(format!("user {uid} has not been looked up yet"))),
        }
    }

    fn account(&self, uid: u32) -> Arc<Account> {
        let known = self.accounts.get(&uid).and_then(|account| account.as_ref().ok());
        known.cloned().unwrap_or_else(|| Arc::new(Account::nameless(uid)))
    }

    /// Their number, where they have no name.
    pub fn name(&self, uid: u32) -> String {
        self.account(uid).name.clone()
    }

    fn own_section(&self, uid: u32) -> Option<&UserRules> {
        self.config.user.get(&self.name(uid)).or_else(|| self.config.user.get(&uid.to_string()))
    }

    fn group_sections(&self, uid: u32) -> impl Iterator<Item = (&String, &UserRules)> {
        let account = self.account(uid);
        self.config.group.iter().filter(move |(name, _)| account.is_in(name))
    }

    /// The user's own, or else the highest `by` that measure of their groups', or else everyone's.
    fn rule<T, K: Ord>(&self, uid: u32, read: fn(&UserRules) -> Option<T>, by: fn(&T) -> K) -> Option<T> {
        let of_groups = || self.group_sections(uid).filter_map(|(_, rules)| read(rules)).max_by_key(by);
        self.own_section(uid).and_then(read).or_else(of_groups).or(read(&self.config.everyone))
    }

    pub fn default_memory(&self, uid: u32) -> Memory {
        // Cards differ, so an amount and a percentage are compared on one of 80 GiB.
        let size = |memory: &Memory| memory.on_card(gpuslice_allocation::Bytes::mib(80 << 10));
        self.rule(uid, |rules| rules.default_memory, size).unwrap_or(USUAL_MEMORY)
    }

    pub fn default_core(&self, uid: u32) -> Option<Share> {
        self.rule(uid, |rules| rules.default_core, |share| share.percent())
    }

    pub fn is_suspendable(&self, uid: u32) -> bool {
        self.rule(uid, |rules| rules.suspendable, Clone::clone).unwrap_or(false)
    }

    pub fn may_have_high_priority(&self, uid: u32) -> bool {
        self.rule(uid, |rules| rules.high_priority, Clone::clone).unwrap_or(false)
    }

    /// The user's own first.
    fn limits(&self, uid: u32) -> Vec<(Holder, Limits)> {
        let own = Limits {
            memory: self.rule(uid, |rules| rules.max_memory, Clone::clone),
            core: self.rule(uid, |rules| rules.max_core, Clone::clone),
            slices: self.rule(uid, |rules| rules.max_slices, Clone::clone),
        };
        let total = |rules: &UserRules| Limits {
            memory: rules.total_memory,
            core: rules.total_core,
            slices: rules.total_slices,
        };
        let of_user = [own]
            .into_iter()
            .chain(self.own_section(uid).map(total))
            .map(|limits| (Holder::User(uid), limits));
        let of_groups =
            self.group_sections(uid).map(|(group, rules)| (Holder::Group(group.clone()), total(rules)));
        let all = of_user.chain(of_groups).chain([(Holder::Everyone, total(&self.config.everyone))]);
        all.filter(|(_, limits)| *limits != Limits::default()).collect()
    }

    /// The lowest of each kind that covers the user.
    pub fn tightest(&self, uid: u32) -> Limits {
        let all = self.limits(uid);
        let each = || all.iter().map(|(_, limits)| limits);
        Limits {
            memory: each().filter_map(|limits| limits.memory).min(),
            core: each().filter_map(|limits| limits.core).min(),
            slices: each().filter_map(|limits| limits.slices).min(),
        }
    }

    pub fn covers(&self, holder: &Holder, uid: u32) -> bool {
        match holder {
            Holder::User(own) => *own == uid,
            Holder::Group(group) => self.account(uid).is_in(group),
            Holder::Everyone => true,
        }
    }

    /// Whether the user may go from `before` to `after`, beside what all users hold now, `before` included.
    pub fn check_limits(
        &self,
        uid: u32,
        before: Amount,
        after: Amount,
        held: &Holdings,
    ) -> Result<(), Excess> {
        self.limits(uid).into_iter().try_for_each(|(holder, limits)| {
            let covered = held.iter().filter(|(uid, _)| self.covers(&holder, **uid));
            let now = covered.fold(Amount::default(), |sum, (_, own)| sum.plus(*own));
            limits.check(now, now.minus(before).plus(after)).map_err(|limit| {
                let words = match &holder {
                    Holder::User(uid) => format!("user {} {limit}", self.name(*uid)),
                    Holder::Group(group) => format!("group {group} {limit}"),
                    Holder::Everyone => format!("everyone together {limit}"),
                };
                Excess { holder, words }
            })
        })
    }
}
