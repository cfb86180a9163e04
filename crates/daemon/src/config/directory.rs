//! Users' names and groups. A directory service can be slow or down, so it is asked on threads of its own,
//! and the node goes by its last answers. Those are kept in a file too.

use super::file::Config;
use crate::error::Error;
use crate::state::files::{read_stored, write_durably};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_admin::Home;
use nix::errno::Errno;
use nix::unistd::{Group, User, getgrouplist};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Notify, oneshot};

const FILE: &str = "accounts.json";
/// Groups change rarely.
const ACCOUNT_LIFE: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);
/// How long a request waits for news of a user who is known, and of one who is not.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);
const LONG_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// A user without a name has their number here.
    pub name: String,
    /// Each group's number, with its name if it has one.
    groups: BTreeMap<u32, Option<String>>,
}

impl Account {
    pub fn nameless(uid: u32) -> Self {
        Self { name: uid.to_string(), groups: BTreeMap::new() }
    }

    /// The group is given by its name or number.
    pub fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|(gid, name)| name.as_deref() == Some(group) || group.parse() == Ok(*gid))
    }

    /// The names of the user's groups, without the one that has the user's own name.
    pub fn shared_groups(&self) -> Vec<String> {
        let names = self.groups.iter().map(|(gid, name)| name.clone().unwrap_or(gid.to_string()));
        names.filter(|name| *name != self.name).collect()
    }

    /// Asks the directory, which may block. Returns None for a user whom it does not have.
    pub fn read(uid: u32) -> nix::Result<Option<Self>> {
        let user = match User::from_uid(uid.into()) {
            // These two errors come where there is no list of users, as in gpuslice's image.
            Ok(None) | Err(Errno::ENOENT | Errno::ESRCH) => return Ok(None),
            Ok(Some(user)) => user,
            Err(cause) => return Err(cause),
        };
        let mut groups = BTreeMap::new();
        for gid in getgrouplist(&CString::new(&*user.name).unwrap_or_default(), user.gid)? {
            let name = Group::from_gid(gid)?.map(|group| group.name);
            groups.insert(gid.as_raw(), name);
        }
        Ok(Some(Self { name: user.name, groups }))
    }

    /// A directory service that is down gives a shorter list of groups, and no error. So a user counts as having left a
    /// group only if that group can be looked up.
    fn keeping_unreachable_groups(mut self, earlier: &Self) -> Self {
        for (&gid, name) in earlier.groups.iter().filter(|(_, name)| name.is_some()) {
            if self.groups.get(&gid) != Some(name) && !matches!(Group::from_gid(gid.into()), Ok(Some(_))) {
                self.groups.insert(gid, name.clone());
            }
        }
        self
    }
}

/// Finds a user by name or number. The lookup may block.
pub fn uid_of(user: &str) -> Result<u32, Error> {
    let by_name = User::from_name(user).ok().flatten().map(|user| user.uid.as_raw());
    by_name.or(user.parse().ok()).ok_or_else(|| Error::NoSuchUser(user.into()))
}

/// Describes the first section for a user or group that does not exist.
/// Such a section limits nobody, and may be a typo.
/// The lookups may block.
pub fn unknown_name(config: &Config) -> Option<String> {
    let is_group = |name: &&String| {
        name.parse::<u32>().is_ok() || Group::from_name(name).is_ok_and(|group| group.is_some())
    };
    let unknown = if let Some(name) = config.user.keys().find(|name| uid_of(name).is_err()) {
        format!("user {name:?}")
    } else {
        let name = config.group.keys().find(|name| !is_group(name))?;
        format!("group {name:?}")
    };
    Some(format!("it has a section for the {unknown}, which this machine does not know"))
}

/// Runs a call that may block on a thread of its own. Returns None if it takes too long, or no thread can be started.
/// Unlike the runtime's own blocking threads, this one does not keep the daemon from ending.
pub async fn ask<T: Send + 'static>(question: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (reply, answer) = oneshot::channel();
    let run = || {
        // The send fails only if the caller has stopped waiting.
        let _ = reply.send(question());
    };
    std::thread::Builder::new().name("directory".into()).spawn(run).ok()?;
    tokio::time::timeout(LONG_PATIENCE, answer).await.ok()?.ok()
}

/// Each uid's last known account, or else the reason why there is none.
pub type Accounts = BTreeMap<u32, Result<Arc<Account>, String>>;

#[derive(Default)]
struct Entry {
    /// The last account that the directory has given.
    account: Option<Arc<Account>>,
    /// The directory has said that there is no such user. Some services say so of everyone while they are down.
    is_absent: bool,
    /// The user is not looked up again before this time.
    good_until: Option<Instant>,
    /// The start of the lookup that is in progress, if one is.
    asked_at: Option<Instant>,
    failure: Option<nix::Error>,
}

impl Entry {
    fn problem(&self, uid: u32) -> Option<String> {
        let is_slow = self.asked_at.is_some_and(|at| at.elapsed() >= LONG_PATIENCE);
        let words = match self.failure {
            Some(cause) => format!("fails ({cause})"),
            None if is_slow => "does not answer".into(),
            None => return None,
        };
        Some(format!("the user directory {words} for user {uid}"))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    accounts: BTreeMap<u32, Account>,
}

struct Shared {
    /// The path's lock is held while the file is written.
    path: Mutex<PathBuf>,
    entries: Mutex<BTreeMap<u32, Entry>>,
    answered: Notify,
}

#[derive(Clone)]
pub struct Directory(Arc<Shared>);

impl Directory {
    pub(crate) fn load(home: &Home) -> Result<Self, Error> {
        let path = home.path().join(FILE);
        let stored: Stored = read_stored(&path)?.unwrap_or_default();
        let entry = |(uid, account)| (uid, Entry { account: Some(Arc::new(account)), ..Entry::default() });
        let entries = Mutex::new(stored.accounts.into_iter().map(entry).collect());
        Ok(Self(Arc::new(Shared { path: Mutex::new(path), entries, answered: Notify::new() })))
    }

    /// Returns the account as it was last read. It never blocks, and starts a lookup where one is due.
    pub fn account(&self, uid: u32) -> Arc<Account> {
        let mut entries = self.0.entries.lock();
        let entry = entries.entry(uid).or_default();
        if entry.asked_at.is_none() && entry.good_until.is_none_or(|until| until <= Instant::now()) {
            let own = self.clone();
            let started =
                std::thread::Builder::new().name("directory".into()).spawn(move || own.look_up(uid));
            // Where no thread can be started, the next call tries again.
            if started.is_ok() {
                entry.asked_at = Some(Instant::now());
            }
        }
        entry.account.clone().unwrap_or_else(|| Arc::new(Account::nameless(uid)))
    }

    fn start_lookup_if_due(&self, uid: u32) {
        self.account(uid);
    }

    fn look_up(&self, uid: u32) {
        let earlier = self.account(uid);
        let answer = Account::read(uid).map(|found| Some(found?.keeping_unreachable_groups(&earlier)));
        let mut entries = self.0.entries.lock();
        let entry = entries.entry(uid).or_default();
        entry.asked_at = None;
        entry.failure = answer.as_ref().err().copied();
        entry.is_absent = matches!(answer, Ok(None));
        let account = answer.ok().flatten().map(Arc::new);
        let life = if account.is_some() { ACCOUNT_LIFE } else { PAUSE_AFTER_FAILURE };
        entry.good_until = Some(Instant::now() + life);
        let has_changed = account.is_some() && entry.account != account;
        if account.is_some() {
            entry.account = account;
        }
        drop(entries);
        self.0.answered.notify_waiters();
        if has_changed {
            self.save();
        }
    }

    fn save(&self) {
        let path = self.0.path.lock();
        let known = |(uid, entry): (&u32, &Entry)| Some((*uid, entry.account.as_deref()?.clone()));
        let accounts = self.0.entries.lock().iter().filter_map(known).collect();
        // Without the file, the next daemon only has to ask the directory again.
        let _ = write_durably(&path, &Stored { version: FORMAT_VERSION, accounts }, 0o600);
    }

    /// Looks these users up as the daemon starts, and waits briefly,
    /// so that the tenants taken over have their users' names.
    pub(crate) fn learn(&self, uids: impl Iterator<Item = u32>) {
        for uid in uids {
            self.start_lookup_if_due(uid);
        }
        let is_awaited = |entry: &Entry| entry.account.is_none() && entry.asked_at.is_some();
        let began = Instant::now();
        while began.elapsed() < SHORT_PATIENCE && self.0.entries.lock().values().any(is_awaited) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Waits for a fresh account, before the user's request for a slice reaches the node.
    pub(crate) async fn await_news(&self, uid: u32) {
        let has_answer = |entry: &Entry| entry.account.is_some() || entry.is_absent;
        let is_known = self.0.entries.lock().get(&uid).is_some_and(has_answer);
        self.await_answer(uid, if is_known { SHORT_PATIENCE } else { LONG_PATIENCE }).await;
    }

    /// Waits only briefly for the account, since the request needs no more than a name to show.
    pub(crate) async fn await_name(&self, uid: u32) {
        self.await_answer(uid, SHORT_PATIENCE).await;
    }

    async fn await_answer(&self, uid: u32, patience: Duration) {
        self.start_lookup_if_due(uid);
        let until_answered = async {
            loop {
                let answered = self.0.answered.notified();
                if self.0.entries.lock().get(&uid).is_none_or(|entry| entry.asked_at.is_none()) {
                    return;
                }
                answered.await;
            }
        };
        // After a timeout, the request goes by the last known account.
        let _ = tokio::time::timeout(patience, until_answered).await;
    }

    /// Finds the uid of the user that a request names, if it names one.
    pub(crate) async fn uid_of(&self, user: Option<String>) -> Result<Option<u32>, Error> {
        let Some(user) = user else { return Ok(None) };
        let silent = Error::UnknownUser(format!("the user directory does not answer for user {user:?}"));
        ask(move || uid_of(&user)).await.ok_or(silent)?.map(Some)
    }

    /// Returns the user's name, or their number if they have none.
    pub fn name(&self, uid: u32) -> String {
        self.account(uid).name.clone()
    }

    /// Returns these users' accounts, as far as they are known now.
    pub(crate) fn accounts(&self, uids: impl Iterator<Item = u32>) -> Accounts {
        let mut accounts = Accounts::new();
        for uid in uids {
            self.start_lookup_if_due(uid);
            let account = match self.0.entries.lock().entry(uid).or_default() {
                Entry { account: Some(account), .. } => Ok(account.clone()),
                Entry { is_absent: true, .. } => Err(format!("the user directory does not have user {uid}")),
                entry => Err(entry
                    .problem(uid)
                    .unwrap_or_else(|| format!("user {uid} has not been looked up yet"))),
            };
            accounts.insert(uid, account);
        }
        accounts
    }

    /// Has each user looked up again at the next use.
    pub(crate) fn expire(&self) {
        for entry in self.0.entries.lock().values_mut() {
            entry.good_until = None;
        }
    }

    /// Describes the first lookup that has failed or hangs.
    /// It also repeats that lookup, as the user may never come back.
    pub(crate) fn problem(&self) -> Option<String> {
        let (uid, problem) =
            self.0.entries.lock().iter().find_map(|(&uid, entry)| Some((uid, entry.problem(uid)?)))?;
        self.start_lookup_if_due(uid);
        Some(problem)
    }
}
