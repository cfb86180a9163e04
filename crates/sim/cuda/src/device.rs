//! A card as this process has it, and memory that the process holds there.

use crate::ffi::{Error, Outcome};
use gpuslice_sim::memory_limits::Lineage;
use gpuslice_sim::{Board, Client, Model, SimulatedCard};

pub const PAGE: u64 = 2 << 20;

/// A card as this process numbers it.
pub struct Device {
    pub board: &'static Board,
    pub index: usize,
    pub ordinal: usize,
    pub client: Client,
    pub model: &'static Model,
    /// The multiprocessors that this process may use.
    pub multiprocessors: u32,
    pub mps_server: Option<Client>,
    pub cgroups: Lineage,
}

impl Device {
    pub fn card<T>(&self, action: impl FnOnce(&mut SimulatedCard) -> T) -> T {
        self.board.card(self.index, action)
    }

    pub fn hold(&'static self, bytes: u64) -> Outcome<Holding> {
        let mut holding = Holding { device: self, bytes: 0 };
        holding.resize(bytes)?;
        Ok(holding)
    }
}

/// Memory of a card, given back when dropped.
pub struct Holding {
    pub device: &'static Device,
    bytes: u64,
}

impl Holding {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn resize(&mut self, bytes: u64) -> Outcome {
        let client = self.device.client;
        if bytes < self.bytes {
            self.device.card(|card| card.give_back(client, self.bytes - bytes));
        } else if bytes > self.bytes {
            let fits = self.device.card(|card| card.take(client, bytes - self.bytes));
            if !fits {
                return Err(Error::OutOfMemory);
            }
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        // Only growing can fail.
        let _ = self.resize(0);
    }
}

pub fn round_up(bytes: u64, unit: u64) -> Outcome<u64> {
    bytes.checked_next_multiple_of(unit).ok_or(Error::OutOfMemory)
}
