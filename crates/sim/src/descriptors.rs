//! Descriptors of exported memory. Documented: each keeps its memory alive.
//!
//! As with the real driver, each descriptor is an opening of a device node. The simulator knows a descriptor by a
//! lock on one byte of that node. Linux drops the lock when the descriptor's last copy is closed, in any process.

use crate::capacity::{EXPORTS, MAX_CARDS};
use crate::namespaces::DEVICE_STAND_IN;
use crate::{clock, os};
use std::fs::File;
use std::os::fd::{IntoRawFd, RawFd};

/// How many descriptors may be open for one export.
const OPENINGS: usize = 4;

/// One board's range of bytes to lock.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Descriptors(usize);

fn device() -> Option<File> {
    File::options().read(true).write(true).open(DEVICE_STAND_IN).ok()
}

impl Descriptors {
    /// All boards lock bytes of the same node, so the clock picks a range that no other board has.
    pub(crate) fn unused_range() -> Self {
        Self(clock::now() as usize % (1 << 40) * MAX_CARDS * EXPORTS * OPENINGS)
    }

    fn bytes(self, card: usize, export: usize) -> std::ops::Range<usize> {
        let first = self.0 + (card * EXPORTS + export) * OPENINGS;
        first..first + OPENINGS
    }

    pub fn open(self, card: usize, export: usize) -> Option<RawFd> {
        let file = device()?;
        for byte in self.bytes(card, export) {
            if os::lock(&file, byte) {
                return Some(file.into_raw_fd());
            }
        }
        None
    }

    pub(crate) fn is_open(self, card: usize, export: usize) -> bool {
        device().is_some_and(|file| self.bytes(card, export).any(|byte| os::is_locked(&file, byte)))
    }

    /// Finds the export on `card` that a descriptor stands for.
    pub fn export_of(self, card: usize, descriptor: RawFd) -> Option<usize> {
        let file = device()?;
        // An opening sees every lock but its own.
        let is_own = |byte| os::is_locked(&file, byte) && !os::is_locked(&descriptor, byte);
        (0..EXPORTS).find(|&export| self.bytes(card, export).any(is_own))
    }
}
