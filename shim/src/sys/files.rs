//! Files, sockets and locks on them, by system calls that no other library can intercept.

use super::clock::timespec;
use alloc::{ffi::CString, format, string::String, vec, vec::Vec};
use core::ffi::{CStr, c_int, c_long, c_void};
use core::ops::Range;
use core::{fmt, mem, ptr};
use gpuslice_abi::{LeaseAddress, Nanos};

/// Joins `parts` into a C string in `room`, and cuts what does not fit. The last byte of `room` must be zero.
pub fn join<'a>(room: &'a mut [u8], parts: &[&[u8]]) -> &'a CStr {
    let most = room.len().saturating_sub(1);
    let bytes = parts.iter().copied().flatten().chain(&[0]);
    for (to, from) in room.iter_mut().take(most).zip(bytes) {
        *to = *from;
    }
    CStr::from_bytes_until_nul(room).unwrap_or_default()
}

pub fn exists(path: &CStr) -> bool {
    // SAFETY: `path` is a C string.
    unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, path.as_ptr(), libc::F_OK) == 0 }
}

/// A file that is merely closed to this process does not count as missing.
pub fn is_missing(path: &CStr) -> bool {
    !exists(path) && Errno::last().0 == libc::ENOENT
}

/// Returns the file's device and inode.
pub fn identity(path: &CStr) -> Option<(u64, u64)> {
    // SAFETY: `path` is a C string, and zero is a valid `stat`, which the kernel fills.
    unsafe {
        let mut found: libc::stat = mem::zeroed();
        let result = libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path.as_ptr(), &raw mut found, 0);
        (result == 0).then_some((found.st_dev, found.st_ino))
    }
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

/// An open descriptor. The shim holds one only for a moment, since a program may close or reuse any descriptor.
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

    /// Makes a Unix socket, and the address for `path`.
    fn socket<'a>(path: impl Iterator<Item = &'a u8>) -> Option<(Self, libc::sockaddr_un)> {
        let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes only numbers.
        let made = unsafe { libc::syscall(libc::SYS_socket, libc::AF_UNIX, kind, 0) };
        if made < 0 {
            return None;
        }
        // SAFETY: zero is a valid address.
        let mut address = unsafe { mem::zeroed::<libc::sockaddr_un>() };
        address.sun_family = libc::AF_UNIX as _;
        for (to, from) in address.sun_path.iter_mut().zip(path) {
            *to = *from as _;
        }
        Some((Self(made as c_int), address))
    }

    /// Takes a lease, which lasts until the file is dropped. Returns None while another process holds it.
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
            if libc::syscall(libc::SYS_connect, socket.0, &raw const address, size_of_val(&address)) != 0 {
                return None;
            }
            let sent = libc::syscall(
                libc::SYS_sendto,
                socket.0,
                question.as_ptr(),
                question.len(),
                libc::MSG_NOSIGNAL,
                0usize,
                0usize,
            );
            if sent != question.len() as c_long {
                return None;
            }
            let shut = libc::syscall(libc::SYS_shutdown, socket.0, libc::SHUT_WR);
            (shut == 0).then_some(socket)
        }
    }

    /// Returns whether the file can be read within the time, or None once the program has handled a signal that asks
    /// it to end. Python, for one, acts on Ctrl-C only when our call has returned.
    pub fn becomes_readable(&self, within: Nanos) -> Option<bool> {
        let heeded = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGTSTP];
        let mut watched = libc::pollfd { fd: self.0, events: libc::POLLIN, revents: 0 };
        let mut timeout = timespec(within);
        let mut blocked = 0u64;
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

    /// Reads up to 4 KiB, which is enough for the short files and answers that the shim reads.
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

    /// Keeps this file's locks for as long as the driver keeps the process's memory: until `exec` or death, and
    /// then until its forked children have let go of the descriptors that they inherited.
    pub fn pin_locks(self) -> Result<(), Errno> {
        // The program may close the descriptor, but knows nothing of the mapping.
        let pin = self.map(1, libc::PROT_NONE)?;
        // SAFETY: the advice applies to the mapping that was just made.
        if unsafe { libc::madvise(pin, 1, libc::MADV_DONTFORK) } != 0 {
            return Err(Errno::last());
        }
        // The copy lies past the standard streams, to which a program may write although they are closed.
        // SAFETY: it takes only numbers.
        match unsafe { libc::syscall(libc::SYS_fcntl, self.0, libc::F_DUPFD_CLOEXEC, 3) } {
            -1 => Err(Errno::last()),
            _ => Ok(()),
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

    /// Returns any one lock that meets `range`.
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
        lock.l_type = kind as _;
        lock.l_start = range.start as _;
        lock.l_len = length as _;
        let result = libc::syscall(libc::SYS_fcntl, descriptor, command, &raw mut lock);
        (result == 0).then_some(lock)
    }
}

/// Takes a lock that others may hold too. It lasts until the last copy of the descriptor is closed.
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
    let path = CString::new(path).ok()?;
    let file = File::open(&path, libc::O_RDONLY).ok()?;
    Some(String::from_utf8_lossy(&file.beginning()).into())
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
        let length = u16::from_ne_bytes(*entry.get(LENGTH_AT..)?.first_chunk()?);
        entry.get(usize::from(length).max(1)..)
    });
    entries
        .filter_map(|entry| {
            let name = CStr::from_bytes_until_nul(entry.get(NAME_AT..)?).ok()?;
            name.to_str().ok()?.parse().ok()
        })
        .collect()
}

/// Returns the path of the descriptor's file, which is empty where the kernel does not say.
pub fn path_of(descriptor: c_int) -> Vec<u8> {
    let link = format!("/proc/self/fd/{descriptor}\0");
    // SAFETY: `link` is a C string, and the kernel writes no more than the room.
    filled(|room| unsafe {
        libc::syscall(libc::SYS_readlinkat, libc::AT_FDCWD, link.as_ptr(), room.as_mut_ptr(), room.len())
    })
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}
