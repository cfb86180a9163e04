//! The ways in which finding or calling the daemon can fail.

use std::io;
use std::path::{Path, PathBuf};

/// Each message is one line, with the cause and the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}")]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{path:?} cannot be the state folder: {reason}; set GPUSLICE_HOME to another")]
    UnfitHome { path: PathBuf, reason: &'static str },
    #[error("no daemon runs in {0:?}; start one with `gpuslice daemon`, or set GPUSLICE_HOME")]
    NoDaemon(PathBuf),
    #[error("the machine's gpuslice daemon does not run; root starts it with `systemctl start gpuslice`")]
    NoSystemDaemon,
    #[error("the daemon in {0:?} does not answer; it may be stopped, or its disk very slow")]
    Silent(PathBuf),
    /// The same request may work later, once there is room.
    #[error("{0}")]
    NoRoomNow(String),
    #[error("the daemon is shutting down or overloaded; try again")]
    Closing,
    /// The daemon's own words, or why it did not start.
    #[error("{0}")]
    Remote(String),
}

impl Error {
    pub fn file(action: &'static str, path: &Path, cause: io::Error) -> Self {
        Self::File { action, path: path.into(), cause }
    }
}

pub(crate) trait OnPath<T> {
    fn on(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> OnPath<T> for io::Result<T> {
    fn on(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::file(action, path, cause))
    }
}
