//! The machine's users, and what the settings allow each.

use super::file::{Config, UserRules};
use crate::error::Error;
use gpuslice_allocation::{Amount, Limits, Memory, Share};
use nix::unistd::{Group, User, getgrouplist};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A directory service can be slow, and groups change rarely.
const ACCOUNT_LIFE: Duration = Duration::from_secs(60);
const USUAL_MEMORY: Memory = Memory::Millionths(250_000);

struct Account {
    name: String,
    /// Each by its name and by its number.
    groups: Vec<String>,
    read_at: Instant,
}

impl Account {
    fn read(uid: u32) -> Option<Self> {
        let user = User::from_uid(uid.into()).ok()??;
        let gids = getgrouplist(&CString::new(&*user.name).ok()?, user.gid).ok()?;
        let names = gids.iter().filter_map(|&gid| Some(Group::from_gid(gid).ok()??.name));
        Some(Self {
            groups: names.chain(gids.iter().map(ToString::to_string)).collect(),
            name: user.name,
            read_at: Instant::now(),
        })
    }
}

/// By name or number.
pub fn uid_of(user: &str) -> Result<u32, Error> {
    let by_name = User::from_name(user).ok().flatten().map(|user| user.uid.as_raw());
    by_name.or(user.parse().ok()).ok_or_else(|| Error::NoSuchUser(user.into()))
}

#[derive(Default)]
pub struct Users {
    config: Config,
    accounts: RefCell<BTreeMap<u32, Arc<Account>>>,
}

impl Users {
    pub fn new(config: Config) -> Self {
        Self { config, accounts: RefCell::default() }
    }

    /// A section that names nobody limits nobody, which may be a slip of the pen.
    pub fn unknown_name(&self) -> Option<String> {
        let is_group = |name: &&String| {
            name.parse::<u32>().is_ok() || Group::from_name(name).is_ok_and(|group| group.is_some())
        };
        let user =
            self.config.user.keys().find(|name| uid_of(name).is_err()).map(|name| format!("user {name:?}"));
        let unknown = user.or_else(|| {
            self.config.group.keys().find(|name| !is_group(name)).map(|name| format!("group {name:?}"))
        });
        unknown.map(|unknown| format!("it has a section for the {unknown}, which this machine does not know"))
    }

    /// While the directory is out of reach, an account stays as it was last read.
    fn account(&self, uid: u32) -> Arc<Account> {
        let known = self.accounts.borrow().get(&uid).cloned();
        known.clone().filter(|account| account.read_at.elapsed() < ACCOUNT_LIFE).unwrap_or_else(|| {
            let (name, groups) =
                known.map_or((uid.to_string(), Vec::new()), |old| (old.name.clone(), old.groups.clone()));
            let account =
                Arc::new(Account::read(uid).unwrap_or(Account { name, groups, read_at: Instant::now() }));
            self.accounts.borrow_mut().insert(uid, account.clone());
            account
        })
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
        self.config.group.iter().filter(move |(name, _)| account.groups.contains(name))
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

    pub fn may_have_high_priority(&self, uid: u32) -> bool {
        self.rule(uid, |rules| rules.high_priority, Clone::clone).unwrap_or(false)
    }

    /// Whether the user may go from `before` to `after`, beside what all users hold now, `before` included.
    pub fn check_limits(
        &self,
        uid: u32,
        before: Amount,
        after: Amount,
        held: &BTreeMap<u32, Amount>,
    ) -> Result<(), String> {
        let check = |holder: String, limits: Limits, covers: &dyn Fn(u32) -> bool| {
            if limits == Limits::default() {
                return Ok(());
            }
            let now = held
                .iter()
                .filter(|(uid, _)| covers(**uid))
                .fold(Amount::default(), |sum, (_, own)| sum.plus(*own));
            limits.check(now, now.minus(before).plus(after)).map_err(|limit| format!("{holder} {limit}"))
        };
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
        for limits in [own].into_iter().chain(self.own_section(uid).map(total)) {
            check(format!("user {}", self.name(uid)), limits, &|other| other == uid)?;
        }
        for (group, rules) in self.group_sections(uid) {
            check(format!("group {group}"), total(rules), &|other| {
                self.account(other).groups.contains(group)
            })?;
        }
        check("everyone together".into(), total(&self.config.everyone), &|_| true)
    }
}
