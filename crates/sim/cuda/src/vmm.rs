//! Virtual memory management. Contents follow the address, not the handle.

use crate::driver::{Holding, PAGE, Table, device_at, driver};
use crate::ffi::{Address, Error, Handle, MemoryProperties, Outcome, Ptr, require};
use std::collections::BTreeMap;

struct Physical {
    _holding: Option<Holding>,
    bytes: u64,
    /// Documented: the handle, each retain and each mapping keep the memory alive.
    references: u32,
}

#[derive(Default)]
pub struct Vmm {
    physical: Table<Physical>,
    /// Address to size and handle.
    mappings: BTreeMap<Address, (u64, Handle)>,
}

impl Vmm {
    fn release(&mut self, handle: Handle) -> Outcome {
        let physical = self.physical.get(handle).map_err(|_| Error::InvalidValue)?;
        physical.references -= 1;
        if physical.references == 0 { self.physical.remove(handle).map(drop) } else { Ok(()) }
    }
}

fn whole_pages(bytes: u64) -> Outcome {
    require(bytes > 0 && bytes.is_multiple_of(PAGE))
}

api! {
    10020 fn cuMemGetAllocationGranularity(bytes: Ptr<u64>, _properties: usize, _option: u32) {
        bytes.set(PAGE)
    }
    10020 fn cuMemAddressReserve(made: Ptr<Address>, bytes: u64, _alignment: u64, _hint: Address, _flags: u64) {
        whole_pages(bytes)?;
        made.set(driver()?.regions.add(bytes, false)?)
    }
    10020 fn cuMemAddressFree(address: Address, _bytes: u64) {
        driver()?.regions.remove(address)
    }
    10020 fn cuMemCreate(made: Ptr<Handle>, bytes: u64, properties: Ptr<MemoryProperties>, _flags: u64) {
        whole_pages(bytes)?;
        let _holding = device_at(properties.get()?.location)?.map(|device| device.hold(bytes)).transpose()?;
        made.set(driver()?.vmm.physical.add(Physical { _holding, bytes, references: 1 }))
    }
    10020 fn cuMemRelease(handle: Handle) {
        driver()?.vmm.release(handle)
    }
    10020 fn cuMemMap(address: Address, bytes: u64, offset: u64, handle: Handle, _flags: u64) {
        let driver = &mut *driver()?;
        driver.regions.containing(address, bytes)?;
        let physical = driver.vmm.physical.get(handle)?;
        require(offset == 0 && bytes <= physical.bytes && !driver.vmm.mappings.contains_key(&address))?;
        physical.references += 1;
        driver.vmm.mappings.insert(address, (bytes, handle));
        Ok(())
    }
    // Documented: one call may cover several mappings.
    10020 fn cuMemUnmap(address: Address, bytes: u64) {
        let vmm = &mut driver()?.vmm;
        let covered: Vec<_> = vmm.mappings.extract_if(address..address.saturating_add(bytes), |_, _| true).collect();
        require(!covered.is_empty())?;
        covered.into_iter().try_for_each(|(_, (_, handle))| vmm.release(handle))
    }
    10020 fn cuMemSetAccess(address: Address, bytes: u64, _descriptions: usize, _count: usize) {
        driver()?.regions.containing(address, bytes).map(drop)
    }
    11000 fn cuMemRetainAllocationHandle(found: Ptr<Handle>, address: Address) {
        let vmm = &mut driver()?.vmm;
        let (&start, &(bytes, handle)) = vmm.mappings.range(..=address).next_back().ok_or(Error::InvalidValue)?;
        require(address < start + bytes)?;
        vmm.physical.get(handle)?.references += 1;
        found.set(handle)
    }
}
