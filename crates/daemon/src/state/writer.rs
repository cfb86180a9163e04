//! Changes files on a thread of its own, since a disk can hang. Only the caller who made a change waits for it.

use super::files::{store_for_this_boot, write_durably};
use crate::error::Error;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{io, mem, thread, time::Duration};
use tokio::sync::oneshot;

const RETRY: Duration = Duration::from_secs(1);

type Change = Box<dyn Fn(&Path) -> Result<(), Error> + Send>;

type Failures = BTreeMap<PathBuf, String>;

enum Task {
    Change(PathBuf, Change),
    /// The answer has the cause of each change that has failed.
    Tell(oneshot::Sender<Failures>),
}

/// A handle to the writing thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub struct Writer(mpsc::Sender<Task>);

/// Makes the pending changes. Those that fail stay pending.
fn carry_out(pending: &mut BTreeMap<PathBuf, Change>) -> Failures {
    let mut failures = Failures::new();
    for (path, change) in pending.iter() {
        if let Err(cause) = change(path) {
            failures.insert(path.clone(), cause.to_string());
        }
    }
    pending.retain(|path, _| failures.contains_key(path));
    failures
}

fn run(inbox: mpsc::Receiver<Task>) {
    let mut pending = BTreeMap::new();
    let mut failures = Failures::new();
    loop {
        let first = match inbox.recv_timeout(if pending.is_empty() { Duration::MAX } else { RETRY }) {
            Ok(task) => Some(task),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let mut callers = Vec::new();
        for task in first.into_iter().chain(inbox.try_iter()) {
            match task {
                Task::Change(path, change) => {
                    pending.insert(path, change);
                }
                Task::Tell(caller) => callers.push(caller),
            }
        }
        let earlier_failures = mem::replace(&mut failures, carry_out(&mut pending));
        for (path, cause) in &failures {
            // A disk that stays full would otherwise be logged at each retry.
            if !earlier_failures.contains_key(path) {
                tracing::error!("{cause}");
            }
        }
        for caller in callers {
            // The send fails only if the caller has stopped waiting.
            let _ = caller.send(failures.clone());
        }
    }
}

impl Writer {
    pub fn start() -> io::Result<Self> {
        let (tasks, inbox) = mpsc::channel();
        thread::Builder::new().name("writer".into()).spawn(|| run(inbox))?;
        Ok(Self(tasks))
    }

    fn send(&self, task: Task) {
        // The thread lasts as long as any handle does.
        let _ = self.0.send(task);
    }

    /// The change is tried until it works, or until a later change of the same file takes its place.
    pub fn change(&self, path: PathBuf, change: impl Fn(&Path) -> Result<(), Error> + Send + 'static) {
        self.send(Task::Change(path, Box::new(change)));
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
        self.send(Task::Tell(caller));
        answer.await.unwrap_or_default()
    }

    /// Waits as `until_done` does. Returns the cause if the change of this file has failed.
    pub async fn until_changed(&self, path: &Path) -> Result<(), String> {
        self.until_done().await.remove(path).map_or(Ok(()), Err)
    }
}
