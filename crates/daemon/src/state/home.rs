//! The daemon's hold on its state folder.

use super::files::{remove_leftover, remove_leftover_folder, set_mode};
use super::storage::{OWNER_FILE, QUEUE, RUNTIME_LINK, TENANTS};
use crate::error::{Error, OnPath};
use gpuslice_abi::AUTO_SOCKET;
use gpuslice_admin::files::{self, leads_to};
use gpuslice_admin::home::{LAST_SEEN, LOCK, SOCKET};
use gpuslice_admin::{Home, lease::Lease};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, geteuid};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

const RUNTIME_FOLDERS: [&str; 4] = [TENANTS, QUEUE, "trials", "mps"];
const FOLDERS: [&str; 4] = ["devices", "lib", "spare", "sim"];
const FILES: [&str; 18] = [
    RUNTIME_LINK,
    LOCK,
    SOCKET,
    AUTO_SOCKET,
    LAST_SEEN,
    "history.db",
    "history.db-wal",
    "history.db-shm",
    "accounts.json",
    super::clock::FILE,
    "policies.json",
    "drained.json",
    "pods.json",
    "health.json",
    "proofs.json",
    "limits.json",
    "last-good-config.toml",
    "daemon.log",
];

/// Removes what a daemon keeps in its state folder and runtime folder, and nothing else.
pub fn clear_home(home: &Home) {
    let runtime = home.path().join(RUNTIME_LINK);
    for folder in RUNTIME_FOLDERS {
        remove_leftover_folder(&runtime.join(folder));
        remove_leftover_folder(&home.path().join(folder));
    }
    remove_leftover(&runtime.join(OWNER_FILE));
    for folder in FOLDERS {
        remove_leftover_folder(&home.path().join(folder));
    }
    for file in FILES {
        remove_leftover(&home.path().join(file));
    }
}

/// Once root has set the machine up, no other user's daemon gives out its cards.
pub fn check_no_system_daemon(own: &Home) -> Result<(), Error> {
    let is_barred = !geteuid().is_root() && !own.is_system() && Home::system().is_set_up();
    if is_barred { Err(Error::RootsMachine) } else { Ok(()) }
}

/// The folder is held in two ways: the lease outlasts its removal,
/// and the file lock reaches into other network namespaces.
pub struct HomeLock {
    home: Home,
    lease: Lease,
    owner: u32,
    mode: u32,
    files: LockedFiles,
}

struct LockedFiles {
    /// The lock file, which has the daemon's pid in it.
    lock: File,
    folder: File,
}

impl LockedFiles {
    fn take(home: &Home) -> Result<Self, Error> {
        let path = home.path().join(LOCK);
        let lock = File::options().create(true).append(true).open(&path).on("create", &path)?;
        match files::lock(&lock) {
            Err(Errno::EAGAIN | Errno::EACCES) => return Err(Error::AlreadyRunning(home.path().into())),
            locked => locked.on("lock", &path)?,
        }
        // The pid is left out on a full disk, which must not keep the daemon from its tenants.
        let _ = lock.set_len(0).and_then(|()| writeln!(&lock, "{}", std::process::id()));
        let folder = File::open(home.path()).on("open", home.path())?;
        // systemd-tmpfiles spares a folder that has this lock. The daemon works without it too.
        let _ = folder.try_lock_shared();
        Ok(Self { lock, folder })
    }
}

impl HomeLock {
    /// Makes the folder this daemon's.
    pub fn take(home: &Home) -> Result<Self, Error> {
        let path = home.path();
        home.create()?;
        // Of a shim on a noexec mount the loader would only warn, and the program would run with no limit.
        if statvfs(path).on("inspect", path)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(home.unfit("it is mounted noexec, so the shim could not be loaded from it").into());
        }
        let lease = Lease::take(&home.lease_address()).on("lock", path)?;
        let lease = lease.ok_or_else(|| Error::AlreadyRunning(path.into()))?;
        if home.is_system() && home.is_set_up() && access(path, AccessFlags::W_OK) == Err(Errno::EACCES) {
            return Err(Error::RootsFolder(path.join(LAST_SEEN)));
        }
        let metadata = fs::symlink_metadata(path).on("inspect", path)?;
        let files = LockedFiles::take(home)?;
        Ok(Self { home: home.clone(), lease, owner: metadata.uid(), mode: metadata.mode(), files })
    }

    fn has_lock_file(&self) -> bool {
        leads_to(&self.home.path().join(LOCK), &self.files.lock)
    }

    /// Tells whether the folder still has the lock and the socket. It also clears the lease's queue of callers.
    pub fn is_intact(&self) -> bool {
        self.lease.dismiss_callers();
        self.has_lock_file() && self.home.path().join(SOCKET).exists()
    }

    pub fn put_back(&mut self) -> Result<(), Error> {
        self.home.create()?;
        self.home.check_owner(self.owner)?;
        if !leads_to(self.home.path(), &self.files.folder) {
            set_mode(self.home.path(), self.mode)?;
        }
        if !self.has_lock_file() {
            self.files = LockedFiles::take(&self.home)?;
        }
        Ok(())
    }
}

impl Drop for HomeLock {
    fn drop(&mut self) {
        if self.has_lock_file() {
            remove_leftover(&self.home.path().join(SOCKET));
            remove_leftover(&self.home.path().join(AUTO_SOCKET));
        }
    }
}
