//! The locks on a process's exported descriptors.
//!
//! A lock covers one byte for each page of the exported memory. From the top down, the lock's position has a bit
//! that keeps it apart from other programs' locks, the process's tag, the slice and the page.

use crate::usage::Slot;
use alloc::{vec, vec::Vec};
use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;

const PAGE_BITS: u32 = 30;
const SLICE_BITS: u32 = 4;
const TAG_BITS: u32 = 28;

impl Slot {
    /// All such locks lie from here on.
    pub const FIRST_LOCK: u64 = 1 << (TAG_BITS + SLICE_BITS + PAGE_BITS);

    pub fn lock_position(&self, slice: usize, page: u64) -> u64 {
        let tag = u64::from(self.descriptor_tag.load(SeqCst)) % (1 << TAG_BITS);
        Self::FIRST_LOCK | (tag << SLICE_BITS | slice as u64) << PAGE_BITS | (page % (1 << PAGE_BITS))
    }

    /// Returns the path of the device node behind the process's exported descriptors. It is empty if there are none.
    pub fn device(&self) -> Vec<u8> {
        self.descriptor_device.iter().map(|byte| byte.load(SeqCst)).take_while(|&byte| byte != 0).collect()
    }

    /// Counts the exported pages that still have an open descriptor. `find` gives any one lock that meets a range.
    pub fn open_pages(&self, slice: usize, find: impl Fn(&Range<u64>) -> Option<Range<u64>>) -> u64 {
        let start = self.lock_position(slice, 0);
        let mut pages = 0;
        let mut unsearched = vec![Range { start, end: start + (1 << PAGE_BITS) }];
        while let Some(range) = unsearched.pop() {
            // A slot cannot count more pages than this.
            if pages > u16::MAX.into() {
                break;
            }
            if range.is_empty() {
                continue;
            }
            let Some(lock) = find(&range) else { continue };
            let locked = lock.start.max(range.start)..lock.end.min(range.end);
            if !locked.is_empty() {
                pages += locked.end - locked.start;
                unsearched.extend([range.start..locked.start, locked.end..range.end]);
            }
        }
        pages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_locked_page_of_the_slice_counts_once_in_whatever_order_locks_are_found() {
        let slot = Slot::default();
        let lock =
            |(slice, page, pages)| slot.lock_position(slice, page)..slot.lock_position(slice, page) + pages;
        let locks = [(1, 50, 5), (1, 0, 10), (1, 0, 10), (2, 0, 99), (1, 70, 1)].map(lock);
        let find = |range: &Range<u64>| {
            locks.iter().find(|lock| lock.start < range.end && range.start < lock.end).cloned()
        };
        assert_eq!([0, 1, 2].map(|slice| slot.open_pages(slice, find)), [0, 16, 99]);
    }
}
