//! Virtual memory management. Contents follow the address, not the handle.

use crate::device::{Device, PAGE};
use crate::driver::driver;
use crate::ffi::{Address, Error, Handle, Location, MemoryProperties, Outcome, Ptr, require};
use crate::process::{device_at, devices};
use crate::state::vmm::Physical;

const FILE_DESCRIPTOR: u32 = 1;
const PINNED: u32 = 1;

fn whole_pages(bytes: u64) -> Outcome {
    require(bytes > 0 && bytes.is_multiple_of(PAGE))
}

api! {
    fn cuMemGetAllocationGranularity(bytes: Ptr<u64>, _properties: usize, _option: u32) {
        bytes.set(PAGE)
    }
    fn cuMemAddressReserve(made: Ptr<Address>, bytes: u64, _alignment: u64, _hint: Address, _flags: u64) {
        whole_pages(bytes)?;
        made.set(driver()?.regions.add(bytes, false)?)
    }
    fn cuMemAddressFree(address: Address, _bytes: u64) {
        driver()?.regions.remove(address)
    }
    fn cuMemCreate(made: Ptr<Handle>, bytes: u64, properties: Ptr<MemoryProperties>, _flags: u64) {
        whole_pages(bytes)?;
        let holding = match device_at(properties.get()?.location)? {
            Some(device) => Some(device.hold(bytes)?),
            None => None,
        };
        made.set(driver()?.vmm.physical.add(Physical { holding, export: None, bytes, references: 1 }))
    }
    fn cuMemExportToShareableHandle(made: Ptr<i32>, handle: Handle, kind: u32, _flags: u64) {
        require(kind == FILE_DESCRIPTOR)?;
        let mut driver = driver()?;
        let physical = driver.vmm.physical.get(handle)?;
        let holding = physical.holding.as_mut().ok_or(Error::NotSupported)?;
        let device = holding.device;
        let id = match physical.export {
            Some(id) => id,
            None => device.card(|card| card.export(device.client, physical.bytes)).ok_or(Error::OutOfMemory)?,
        };
        physical.export = Some(id);
        holding.resize(0)?;
        let descriptor = device.board.descriptors().open(device.index, id).ok_or(Error::OutOfMemory)?;
        made.set(descriptor)
    }
    fn cuMemImportFromShareableHandle(made: Ptr<Handle>, descriptor: usize, kind: u32) {
        require(kind == FILE_DESCRIPTOR)?;
        let export_on = |device: &'static Device| {
            let id = device.board.descriptors().export_of(device.index, descriptor as i32)?;
            Some((id, device))
        };
        let (id, device) = devices()?.iter().find_map(export_on).ok_or(Error::InvalidValue)?;
        let bytes = device.card(|card| card.import(id, device.client)).ok_or(Error::InvalidValue)?;
        driver()?.vmm.has_imports = true;
        made.set(driver()?.vmm.physical.add(Physical { holding: Some(device.hold(0)?), export: Some(id), bytes, references: 1 }))
    }
    fn cuMemGetAllocationPropertiesFromHandle(found: Ptr<MemoryProperties>, handle: Handle) {
        let device = driver()?.vmm.physical.get(handle)?.holding.as_ref().map(|holding| holding.device);
        let location = match device {
            Some(device) => Location { kind: Location::DEVICE, id: device.ordinal as i32 },
            None => Location { kind: Location::HOST, id: 0 },
        };
        found.set(MemoryProperties { kind: PINNED, handle_kinds: FILE_DESCRIPTOR, location })
    }
    fn cuMemRelease(handle: Handle) {
        driver()?.vmm.release(handle)
    }
    fn cuMemMap(address: Address, bytes: u64, offset: u64, handle: Handle, _flags: u64) {
        let driver = &mut *driver()?;
        driver.regions.containing(address, bytes)?;
        let physical = driver.vmm.physical.get(handle)?;
        require(offset == 0 && bytes <= physical.bytes && !driver.vmm.mappings.contains_key(&address))?;
        physical.references += 1;
        driver.vmm.mappings.insert(address, (bytes, handle));
        Ok(())
    }
    // Documented: one call may cover several mappings.
    fn cuMemUnmap(address: Address, bytes: u64) {
        let vmm = &mut driver()?.vmm;
        let covered: Vec<_> = vmm.mappings.extract_if(address..address.saturating_add(bytes), |_, _| true).collect();
        require(!covered.is_empty())?;
        covered.into_iter().try_for_each(|(_, (_, handle))| vmm.release(handle))
    }
    fn cuMemSetAccess(address: Address, bytes: u64, _descriptions: usize, _count: usize) {
        driver()?.regions.containing(address, bytes).map(drop)
    }
    fn cuMemRetainAllocationHandle(found: Ptr<Handle>, address: Address) {
        let vmm = &mut driver()?.vmm;
        let (&start, &(bytes, handle)) = vmm.mappings.range(..=address).next_back().ok_or(Error::InvalidValue)?;
        require(address < start + bytes)?;
        vmm.physical.get(handle)?.references += 1;
        found.set(handle)
    }
}
