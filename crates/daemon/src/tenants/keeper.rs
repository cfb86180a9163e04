//! Gives names again to a tenant's files that were removed while its processes have them mapped.
//!
//! The kernel makes no hard link to such a file, so the names are links to the descriptors of a small
//! process. That process outlasts the daemon, and so the next daemon finds the same files.

use crate::error::{Error, OnPath};
use gpuslice_admin::files::is_locked;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{io, os::fd::AsFd, process::Command, thread, time::Duration};

/// Starts a keeper with the files as its descriptors 0, 1 and 2, and links the names of the lost files to those.
///
/// `usage` must be the second file, since `keep_files` looks for it there. Only this user and root can follow the links.
pub fn link_through_keeper(
    files: [(PathBuf, &File); 3],
    is_lost: impl Fn(&Path, &File) -> bool,
) -> Result<(), Error> {
    let [(_, first), (usage_path, usage), (_, third)] = &files;
    let start = || {
        let mut keeper = Command::new("/proc/self/exe");
        keeper.arg0("gpuslice").arg("keep-files").current_dir("/").process_group(0);
        keeper.stdin(first.try_clone()?).stdout(usage.try_clone()?).stderr(third.try_clone()?).spawn()
    };
    let mut keeper = start().on("keep", usage_path)?;
    let pid = keeper.id();
    // Without this thread the keeper works all the same, and only stays a zombie after its end.
    let _ = thread::Builder::new().spawn(move || keeper.wait());
    for (descriptor, (path, file)) in files.iter().enumerate() {
        if !is_lost(path, file) {
            continue;
        }
        // Usually nothing has the name. If something keeps it, `symlink` fails and reports that.
        let _ = fs::remove_file(path);
        symlink(format!("/proc/{pid}/fd/{descriptor}"), path).on("create", path)?;
    }
    Ok(())
}

/// Returns true for a link to a file that has no name any more. The daemon follows no other link in a tenant's folder.
pub fn is_keepers_link(path: &Path) -> bool {
    path.is_symlink() && fs::metadata(path).is_ok_and(|file| file.nlink() == 0)
}

/// The keeper's whole work. It ends after the tenant's last GPU process, when the daemon makes new files.
pub fn keep_files() -> io::Result<()> {
    let usage = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut idle_seconds = 0;
    while idle_seconds < 2 {
        thread::sleep(Duration::from_secs(1));
        idle_seconds = if is_locked(&usage, 0, 0) { 0 } else { idle_seconds + 1 };
    }
    Ok(())
}
