//! Finds the locks that a slot's process has put on the descriptors of its exported memory.

use crate::sys::File;
use alloc::ffi::CString;
use gpuslice_abi::Slot;

pub fn device_of(slot: &Slot) -> Option<File> {
    let path = CString::new(slot.device()).ok().filter(|path| !path.is_empty())?;
    File::open(&path, libc::O_RDONLY).ok()
}

pub fn open_pages(slot: &Slot, slice: usize) -> u64 {
    device_of(slot).map_or(0, |device| slot.open_pages(slice, |range| device.lock_within(range)))
}
