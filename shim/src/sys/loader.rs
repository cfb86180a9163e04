//! Looks up functions in other libraries, past our own `dlsym`.

use super::elf::search;
use core::ffi::{CStr, c_char, c_int};
use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const DEFAULT: usize = 0;
pub const NEXT: usize = usize::MAX;

pub type Dlsym = unsafe extern "C" fn(usize, *const c_char) -> usize;

pub fn cached(cache: &AtomicUsize, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
    match cache.load(Relaxed) {
        0 => {
            let found = find()?;
            // The first answer stands: a later one may be our own hook, from a changed table of symbols.
            match cache.compare_exchange(0, found, Relaxed, Relaxed) {
                Ok(_) => Some(found),
                Err(first) => Some(first),
            }
        }
        known => Some(known),
    }
}

pub fn real_dlsym() -> Option<Dlsym> {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the address is that of a function named `dlsym`.
    cached(&ADDRESS, || search::next(b"dlsym")).map(|address| unsafe { transmute::<usize, Dlsym>(address) })
}

pub fn real_dlopen() -> Option<usize> {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    cached(&ADDRESS, || search::next(b"dlopen"))
}

/// Our own misses must not turn up in the program's next `dlerror`.
fn or_forget_error(address: usize) -> Option<usize> {
    if address != 0 {
        return Some(address);
    }
    // SAFETY: the name is a C string, and `dlerror` takes nothing.
    let dlerror = unsafe {
        let found = real_dlsym()?(DEFAULT, c"dlerror".as_ptr());
        transmute::<usize, Option<extern "C" fn() -> usize>>(found)?
    };
    dlerror();
    None
}

fn symbol(handle: usize, name: &CStr) -> Option<usize> {
    // SAFETY: `handle` is a pseudo-handle or one that is never closed.
    or_forget_error(unsafe { real_dlsym()?(handle, name.as_ptr()) })
}

pub fn global(name: &CStr) -> Option<usize> {
    symbol(DEFAULT, name)
}

/// Before glibc 2.34, a libpthread that was loaded late is not in the global scope.
pub fn threads(name: &CStr) -> Option<usize> {
    static PTHREAD: Library = Library::new(c"libpthread.so.0");
    global(name).or_else(|| symbol(PTHREAD.open(libc::RTLD_LAZY)?, name))
}

pub struct Library {
    name: &'static CStr,
    handle: AtomicUsize,
}

impl Library {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, handle: AtomicUsize::new(0) }
    }

    fn open(&self, flags: c_int) -> Option<usize> {
        type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> usize;
        // SAFETY: `Dlopen` is the type of `dlopen`, and the name is a C string.
        let open = |dlopen| unsafe { transmute::<usize, Dlopen>(dlopen)(self.name.as_ptr(), flags) };
        cached(&self.handle, || or_forget_error(open(real_dlopen()?)))
    }

    /// Finds the library only if it is loaded already. Where the program has no driver, its functions stay absent.
    pub fn handle(&self) -> Option<usize> {
        self.open(libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    /// Returns whether the shim has found the library, without a call to the loader.
    pub fn is_open(&self) -> bool {
        self.handle.load(Relaxed) != 0
    }

    pub fn load(&self) -> bool {
        self.open(libc::RTLD_LAZY).is_some()
    }
}

/// A function of a library, looked up on first use.
pub struct Symbol {
    library: &'static Library,
    pub name: &'static CStr,
    address: AtomicUsize,
}

impl Symbol {
    const ABSENT: usize = 1;

    /// `name` ends with a zero byte.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let name = match CStr::from_bytes_with_nul(name.as_bytes()) {
            Ok(name) => name,
            Err(_) => c"",
        };
        Self { library, name, address: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn address(&self) -> Option<usize> {
        cached(&self.address, || self.look_up()).filter(|&address| address != Self::ABSENT)
    }

    /// Returns the address only if it has been looked up already.
    #[inline(always)]
    pub fn known(&self) -> Option<usize> {
        Some(self.address.load(Relaxed)).filter(|&address| address > Self::ABSENT)
    }

    #[cold]
    fn look_up(&self) -> Option<usize> {
        Some(symbol(self.library.handle()?, self.name).unwrap_or(Self::ABSENT))
    }
}
