//! Addresses. Device memory is host memory that takes no room until it is written.

use crate::device::PAGE;
use crate::ffi::{Address, Error, Outcome, require};
use std::{collections::BTreeMap, ptr};

pub struct Region {
    mapping: Address,
    bytes: u64,
    pub on_host: bool,
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `add` made, and the sole record of it is going.
        unsafe { libc::munmap(self.mapping as *mut _, (self.bytes + PAGE) as usize) };
    }
}

#[derive(Default)]
pub struct Regions(BTreeMap<Address, Region>);

impl Regions {
    /// Returns an address on a page boundary.
    pub fn add(&mut self, bytes: u64, on_host: bool) -> Outcome<Address> {
        let length = bytes.checked_add(PAGE).ok_or(Error::OutOfMemory)? as usize;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let mapping =
            unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return Err(Error::OutOfMemory);
        }
        let address = (mapping as Address).next_multiple_of(PAGE);
        self.0.insert(address, Region { mapping: mapping as Address, bytes, on_host });
        Ok(address)
    }

    pub fn remove(&mut self, address: Address) -> Outcome {
        require(self.0.remove(&address).is_some())
    }

    pub fn containing(&self, address: Address, bytes: u64) -> Outcome<&Region> {
        let (start, region) = self.0.range(..=address).next_back().ok_or(Error::InvalidValue)?;
        require((address - start).checked_add(bytes).is_some_and(|end| end <= region.bytes))?;
        Ok(region)
    }

    pub fn read<T: Copy>(&self, address: Address) -> Outcome<T> {
        self.containing(address, size_of::<T>() as u64)?;
        require((address as *const T).is_aligned())?;
        // SAFETY: aligned and within a live mapping; `T` is an integer.
        Ok(unsafe { (address as *const T).read_volatile() })
    }

    pub fn write<T: Copy>(&self, address: Address, value: T) -> Outcome {
        self.read::<T>(address)?;
        // SAFETY: `read` has checked the address.
        unsafe { (address as *mut T).write_volatile(value) };
        Ok(())
    }

    pub fn wipe_cards(&self) {
        for (&address, region) in self.0.iter().filter(|(_, region)| !region.on_host) {
            // `fill` refuses only a range that lies in no region.
            let _ = self.fill(address, region.bytes, [0; 4]);
        }
    }

    /// Fills with a pattern of four bytes. Zeroing whole pages hands them back to the system.
    pub fn fill(&self, address: Address, bytes: u64, pattern: [u8; 4]) -> Outcome {
        self.containing(address, bytes)?;
        let dropped =
            if pattern == [0; 4] && address.is_multiple_of(PAGE) { bytes - bytes % PAGE } else { 0 };
        // SAFETY: the range is within a live private mapping.
        unsafe {
            libc::madvise(address as *mut _, dropped as usize, libc::MADV_DONTNEED);
            for offset in dropped..bytes {
                ((address + offset) as *mut u8).write(pattern[offset as usize % 4]);
            }
        }
        Ok(())
    }
}
