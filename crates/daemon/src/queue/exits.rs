//! Tells the daemon at once when a tenant's process ends, so that the next job need not wait for its next round.

use crate::os::processes::ProcessId;
use crate::os::startup::descriptor_limit;
use std::sync::Arc;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

/// The watch takes at most one in this many of the daemon's descriptors.
const DESCRIPTORS_PER_WATCHED: usize = 8;

pub struct ExitWatch {
    ended: Arc<Notify>,
    /// The watch belongs to the node's thread, which is outside this runtime.
    runtime: Handle,
    /// A process stays in the list after its end, so that the end is told only once.
    watched: Vec<Watched>,
}

struct Watched {
    process: ProcessId,
    task: JoinHandle<()>,
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl ExitWatch {
    pub fn new(ended: Arc<Notify>, runtime: Handle) -> Self {
        Self { ended, runtime, watched: Vec::new() }
    }

    /// Watches these processes and no others. None is watched before Linux 5.3, or where descriptors are short.
    pub fn watch(&mut self, mut processes: Vec<ProcessId>) {
        if !processes.is_empty() && processes.len() * DESCRIPTORS_PER_WATCHED > descriptor_limit() {
            processes.clear();
        }
        self.watched.retain(|watched| processes.contains(&watched.process));
        for process in processes {
            if self.watched.iter().any(|watched| watched.process == process) {
                continue;
            }
            let Some(pidfd) = process.open_in(&self.runtime) else { continue };
            let ended = self.ended.clone();
            let task = self.runtime.spawn(async move {
                // The wait fails only as the runtime shuts down.
                if pidfd.readable().await.is_ok() {
                    ended.notify_one();
                }
            });
            self.watched.push(Watched { process, task });
        }
    }
}
