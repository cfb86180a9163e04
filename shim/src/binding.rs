//! Libraries that are opened with `RTLD_DEEPBIND`.
//!
//! Such a library finds the driver's functions, and the real `dlsym`, ahead of ours. Dropping the flag
//! would change what else it binds to. So before it is loaded, the driver's own table of symbols is
//! made to lead to the hooks.

use crate::library::{self, CUDA, NVML};
use crate::lock::Mutex;
use crate::route::{Hook, jumping};
use crate::{auto, hooks, sys};
use core::ffi::{c_char, c_int};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use core::{mem, ptr, slice};
use libc::{Dl_info, Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

const DEEPBIND: c_int = 8;

/// A line of a loaded library's table of symbols.
pub struct Entry {
    base: usize,
    symbol: *mut Elf64_Sym,
}

impl Entry {
    pub fn new(base: usize, symbol: *mut Elf64_Sym) -> Self {
        Self { base, symbol }
    }

    fn of(address: usize) -> Option<Self> {
        const WITH_SYMBOL: c_int = 1;
        type Describe = unsafe extern "C" fn(usize, *mut Dl_info, *mut *mut Elf64_Sym, c_int) -> c_int;
        let describe = library::global(c"dladdr1")?;
        // SAFETY: that is the function's type, and zero is a valid `Dl_info`.
        unsafe {
            let (mut info, mut symbol) = (mem::zeroed::<Dl_info>(), ptr::null_mut());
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
            sys::protect(bytes.clone(), usual | libc::PROT_WRITE).then_some(())?;
            value.write_volatile(address.wrapping_sub(self.base) as u64);
            sys::protect(bytes, usual).then_some(())
        }
    }
}

fn redirect(hook: &Hook) -> Option<()> {
    let real = hook.real.address()?;
    // A function may have several names.
    while let Some(entry) = Entry::of(real) {
        entry.point_to((hook.address)())?;
    }
    Some(())
}

extern "C" fn choose(_: *const c_char, flags: c_int) -> usize {
    extern "C" fn nothing() -> usize {
        0
    }
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    // Under `gpuslice auto` this may be any program, and the driver is not loaded for it.
    if flags & DEEPBIND != 0
        && !IS_DONE.load(SeqCst)
        && (!auto::stands_aside(false) || CUDA.handle().is_some())
    {
        let has_driver = CUDA.load();
        NVML.load();
        // From here on, a lookup would give us our own hooks.
        library::resolve_all();
        hooks::all().for_each(|hook| _ = redirect(hook));
        IS_DONE.store(has_driver, SeqCst);
    }
    library::real_dlopen().unwrap_or(nothing as *const () as usize)
}

jumping!(dlopen, choose);
