//! Changes the address that a library gives for one of its names.

use crate::sys::loader;
use crate::sys::lock::Mutex;
use core::ffi::c_int;
use core::ops::Range;
use core::{mem, ptr, slice};
use libc::{Dl_info, Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

/// A line of a loaded library's table of symbols.
pub struct Entry {
    base: usize,
    symbol: *mut Elf64_Sym,
}

impl Entry {
    pub fn new(base: usize, symbol: *mut Elf64_Sym) -> Self {
        Self { base, symbol }
    }

    pub fn of(address: usize) -> Option<Self> {
        const WITH_SYMBOL: c_int = 1;
        type Describe = unsafe extern "C" fn(usize, *mut Dl_info, *mut *mut Elf64_Sym, c_int) -> c_int;
        let describe = loader::global(c"dladdr1")?;
        // SAFETY: that is the function's type, and zero is a valid `Dl_info`.
        unsafe {
            let mut info = mem::zeroed::<Dl_info>();
            let mut symbol = ptr::null_mut();
            mem::transmute::<usize, Describe>(describe)(address, &mut info, &mut symbol, WITH_SYMBOL);
            (info.dli_saddr as usize == address && !symbol.is_null())
                .then_some(Self { base: info.dli_fbase as usize, symbol })
        }
    }

    pub fn point_to(&self, address: usize) -> Option<()> {
        static WRITING: Mutex<()> = Mutex::new(());
        let _alone = WRITING.lock();
        // SAFETY: a library's first segment begins with its headers, and the driver is never unloaded.
        // The table keeps all its access, and a reader sees the old address or the new.
        unsafe {
            let header = &*(self.base as *const Elf64_Ehdr);
            let segments = (self.base + header.e_phoff as usize) as *const Elf64_Phdr;
            let value = &raw mut (*self.symbol).st_value;
            let holds_it = |segment: &&Elf64_Phdr| {
                let offset = (value as u64).wrapping_sub(self.base as u64 + segment.p_vaddr);
                segment.p_type == libc::PT_LOAD && offset < segment.p_memsz
            };
            let flags = slice::from_raw_parts(segments, header.e_phnum.into()).iter().find(holds_it)?.p_flags;
            let allowing = |flag, protection| if flags & flag == 0 { 0 } else { protection };
            let usual = libc::PROT_READ
                | allowing(libc::PF_W, libc::PROT_WRITE)
                | allowing(libc::PF_X, libc::PROT_EXEC);
            let bytes = value as usize..value.add(1) as usize;
            if !protect(bytes.clone(), usual | libc::PROT_WRITE) {
                return None;
            }
            value.write_volatile(address.wrapping_sub(self.base) as u64);
            protect(bytes, usual).then_some(())
        }
    }
}

/// Returns whether the pages that hold these bytes now have that protection.
///
/// # Safety
/// The protection must leave the pages all the access that their users need.
unsafe fn protect(bytes: Range<usize>, protection: c_int) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let start = bytes.start & !(libc::getauxval(libc::AT_PAGESZ) as usize - 1);
        libc::syscall(libc::SYS_mprotect, start, bytes.end - start, protection) == 0
    }
}
