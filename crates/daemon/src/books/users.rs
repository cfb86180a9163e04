//! Looks up what the settings allow each user.

use crate::config::directory::{Account, Accounts};
use crate::config::file::{Config, UserRules};
use crate::error::Error;
use gpuslice_allocation::{Amount, Bytes, Excess, Holder, Limits, Memory, Share};
use std::collections::{BTreeMap, BTreeSet};
use std::{sync::Arc, time::Duration};

const USUAL_MEMORY: Memory = Memory::Millionths(250_000);
const WHOLE_CARD: Memory = Memory::Millionths(1_000_000);
const ROOT: u32 = 0;

/// Cards differ, so an amount and a percentage are compared on one of 80 GiB.
fn comparable(memory: &Memory) -> Bytes {
    memory.on_card(Bytes::mib(80 << 10))
}

/// The amount that each user holds, by uid.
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
            Some(Ok(_)) => Ok(()),
            Some(Err(cause)) => Err(Error::UnknownUser(cause.clone())),
            None => Err(Error::UnknownUser(format!("user {uid} has not been looked up yet"))),
        }
    }

    fn account(&self, uid: u32) -> Arc<Account> {
        let known = self.accounts.get(&uid).and_then(|account| account.as_ref().ok());
        known.cloned().unwrap_or_else(|| Arc::new(Account::nameless(uid)))
    }

    /// A user without a name goes by their uid.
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

    /// Reads a rule from the user's own section, or else takes the highest of their groups', as measured `by`.
    fn particular<T, K: Ord>(
        &self,
        uid: u32,
        read: fn(&UserRules) -> Option<T>,
        by: fn(&T) -> K,
    ) -> Option<T> {
        let of_groups = || self.group_sections(uid).filter_map(|(_, rules)| read(rules)).max_by_key(by);
        self.own_section(uid).and_then(read).or_else(of_groups)
    }

    /// Reads the user's particular rule, or else the one for everyone.
    fn rule<T, K: Ord>(&self, uid: u32, read: fn(&UserRules) -> Option<T>, by: fn(&T) -> K) -> Option<T> {
        self.particular(uid, read, by).or(read(&self.config.everyone))
    }

    /// Reads a rule that holds its user back. The limits for everyone do not apply to root.
    fn limit<T, K: Ord>(&self, uid: u32, read: fn(&UserRules) -> Option<T>, by: fn(&T) -> K) -> Option<T> {
        if uid == ROOT { self.particular(uid, read, by) } else { self.rule(uid, read, by) }
    }

    /// Reads a limit on time, in seconds. None stands for no limit.
    fn time(&self, uid: u32, read: fn(&UserRules) -> Option<Duration>) -> Option<u64> {
        let span = self.limit(uid, read, Clone::clone)?;
        (span != Duration::MAX).then_some(span.as_secs())
    }

    /// This time and the next three are in seconds.
    pub fn max_time(&self, uid: u32) -> Option<u64> {
        self.time(uid, |rules| rules.max_time)
    }

    pub fn default_time(&self, uid: u32) -> Option<u64> {
        self.time(uid, |rules| rules.default_time).into_iter().chain(self.max_time(uid)).min()
    }

    pub fn suspend_idle_after(&self, uid: u32) -> Option<u64> {
        self.time(uid, |rules| rules.suspend_idle_after)
    }

    pub fn end_idle_after(&self, uid: u32) -> Option<u64> {
        self.time(uid, |rules| rules.end_idle_after)
    }

    pub fn max_cards(&self, uid: u32) -> Option<u32> {
        self.limit(uid, |rules| rules.max_cards, Clone::clone)
    }

    /// The indices of the user's cards, or None for all cards. A user in several groups has the cards of each.
    pub fn cards(&self, uid: u32) -> Option<BTreeSet<u32>> {
        let of_groups = self.group_sections(uid).filter_map(|(_, rules)| rules.cards.clone());
        let own = self.own_section(uid).and_then(|rules| rules.cards.clone());
        let everyones = self.config.everyone.cards.clone().filter(|_| uid != ROOT);
        own.or(of_groups.reduce(|some, more| &some | &more)).or(everyones)
    }

    pub fn may_create(&self, uid: u32) -> bool {
        self.limit(uid, |rules| rules.may_create, Clone::clone).unwrap_or(true)
    }

    pub fn weight(&self, uid: u32) -> f64 {
        // Floats are not `Ord`, but the bits of positive ones are in the same order as the numbers.
        self.rule(uid, |rules| rules.weight, |weight| weight.to_bits()).unwrap_or(1.0)
    }

    pub fn auto_memory_limit(&self, uid: u32) -> Memory {
        self.rule(uid, |rules| rules.auto_memory_limit, comparable).unwrap_or(WHOLE_CARD)
    }

    pub fn default_memory(&self, uid: u32) -> Memory {
        self.rule(uid, |rules| rules.default_memory, comparable).unwrap_or(USUAL_MEMORY)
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

    /// All limits that cover the user, with the user's own first.
    pub fn limits(&self, uid: u32) -> Vec<(Holder, Limits)> {
        let own = Limits {
            memory: self.limit(uid, |rules| rules.max_memory, Clone::clone),
            core: self.limit(uid, |rules| rules.max_core, Clone::clone),
            slices: self.limit(uid, |rules| rules.max_slices, Clone::clone),
        };
        let total = |rules: &UserRules| Limits {
            memory: rules.total_memory,
            core: rules.total_core,
            slices: rules.total_slices,
        };
        let mut all = vec![(Holder::User(uid), own)];
        if let Some(rules) = self.own_section(uid) {
            all.push((Holder::User(uid), total(rules)));
        }
        for (group, rules) in self.group_sections(uid) {
            all.push((Holder::Group(group.clone()), total(rules)));
        }
        all.push((Holder::Everyone, total(&self.config.everyone)));
        all.retain(|(holder, limits)| *limits != Limits::default() && self.covers(holder, uid));
        all
    }

    /// The lowest limit of each kind that covers the user.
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
            Holder::Everyone => uid != ROOT,
        }
    }

    pub fn held_by(&self, holder: &Holder, held: &Holdings) -> Amount {
        let covered = held.iter().filter(|(uid, _)| self.covers(holder, **uid));
        covered.fold(Amount::default(), |sum, (_, own)| sum.plus(*own))
    }

    pub fn holders_name(&self, holder: &Holder) -> String {
        match holder {
            Holder::User(uid) => format!("user {}", self.name(*uid)),
            Holder::Group(group) => format!("group {group}"),
            Holder::Everyone => "everyone together".into(),
        }
    }

    /// Checks that the user may go from `before` to `after`. `held` is what all users hold now, `before` included.
    pub fn check_limits(
        &self,
        uid: u32,
        before: Amount,
        after: Amount,
        held: &Holdings,
    ) -> Result<(), Excess> {
        for (holder, limits) in self.limits(uid) {
            let now = self.held_by(&holder, held);
            if let Err(limit) = limits.check(now, now.minus(before).plus(after)) {
                return Err(Excess { words: format!("{} {limit}", self.holders_name(&holder)), holder });
            }
        }
        Ok(())
    }
}
