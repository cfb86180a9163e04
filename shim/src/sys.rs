//! System calls.

use crate::{library, sanitizers};
use alloc::{ffi::CString, format, string::String, vec, vec::Vec};
use core::ffi::{CStr, c_char, c_int, c_long, c_void};
use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::{fmt, mem, ptr};
use gpuslice_abi::{LeaseAddress, Nanos};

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

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, c_int::MAX) };
}

pub fn pid() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::getpid() as u32 }
}

pub fn thread_id() -> usize {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

/// The kernel's number for the calling thread.
pub fn thread_number() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn is_own_thread(number: u32) -> bool {
    // SAFETY: signal zero is never delivered.
    unsafe { libc::syscall(libc::SYS_tgkill, pid(), number, 0) == 0 }
}

/// One line on stderr, in one write.
pub fn warn(message: fmt::Arguments) {
    let line = format!("gpuslice: {message}\n");
    // SAFETY: the kernel only reads the line.
    unsafe { libc::syscall(libc::SYS_write, 2, line.as_ptr(), line.len()) };
}

/// The value is good until the variable is next changed.
pub fn variable(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: `getenv` returns null or a C string.
    unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) }
}

/// A list of C strings that ends with a null pointer, as `argv` and `environ` are.
pub type Strings = *const *const c_char;

pub fn environment() -> Strings {
    unsafe extern "C" {
        static environ: Strings;
    }
    // SAFETY: it only reads the pointer.
    unsafe { environ }
}

/// # Safety
/// `list` must be null or such a list, and stay so while the entries are used.
pub unsafe fn entries<'a>(list: Strings) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: the caller's promise. Nothing past the null pointer is read.
    (0..).map_while(move |at| unsafe {
        (!list.is_null()).then(|| list.add(at).read().as_ref())?.map(|entry| CStr::from_ptr(entry))
    })
}

/// Whether the program is set-user-id or the like.
pub fn is_privileged() -> bool {
    // SAFETY: it takes only a number.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

pub fn is_root() -> bool {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_getuid) == 0 }
}

/// Cuts what does not fit, and leaves the last byte zero.
pub fn join<'a>(room: &'a mut [u8], parts: &[&[u8]]) -> &'a CStr {
    let most = room.len().saturating_sub(1);
    room.iter_mut()
        .take(most)
        .zip(parts.iter().copied().flatten().chain(&[0]))
        .for_each(|(to, from)| *to = *from);
    CStr::from_bytes_until_nul(room).unwrap_or_default()
}

pub fn exists(path: &CStr) -> bool {
    // SAFETY: `path` is a C string.
    unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, path.as_ptr(), libc::F_OK) == 0 }
}

/// False also for a file that is closed to this process.
pub fn is_missing(path: &CStr) -> bool {
    !exists(path) && Errno::last().0 == libc::ENOENT
}

/// Its device and inode.
pub fn identity(path: &CStr) -> Option<(u64, u64)> {
    // SAFETY: `path` is a C string, and zero is a valid `stat`, which the kernel fills.
    unsafe {
        let mut found: libc::stat = mem::zeroed();
        (libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path.as_ptr(), &raw mut found, 0) == 0)
            .then_some((found.st_dev, found.st_ino))
    }
}

/// Lends `length` zeroed words without `malloc`, which a forked child may not call. Few come from the stack,
/// since a mapping that a child of `vfork` makes would stay in its parent.
#[inline(never)]
pub fn with_scratch<T>(length: usize, borrow: impl FnOnce(&mut [usize]) -> T) -> Option<T> {
    if let Some(words) = [0; 1024].get_mut(..length) {
        return Some(borrow(words));
    }
    let (bytes, access) = (length.checked_mul(size_of::<usize>())?, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the mapping is new, long enough, and undone only after the borrow.
    unsafe {
        let start =
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        let answer = (start != libc::MAP_FAILED)
            .then(|| borrow(core::slice::from_raw_parts_mut(start.cast(), length)))?;
        libc::syscall(libc::SYS_munmap, start, bytes);
        Some(answer)
    }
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

    /// With the address of `path`.
    fn socket<'a>(path: impl Iterator<Item = &'a u8>) -> Option<(Self, libc::sockaddr_un)> {
        let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes only numbers, and zero is a valid address.
        let (made, mut address) = unsafe {
            (libc::syscall(libc::SYS_socket, libc::AF_UNIX, kind, 0), mem::zeroed::<libc::sockaddr_un>())
        };
        address.sun_family = libc::AF_UNIX as _;
        address.sun_path.iter_mut().zip(path).for_each(|(to, from)| *to = *from as _);
        (made >= 0).then(|| (Self(made as c_int), address))
    }

    /// None while another process holds it.
    pub fn lease(name: &LeaseAddress) -> Option<Self> {
        let (socket, address) = Self::socket([0].iter().chain(name))?;
        // SAFETY: the kernel only reads the address.
        let bound =
            unsafe { libc::syscall(libc::SYS_bind, socket.0, &raw const address, size_of_val(&address)) };
        (bound == 0).then_some(socket)
    }

    /// Connects to a Unix socket, sends all that there is to say, and leaves the answer to be read.
    pub fn ask(path: &[u8], question: &[u8]) -> Option<Self> {
        let (socket, address) = Self::socket(path.iter())?;
        // SAFETY: the kernel only reads the address and the question.
        unsafe {
            let is_sent =
                libc::syscall(libc::SYS_connect, socket.0, &raw const address, size_of_val(&address)) == 0
                    && libc::syscall(
                        libc::SYS_sendto,
                        socket.0,
                        question.as_ptr(),
                        question.len(),
                        libc::MSG_NOSIGNAL,
                        0usize,
                        0usize,
                    ) == question.len() as c_long
                    && libc::syscall(libc::SYS_shutdown, socket.0, libc::SHUT_WR) == 0;
            is_sent.then_some(socket)
        }
    }

    /// Whether it can be read within the time. None once the program has handled a signal that asks it to end:
    /// Python, for one, acts on Ctrl-C only when our call has returned.
    pub fn becomes_readable(&self, within: Nanos) -> Option<bool> {
        let heeded = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGTSTP];
        let (mut watched, mut timeout, mut blocked) =
            (libc::pollfd { fd: self.0, events: libc::POLLIN, revents: 0 }, timespec(within), 0u64);
        // SAFETY: the kernel writes only to these three. The C library's own two signals stay as they are.
        unsafe {
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, 0usize, &raw mut blocked, 8usize);
            blocked |= !heeded.iter().fold(0b11 << 31, |bits: u64, signal| bits | 1 << (signal - 1));
            let ready = libc::syscall(
                libc::SYS_ppoll,
                &raw mut watched,
                1usize,
                &raw mut timeout,
                &raw const blocked,
                8usize,
            );
            (ready >= 0).then_some(ready > 0)
        }
    }

    pub fn length(&self) -> usize {
        // SAFETY: it takes only numbers.
        unsafe { libc::syscall(libc::SYS_lseek, self.0, 0 as c_long, libc::SEEK_END) }.max(0) as usize
    }

    /// Enough for a line.
    pub fn beginning(&self) -> Vec<u8> {
        // SAFETY: the kernel writes no more than the room.
        filled(|room| unsafe { libc::syscall(libc::SYS_read, self.0, room.as_mut_ptr(), room.len()) })
    }

    pub fn write_byte(&self, byte: u8) {
        // SAFETY: the kernel only reads the byte.
        unsafe { libc::syscall(libc::SYS_write, self.0, &raw const byte, 1usize) };
    }

    pub fn words_at<const COUNT: usize>(&self, offset: u64) -> Option<[usize; COUNT]> {
        let mut words = [0; COUNT];
        // SAFETY: the kernel writes no more than the room.
        let length =
            unsafe { libc::syscall(libc::SYS_pread64, self.0, &raw mut words, size_of_val(&words), offset) };
        (length > 0).then_some(words)
    }

    pub fn write_word_at(&self, offset: usize, word: usize) {
        // SAFETY: the kernel only reads the word.
        unsafe { libc::syscall(libc::SYS_pwrite64, self.0, &raw const word, size_of::<usize>(), offset) };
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
        lock_command(self.0, libc::F_OFD_SETLK, libc::F_WRLCK, &only(byte)).is_some()
    }

    pub fn unlock(&self, byte: usize) {
        lock_command(self.0, libc::F_OFD_SETLK, libc::F_UNLCK, &only(byte));
    }

    pub fn is_locked(&self, byte: usize) -> bool {
        lock_command(self.0, libc::F_OFD_GETLK, libc::F_WRLCK, &only(byte)).is_none_or(|lock| is_held(&lock))
    }

    /// Any one lock that meets `range`.
    pub fn lock_within(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let lock = lock_command(self.0, libc::F_OFD_GETLK, libc::F_WRLCK, range).filter(is_held)?;
        Some(lock.l_start as u64..(lock.l_start as u64).saturating_add(lock.l_len as u64))
    }
}

fn only(byte: usize) -> Range<u64> {
    byte as u64..byte as u64 + 1
}

fn is_held(lock: &libc::flock) -> bool {
    c_int::from(lock.l_type) != libc::F_UNLCK
}

/// Returns the request as the kernel leaves it.
fn lock_command(descriptor: c_int, command: c_int, kind: c_int, range: &Range<u64>) -> Option<libc::flock> {
    let length = range.end.checked_sub(range.start).filter(|&length| length > 0)?;
    // SAFETY: zero is a valid `flock`, and both commands take a pointer to one.
    unsafe {
        let mut lock: libc::flock = mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, range.start as _, length as _);
        (libc::syscall(libc::SYS_fcntl, descriptor, command, &raw mut lock) == 0).then_some(lock)
    }
}

/// A lock that others may hold too. It lasts until the last copy of the descriptor is closed.
pub fn share_lock(descriptor: c_int, range: &Range<u64>) {
    lock_command(descriptor, libc::F_OFD_SETLK, libc::F_RDLCK, range);
}

/// `fill` returns how much of the room it has written.
fn filled(fill: impl FnOnce(&mut [u8]) -> c_long) -> Vec<u8> {
    let mut bytes = vec![0; 4096];
    let length = fill(&mut bytes);
    bytes.truncate(length.max(0) as usize);
    bytes
}

/// The beginning of a file.
pub fn text_of(path: &str) -> Option<String> {
    Some(
        String::from_utf8_lossy(&File::open(&CString::new(path).ok()?, libc::O_RDONLY).ok()?.beginning())
            .into(),
    )
}

/// The kernel's numbers for the threads of this process.
pub fn threads() -> Vec<u32> {
    const LENGTH_AT: usize = mem::offset_of!(libc::dirent64, d_reclen);
    const NAME_AT: usize = mem::offset_of!(libc::dirent64, d_name);
    let Ok(folder) = File::open(c"/proc/self/task", libc::O_RDONLY) else { return Vec::new() };
    let more = || {
        // SAFETY: the kernel writes no more than the room.
        filled(|room| unsafe { libc::syscall(libc::SYS_getdents64, folder.0, room.as_mut_ptr(), room.len()) })
    };
    let listing: Vec<u8> =
        core::iter::repeat_with(more).take_while(|part| !part.is_empty()).flatten().collect();
    let entries = core::iter::successors(Some(&listing[..]), |entry| {
        entry.get(usize::from(u16::from_ne_bytes(*entry.get(LENGTH_AT..)?.first_chunk()?)).max(1)..)
    });
    entries
        .filter_map(|entry| {
            CStr::from_bytes_until_nul(entry.get(NAME_AT..)?).ok()?.to_str().ok()?.parse().ok()
        })
        .collect()
}

/// Empty where the kernel does not say.
pub fn path_of(descriptor: c_int) -> Vec<u8> {
    let link = format!("/proc/self/fd/{descriptor}\0");
    // SAFETY: `link` is a C string, and the kernel writes no more than the room.
    filled(|room| unsafe {
        libc::syscall(libc::SYS_readlinkat, libc::AT_FDCWD, link.as_ptr(), room.as_mut_ptr(), room.len())
    })
}

/// Returns whether the pages that hold these bytes now have that protection.
///
/// # Safety
/// It must leave them all the access that their users need.
pub unsafe fn protect(bytes: Range<usize>, protection: c_int) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let start = bytes.start & !(libc::getauxval(libc::AT_PAGESZ) as usize - 1);
        libc::syscall(libc::SYS_mprotect, start, bytes.end - start, protection) == 0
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
    sanitizers::prepare_to_hide_thread();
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

/// Names the calling thread, which never ends, and makes its short sleeps exact.
pub fn become_timekeeper(name: &CStr) {
    sanitizers::hide_thread();
    // SAFETY: the kernel only reads the name. Valgrind wants the unused arguments set too.
    unsafe {
        libc::syscall(libc::SYS_prctl, libc::PR_SET_NAME, name.as_ptr(), 0usize, 0usize, 0usize);
        libc::syscall(libc::SYS_prctl, libc::PR_SET_TIMERSLACK, 1000usize, 0usize, 0usize, 0usize);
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
