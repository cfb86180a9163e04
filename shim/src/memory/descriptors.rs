//! Exported memory that only a descriptor keeps alive.
//!
//! A descriptor can be copied, inherited and sent away, and no hook sees its last copy closed. So the
//! shim puts a lock on it, which the kernel drops at that moment. The lock covers one byte for each
//! page of the memory, in a range that belongs to the process and the slice. Any process of the tenant
//! can then count what is left, also after the exporter has ended.

use crate::sys::{self, File};
use crate::tenant::Tenant;
use alloc::{ffi::CString, vec, vec::Vec};
use core::ffi::c_int;
use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;
use gpuslice_abi::Slot;
use gpuslice_shim_logic::handles::Charge;

/// A lock's position has a bit that keeps it apart from others', then the process's tag, the slice and the page.
const PAGE_BITS: u32 = 30;
const SLICE_BITS: u32 = 4;
const TAG_BITS: u32 = 28;

#[derive(Default)]
pub struct Descriptors {
    next_page: u64,
    /// What this process has let go of while a descriptor was open: the slice, and the lock.
    kept: Vec<(usize, Range<u64>)>,
}

fn range_of(slot: &Slot, slice: usize) -> Range<u64> {
    let tag = u64::from(slot.descriptor_tag.load(SeqCst)) % (1 << TAG_BITS);
    let start = ((1 << TAG_BITS | tag) << SLICE_BITS | slice as u64) << PAGE_BITS;
    start..start + (1 << PAGE_BITS)
}

fn lock_of(Charge { lock, bytes, .. }: &Charge) -> Option<Range<u64>> {
    lock.map(|start| start..start + bytes.div_ceil(Slot::PAGE))
}

/// The device node that the slot's descriptors are openings of.
fn device_of(slot: &Slot) -> Option<File> {
    let path = slot.descriptor_device.iter().map(|byte| byte.load(SeqCst)).take_while(|&byte| byte != 0);
    File::open(&CString::new(path.collect::<Vec<_>>()).ok().filter(|path| !path.is_empty())?, libc::O_RDONLY)
        .ok()
}

fn locked_pages(device: &File, range: Range<u64>) -> u64 {
    let (mut pages, mut left) = (0, vec![range]);
    while let Some(range) = left.pop() {
        if let Some(lock) = device.lock_within(&range) {
            pages += lock.end - lock.start;
            left.extend([range.start..lock.start, lock.end..range.end]);
        }
    }
    pages
}

/// The pages of a slot's exports that have an open descriptor.
pub fn open_pages(slot: &Slot, slice: usize) -> u64 {
    device_of(slot).map_or(0, |device| locked_pages(&device, range_of(slot, slice)))
}

impl Tenant {
    /// Where this fails, the memory is refunded with its handle.
    pub(super) fn lock_descriptor(&self, descriptor: c_int, charge: &mut Charge) {
        let mut books = self.memory.descriptors.lock();
        if books.next_page == 0 {
            let path =
                Some(sys::path_of(descriptor)).filter(|path| path.len() <= self.slot.descriptor_device.len());
            self.slot
                .descriptor_device
                .iter()
                .zip(path.unwrap_or_default())
                .for_each(|(to, from)| to.store(from, SeqCst));
            self.slot.descriptor_tag.store(sys::now() as u32 ^ sys::pid().rotate_left(12), SeqCst);
        }
        if charge.lock.is_none() {
            charge.lock = Some(range_of(self.slot, charge.slice).start + books.next_page % (1 << PAGE_BITS));
            books.next_page += charge.bytes.div_ceil(Slot::PAGE);
        }
        lock_of(charge).inspect(|lock| sys::share_lock(descriptor, lock));
    }

    /// Whether memory that this process has let go of lives on. It then stays charged.
    pub(super) fn keep_for_descriptor(&self, charge: &Charge) -> bool {
        let is_open =
            |lock: &Range<u64>| device_of(self.slot).is_some_and(|device| device.lock_within(lock).is_some());
        let Some(lock) = lock_of(charge).filter(is_open) else { return false };
        let mut books = self.memory.descriptors.lock();
        let is_kept = self.slot.keep(charge.slice, lock.end - lock.start);
        books.kept.extend(is_kept.then_some((charge.slice, lock)));
        is_kept
    }

    pub(super) fn refund_closed_descriptors(&self) {
        let mut books = self.memory.descriptors.lock();
        let Some(device) = books.kept.first().and_then(|_| device_of(self.slot)) else { return };
        books.kept.retain(|(_, lock)| device.lock_within(lock).is_some());
        self.slot.keep_at_most(|slice| {
            books.kept.iter().filter(|kept| kept.0 == slice).map(|(_, lock)| lock.end - lock.start).sum()
        });
    }
}
