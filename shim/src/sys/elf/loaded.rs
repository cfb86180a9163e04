//! A loaded library's functions, and the words that bind other libraries to them.

use super::object::{DT_GNU_HASH, DT_HASH, DT_STRTAB, DT_SYMTAB, LinkMap, Object};
use crate::sys::files::File;
use crate::sys::loader::Library;
use core::ffi::{CStr, c_int, c_void};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use core::{ops::Range, slice};
use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

/// The tags of each table of relocations, and of its size.
const RELOCATIONS: [(i64, i64); 2] = [(7, 8), (23, 2)];
const FUNCTION: u8 = 2;

#[repr(C)]
struct Relocation {
    offset: usize,
    /// The symbol's number is in the upper half.
    info: u64,
    addend: i64,
}

fn span(base: usize, segment: &Elf64_Phdr) -> Range<usize> {
    let start = base.wrapping_add(segment.p_vaddr as usize);
    start..start + segment.p_memsz as usize
}

/// A library that is never unloaded.
pub struct Loaded(Object, &'static CStr);

impl Loaded {
    pub fn of(library: &Library) -> Option<Self> {
        // SAFETY: in glibc and in musl, a handle points to the library's entry in the loader's list.
        let map = unsafe { &*(library.handle()? as *const LinkMap) };
        Some(Self(Object { base: map.base, dynamic: map.dynamic }, map.path()))
    }

    pub fn base(&self) -> usize {
        self.0.base
    }

    pub fn path(&self) -> &'static CStr {
        self.1
    }

    fn segments(&self) -> &'static [Elf64_Phdr] {
        // SAFETY: a library's first segment begins with its headers.
        unsafe {
            let header = &*(self.base() as *const Elf64_Ehdr);
            let first = (self.base() + header.e_phoff as usize) as *const Elf64_Phdr;
            slice::from_raw_parts(first, header.e_phnum.into())
        }
    }

    pub fn code(&self) -> Option<Range<usize>> {
        let is_code =
            |segment: &&Elf64_Phdr| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_X != 0;
        let spans = self.segments().iter().filter(is_code).map(|segment| span(self.base(), segment));
        spans.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
    }

    /// The numbers of the symbols that can be looked up.
    fn exported(&self) -> Option<Range<usize>> {
        if let Some(table) = self.0.table(DT_HASH) {
            // SAFETY: the older kind of hash table has the number of symbols in its second word.
            return Some(0..unsafe { *(table as *const u32).add(1) } as usize);
        }
        let table = self.0.table(DT_GNU_HASH)? as *const u32;
        // SAFETY: this follows the layout of a GNU hash table that the loader has accepted.
        unsafe {
            let bucket_count = *table as usize;
            let first = *table.add(1) as usize;
            let filter_words = *table.add(2) as usize;
            let buckets = table.add(4 + 2 * filter_words);
            let last_chain = *slice::from_raw_parts(buckets, bucket_count).iter().max()? as usize;
            let ends_chain = |link: &usize| *buckets.add(bucket_count + link) & 1 == 1;
            let last_link = (last_chain.checked_sub(first)?..).find(ends_chain)?;
            Some(first..first + last_link + 1)
        }
    }

    /// Returns the function that a symbol defines, if any. `number` must come from one of the library's own tables.
    fn function(&self, number: usize) -> Option<Function> {
        let line = (self.0.table(DT_SYMTAB)? as *mut Elf64_Sym).wrapping_add(number);
        // SAFETY: the library names this line.
        let symbol = unsafe { line.read() };
        // SAFETY: the line names a C string.
        let name = unsafe { CStr::from_ptr((self.0.table(DT_STRTAB)? + symbol.st_name as usize) as _) };
        let address = self.base().wrapping_add(symbol.st_value as usize);
        (symbol.st_shndx != 0 && symbol.st_info & 15 == FUNCTION).then_some(Function { name, address, line })
    }

    pub fn functions(&self) -> impl Iterator<Item = Function> {
        self.exported().into_iter().flatten().filter_map(|number| self.function(number))
    }

    /// Makes the library's calls to its own functions with this `prefix` lead there, whatever is preloaded.
    pub fn bind_to_itself(&self, prefix: &[u8]) {
        rewrite(self.0, self.segments(), |symbol, _| {
            self.function(symbol).filter(|own| own.name.to_bytes().starts_with(prefix)).map(|own| own.address)
        });
    }
}

pub struct Function {
    pub name: &'static CStr,
    pub address: usize,
    /// The function's line in the table of symbols.
    pub line: *mut Elf64_Sym,
}

/// Offers `replacement` each word that holds a symbol's address: the symbol's number, and the word's value.
fn rewrite(object: Object, segments: &[Elf64_Phdr], replacement: impl Fn(usize, usize) -> Option<usize>) {
    let lies_in = |kind, flags, word: usize| {
        let is_meant = |segment: &&Elf64_Phdr| segment.p_type == kind && segment.p_flags & flags == flags;
        segments.iter().filter(is_meant).any(|segment| span(object.base, segment).contains(&word))
    };
    let tables = RELOCATIONS.iter().filter_map(|&(table, size)| {
        let count = object.entry(size)? / size_of::<Relocation>();
        // SAFETY: the dynamic section describes the table.
        Some(unsafe { slice::from_raw_parts(object.table(table)? as *const Relocation, count) })
    });
    for relocation in tables.flatten().filter(|relocation| relocation.addend == 0) {
        let symbol = (relocation.info >> 32) as usize;
        let word = object.base + relocation.offset;
        if symbol == 0
            || !word.is_multiple_of(size_of::<usize>())
            || !lies_in(libc::PT_LOAD, libc::PF_W, word)
        {
            continue;
        }
        // SAFETY: it is aligned and mapped. One that the loader has made read-only is only read.
        let bound = unsafe { AtomicUsize::from_ptr(word as *mut usize) };
        match replacement(symbol, bound.load(Relaxed)) {
            // To change the page's protection would race with a loader that is still relocating.
            Some(new) if lies_in(libc::PT_GNU_RELRO, 0, word) => {
                // Without this file there is no safe way to write the word, so it stays as it is.
                if let Ok(memory) = File::open(c"/proc/self/mem", libc::O_RDWR) {
                    memory.write_word_at(word, new);
                }
            }
            Some(new) => bound.store(new, Relaxed),
            None => {}
        }
    }
}

struct Rebinding<'a> {
    except: usize,
    replacement: &'a dyn Fn(usize) -> Option<usize>,
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, rebinding: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded object, and `rebinding` is the one that `rebind` passed.
    unsafe {
        let rebinding = &*rebinding.cast::<Rebinding>();
        let base = (*info).dlpi_addr as usize;
        let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
        if base != rebinding.except
            && let Some(object) = Object::of(base, segments.as_ptr(), segments.len())
        {
            rewrite(object, segments, |_, bound| (rebinding.replacement)(bound));
        }
    }
    0
}

/// Offers `replacement` each address that the loader has bound, in all objects but the one at `except`.
pub fn rebind(except: usize, replacement: &dyn Fn(usize) -> Option<usize>) {
    let mut rebinding = Rebinding { except, replacement };
    // SAFETY: the callback takes a `Rebinding`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut rebinding).cast()) };
}
