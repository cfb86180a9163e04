//! Exported memory that only a descriptor keeps alive.
//!
//! A descriptor can be copied, inherited and sent away, and no hook sees its last copy closed. So the
//! shim puts a lock on it, which the kernel drops at that moment. Any process of the tenant
//! can then count what is left, also after the exporter has ended.

use crate::sys::{self, File, Mutex, PerProcess};
use crate::tenant::exports::device_of;
use alloc::{ffi::CString, format, string::String, vec::Vec};
use core::ffi::c_int;
use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;
use gpuslice_abi::Slot;
use gpuslice_shim_logic::handles::Charge;

#[derive(Default)]
struct Descriptors {
    next_page: u64,
    /// The slice and the lock of each export that this process has let go of while a descriptor was open.
    kept: Vec<(usize, Range<u64>)>,
}

static BOOKS: PerProcess<Mutex<Descriptors>> = PerProcess::new();

fn lock_of(Charge { lock, bytes, .. }: &Charge) -> Option<Range<u64>> {
    lock.map(|start| start..start + bytes.div_ceil(Slot::PAGE))
}

/// The bytes behind a descriptor that some shim has locked, or else zero.
pub fn size_of(descriptor: c_int) -> u64 {
    let path = CString::new(format!("/proc/self/fdinfo/{descriptor}")).unwrap_or_default();
    let facts = File::open(&path, libc::O_RDONLY).map(|file| file.beginning()).unwrap_or_default();
    // A lock's line ends with its first and its last byte.
    let pages = |line: &str| {
        let mut ends =
            line.strip_prefix("lock:")?.split_whitespace().rev().map(|word| word.parse::<u64>().ok());
        let last = ends.next()??;
        let first = ends.next()??;
        last.checked_sub(first).filter(|_| first >= Slot::FIRST_LOCK)
    };
    String::from_utf8_lossy(&facts)
        .lines()
        .find_map(pages)
        .map_or(0, |more| (more + 1).saturating_mul(Slot::PAGE))
}

/// Puts the charge's lock on an exported descriptor. Where that fails, the memory is refunded with its handle.
pub fn lock(slot: &Slot, descriptor: c_int, charge: &mut Charge) {
    let mut books = BOOKS.lock();
    if books.next_page == 0 {
        let path = sys::path_of(descriptor);
        if path.len() <= slot.descriptor_device.len() {
            for (to, from) in slot.descriptor_device.iter().zip(path) {
                to.store(from, SeqCst);
            }
        }
        slot.descriptor_tag.store(sys::now() as u32 ^ sys::pid().rotate_left(12), SeqCst);
    }
    if charge.lock.is_none() {
        charge.lock = Some(slot.lock_position(charge.slice, books.next_page));
        books.next_page += charge.bytes.div_ceil(Slot::PAGE);
    }
    if let Some(lock) = lock_of(charge) {
        sys::share_lock(descriptor, &lock);
    }
}

/// Keeps memory charged that this process has let go of, if a descriptor keeps it alive. Returns whether it did.
pub fn keep(slot: &Slot, charge: &Charge) -> bool {
    let is_open =
        |lock: &Range<u64>| device_of(slot).is_some_and(|device| device.lock_within(lock).is_some());
    let Some(lock) = lock_of(charge).filter(is_open) else { return false };
    let mut books = BOOKS.lock();
    let is_kept = slot.keep(charge.slice, lock.end - lock.start);
    if is_kept {
        books.kept.push((charge.slice, lock));
    }
    is_kept
}

pub fn refund_closed(slot: &Slot) {
    let mut books = BOOKS.lock();
    if books.kept.is_empty() {
        return;
    }
    let Some(device) = device_of(slot) else { return };
    books.kept.retain(|(_, lock)| device.lock_within(lock).is_some());
    slot.keep_at_most(|slice| {
        books.kept.iter().filter(|kept| kept.0 == slice).map(|(_, lock)| lock.end - lock.start).sum()
    });
}
