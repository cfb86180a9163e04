//! Memory pools. A simulated pool never fragments.

use super::table::Table;
use crate::device::{Device, Holding, round_up};
use crate::ffi::{Address, Error, Handle, Outcome, require};
use std::collections::BTreeMap;

/// Measured.
const GROWTH: u64 = 32 << 20;

#[derive(Default)]
pub struct Pool {
    /// None in a pool of host memory.
    pub reserve: Option<Holding>,
    pub used: u64,
    pub threshold: u64,
    pub destroyed: bool,
}

impl Pool {
    pub fn reserved(&self) -> u64 {
        self.reserve.as_ref().map_or(self.used, Holding::bytes)
    }

    pub fn make_room(&mut self, bytes: u64) -> Outcome {
        let needed = round_up(self.used.saturating_add(bytes), GROWTH)?.max(self.reserved());
        self.reserve.as_mut().map_or(Ok(()), |reserve| reserve.resize(needed))
    }

    pub fn trim(&mut self, keep: u64) {
        let kept = keep.min(self.reserved()).max(self.used).next_multiple_of(GROWTH);
        let _ = self.reserve.as_mut().map(|reserve| reserve.resize(kept));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Default,
    Current,
    /// Documented: graphs draw on one reserve per device, which shrinks only when trimmed.
    Graphs,
}

#[derive(Default)]
pub struct Pools {
    pub table: Table<Pool>,
    pub roles: BTreeMap<(usize, Role), Handle>,
    /// Address to pool and size.
    live: BTreeMap<Address, (Handle, u64)>,
    /// Freed, but queued work may still use the address.
    pub retired: Vec<Address>,
}

impl Pools {
    pub fn of(&mut self, device: &'static Device, role: Role) -> Outcome<Handle> {
        if let Some(&handle) = self.roles.get(&(device.ordinal, role)) {
            return Ok(handle);
        }
        let threshold = match role {
            Role::Current => return self.of(device, Role::Default),
            Role::Default => 0,
            Role::Graphs => u64::MAX,
        };
        let handle = self.table.add(Pool { reserve: Some(device.hold(0)?), threshold, ..Pool::default() });
        self.roles.insert((device.ordinal, role), handle);
        Ok(handle)
    }

    pub fn place(&mut self, handle: Handle, address: Address, bytes: u64) -> Outcome {
        require(!self.live.contains_key(&address))?;
        let pool = self.table.get(handle)?;
        pool.make_room(bytes)?;
        pool.used += bytes;
        self.live.insert(address, (handle, bytes));
        Ok(())
    }

    pub fn free(&mut self, address: Address) -> Outcome {
        let (handle, bytes) = self.live.remove(&address).ok_or(Error::InvalidValue)?;
        let pool = self.table.get(handle)?;
        pool.used -= bytes;
        // A graph uses the same address at every launch.
        if !self.roles.iter().any(|(&(_, role), &pool)| role == Role::Graphs && pool == handle) {
            self.retired.push(address);
        }
        Ok(())
    }
}
