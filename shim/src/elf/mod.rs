//! Finds the C library's functions that ours hide, by reading the loader's own lists.
//!
//! Sanitizers call `dlsym` before they are ready, so the usual path calls nothing that they
//! intercept, not even `strlen`.

mod loaded;

pub use loaded::{Loaded, rebind};

use core::ffi::{c_char, c_int, c_void};
use core::{iter, ptr, slice};
use libc::{Elf64_Phdr, Elf64_Sym};

const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_DEBUG: i64 = 21;
const DT_VERSYM: i64 = 0x6fff_fff0;
const DT_GNU_HASH: i64 = 0x6fff_fef5;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const LinkMap,
}

#[repr(C)]
struct Rendezvous {
    version: c_int,
    first: *const LinkMap,
}

unsafe extern "C" {
    static _DYNAMIC: Dynamic;
}

/// Whether the C string at `text` is `name`.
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
struct Object {
    base: usize,
    dynamic: *const Dynamic,
}

impl Object {
    /// # Safety
    /// The arguments must describe a loaded object.
    unsafe fn of(base: usize, headers: *const Elf64_Phdr, count: usize) -> Option<Self> {
        // SAFETY: the caller's promise.
        let headers = unsafe { slice::from_raw_parts(headers, count) };
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        Some(Self { base, dynamic: base.wrapping_add(dynamic.p_vaddr as usize) as _ })
    }

    fn entry(self, tag: i64) -> Option<usize> {
        // SAFETY: a dynamic section ends with a zero tag.
        let entries =
            (0..).map_while(|index| unsafe { self.dynamic.as_ref().map(|_| &*self.dynamic.add(index)) });
        entries.take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// glibc relocates these addresses in place, and musl does not.
    fn table(self, tag: i64) -> Option<usize> {
        self.entry(tag).map(|address| if address < self.base { address + self.base } else { address })
    }

    fn function(self, name: &[u8]) -> Option<usize> {
        let (strings, symbols) = (self.table(DT_STRTAB)?, self.table(DT_SYMTAB)? as *const Elf64_Sym);
        let table = self.table(DT_GNU_HASH)? as *const u32;
        let hash = name.iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let versions = self.table(DT_VERSYM).map(|table| table as *const u16);
        // SAFETY: this follows the layout of a GNU hash table that the loader has accepted.
        unsafe {
            let (bucket_count, first_hashed, filter_words) = (*table, *table.add(1), *table.add(2));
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

/// Looks only past the shim: a library before it that hooks `dlsym` too would call us back.
struct Search {
    name: &'static [u8],
    past_shim: bool,
    found: Option<usize>,
}

impl Search {
    fn visit(&mut self, object: Object) -> bool {
        // While its file is being put back, the shim may be loaded twice.
        let is_twin = || object.function(b"gpuslice_gated_launches").is_some();
        self.found = if self.past_shim && !is_twin() { object.function(self.name) } else { None };
        self.past_shim |= ptr::eq(object.dynamic, &raw const _DYNAMIC);
        self.found.is_some()
    }
}

fn link_maps() -> Option<impl Iterator<Item = &'static LinkMap>> {
    // SAFETY: the kernel's vector describes the program, and the loader keeps the list behind `DT_DEBUG`.
    unsafe {
        let (headers, count) =
            (libc::getauxval(libc::AT_PHDR) as *const Elf64_Phdr, libc::getauxval(libc::AT_PHNUM));
        let own = slice::from_raw_parts(headers, count as usize)
            .iter()
            .find(|header| header.p_type == libc::PT_PHDR)?;
        let program =
            Object::of((headers as usize).wrapping_sub(own.p_vaddr as usize), headers, count as usize)?;
        let first = (program.entry(DT_DEBUG)? as *const Rendezvous).as_ref()?.first.as_ref();
        Some(iter::successors(first, |map| map.next.as_ref()))
    }
}

unsafe extern "C" fn visit_header(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded object, and `search` is the one that `next` passed.
    unsafe {
        let object = Object::of((*info).dlpi_addr as usize, (*info).dlpi_phdr, (*info).dlpi_phnum.into());
        object.is_some_and(|object| (*search.cast::<Search>()).visit(object)).into()
    }
}

/// Whether the shim was loaded by this path.
pub fn is_loaded_as(path: &core::ffi::CStr) -> bool {
    let own = link_maps().and_then(|mut maps| maps.find(|map| ptr::eq(map.dynamic, &raw const _DYNAMIC)));
    // SAFETY: the loader gives each object's name as a C string.
    own.is_some_and(|own| unsafe { is_named(own.name, path.to_bytes()) })
}

pub fn next(name: &'static [u8]) -> Option<usize> {
    let afresh = || Search { name, past_shim: false, found: None };
    let mut search = afresh();
    if !link_maps()
        .is_some_and(|mut maps| maps.any(|map| search.visit(Object { base: map.base, dynamic: map.dynamic })))
    {
        // There is no list to walk when a loader is run as a command.
        search = afresh();
        // SAFETY: the callback takes a `Search`.
        unsafe { libc::dl_iterate_phdr(Some(visit_header), (&raw mut search).cast()) };
    }
    search.found
}
