//! Decides where the history lies. A user's own daemon has its state folder in `/tmp`, which a reboot may empty.

use super::store::{FILE, merge, side_files};
use crate::error::Error;
use crate::state::files::remove_leftover;
use gpuslice_admin::Home;
use nix::unistd::{User, geteuid};
use std::fs;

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

fn move_over(home: &Home, lasting: &Home) -> Result<(), Error> {
    lasting.create()?;
    let old = home.path().join(FILE);
    if old.exists() {
        merge(&old, &lasting.path().join(FILE)).map_err(|cause| Error::History(old.clone(), cause))?;
        remove_leftover(&old);
        for file in side_files(&old) {
            remove_leftover(&file);
        }
    }
    Ok(())
}

/// Returns the history's folder, after moving there any history in `/tmp`.
/// For a user without a home folder, it stays in `/tmp`.
pub(crate) fn for_writing(home: &Home) -> Home {
    let Some(lasting) = lasting_folder(home) else { return home.clone() };
    match move_over(home, &lasting) {
        Ok(()) => lasting,
        Err(cause) => {
            tracing::warn!("the history stays in {:?}: {cause}", home.path());
            home.clone()
        }
    }
}
