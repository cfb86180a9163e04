//! VMM memory lives until its handle is released and its last mapping is gone.

use alloc::{collections::BTreeMap, vec::Vec};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Private,
    Exported,
    Imported,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Charge {
    pub slice: usize,
    pub bytes: u64,
    pub sharing: Sharing,
    /// Where the lock on its exported descriptors begins.
    pub lock: Option<u64>,
}

struct Allocation {
    charge: Charge,
    /// Open handles, mappings and pins.
    references: u32,
}

/// Keeps an allocation on the books while the driver is called, and until it is given to `unpin`.
#[must_use]
#[derive(Debug)]
pub struct Pin(u64);

#[derive(Debug)]
pub struct Mapping {
    address: u64,
    bytes: u64,
    pub pin: Pin,
}

/// Allocations have ids of their own, because the driver reuses handles and addresses at once.
#[derive(Default)]
pub struct Handles {
    allocations: BTreeMap<u64, Allocation>,
    /// For each handle, its allocation's id and how often the handle is open.
    open: BTreeMap<u64, (u64, u32)>,
    mappings: BTreeMap<u64, Mapping>,
    last_id: u64,
}

impl Handles {
    pub fn create(&mut self, handle: u64, charge: Charge) {
        // Importing the same memory again may give the same handle.
        if let Some(pin) = self.pin_open(handle) {
            return self.reopen(handle, pin);
        }
        self.last_id += 1;
        self.allocations.insert(self.last_id, Allocation { charge, references: 1 });
        self.reopen(handle, Pin(self.last_id));
    }

    fn pin(&mut self, id: u64) -> Option<Pin> {
        self.allocations.get_mut(&id)?.references += 1;
        Some(Pin(id))
    }

    fn pin_open(&mut self, handle: u64) -> Option<Pin> {
        self.pin(self.open.get(&handle)?.0)
    }

    pub fn charge(&mut self, handle: u64) -> Option<&mut Charge> {
        let (id, _) = self.open.get(&handle)?;
        Some(&mut self.allocations.get_mut(id)?.charge)
    }

    /// Returns the charge to refund if that was the last reference.
    pub fn unpin(&mut self, Pin(id): Pin) -> Option<Charge> {
        let allocation = self.allocations.get_mut(&id)?;
        allocation.references -= 1;
        if allocation.references > 0 {
            return None;
        }
        self.allocations.remove(&id).map(|gone| gone.charge)
    }

    pub fn close(&mut self, handle: u64) -> Option<Pin> {
        let (id, count) = self.open.remove(&handle)?;
        if count > 1 {
            self.open.insert(handle, (id, count - 1));
        }
        Some(Pin(id))
    }

    pub fn reopen(&mut self, handle: u64, Pin(id): Pin) {
        let (_, count) = self.open.entry(handle).or_insert((id, 0));
        *count += 1;
    }

    pub fn map(&mut self, address: u64, bytes: u64, handle: u64) {
        if let Some(pin) = self.pin_open(handle) {
            self.remap(Mapping { address, bytes, pin });
        }
    }

    pub fn remap(&mut self, mapping: Mapping) {
        self.mappings.insert(mapping.address, mapping);
    }

    pub fn unmap(&mut self, address: u64, bytes: u64) -> Vec<Mapping> {
        let range = address..address.saturating_add(bytes);
        self.mappings.extract_if(range, |_, _| true).map(|(_, mapping)| mapping).collect()
    }

    /// The driver has given `handle` for the memory that is mapped at `address`.
    pub fn retain(&mut self, handle: u64, address: u64) {
        let Some((_, below)) = self.mappings.range(..=address).next_back() else { return };
        if address - below.address >= below.bytes {
            return;
        }
        if let Some(pin) = self.pin(below.pin.0) {
            self.reopen(handle, pin);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHARGE: Charge = Charge { slice: 1, bytes: 100, sharing: Sharing::Private, lock: None };

    fn release(handles: &mut Handles, handle: u64) -> Option<Charge> {
        handles.close(handle).and_then(|pin| handles.unpin(pin))
    }

    fn unmap(handles: &mut Handles, address: u64, bytes: u64) -> Vec<Charge> {
        handles.unmap(address, bytes).into_iter().filter_map(|mapping| handles.unpin(mapping.pin)).collect()
    }

    #[test]
    fn a_released_handle_is_charged_until_its_last_mapping_goes() {
        let mut handles = Handles::default();
        handles.create(7, CHARGE);
        handles.map(1000, 100, 7);
        handles.map(2000, 100, 7);
        assert_eq!(release(&mut handles, 7), None);
        assert_eq!(release(&mut handles, 7), None);
        assert_eq!(unmap(&mut handles, 1000, 100), []);
        assert_eq!(unmap(&mut handles, 2000, 100), [CHARGE]);
    }

    #[test]
    fn one_unmap_frees_several_even_if_the_driver_reused_the_handle() {
        let mut handles = Handles::default();
        for address in [1000, 1100] {
            handles.create(7, CHARGE);
            handles.map(address, 100, 7);
            assert_eq!(release(&mut handles, 7), None);
        }
        assert_eq!(unmap(&mut handles, 1000, 200), [CHARGE; 2]);
    }

    #[test]
    fn a_retained_handle_outlives_the_mapping() {
        let mut handles = Handles::default();
        handles.create(7, CHARGE);
        handles.map(1000, 100, 7);
        handles.retain(7, 1050);
        handles.retain(8, 1100);
        assert_eq!(release(&mut handles, 8), None);
        assert_eq!(release(&mut handles, 7), None);
        assert_eq!(unmap(&mut handles, 1000, 100), []);
        assert_eq!(release(&mut handles, 7), Some(CHARGE));
    }
}
