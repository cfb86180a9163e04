//! A loaded object's dynamic section, and its table of symbols.

use core::ffi::{CStr, c_char};
use core::slice;
use libc::{Elf64_Phdr, Elf64_Sym};

pub(super) const DT_HASH: i64 = 4;
pub(super) const DT_STRTAB: i64 = 5;
pub(super) const DT_SYMTAB: i64 = 6;
pub(super) const DT_DEBUG: i64 = 21;
pub(super) const DT_VERSYM: i64 = 0x6fff_fff0;
pub(super) const DT_GNU_HASH: i64 = 0x6fff_fef5;

#[repr(C)]
pub(super) struct Dynamic {
    tag: i64,
    value: usize,
}

/// The public start of `struct link_map`.
#[repr(C)]
pub(super) struct LinkMap {
    pub base: usize,
    pub name: *const c_char,
    pub dynamic: *const Dynamic,
    pub next: *const LinkMap,
}

impl LinkMap {
    pub fn path(&self) -> &CStr {
        // SAFETY: the loader gives each object's name as a C string.
        unsafe { CStr::from_ptr(self.name) }
    }
}

/// Returns whether the C string at `text` is `name`.
///
/// # Safety
/// `text` must be a C string.
pub unsafe fn is_named(text: *const c_char, name: &[u8]) -> bool {
    // SAFETY: the comparison stops at the first difference, so at the terminator at the latest.
    name.iter()
        .chain(&[0])
        .enumerate()
        .all(|(at, &byte)| unsafe { text.add(at).read_volatile() } as u8 == byte)
}

/// A loaded object. Only the loader's lists make one.
#[derive(Clone, Copy)]
pub(super) struct Object {
    pub base: usize,
    pub dynamic: *const Dynamic,
}

impl Object {
    /// # Safety
    /// The arguments must describe a loaded object.
    pub unsafe fn of(base: usize, headers: *const Elf64_Phdr, count: usize) -> Option<Self> {
        // SAFETY: the caller's promise.
        let headers = unsafe { slice::from_raw_parts(headers, count) };
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        Some(Self { base, dynamic: base.wrapping_add(dynamic.p_vaddr as usize) as _ })
    }

    pub fn entry(self, tag: i64) -> Option<usize> {
        // SAFETY: a dynamic section ends with a zero tag.
        let entries =
            (0..).map_while(|index| unsafe { self.dynamic.as_ref().map(|_| &*self.dynamic.add(index)) });
        entries.take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// glibc relocates these addresses in place, and musl does not.
    pub fn table(self, tag: i64) -> Option<usize> {
        self.entry(tag).map(|address| if address < self.base { address + self.base } else { address })
    }

    pub fn function(self, name: &[u8]) -> Option<usize> {
        let strings = self.table(DT_STRTAB)?;
        let symbols = self.table(DT_SYMTAB)? as *const Elf64_Sym;
        let table = self.table(DT_GNU_HASH)? as *const u32;
        let hash = name.iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let versions = self.table(DT_VERSYM).map(|table| table as *const u16);
        // SAFETY: this follows the layout of a GNU hash table that the loader has accepted.
        unsafe {
            let bucket_count = *table;
            let first_hashed = *table.add(1);
            let filter_words = *table.add(2);
            let buckets = table.add(4 + 2 * filter_words as usize);
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            while index != 0 {
                let symbol = &*symbols.add(index as usize);
                // The top bit marks a version that is kept for old programs.
                let is_default = versions.is_none_or(|versions| *versions.add(index as usize) < 0x8000);
                if symbol.st_shndx != 0
                    && is_default
                    && is_named((strings + symbol.st_name as usize) as _, name)
                {
                    return Some(self.base + symbol.st_value as usize);
                }
                let link = *buckets.add((bucket_count + index.checked_sub(first_hashed)?) as usize);
                index = if link & 1 == 0 { index + 1 } else { 0 };
            }
        }
        None
    }
}
