//! The state folder.

use super::files::{leads_to, set_mode};
use crate::error::{Error, OnPath};
use crate::os::{lease::Lease, processes::identity, sync};
use gpuslice_abi::{AUTO_SOCKET, LeaseAddress, SYSTEM_HOME, home_lease};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// A tenant's folder below it must fit the shim's buffer.
const LONGEST_HOME: usize = 400;
const LOCK: &str = "daemon.lock";
pub(crate) const SOCKET: &str = "admin.sock";
/// A daemon in the foreground touches it every few seconds, and as it ends.
const LAST_SEEN: &str = "last-seen";
/// How long after that such a daemon is expected back, as from a restart by systemd.
const RESTART_TIME: Duration = Duration::from_secs(8);

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

/// The socket, by a path that is short enough for `sockaddr_un` however deep the folder lies.
pub(crate) struct SocketPath {
    _folder: File,
    pub path: String,
}

impl Home {
    pub const VARIABLE: &str = "GPUSLICE_HOME";

    /// `GPUSLICE_HOME`; else root's daemon where there is one; else a folder of the user's own.
    pub fn locate() -> Result<Self, Error> {
        if let Some(path) = std::env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()) {
            return Self::at(Path::new(&path));
        }
        let system = Self::system();
        if geteuid().is_root() || system.0.join(SOCKET).exists() || system.is_set_up() || system.is_claimed()
        {
            return Ok(system);
        }
        let home = Self(format!("/tmp/gpuslice-{}", geteuid()).into());
        home.create()?;
        home.check_owner(geteuid().as_raw()).map(|()| home)
    }

    /// Whoever owns the folder chooses the library that `run` preloads.
    fn check_owner(&self, expected: u32) -> Result<(), Error> {
        let owner = fs::symlink_metadata(&self.0).on("inspect", &self.0)?.uid();
        if [expected, geteuid().as_raw()].contains(&owner) {
            Ok(())
        } else {
            Err(self.unfit("another user owns it"))
        }
    }

    pub fn at(path: &Path) -> Result<Self, Error> {
        let home = Self(path.canonicalize().or_else(|_| std::path::absolute(path)).on("resolve", path)?);
        match home.0.to_str() {
            Some(text) if text.len() > LONGEST_HOME => Err(home.unfit("its path is longer than 400 bytes")),
            Some(text) if !text.contains([' ', ':', ';', '$', '\n']) => Ok(home),
            _ => Err(home.unfit("the dynamic loader cannot take a path with a space, ':', ';' or '$'")),
        }
    }

    /// For a path through `/proc`, whose links lead elsewhere when they are read.
    pub fn unresolved(path: PathBuf) -> Self {
        Self(path)
    }

    fn unfit(&self, reason: &'static str) -> Error {
        Error::UnfitHome { path: self.0.clone(), reason }
    }

    pub fn system() -> Self {
        Self(SYSTEM_HOME.into())
    }

    pub fn is_system(&self) -> bool {
        Self::at(SYSTEM_HOME.as_ref())
            .is_ok_and(|system| [&*system.0, SYSTEM_HOME.as_ref()].contains(&&*self.0))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Root's daemon serves every user. Anyone else's is private unless the folder is opened up.
    fn create(&self) -> Result<(), Error> {
        let mode = if geteuid().is_root() { 0o755 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(&self.0).on("create", &self.0)
    }

    fn lease_address(&self) -> LeaseAddress {
        home_lease(
            self.0.parent().and_then(identity).unwrap_or_default(),
            self.0.file_name().unwrap_or_default().as_encoded_bytes(),
        )
    }

    /// Makes the folder this daemon's.
    pub(crate) fn claim(&self) -> Result<HomeLock, Error> {
        self.create()?;
        // The loader would only warn, and the program would run with no limit.
        if statvfs(&self.0).on("inspect", &self.0)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(self.unfit("it is mounted noexec, so the shim could not be loaded from it"));
        }
        let lease = Lease::take(&self.lease_address()).on("lock", &self.0)?;
        let lease = lease.ok_or_else(|| Error::AlreadyRunning(self.0.clone()))?;
        let metadata = fs::symlink_metadata(&self.0).on("inspect", &self.0)?;
        Ok(HomeLock {
            home: self.clone(),
            lease,
            owner: metadata.uid(),
            mode: metadata.mode(),
            files: self.lock()?,
        })
    }

    /// The lock file, which holds the daemon's pid, and the folder.
    fn lock(&self) -> Result<[File; 2], Error> {
        let path = self.0.join(LOCK);
        let lock = File::options().create(true).append(true).open(&path).on("create", &path)?;
        match sync::lock(&lock) {
            Err(Errno::EAGAIN | Errno::EACCES) => return Err(Error::AlreadyRunning(self.0.clone())),
            locked => locked.on("lock", &path)?,
        }
        // A full disk must not keep the daemon from its tenants.
        let _ = lock.set_len(0).and_then(|()| writeln!(&lock, "{}", std::process::id()));
        let folder = File::open(&self.0).on("open", &self.0)?;
        // systemd-tmpfiles spares a folder that has this lock.
        let _ = folder.try_lock_shared();
        Ok([lock, folder])
    }

    pub(crate) fn note_daemon(&self) {
        let _ = File::create(self.0.join(LAST_SEEN)).and_then(|file| file.set_modified(SystemTime::now()));
    }

    /// Whether a daemon has ever run here that no `run` started.
    pub(crate) fn is_set_up(&self) -> bool {
        self.0.join(LAST_SEEN).exists()
    }

    pub(crate) fn expects_daemon(&self) -> bool {
        let seen_at = fs::metadata(self.0.join(LAST_SEEN)).and_then(|metadata| metadata.modified());
        seen_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RESTART_TIME))
    }

    /// Removes what a daemon keeps here, and nothing else.
    pub fn clear(&self) {
        ["tenants", "lib", "sim", "queue"]
            .iter()
            .for_each(|folder| _ = fs::remove_dir_all(self.0.join(folder)));
        [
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
            "pods.json",
            "health.json",
            "proofs.json",
            "daemon.log",
        ]
        .iter()
        .for_each(|file| _ = fs::remove_file(self.0.join(file)));
    }

    pub(crate) fn is_claimed(&self) -> bool {
        self.is_locked() || Lease::holder(&self.lease_address()).is_some()
    }

    /// Costs the daemon nothing, but is false while the folder is being put back.
    pub(crate) fn is_locked(&self) -> bool {
        File::open(self.0.join(LOCK)).is_ok_and(|lock| sync::is_locked(&lock, 0, 0))
    }

    pub(crate) fn socket(&self, name: &str) -> std::io::Result<SocketPath> {
        let folder = File::open(&self.0)?;
        Ok(SocketPath { path: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()), _folder: folder })
    }

    /// A folder that others can pass through but not list.
    pub(crate) fn subfolder(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.0.join(name);
        self.create()?;
        fs::create_dir_all(&path).on("create", &path)?;
        set_mode(&path, 0o711)?;
        Ok(path)
    }
}

/// Once root has set the machine up, no other user's daemon gives out its cards.
pub(crate) fn check_no_system_daemon(own: &Home) -> Result<(), Error> {
    let is_barred = !geteuid().is_root() && !own.is_system() && Home::system().is_set_up();
    if is_barred { Err(Error::RootsMachine) } else { Ok(()) }
}

/// The daemon's hold on its folder. The lease outlasts the folder's removal, and the file lock reaches
/// into other network namespaces.
pub(crate) struct HomeLock {
    home: Home,
    lease: Lease,
    owner: u32,
    mode: u32,
    files: [File; 2],
}

impl HomeLock {
    /// Whether the folder still has the lock and the socket.
    pub fn is_intact(&self) -> bool {
        self.lease.dismiss_callers();
        leads_to(&self.home.0.join(LOCK), &self.files[0]) && self.home.0.join(SOCKET).exists()
    }

    pub fn put_back(&mut self) -> Result<(), Error> {
        self.home.create()?;
        self.home.check_owner(self.owner)?;
        if !leads_to(&self.home.0, &self.files[1]) {
            set_mode(&self.home.0, self.mode)?;
        }
        if !leads_to(&self.home.0.join(LOCK), &self.files[0]) {
            self.files = self.home.lock()?;
        }
        Ok(())
    }
}

impl Drop for HomeLock {
    fn drop(&mut self) {
        if leads_to(&self.home.0.join(LOCK), &self.files[0]) {
            [SOCKET, AUTO_SOCKET].iter().for_each(|name| _ = fs::remove_file(self.home.0.join(name)));
        }
    }
}
