//! The state folder.

use crate::error::{Error, OnPath};
use crate::os;
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const SYSTEM_HOME: &str = "/var/lib/gpuslice";
/// A tenant's folder below it must fit the shim's buffer.
const LONGEST_HOME: usize = 400;
const LOCK: &str = "daemon.lock";
const SOCKET: &str = "admin.sock";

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
        if geteuid().is_root() || Path::new(SYSTEM_HOME).join(SOCKET).exists() {
            return Ok(Self(SYSTEM_HOME.into()));
        }
        let home = Self(format!("/tmp/gpuslice-{}", geteuid()).into());
        home.create()?;
        // Whoever owns the folder chooses the library that `run` preloads.
        let owner = fs::symlink_metadata(&home.0).on("inspect", &home.0)?.uid();
        if owner == geteuid().as_raw() { Ok(home) } else { Err(home.unfit("another user owns it")) }
    }

    pub fn at(path: &Path) -> Result<Self, Error> {
        let home = Self(path.canonicalize().or_else(|_| std::path::absolute(path)).on("resolve", path)?);
        match home.0.to_str() {
            Some(text) if text.len() > LONGEST_HOME => Err(home.unfit("its path is longer than 400 bytes")),
            Some(text) if !text.contains([' ', ':', ';', '$', '\n']) => Ok(home),
            _ => Err(home.unfit("the dynamic loader cannot take a path with a space, ':', ';' or '$'")),
        }
    }

    fn unfit(&self, reason: &'static str) -> Error {
        Error::UnfitHome { path: self.0.clone(), reason }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Root's daemon serves every user. Anyone else's is private unless the folder is opened up.
    pub(crate) fn create(&self) -> Result<(), Error> {
        let mode = if geteuid().is_root() { 0o755 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(&self.0).on("create", &self.0)
    }

    /// Makes the folder this daemon's for as long as the returned file, which holds its pid, is open.
    pub(crate) fn claim(&self) -> Result<File, Error> {
        self.create()?;
        // The loader would only warn, and the program would run with no limit.
        if statvfs(&self.0).on("inspect", &self.0)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(self.unfit("it is mounted noexec, so the shim could not be loaded from it"));
        }
        let path = self.0.join(LOCK);
        let lock = File::options().create(true).append(true).open(&path).on("create", &path)?;
        match os::lock(&lock) {
            Ok(()) => {
                // A full disk must not keep the daemon from its tenants.
                let _ = lock.set_len(0).and_then(|()| writeln!(&lock, "{}", std::process::id()));
                Ok(lock)
            }
            Err(Errno::EAGAIN | Errno::EACCES) => Err(Error::AlreadyRunning(self.0.clone())),
            Err(cause) => Err(cause).on("lock", &path),
        }
    }

    /// Removes what a daemon keeps here, and nothing else.
    pub fn clear(&self) {
        ["tenants", "lib", "sim"].iter().for_each(|folder| _ = fs::remove_dir_all(self.0.join(folder)));
        [LOCK, SOCKET, "policies.json", "daemon.log"]
            .iter()
            .for_each(|file| _ = fs::remove_file(self.0.join(file)));
    }

    pub(crate) fn is_claimed(&self) -> bool {
        File::open(self.0.join(LOCK)).is_ok_and(|lock| os::is_locked(&lock, 0, 0))
    }

    pub(crate) fn socket(&self) -> std::io::Result<SocketPath> {
        let folder = File::open(&self.0)?;
        Ok(SocketPath { path: format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()), _folder: folder })
    }

    /// A folder that others can pass through but not list.
    pub(crate) fn subfolder(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.0.join(name);
        fs::create_dir_all(&path).on("create", &path)?;
        set_mode(&path, 0o711)?;
        Ok(path)
    }
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).on("set the mode of", path)
}

/// Readers see the old file or the new one, and a mapping of the old one stays whole.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> Result<(), Error> {
    let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).on("write", path)?;
    fs::write(&draft, bytes).on("write", path)?;
    set_mode(draft.path(), mode)?;
    draft.persist(path).map(drop).on("write", path)
}
