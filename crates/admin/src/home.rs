//! The state folder.

use crate::error::{Error, OnPath};
use crate::files::{identity, is_locked};
use crate::lease::Lease;
use gpuslice_abi::{LeaseAddress, SYSTEM_HOME, home_lease};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// The path is limited, since that of a tenant's folder below it must fit the shim's buffer.
const LONGEST_HOME: usize = 400;
pub const LOCK: &str = "daemon.lock";
pub const SOCKET: &str = "admin.sock";
/// A daemon in the foreground touches this file every few seconds, and as it ends.
pub const LAST_SEEN: &str = "last-seen";
/// For this long after it was last seen, a daemon is expected back, as from a restart by systemd.
const RESTART_TIME: Duration = Duration::from_secs(8);

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

/// The socket, by a path that is short enough for `sockaddr_un` however deep the folder lies.
pub struct SocketPath {
    _folder: File,
    pub path: String,
}

/// Returns the path as `/proc` shows it, even while its last parts do not exist.
fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    path.canonicalize().or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(resolve(parent)?.join(name)),
        _ => Ok(path.clone()),
    })
}

impl Home {
    pub const VARIABLE: &str = "GPUSLICE_HOME";

    /// The folder is `GPUSLICE_HOME`, or else that of root's daemon if there is one, or else the user's own.
    pub fn locate() -> Result<Self, Error> {
        if let Some(path) = std::env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()) {
            return Self::at(Path::new(&path));
        }
        let system = Self::system();
        if geteuid().is_root() || system.0.join(SOCKET).exists() || system.is_set_up() || system.has_daemon()
        {
            return Ok(system);
        }
        let home = Self::temporary();
        home.create()?;
        home.check_owner(geteuid().as_raw())?;
        Ok(home)
    }

    /// Whoever owns the folder chooses the library that `run` preloads.
    pub fn check_owner(&self, expected: u32) -> Result<(), Error> {
        let owner = fs::symlink_metadata(&self.0).on("inspect", &self.0)?.uid();
        if [expected, geteuid().as_raw()].contains(&owner) {
            Ok(())
        } else {
            Err(self.unfit("another user owns it"))
        }
    }

    pub fn at(path: &Path) -> Result<Self, Error> {
        let home = Self(resolve(path).on("resolve", path)?);
        match home.0.to_str() {
            Some(text) if text.len() > LONGEST_HOME => Err(home.unfit("its path is longer than 400 bytes")),
            Some(text) if !text.contains([' ', ':', ';', '$', '\n']) => Ok(home),
            _ => Err(home.unfit("the dynamic loader cannot take a path with a space, ':', ';' or '$'")),
        }
    }

    /// Takes the path as it is. This is for a path through `/proc`, whose links lead elsewhere when they are read.
    pub fn unresolved(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn unfit(&self, reason: &'static str) -> Error {
        Error::UnfitHome { path: self.0.clone(), reason }
    }

    pub fn system() -> Self {
        Self(SYSTEM_HOME.into())
    }

    fn temporary() -> Self {
        Self(format!("/tmp/gpuslice-{}", geteuid()).into())
    }

    /// Returns whether this is the folder that a user gets where root runs no daemon.
    pub fn is_temporary(&self) -> bool {
        identity(&self.0).is_some_and(|own| Some(own) == identity(&Self::temporary().0))
    }

    pub fn is_system(&self) -> bool {
        let unresolved = Path::new(SYSTEM_HOME);
        Self::at(unresolved).is_ok_and(|system| self.0 == system.0 || self.0 == unresolved)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Root's daemon serves every user. Anyone else's is private unless the folder is opened up.
    pub fn create(&self) -> Result<(), Error> {
        if self.0.is_dir() {
            return Ok(());
        }
        let mode = if geteuid().is_root() { 0o755 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(&self.0).on("create", &self.0)?;
        // The umask may have taken some of it.
        fs::set_permissions(&self.0, PermissionsExt::from_mode(mode)).on("set the mode of", &self.0)
    }

    pub fn lease_address(&self) -> LeaseAddress {
        home_lease(
            self.0.parent().and_then(identity).unwrap_or_default(),
            self.0.file_name().unwrap_or_default().as_encoded_bytes(),
        )
    }

    pub fn note_daemon(&self) {
        // The note is only a hint to clients, so the daemon goes on without it.
        let _ = File::create(self.0.join(LAST_SEEN)).and_then(|file| file.set_modified(SystemTime::now()));
    }

    /// Returns whether a daemon has ever run here that no `run` started.
    pub fn is_set_up(&self) -> bool {
        self.0.join(LAST_SEEN).exists()
    }

    pub fn expects_daemon(&self) -> bool {
        let seen_at = fs::metadata(self.0.join(LAST_SEEN)).and_then(|metadata| metadata.modified());
        seen_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RESTART_TIME))
    }

    pub fn has_daemon(&self) -> bool {
        self.is_locked() || Lease::holder(&self.lease_address()).is_some()
    }

    /// Unlike `has_daemon`, this test costs the daemon nothing. But it is false while the folder is being put back.
    pub fn is_locked(&self) -> bool {
        File::open(self.0.join(LOCK)).is_ok_and(|lock| is_locked(&lock, 0, 0))
    }

    pub fn socket(&self, name: &str) -> std::io::Result<SocketPath> {
        let folder = File::open(&self.0)?;
        Ok(SocketPath { path: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()), _folder: folder })
    }

    /// Creates a folder that others can pass through but not list.
    pub fn subfolder(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.0.join(name);
        self.create()?;
        fs::create_dir_all(&path).on("create", &path)?;
        fs::set_permissions(&path, PermissionsExt::from_mode(0o711)).on("set the mode of", &path)?;
        Ok(path)
    }
}
