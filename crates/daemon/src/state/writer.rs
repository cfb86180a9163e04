//! Changes files on a thread of its own, since a disk can hang. Only the caller who made a change waits for it.

use super::files::{store_for_this_boot, write_durably};
use crate::error::Error;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{io, thread, time::Duration};
use tokio::sync::oneshot;

const RETRY: Duration = Duration::from_secs(1);

type Change = Box<dyn Fn(&Path) -> Result<(), Error> + Send>;

type Failures = BTreeMap<PathBuf, String>;

enum Task {
    Change(PathBuf, Change),
    /// The answer has the cause of each change that has failed.
    Tell(oneshot::Sender<Failures>),
}

/// The thread ends with the last of these.
#[derive(Clone)]
pub struct Writer(mpsc::Sender<Task>);

/// Keeps the changes that fail.
fn carry_out(pending: &mut BTreeMap<PathBuf, Change>) -> Failures {
    let outcomes = pending.iter().map(|(path, change)| (path, change(path)));
    let failures: Failures =
        outcomes.filter_map(|(path, outcome)| Some((path.clone(), outcome.err()?.to_string()))).collect();
    pending.retain(|path, _| failures.contains_key(path));
    failures
}

fn run(inbox: mpsc::Receiver<Task>) {
    let mut pending = BTreeMap::new();
    loop {
        let was_failing = !pending.is_empty();
        let first = match inbox.recv_timeout(if was_failing { RETRY } else { Duration::MAX }) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let mut callers = Vec::new();
        for task in first.into_iter().chain(inbox.try_iter()) {
            match task {
                Task::Change(path, change) => drop(pending.insert(path, change)),
                Task::Tell(caller) => callers.push(caller),
            }
        }
        let failures = carry_out(&mut pending);
        failures.values().filter(|_| !was_failing).for_each(|cause| tracing::error!("{cause}"));
        callers.into_iter().for_each(|caller| _ = caller.send(failures.clone()));
    }
}

impl Writer {
    pub fn start() -> io::Result<Self> {
        let (tasks, inbox) = mpsc::channel();
        thread::Builder::new().name("writer".into()).spawn(|| run(inbox))?;
        Ok(Self(tasks))
    }

    /// It is tried until it works, or until a later change of the same file takes its place.
    pub fn change(&self, path: PathBuf, change: impl Fn(&Path) -> Result<(), Error> + Send + 'static) {
        let _ = self.0.send(Task::Change(path, Box::new(change)));
    }

    pub fn store_for_good(&self, path: PathBuf, value: impl Serialize + Send + 'static, mode: u32) {
        self.change(path, move |path| write_durably(path, &value, mode));
    }

    pub fn store_for_this_boot(&self, path: PathBuf, value: impl Serialize + Send + 'static) {
        self.change(path, move |path| store_for_this_boot(path, &value, 0o644));
    }

    /// Returns once each change so far has been made, or has failed.
    pub async fn until_done(&self) -> Failures {
        let (caller, answer) = oneshot::channel();
        let _ = self.0.send(Task::Tell(caller));
        answer.await.unwrap_or_default()
    }

    /// As `until_done`. It fails with the cause if the change of this file has.
    pub async fn until_changed(&self, path: &Path) -> Result<(), String> {
        self.until_done().await.remove(path).map_or(Ok(()), Err)
    }
}
