//! NVML, as all of the daemon's threads share it. It closes a card only when it is shut down, so it can be started anew.

use nvml_wrapper::{Device, Nvml, error::NvmlError};
use parking_lot::{Mutex, RwLock};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::{thread, time::Duration};

/// NVML may wake all cards as it starts.
pub const START_PATIENCE: Duration = Duration::from_secs(30);
/// A restart holds up all questions while it waits for those under way, so it gives up on one that hangs.
const RESTART_PATIENCE: Duration = Duration::from_secs(3);
const RESTART_PAUSE: Duration = Duration::from_secs(5);

/// Where NVML has a card or a MIG instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// NVML's index of the real card.
    pub card: u32,
    /// The place in its card's list, and the UUID.
    pub instance: Option<(u32, String)>,
}

pub struct Library {
    path: PathBuf,
    /// None between a shutdown and the next start that succeeds.
    nvml: RwLock<Option<Nvml>>,
    /// The real cards that must not be opened.
    released: Mutex<BTreeSet<u32>>,
    /// A card that has been released may still be open.
    needs_restart: AtomicBool,
}

/// NVML for the time of some calls.
#[derive(Clone, Copy)]
pub struct Session<'a> {
    nvml: &'a Nvml,
    library: &'a Library,
}

/// On a thread of its own, since a wedged driver never returns. Gives the number of cards and the version too.
pub fn start_nvml(path: PathBuf) -> Result<(Nvml, u32, String), NvmlError> {
    /// An attempt that hangs keeps it, so later ones start no further thread.
    static STARTING: Mutex<()> = Mutex::new(());
    drop(STARTING.try_lock_for(START_PATIENCE).ok_or(NvmlError::Timeout)?);
    let (reply, answer) = mpsc::channel();
    let start = move || {
        let _alone = STARTING.lock();
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init()?;
        let (count, version) = (nvml.device_count()?, nvml.sys_driver_version()?);
        Ok((nvml, count, version))
    };
    thread::Builder::new()
        .spawn(move || _ = reply.send(start()))
        .map_err(|_| NvmlError::InsufficientMemory)?;
    answer.recv_timeout(START_PATIENCE).unwrap_or(Err(NvmlError::Timeout))
}

impl Library {
    /// `nvml` must have opened no card yet.
    pub fn new(path: PathBuf, nvml: Nvml, released: BTreeSet<u32>) -> Self {
        Self {
            path,
            nvml: RwLock::new(Some(nvml)),
            released: Mutex::new(released),
            needs_restart: false.into(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A caller that stays for long must leave once `needs_restart` says so.
    pub fn ask<T>(&self, question: impl FnOnce(Session) -> Result<T, NvmlError>) -> Result<T, NvmlError> {
        let nvml = self.nvml.read();
        question(Session { nvml: nvml.as_ref().ok_or(NvmlError::Uninitialized)?, library: self })
    }

    pub fn needs_restart(&self) -> bool {
        self.needs_restart.load(SeqCst)
    }

    pub fn released(&self) -> BTreeSet<u32> {
        self.released.lock().clone()
    }

    /// It returns at once. The cards are closed when `needs_restart` is false again.
    pub fn release(self: &Arc<Self>, cards: BTreeSet<u32>) {
        let mut released = self.released.lock();
        let has_new = !cards.is_subset(&released);
        *released = cards;
        if !has_new || self.needs_restart.swap(true, SeqCst) {
            return;
        }
        let library = self.clone();
        let restart = move || {
            while let Err(cause) = library.restart() {
                tracing::warn!("NVML cannot be started anew yet, to let go of a card: {cause}");
                thread::sleep(RESTART_PAUSE);
            }
        };
        if let Err(cause) = thread::Builder::new().name("nvml-restart".into()).spawn(restart) {
            tracing::warn!("cannot let go of a card: {cause}");
            self.needs_restart.store(false, SeqCst);
        }
    }

    /// Documented: a new NVML opens only the cards whose handles it is asked for.
    fn restart(&self) -> Result<(), NvmlError> {
        let mut nvml = self.nvml.try_write_for(RESTART_PATIENCE).ok_or(NvmlError::Timeout)?;
        *nvml = None;
        *nvml = Some(start_nvml(self.path.clone())?.0);
        self.needs_restart.store(false, SeqCst);
        Ok(())
    }
}

impl<'a> Session<'a> {
    pub fn nvml(self) -> &'a Nvml {
        self.nvml
    }

    pub fn real_card(self, index: u32) -> Result<Device<'a>, NvmlError> {
        if self.library.released.lock().contains(&index) {
            return Err(NvmlError::NoPermission);
        }
        self.nvml.device_by_index(index)
    }

    pub fn device(self, address: &Address) -> Result<Device<'a>, NvmlError> {
        let card = self.real_card(address.card)?;
        let Some((position, uuid)) = &address.instance else { return Ok(card) };
        // Documented: another instance may have taken its place.
        let instance = card.mig_device_by_index(*position)?;
        if instance.uuid()? == *uuid { Ok(instance) } else { Err(NvmlError::NotFound) }
    }
}
