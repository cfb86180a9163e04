//! Descriptors of exported memory. Documented: each keeps its memory alive.
//!
//! As the driver's, each is an opening of a device node. It is known by a lock that it holds, which
//! the kernel drops when its last copy is closed, in whichever process that is.

use crate::capacity::{EXPORTS, MAX_CARDS};
use crate::namespaces::DEVICE_STAND_IN;
use crate::{clock, os};
use std::fs::File;
use std::os::fd::{IntoRawFd, RawFd};

/// So many may be open for one export.
const OPENINGS: usize = 4;

/// One board's range of bytes to lock.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Descriptors(usize);

fn device() -> Option<File> {
    File::options().read(true).write(true).open(DEVICE_STAND_IN).ok()
}

impl Descriptors {
    pub(crate) fn apart() -> Self {
        Self(clock::now() as usize % (1 << 40) * MAX_CARDS * EXPORTS * OPENINGS)
    }

    fn bytes(self, card: usize, export: usize) -> std::ops::Range<usize> {
        let first = self.0 + (card * EXPORTS + export) * OPENINGS;
        first..first + OPENINGS
    }

    pub fn open(self, card: usize, export: usize) -> Option<RawFd> {
        let file = device()?;
        self.bytes(card, export).any(|byte| os::lock(&file, byte)).then(|| file.into_raw_fd())
    }

    pub(crate) fn is_open(self, card: usize, export: usize) -> bool {
        device().is_some_and(|file| self.bytes(card, export).any(|byte| os::is_locked(&file, byte)))
    }

    /// The export on `card` that a descriptor stands for. Its own lock is the one that it cannot see.
    pub fn export_of(self, card: usize, descriptor: RawFd) -> Option<usize> {
        let file = device()?;
        let is_own = |byte| os::is_locked(&file, byte) && !os::is_locked(&descriptor, byte);
        (0..EXPORTS).find(|&export| self.bytes(card, export).any(is_own))
    }
}
