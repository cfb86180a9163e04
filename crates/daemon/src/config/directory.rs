//! Users' names and groups. A directory service can be slow or down, so it is asked on threads of its own,
//! and the node goes by what it said last. That is kept in a file too.

use crate::error::Error;
use crate::state::files::{read_stored, write_durably};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_admin::Home;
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
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// How long a request waits for news of a user who is known, and of one who is not.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);
const LONG_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// Their number, where they have no name.
    pub name: String,
    /// Each by its name and by its number.
    pub groups: Vec<String>,
}

impl Account {
    fn nameless(uid: u32) -> Self {
        Self { name: uid.to_string(), groups: Vec::new() }
    }

    /// It may block. None for a user whom the directory does not have.
    pub fn read(uid: u32) -> nix::Result<Option<Self>> {
        let Some(user) = User::from_uid(uid.into())? else { return Ok(None) };
        let mut groups = Vec::new();
        for gid in getgrouplist(&CString::new(&*user.name).unwrap_or_default(), user.gid)? {
            groups.push(gid.to_string());
            groups.extend(Group::from_gid(gid)?.map(|group| group.name));
        }
        Ok(Some(Self { name: user.name, groups }))
    }
}

/// By name or number. It may block.
pub fn uid_of(user: &str) -> Result<u32, Error> {
    let by_name = User::from_name(user).ok().flatten().map(|user| user.uid.as_raw());
    by_name.or(user.parse().ok()).ok_or_else(|| Error::NoSuchUser(user.into()))
}

/// Unlike the runtime's own blocking threads, this one does not keep the daemon from ending.
pub async fn ask<T: Send + 'static>(question: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (reply, answer) = oneshot::channel();
    std::thread::Builder::new().name("directory".into()).spawn(|| _ = reply.send(question())).ok()?;
    tokio::time::timeout(LONG_PATIENCE, answer).await.ok()?.ok()
}

#[derive(Default)]
struct Entry {
    account: Option<Arc<Account>>,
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
        let answer = Account::read(uid);
        let mut entries = self.0.entries.lock();
        let entry = entries.entry(uid).or_default();
        let before = entry.account.clone();
        entry.asked_at = None;
        entry.failure = answer.as_ref().err().copied();
        entry.good_until =
            Some(Instant::now() + if answer.is_ok() { ACCOUNT_LIFE } else { PAUSE_AFTER_FAILURE });
        match answer {
            Ok(Some(account)) => entry.account = Some(Arc::new(account)),
            // Some services say so of every user while they are down.
            Ok(None) => _ = entry.account.get_or_insert_with(|| Arc::new(Account::nameless(uid))),
            Err(_) => {}
        }
        let has_changed = entry.account != before;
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

    /// For the start, before anything is served.
    pub(crate) fn learn_unknown(&self, uids: impl Iterator<Item = u32>) {
        for uid in std::collections::BTreeSet::from_iter(uids) {
            if self.check_known(uid).is_err() {
                self.look_up(uid);
            }
        }
    }

    /// For before a request reaches the node.
    pub(crate) async fn await_news(&self, uid: u32) {
        let patience = if self.check_known(uid).is_ok() { SHORT_PATIENCE } else { LONG_PATIENCE };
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

    /// Fails for a user whose name and groups have never been read.
    pub(crate) fn check_known(&self, uid: u32) -> Result<(), Error> {
        let entries = self.0.entries.lock();
        let entry = entries.get(&uid);
        if entry.is_some_and(|entry| entry.account.is_some()) {
            return Ok(());
        }
        let problem = entry.and_then(|entry| entry.problem(uid));
        Err(Error::UnknownUser(problem.unwrap_or_else(|| format!("user {uid} has not been looked up yet"))))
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
