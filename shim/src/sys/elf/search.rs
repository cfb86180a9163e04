//! Finds the C library's functions that ours hide, by reading the loader's own lists.
//!
//! Sanitizers call `dlsym` before they are ready, so the usual path calls nothing that they
//! intercept, not even `strlen`.

use super::object::{DT_DEBUG, Dynamic, LinkMap, Object, is_named};
use core::ffi::{CStr, c_int, c_void};
use core::{iter, ptr, slice};
use libc::Elf64_Phdr;

#[repr(C)]
struct Rendezvous {
    version: c_int,
    first: *const LinkMap,
}

unsafe extern "C" {
    static _DYNAMIC: Dynamic;
    static __ehdr_start: u8;
}

/// A search looks only past the shim, since a library before it that hooks `dlsym` too would call us back.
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
        let headers = libc::getauxval(libc::AT_PHDR) as *const Elf64_Phdr;
        let count = libc::getauxval(libc::AT_PHNUM) as usize;
        let own =
            slice::from_raw_parts(headers, count).iter().find(|header| header.p_type == libc::PT_PHDR)?;
        let base = (headers as usize).wrapping_sub(own.p_vaddr as usize);
        let program = Object::of(base, headers, count)?;
        let first = (program.entry(DT_DEBUG)? as *const Rendezvous).as_ref()?.first.as_ref();
        Some(iter::successors(first, |map| map.next.as_ref()))
    }
}

unsafe extern "C" fn visit_header(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded object, and `search` is the one that `next` passed.
    unsafe {
        let object = Object::of((*info).dlpi_addr as usize, (*info).dlpi_phdr, (*info).dlpi_phnum.into());
        let Some(object) = object else { return 0 };
        (*search.cast::<Search>()).visit(object).into()
    }
}

fn own_map() -> Option<&'static LinkMap> {
    link_maps()?.find(|map| ptr::eq(map.dynamic, &raw const _DYNAMIC))
}

/// Returns whether the shim was loaded by this path.
pub fn is_loaded_as(path: &CStr) -> bool {
    // SAFETY: the loader gives each object's name as a C string.
    own_map().is_some_and(|own| unsafe { is_named(own.name, path.to_bytes()) })
}

pub fn own_path() -> Option<&'static CStr> {
    own_map().map(LinkMap::path)
}

pub fn loaders_path() -> Option<&'static CStr> {
    // SAFETY: it takes only a number.
    let base = unsafe { libc::getauxval(libc::AT_BASE) } as usize;
    link_maps()?.find(|map| base != 0 && map.base == base).map(LinkMap::path)
}

pub fn is_own_export(name: &CStr) -> bool {
    let own = Object { base: (&raw const __ehdr_start).addr(), dynamic: &raw const _DYNAMIC };
    own.function(name.to_bytes()).is_some()
}

/// Finds the first function of this name in the objects that were loaded after the shim.
pub fn next(name: &'static [u8]) -> Option<usize> {
    let afresh = || Search { name, past_shim: false, found: None };
    let mut search = afresh();
    if let Some(maps) = link_maps() {
        for map in maps {
            if search.visit(Object { base: map.base, dynamic: map.dynamic }) {
                return search.found;
            }
        }
    }
    // There is no list to walk when a loader is run as a command.
    search = afresh();
    // SAFETY: the callback takes a `Search`.
    unsafe { libc::dl_iterate_phdr(Some(visit_header), (&raw mut search).cast()) };
    search.found
}
