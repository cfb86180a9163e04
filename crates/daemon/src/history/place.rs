//! Decides where the history lies. A user's own daemon has its state folder in `/tmp`, which a reboot may empty.

use super::store::{FILE, merge, remove_side_files, side_files};
use crate::error::{Error, OnPath};
use crate::state::files::remove_leftover;
use gpuslice_admin::Home;
use nix::unistd::{User, geteuid};
use std::fs;
use std::path::Path;

/// The folder for the history of a daemon whose state folder is temporary. The user directory gives the home folder, so
/// that every environment finds the same one. The path has the host's name, since machines may share a home folder.
fn lasting_folder(home: &Home) -> Option<Home> {
    if !home.is_temporary() {
        return None;
    }
    let user = User::from_uid(geteuid()).ok()??;
    let machine = fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
    Some(Home::unresolved(user.dir.join(".local/state/gpuslice").join(machine.trim())))
}

pub fn for_reading(home: &Home) -> Home {
    match lasting_folder(home) {
        Some(lasting) if !home.path().join(FILE).exists() => lasting,
        _ => home.clone(),
    }
}

/// Adds the history in `from`, if it has one, to that in `to`, and then removes it from `from`.
pub fn move_history(from: &Home, to: &Home) -> Result<(), Error> {
    to.create()?;
    let old = from.path().join(FILE);
    if !old.exists() {
        return Ok(());
    }
    // SQLite resolves links in a path, which leads astray under `/proc/PID/root`. So it is given a copy.
    let copy = to.path().join("incoming.db");
    remove_database(&copy);
    let merged = copy_and_merge(&old, &copy, &to.path().join(FILE));
    remove_database(&copy);
    merged?;
    remove_database(&old);
    Ok(())
}

fn copy_and_merge(old: &Path, copy: &Path, new: &Path) -> Result<(), Error> {
    fs::copy(old, copy).on("copy", old)?;
    let [old_log, _] = side_files(old);
    let [copied_log, _] = side_files(copy);
    if old_log.exists() {
        fs::copy(&old_log, copied_log).on("copy", &old_log)?;
    }
    merge(copy, new).map_err(|cause| Error::History(old.into(), cause))
}

fn remove_database(path: &Path) {
    remove_leftover(path);
    remove_side_files(path);
}

/// Returns the history's folder, after moving there any history in `/tmp`.
/// For a user without a home folder, it stays in `/tmp`.
pub(crate) fn for_writing(home: &Home) -> Home {
    let Some(lasting) = lasting_folder(home) else { return home.clone() };
    match move_history(home, &lasting) {
        Ok(()) => lasting,
        Err(cause) => {
            tracing::warn!("the history stays in {:?}: {cause}", home.path());
            home.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::store::open_to_write;

    /// Leaves an hour of a workload in the folder's history. It stays in the write-ahead log.
    fn record(home: &Home, workload: &str) {
        let database = open_to_write(&home.path().join(FILE)).unwrap();
        let insert = "INSERT INTO workloads VALUES (0, 'team', ?, 'main', 'T4', 1, 1, 1, 1, 1, 1, 1, 1, 0)";
        database.execute(insert, [workload]).unwrap();
    }

    #[test]
    fn a_history_moves_with_its_log_and_joins_the_one_that_is_there() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [from, to] = folders.each_ref().map(|folder| Home::unresolved(folder.path().into()));
        record(&from, "both");
        record(&from, "moved");
        record(&to, "both");
        move_history(&from, &to).unwrap();

        let database = open_to_write(&to.path().join(FILE)).unwrap();
        let workloads = crate::history::workloads::read(&database, 0, 1).unwrap();
        let used =
            Vec::from_iter(workloads.iter().map(|workload| (&*workload.name, workload.used_card_seconds)));
        assert_eq!(used, [("both", 2.0), ("moved", 1.0)]);
        assert_eq!(fs::read_dir(from.path()).unwrap().count(), 0);
    }
}
