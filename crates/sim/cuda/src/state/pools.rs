//! Memory pools. A simulated pool never fragments.

use super::table::Table;
use crate::device::{Device, Holding, round_up};
use crate::ffi::{Address, Error, Handle, Outcome, require};
use std::collections::BTreeMap;

/// Measured: a pool grows in steps of this size.
const GROWTH: u64 = 32 << 20;

#[derive(Default)]
pub struct Pool {
    /// A pool of host memory has no reserve.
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
        if let Some(reserve) = &mut self.reserve {
            // The reserve only shrinks here, which cannot fail.
            let _ = reserve.resize(kept);
        }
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
    /// The pool and the size of each block, by its address.
    live: BTreeMap<Address, (Handle, u64)>,
    /// The addresses of freed blocks, which queued work may still use.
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

    pub fn has_role(&self, handle: Handle, wanted: Role) -> bool {
        self.roles.iter().any(|(&(_, role), &pool)| role == wanted && pool == handle)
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
        if !self.has_role(handle, Role::Graphs) {
            self.retired.push(address);
        }
        Ok(())
    }
}
