//! NVML, as all of the daemon's threads share it.
//! NVML closes a card only at its shutdown, so releasing one takes a restart.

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

/// The way to find a card or a MIG instance in NVML.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// NVML's index of the real card.
    pub card: u32,
    /// A MIG instance's place in its card's list, and its UUID.
    pub instance: Option<(u32, String)>,
}

pub struct Library {
    path: PathBuf,
    /// This is None between a shutdown and the next start that succeeds.
    nvml: RwLock<Option<Nvml>>,
    /// The real cards that must not be opened.
    released: Mutex<BTreeSet<u32>>,
    /// A card that has been released may still be open.
    needs_restart: AtomicBool,
}

/// A hold on NVML for some calls, during which it is not restarted.
#[derive(Clone, Copy)]
pub struct Session<'a> {
    nvml: &'a Nvml,
    library: &'a Library,
}

/// Starts NVML on a thread of its own, since a wedged driver never returns. Also returns the number of cards and the
/// driver's version.
pub fn start_nvml(path: PathBuf) -> Result<(Nvml, u32, String), NvmlError> {
    /// An attempt that hangs keeps this lock, so later ones start no further thread.
    static STARTING: Mutex<()> = Mutex::new(());
    let is_free = STARTING.try_lock_for(START_PATIENCE).is_some();
    if !is_free {
        return Err(NvmlError::Timeout);
    }
    let (reply, answer) = mpsc::channel();
    let start = move || {
        let _alone = STARTING.lock();
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init()?;
        let count = nvml.device_count()?;
        let version = nvml.sys_driver_version()?;
        Ok((nvml, count, version))
    };
    let run = move || {
        // The send fails only if the caller has stopped waiting.
        let _ = reply.send(start());
    };
    thread::Builder::new().spawn(run).map_err(|_| NvmlError::InsufficientMemory)?;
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

    /// Sets the cards that are released, and returns at once. They are closed when `needs_restart` is false again.
    pub fn release(self: &Arc<Self>, cards: BTreeSet<u32>) {
        let mut released = self.released.lock();
        let has_new = !cards.is_subset(&released);
        *released = cards;
        if !has_new {
            return;
        }
        let is_restarting = self.needs_restart.swap(true, SeqCst);
        if is_restarting {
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

    /// NVIDIA documents that a new NVML opens only the cards whose handles it is asked for.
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
        // NVIDIA documents that another instance may have taken this one's place.
        let instance = card.mig_device_by_index(*position)?;
        if instance.uuid()? == *uuid { Ok(instance) } else { Err(NvmlError::NotFound) }
    }
}
