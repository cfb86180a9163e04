//! The physical memory and the mappings of virtual memory management.

use super::table::Table;
use crate::device::Holding;
use crate::ffi::{Address, Error, Handle, Outcome};
use std::collections::BTreeMap;

pub struct Physical {
    /// Memory of the host has no holding. An export has an empty one, since the card counts exports apart.
    pub holding: Option<Holding>,
    pub export: Option<usize>,
    pub bytes: u64,
    /// Documented: the handle, each retain and each mapping keep the memory alive.
    pub references: u32,
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let (Some(Holding { device, .. }), Some(id)) = (&self.holding, self.export) {
            let descriptors = device.board.descriptors();
            device.card(|card| card.let_go(id, device.client, descriptors));
        }
    }
}

#[derive(Default)]
pub struct Vmm {
    pub physical: Table<Physical>,
    /// The size and the handle of each mapping, by its address.
    pub mappings: BTreeMap<Address, (u64, Handle)>,
    pub has_imports: bool,
}

impl Vmm {
    pub fn release(&mut self, handle: Handle) -> Outcome {
        let physical = self.physical.get(handle).map_err(|_| Error::InvalidValue)?;
        physical.references -= 1;
        if physical.references == 0 { self.physical.remove(handle).map(drop) } else { Ok(()) }
    }
}
