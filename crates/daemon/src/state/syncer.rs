//! Puts lasting files on the disk, on a thread of its own. Only the caller who made a change waits for that.

use super::files::{backup_of, store_for_this_boot, sync_folder};
use crate::error::{Error, OnPath};
use gpuslice_admin::files::leads_to;
use serde::Serialize;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, mpsc};
use tokio::sync::oneshot;

enum Task {
    Sync(PathBuf),
    Tell(oneshot::Sender<()>),
}

static TASKS: LazyLock<mpsc::Sender<Task>> = LazyLock::new(|| {
    let (tasks, inbox) = mpsc::channel();
    let started =
        std::thread::Builder::new().name("syncer".into()).spawn(|| inbox.into_iter().for_each(carry_out));
    if let Err(cause) = started {
        tracing::error!("no thread can put changes on the disk at once: {cause}");
    }
    tasks
});

fn carry_out(task: Task) {
    match task {
        Task::Tell(caller) => _ = caller.send(()),
        Task::Sync(path) => match sync(&path) {
            Err(cause) if path.exists() => tracing::error!("{cause}"),
            _ => {}
        },
    }
}

fn sync(path: &Path) -> Result<(), Error> {
    let file = File::open(path).on("open", path)?;
    file.sync_all().on("write", path)?;
    let folder = path.parent().unwrap_or(path);
    sync_folder(folder)?;
    // A tenant's folder is as new as its record. What is above the state folder may be closed to us.
    let _ = folder.parent().map(sync_folder);
    if leads_to(path, &file) {
        let _ = fs::remove_file(backup_of(path));
    }
    Ok(())
}

/// The file changes at once. Until it is on the disk, its last version stays as a backup.
pub fn store_for_good(path: &Path, value: &impl Serialize, mode: u32) -> Result<(), Error> {
    // It fails for a new file, and where an older backup is still needed.
    let _ = fs::hard_link(path, backup_of(path));
    let outcome = store_for_this_boot(path, value, mode);
    let _ = TASKS.send(Task::Sync(path.into()));
    outcome
}

/// Returns once all that has been stored so far is on the disk.
pub async fn until_synced() {
    let (caller, answer) = oneshot::channel();
    let _ = TASKS.send(Task::Tell(caller));
    let _ = answer.await;
}
