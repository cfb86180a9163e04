//! A loaded library's functions, and the words that bind other libraries to them.

use super::{DT_GNU_HASH, DT_STRTAB, DT_SYMTAB, LinkMap, Object};
use crate::library::Library;
use crate::sys::File;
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
pub struct Loaded(Object);

impl Loaded {
    pub fn of(library: &Library) -> Option<Self> {
        // SAFETY: in glibc and in musl, a handle points to the library's entry in the loader's list.
        let map = unsafe { &*(library.handle()? as *const LinkMap) };
        Some(Self(Object { base: map.base, dynamic: map.dynamic }))
    }

    pub fn base(&self) -> usize {
        self.0.base
    }

    pub fn code(&self) -> Option<Range<usize>> {
        // SAFETY: a library's first segment begins with its headers.
        let segments = unsafe {
            let header = &*(self.base() as *const Elf64_Ehdr);
            slice::from_raw_parts(
                (self.base() + header.e_phoff as usize) as *const Elf64_Phdr,
                header.e_phnum.into(),
            )
        };
        let is_code =
            |segment: &&Elf64_Phdr| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_X != 0;
        let spans = segments.iter().filter(is_code).map(|segment| span(self.base(), segment));
        spans.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
    }

    /// The numbers of the symbols that can be looked up.
    fn exported(&self) -> Option<Range<usize>> {
        let table = self.0.table(DT_GNU_HASH)? as *const u32;
        // SAFETY: this follows the layout of a GNU hash table that the loader has accepted.
        unsafe {
            let (bucket_count, first, filter_words) =
                (*table as usize, *table.add(1) as usize, *table.add(2) as usize);
            let buckets = table.add(4 + 2 * filter_words);
            let last_chain = *slice::from_raw_parts(buckets, bucket_count).iter().max()? as usize;
            let ends_chain = |link: &usize| *buckets.add(bucket_count + link) & 1 == 1;
            Some(first..first + (last_chain.checked_sub(first)?..).find(ends_chain)? + 1)
        }
    }

    /// Each with its name, its address and its line in the table of symbols.
    pub fn functions(&self) -> impl Iterator<Item = (&'static CStr, usize, *mut Elf64_Sym)> {
        self.exported().into_iter().flatten().filter_map(|number| {
            let line = (self.0.table(DT_SYMTAB)? as *mut Elf64_Sym).wrapping_add(number);
            // SAFETY: the hash table names this line, and the line a C string.
            let (symbol, name) = unsafe {
                (line.read(), CStr::from_ptr((self.0.table(DT_STRTAB)? + (*line).st_name as usize) as _))
            };
            (symbol.st_shndx != 0 && symbol.st_info & 15 == FUNCTION)
                .then(|| (name, self.base().wrapping_add(symbol.st_value as usize), line))
        })
    }
}

struct Rebinding<'a> {
    except: usize,
    replacement: &'a dyn Fn(usize) -> Option<usize>,
}

impl Rebinding<'_> {
    fn apply(&self, object: Object, segments: &[Elf64_Phdr]) {
        let lies_in = |kind, flags, word: usize| {
            let is_meant = |segment: &&Elf64_Phdr| segment.p_type == kind && segment.p_flags & flags == flags;
            segments.iter().filter(is_meant).any(|segment| span(object.base, segment).contains(&word))
        };
        let tables = RELOCATIONS.iter().filter_map(|&(table, size)| {
            let count = object.entry(size)? / size_of::<Relocation>();
            // SAFETY: the dynamic section describes the table.
            Some(unsafe { slice::from_raw_parts(object.table(table)? as *const Relocation, count) })
        });
        let words =
            tables.flatten().filter(|entry| entry.info >> 32 != 0).map(|entry| object.base + entry.offset);
        for word in
            words.filter(|&word| word % size_of::<usize>() == 0 && lies_in(libc::PT_LOAD, libc::PF_W, word))
        {
            // SAFETY: it is aligned and mapped. One that the loader has made read-only is only read.
            let bound = unsafe { AtomicUsize::from_ptr(word as *mut usize) };
            match (self.replacement)(bound.load(Relaxed)) {
                // To change the page's protection would race with a loader that is still relocating.
                Some(new) if lies_in(libc::PT_GNU_RELRO, 0, word) => {
                    _ = File::open(c"/proc/self/mem", libc::O_RDWR)
                        .map(|memory| memory.write_word_at(word, new))
                }
                Some(new) => bound.store(new, Relaxed),
                None => {}
            }
        }
    }
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, rebinding: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded object, and `rebinding` is the one that `rebind` passed.
    unsafe {
        let (rebinding, base) = (&*rebinding.cast::<Rebinding>(), (*info).dlpi_addr as usize);
        let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
        let object = Object::of(base, segments.as_ptr(), segments.len()).filter(|_| base != rebinding.except);
        object.inspect(|object| rebinding.apply(*object, segments));
    }
    0
}

/// Offers `replacement` each address that the loader has bound, in all objects but the one at `except`.
pub fn rebind(except: usize, replacement: &dyn Fn(usize) -> Option<usize>) {
    let mut rebinding = Rebinding { except, replacement };
    // SAFETY: the callback takes a `Rebinding`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut rebinding).cast()) };
}
