//! Plain, pitched, managed and pinned allocations.

use crate::driver::{Driver, Holding, PAGE, driver, round_up};
use crate::ffi::{Address, Error, Handle, Outcome, Ptr, require};
use crate::{contexts, engine};
use gpuslice_sim::costing;
use std::collections::{BTreeMap, BTreeSet};

/// Measured: blocks up to this size share pages, and a page goes back with its last block.
const SMALL: u64 = 1 << 20;
const ALIGNMENT: u64 = 512;

#[repr(C)]
#[derive(Clone, Copy)]
struct IpcHandle([u64; 8]);

struct Pages {
    context: Handle,
    _holding: Holding,
    managed: bool,
    /// Address to size.
    blocks: BTreeMap<Address, u64>,
}

#[derive(Default)]
pub struct Blocks {
    pages: BTreeMap<Address, Pages>,
    /// Shared pages that may have a gap.
    roomy: BTreeSet<Address>,
}

pub struct Block {
    pub context: Handle,
    pub start: Address,
    pub bytes: u64,
    pub is_managed: bool,
}

impl Blocks {
    pub fn containing(&self, address: Address) -> Option<Block> {
        let (_, pages) = self.pages.range(..=address).next_back()?;
        let (&start, &bytes) = pages.blocks.range(..=address).next_back()?;
        (address < start + bytes).then_some(Block {
            context: pages.context,
            start,
            bytes,
            is_managed: pages.managed,
        })
    }

    pub fn has_managed(&self) -> bool {
        self.pages.values().any(|pages| pages.managed)
    }
}

impl Pages {
    fn gap(&self, start: Address, bytes: u64) -> Option<Address> {
        let end = self.blocks.last_key_value().map_or(start, |(address, size)| address + size);
        if end + bytes <= start + PAGE {
            return Some(end);
        }
        let gap_starts = [start].into_iter().chain(self.blocks.iter().map(|(address, size)| address + size));
        gap_starts.zip(self.blocks.keys()).find(|(from, to)| from + bytes <= **to).map(|(from, _)| from)
    }
}

impl Driver {
    fn allocate(&mut self, bytes: u64, managed: bool) -> Outcome<Address> {
        self.refuse_during_capture()?;
        let (context, device) = (contexts::current(), self.contexts.current()?.device);
        require(bytes > 0)?;
        let bytes = round_up(bytes, ALIGNMENT)?;
        let Blocks { pages, roomy } = &mut self.blocks;
        let alike = |start: &Address| pages[start].context == context && pages[start].managed == managed;
        let shared: Vec<Address> =
            roomy.iter().copied().filter(|start| bytes <= SMALL && alike(start)).collect();
        for start in shared {
            let page = pages.get_mut(&start).ok_or(Error::InvalidValue)?;
            if let Some(address) = page.gap(start, bytes) {
                page.blocks.insert(address, bytes);
                return Ok(address);
            }
            roomy.remove(&start);
        }
        let length = round_up(bytes, PAGE)?;
        // Documented: managed memory takes no room on a card until a kernel touches it.
        let _holding = device.hold(if managed { 0 } else { length })?;
        let start = self.regions.add(length, false)?;
        pages.insert(start, Pages { context, _holding, managed, blocks: [(start, bytes)].into() });
        roomy.extend((bytes <= SMALL).then_some(start));
        Ok(start)
    }

    /// Any device allocation, whichever call made it.
    pub fn free(&mut self, address: Address) -> Outcome {
        let start = address - address % PAGE;
        let Some(page) = self.blocks.pages.get_mut(&start) else { return self.free_pooled(address) };
        require(page.blocks.remove(&address).is_some())?;
        if page.blocks.is_empty() {
            self.release_pages(start);
        } else {
            self.blocks.roomy.insert(start);
        }
        Ok(())
    }

    fn release_pages(&mut self, start: Address) {
        self.blocks.pages.remove(&start);
        self.blocks.roomy.remove(&start);
        let _ = self.regions.remove(start);
    }

    pub fn free_blocks_of(&mut self, context: Handle) {
        let owned = self.blocks.pages.iter().filter(|(_, page)| page.context == context);
        owned
            .map(|(start, _)| *start)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|start| self.release_pages(start));
    }
}

fn pin(made: Ptr<Address>, bytes: u64) -> Outcome {
    let mut driver = driver()?;
    driver.contexts.current()?;
    made.set(driver.regions.add(bytes, true)?)
}

api! {
    fn cuMemAlloc_v2(made: Ptr<Address>, bytes: u64) {
        require(!made.is_null())?;
        made.set(driver()?.allocate(bytes, false)?)
    }
    fn cuMemAllocPitch_v2(made: Ptr<Address>, pitch: Ptr<u64>, width: u64, height: u64, element: u32) {
        require(!made.is_null() && matches!(element, 4 | 8 | 16))?;
        let row = round_up(width, ALIGNMENT)?;
        pitch.set(row)?;
        made.set(driver()?.allocate(row.saturating_mul(height), false)?)
    }
    fn cuMemAllocManaged(made: Ptr<Address>, bytes: u64, flags: u32) {
        require(!made.is_null() && matches!(flags, 1 | 2))?;
        made.set(driver()?.allocate(bytes, true)?)
    }
    fn cuMemFree_v2(address: Address) {
        if address == 0 {
            return Ok(());
        }
        // Assumed, since numba relies on it: no context need be current.
        let owner = driver()?.blocks.containing(address).map(|block| block.context);
        engine::synchronize_context(owner.unwrap_or_else(contexts::current))?;
        driver()?.free(address)
    }
    fn cuMemGetInfo_v2(free: Ptr<u64>, total: Ptr<u64>) {
        costing(6_600, || {
            let device = driver()?.contexts.current()?.device;
            let room = device.card(|card| card.room_for(device.client));
            let _ = (free.set(room.0), total.set(room.1));
            Ok(())
        })
    }
    fn cuMemHostAlloc(made: Ptr<Address>, bytes: u64, _flags: u32) {
        pin(made, bytes)
    }
    fn cuMemAllocHost_v2(made: Ptr<Address>, bytes: u64) {
        pin(made, bytes)
    }
    fn cuMemHostGetDevicePointer_v2(found: Ptr<Address>, host: Address, _flags: u32) {
        require(driver()?.regions.containing(host, 1)?.on_host)?;
        found.set(host)
    }
    fn cuMemFreeHost(host: Address) {
        engine::synchronize_context(contexts::current())?;
        let regions = &mut driver()?.regions;
        require(regions.containing(host, 0)?.on_host)?;
        regions.remove(host)
    }
    // Assumed: an importer takes no memory. Here it does not see the contents either.
    fn cuIpcGetMemHandle(made: Ptr<IpcHandle>, address: Address) {
        let mut driver = driver()?;
        driver.entanglements.has_ipc_handle = true;
        let bytes = driver.blocks.pages.get(&(address - address % PAGE)).and_then(|page| page.blocks.get(&address));
        made.set(IpcHandle([*bytes.ok_or(Error::InvalidValue)?; 8]))
    }
    fn cuIpcOpenMemHandle_v2(made: Ptr<Address>, handle: IpcHandle, _flags: u32) {
        made.set(driver()?.regions.add(handle.0[0], false)?)
    }
    fn cuIpcCloseMemHandle(address: Address) {
        driver()?.regions.remove(address)
    }
}
