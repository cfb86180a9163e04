//! System calls.

use crate::library;
use core::ffi::{CStr, c_int, c_long, c_void};
use core::sync::atomic::AtomicU32;
use core::{fmt, mem, ptr};
use gpuslice_abi::Nanos;

const SECOND: Nanos = 1_000_000_000;

fn timespec(span: Nanos) -> libc::timespec {
    libc::timespec { tv_sec: (span / SECOND) as _, tv_nsec: (span % SECOND) as _ }
}

pub fn now() -> Nanos {
    let mut time = timespec(0);
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

/// Not `nanosleep`, which would let `pthread_cancel` unwind through the shim.
pub fn sleep(span: Nanos) {
    wait(&AtomicU32::new(0), 0, Some(span));
}

/// Waits while `word` holds `expected`. It may return early. Never a private futex: the gate is shared.
pub fn wait(word: &AtomicU32, expected: u32, timeout: Option<Nanos>) {
    let timeout = timeout.map(timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel only reads the word and the timeout.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, timeout) };
}

pub fn wake_one(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}

pub fn pid() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::getpid() as u32 }
}

pub fn thread_id() -> usize {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

/// One line on stderr, in one write.
pub fn warn(message: fmt::Arguments) {
    let line = alloc::format!("gpuslice: {message}\n");
    // SAFETY: the kernel only reads the line.
    unsafe { libc::syscall(libc::SYS_write, 2, line.as_ptr(), line.len()) };
}

/// The value is good until the variable is next changed.
pub fn variable(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: `getenv` returns null or a C string.
    unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) }
}

pub fn set_variable(name: &CStr, value: Option<&CStr>) {
    // SAFETY: both take C strings and copy them.
    unsafe {
        match value {
            Some(value) => libc::setenv(name.as_ptr(), value.as_ptr(), 1),
            None => libc::unsetenv(name.as_ptr()),
        }
    };
}

/// An error number, shown as its text.
#[derive(Clone, Copy)]
pub struct Errno(pub c_int);

impl Errno {
    fn last() -> Self {
        // SAFETY: the location is this thread's own.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: `strerror` returns a C string for any number.
        f.write_str(&unsafe { CStr::from_ptr(libc::strerror(self.0)) }.to_string_lossy())
    }
}

/// Held only for a moment: a program may close or reuse any descriptor that it did not open.
pub struct File(c_int);

impl File {
    pub fn open(path: &CStr, access: c_int) -> Result<Self, Errno> {
        let flags = access | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: `path` is a C string.
        match unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) } {
            -1 => Err(Errno::last()),
            descriptor => Ok(Self(descriptor as c_int)),
        }
    }

    pub fn length(&self) -> usize {
        // SAFETY: it takes only numbers.
        unsafe { libc::syscall(libc::SYS_lseek, self.0, 0 as c_long, libc::SEEK_END) }.max(0) as usize
    }

    pub fn write_byte(&self) {
        // SAFETY: the kernel only reads the byte.
        unsafe { libc::syscall(libc::SYS_write, self.0, c"!".as_ptr(), 1usize) };
    }

    /// The mapping is never undone.
    pub fn map(&self, length: usize, protection: c_int) -> Result<*mut c_void, Errno> {
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), length, protection, libc::MAP_SHARED, self.0, 0) };
        if address == libc::MAP_FAILED { Err(Errno::last()) } else { Ok(address) }
    }

    /// Keeps this file's locks after it is closed, until `exec` or death, and out of forked children.
    pub fn pin_locks(self) -> Result<(), Errno> {
        let pin = self.map(1, libc::PROT_NONE)?;
        // SAFETY: the advice applies to the mapping that was just made.
        if unsafe { libc::madvise(pin, 1, libc::MADV_DONTFORK) } != 0 {
            return Err(Errno::last());
        }
        // There a mapping holds the file below, and the locks are on the one above.
        if self.is_on_overlay() {
            mem::forget(self);
        }
        Ok(())
    }

    fn is_on_overlay(&self) -> bool {
        // SAFETY: zero is a valid `statfs`, and the kernel only writes to it.
        unsafe {
            let mut system: libc::statfs = mem::zeroed();
            libc::syscall(libc::SYS_fstatfs, self.0, &raw mut system) == 0
                && system.f_type == libc::OVERLAYFS_SUPER_MAGIC
        }
    }

    pub fn try_lock(&self, byte: usize) -> bool {
        self.lock_command(libc::F_OFD_SETLK, byte, libc::F_WRLCK).is_some()
    }

    pub fn unlock(&self, byte: usize) {
        self.lock_command(libc::F_OFD_SETLK, byte, libc::F_UNLCK);
    }

    pub fn is_locked(&self, byte: usize) -> bool {
        self.lock_command(libc::F_OFD_GETLK, byte, libc::F_WRLCK) != Some(libc::F_UNLCK)
    }

    /// Returns the kind of lock that the kernel leaves in the request.
    fn lock_command(&self, command: c_int, byte: usize, kind: c_int) -> Option<c_int> {
        // SAFETY: zero is a valid `flock`, and both commands take a pointer to one.
        unsafe {
            let mut lock: libc::flock = mem::zeroed();
            (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
            (libc::syscall(libc::SYS_fcntl, self.0, command, &raw mut lock) == 0).then(|| lock.l_type.into())
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(run: extern "C" fn(usize) -> *mut c_void, argument: usize) -> bool {
    type Create =
        unsafe extern "C" fn(*mut usize, usize, extern "C" fn(usize) -> *mut c_void, usize) -> c_int;
    let Some(create) = library::threads(c"pthread_create") else { return false };
    // SAFETY: `Create` is the type of `pthread_create`, and the masks are initialised before use.
    unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, &mut before);
        let started = mem::transmute::<usize, Create>(create)(&mut 0, 0, run, argument) == 0;
        libc::sigprocmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        started
    }
}

/// Names the calling thread, and makes its short sleeps exact.
pub fn become_timekeeper(name: &CStr) {
    // SAFETY: the kernel only reads the name.
    unsafe {
        libc::syscall(libc::SYS_prctl, libc::PR_SET_NAME, name.as_ptr());
        libc::syscall(libc::SYS_prctl, libc::PR_SET_TIMERSLACK, 1000usize);
    }
}

pub fn in_forked_child(handler: extern "C" fn()) {
    type Register = unsafe extern "C" fn(usize, usize, extern "C" fn(), usize) -> c_int;
    // glibc has only the first name, and musl only the second, which ignores the last argument.
    if let Some(register) =
        library::global(c"__register_atfork").or_else(|| library::global(c"pthread_atfork"))
    {
        // SAFETY: `Register` fits both, and this library is never unloaded.
        unsafe { mem::transmute::<usize, Register>(register)(0, 0, handler, 0) };
    }
}

pub fn at_exit(handler: extern "C" fn(usize), argument: usize) {
    unsafe extern "C" {
        fn __cxa_atexit(handler: extern "C" fn(usize), argument: usize, owner: usize) -> c_int;
    }
    // SAFETY: this library is never unloaded.
    unsafe { __cxa_atexit(handler, argument, 0) };
}
