//! Where the history lies. A user's own daemon has its state folder in `/tmp`, which a reboot may empty.

use super::store::{FILE, merge, side_files};
use crate::error::Error;
use gpuslice_admin::Home;
use nix::unistd::{User, geteuid};
use std::fs;

/// By the user directory, so that every environment finds the same. Machines may share a home folder.
fn lasting_folder(home: &Home) -> Option<Home> {
    if !home.is_temporary() {
        return None;
    }
    let user = User::from_uid(geteuid()).ok()??;
    let machine = fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
    Some(Home::unresolved(user.dir.join(".local/state/gpuslice").join(machine.trim())))
}

pub fn for_reading(home: &Home) -> Home {
    lasting_folder(home).filter(|_| !home.path().join(FILE).exists()).unwrap_or(home.clone())
}

fn move_over(home: &Home, lasting: &Home) -> Result<(), Error> {
    lasting.create()?;
    let old = home.path().join(FILE);
    if old.exists() {
        merge(&old, &lasting.path().join(FILE)).map_err(|cause| Error::History(old.clone(), cause))?;
        let _ = fs::remove_file(&old);
        side_files(&old).iter().for_each(|file| _ = fs::remove_file(file));
    }
    Ok(())
}

/// It takes along what is in `/tmp`. For a user without a home folder, the history stays there.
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
