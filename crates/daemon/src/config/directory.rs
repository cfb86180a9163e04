//! Users' names and groups. A directory service can be slow or down, so it is asked on threads of its own,
//! and the node goes by what it said last. That is kept in a file too.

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
    /// Their number, where they have no name.
    pub name: String,
    /// By number, with its name if it has one.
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

    /// Without the one that has the user's own name.
    pub fn shared_groups(&self) -> Vec<String> {
        let names = self.groups.iter().map(|(gid, name)| name.clone().unwrap_or(gid.to_string()));
        names.filter(|name| *name != self.name).collect()
    }

    /// It may block. None for a user whom the directory does not have.
    pub fn read(uid: u32) -> nix::Result<Option<Self>> {
        let user = match User::from_uid(uid.into()) {
            // The errors come where there is no list of users, as in our image.
            Ok(None) | Err(Errno::ENOENT | Errno::ESRCH) => return Ok(None),
            Ok(Some(user)) => user,
            Err(cause) => return Err(cause),
        };
        let mut groups = BTreeMap::new();
        for gid in getgrouplist(&CString::new(&*user.name).unwrap_or_default(), user.gid)? {
            groups.insert(gid.as_raw(), Group::from_gid(gid)?.map(|group| group.name));
        }
        Ok(Some(Self { name: user.name, groups }))
    }

    /// A service that is down only shortens the list. So a user has left a group only if that can be looked up.
    fn keeping_unreachable_groups(mut self, earlier: &Self) -> Self {
        for (&gid, name) in earlier.groups.iter().filter(|(_, name)| name.is_some()) {
            if self.groups.get(&gid) != Some(name) && !matches!(Group::from_gid(gid.into()), Ok(Some(_))) {
                self.groups.insert(gid, name.clone());
            }
        }
        self
    }
}

/// By name or number. It may block.
pub fn uid_of(user: &str) -> Result<u32, Error> {
    let by_name = User::from_name(user).ok().flatten().map(|user| user.uid.as_raw());
    by_name.or(user.parse().ok()).ok_or_else(|| Error::NoSuchUser(user.into()))
}

/// A section that names nobody limits nobody, which may be a slip of the pen. It may block.
pub fn unknown_name(config: &Config) -> Option<String> {
    let is_group = |name: &&String| {
        name.parse::<u32>().is_ok() || Group::from_name(name).is_ok_and(|group| group.is_some())
    };
    let user = config.user.keys().find(|name| uid_of(name).is_err()).map(|name| format!("user {name:?}"));
    let unknown = user
        .or_else(|| config.group.keys().find(|name| !is_group(name)).map(|name| format!("group {name:?}")));
    unknown.map(|unknown| format!("it has a section for the {unknown}, which this machine does not know"))
}

/// Unlike the runtime's own blocking threads, this one does not keep the daemon from ending.
pub async fn ask<T: Send + 'static>(question: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (reply, answer) = oneshot::channel();
    std::thread::Builder::new().name("directory".into()).spawn(|| _ = reply.send(question())).ok()?;
    tokio::time::timeout(LONG_PATIENCE, answer).await.ok()?.ok()
}

/// By user: their last known account, or else why there is none.
pub type Accounts = BTreeMap<u32, Result<Arc<Account>, String>>;

#[derive(Default)]
struct Entry {
    /// The last that the directory has given.
    account: Option<Arc<Account>>,
    /// It has said that there is no such user. Some services say so of everyone while they are down.
    is_absent: bool,
    /// Until then it is not looked up again.
    good_until: Option<Instant>,
    /// Of a lookup in progress.
    asked_at: Option<Instant>,
    failure: Option<nix::Error>,
}

impl Entry {
    fn problem(&self, uid: u32) -> Option<String> {
        let is_slow = self.asked_at.is_some_and(|at| at.elapsed() >= LONG_PATIENCE);
        let failure = self.failure.map(|cause| format!("fails ({cause})"));
        let words = failure.or(is_slow.then(|| "does not answer".into()))?;
        Some(format!("the user directory {words} for user {uid}"))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    accounts: BTreeMap<u32, Account>,
}

struct Shared {
    /// Its lock is held while the file is written.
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

    /// As it was last read. It never blocks, and starts a lookup where one is due.
    pub fn account(&self, uid: u32) -> Arc<Account> {
        let mut entries = self.0.entries.lock();
        let entry = entries.entry(uid).or_default();
        if entry.asked_at.is_none() && entry.good_until.is_none_or(|until| until <= Instant::now()) {
            let own = self.clone();
            let started =
                std::thread::Builder::new().name("directory".into()).spawn(move || own.look_up(uid));
            entry.asked_at = started.ok().map(|_| Instant::now());
        }
        entry.account.clone().unwrap_or_else(|| Arc::new(Account::nameless(uid)))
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
        entry.good_until =
            Some(Instant::now() + if account.is_some() { ACCOUNT_LIFE } else { PAUSE_AFTER_FAILURE });
        let has_changed = account.is_some() && entry.account != account;
        entry.account = account.or(entry.account.take());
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
        let _ = write_durably(&path, &Stored { version: FORMAT_VERSION, accounts }, 0o600);
    }

    /// For the start, so that the tenants that are taken over have their users' names.
    pub(crate) fn learn(&self, uids: impl Iterator<Item = u32>) {
        uids.for_each(|uid| drop(self.account(uid)));
        let is_awaited = |entry: &Entry| entry.account.is_none() && entry.asked_at.is_some();
        let began = Instant::now();
        while began.elapsed() < SHORT_PATIENCE && self.0.entries.lock().values().any(is_awaited) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// For before a request for a slice reaches the node.
    pub(crate) async fn await_news(&self, uid: u32) {
        let has_answer = |entry: &Entry| entry.account.is_some() || entry.is_absent;
        let is_known = self.0.entries.lock().get(&uid).is_some_and(has_answer);
        self.await_answer(uid, if is_known { SHORT_PATIENCE } else { LONG_PATIENCE }).await;
    }

    /// For a request that only shows the name.
    pub(crate) async fn await_name(&self, uid: u32) {
        self.await_answer(uid, SHORT_PATIENCE).await;
    }

    async fn await_answer(&self, uid: u32, patience: Duration) {
        self.account(uid);
        let until_answered = async {
            loop {
                let answered = self.0.answered.notified();
                if self.0.entries.lock().get(&uid).is_none_or(|entry| entry.asked_at.is_none()) {
                    return;
                }
                answered.await;
            }
        };
        let _ = tokio::time::timeout(patience, until_answered).await;
    }

    /// Of the user that a request names, if it names one.
    pub(crate) async fn uid_of(&self, user: Option<String>) -> Result<Option<u32>, Error> {
        let Some(user) = user else { return Ok(None) };
        let silent = Error::UnknownUser(format!("the user directory does not answer for user {user:?}"));
        ask(move || uid_of(&user)).await.ok_or(silent)?.map(Some)
    }

    /// Their number, where they have no name.
    pub fn name(&self, uid: u32) -> String {
        self.account(uid).name.clone()
    }

    /// Of these users, as far as they are known now.
    pub(crate) fn accounts(&self, uids: impl Iterator<Item = u32>) -> Accounts {
        let standing = |uid| {
            self.account(uid);
            let problem = match self.0.entries.lock().entry(uid).or_default() {
                Entry { account: Some(account), .. } => return (uid, Ok(account.clone())),
                Entry { is_absent: true, .. } => Some(format!("the user directory does not have user {uid}")),
                entry => entry.problem(uid),
            };
            (uid, Err(problem.unwrap_or_else(|| format!("user {uid} has not been looked up yet"))))
        };
        uids.map(standing).collect()
    }

    /// Has each user looked up again at the next use.
    pub(crate) fn expire(&self) {
        self.0.entries.lock().values_mut().for_each(|entry| entry.good_until = None);
    }

    /// It also has that user looked up again, who may never come back to ask.
    pub(crate) fn problem(&self) -> Option<String> {
        let (uid, problem) =
            self.0.entries.lock().iter().find_map(|(&uid, entry)| Some((uid, entry.problem(uid)?)))?;
        self.account(uid);
        Some(problem)
    }
}
