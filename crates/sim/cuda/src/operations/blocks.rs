//! Allocates and frees blocks.

use crate::device::{PAGE, round_up};
use crate::driver::Driver;
use crate::ffi::{Address, Error, Handle, Outcome, require};
use crate::state::blocks::{ALIGNMENT, Blocks, Pages};
use crate::state::contexts;

/// Measured: blocks up to this size share pages, and a page goes back with its last block.
const SMALL: u64 = 1 << 20;

impl Driver {
    pub fn allocate(&mut self, bytes: u64, managed: bool) -> Outcome<Address> {
        self.refuse_during_capture()?;
        let context = contexts::current();
        let device = self.contexts.current()?.device;
        require(bytes > 0)?;
        let bytes = round_up(bytes, ALIGNMENT)?;
        let Blocks { pages, roomy } = &mut self.blocks;
        let alike = |start: &Address| pages[start].context == context && pages[start].managed == managed;
        let shared: Vec<Address> =
            roomy.iter().copied().filter(|start| bytes <= SMALL && alike(start)).collect();
        for start in shared {
            let page = pages.get_mut(&start).ok_or(Error::InvalidValue)?;
            if let Some(address) = page.find_gap(start, bytes) {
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
        if bytes <= SMALL {
            roomy.insert(start);
        }
        Ok(start)
    }

    /// Frees any device allocation, whichever call made it.
    pub fn free(&mut self, address: Address) -> Outcome {
        let start = address - address % PAGE;
        let Some(page) = self.blocks.pages.get_mut(&start) else { return self.pools.free(address) };
        page.blocks.remove(&address).ok_or(Error::InvalidValue)?;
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
        // The region is missing only if the program has freed it by another call.
        let _ = self.regions.remove(start);
    }

    pub fn free_blocks_of(&mut self, context: Handle) {
        let owned = self.blocks.pages.iter().filter(|(_, page)| page.context == context);
        let starts: Vec<Address> = owned.map(|(start, _)| *start).collect();
        for start in starts {
            self.release_pages(start);
        }
    }
}
