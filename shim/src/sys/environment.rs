//! Environments, read and changed while the program's threads may be doing the same.
//!
//! `setenv` frees the list that it replaces. So the shim never calls it, and trusts no pointer in a list.

use super::clock;
use alloc::{boxed::Box, vec::Vec};
use core::ffi::{CStr, c_char};
use core::ptr;
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use gpuslice_abi::{MILLIS, Nanos};

/// A list of C strings that ends with a null pointer, as `argv` and `environ` are.
pub type Strings = *const *const c_char;

const SMALLEST_PAGE: usize = 4096;
const LONGEST_CHANGE: Nanos = 1000 * MILLIS;

fn own_list() -> &'static AtomicPtr<*const c_char> {
    unsafe extern "C" {
        static environ: AtomicPtr<*const c_char>;
    }
    // SAFETY: the C library's variable is an aligned pointer.
    unsafe { &environ }
}

pub fn environment() -> Strings {
    own_list().load(SeqCst)
}

/// Asks the kernel whether memory can be read, once for each run of addresses in a page.
#[derive(Clone, Default)]
struct Probe {
    readable_page: Option<usize>,
}

impl Probe {
    fn can_read(&mut self, address: usize) -> bool {
        let page = Some(address / SMALLEST_PAGE);
        if self.readable_page == page {
            return true;
        }
        let word = address & !3;
        let compare = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the kernel only reads the word, and is told to wake and move no thread. `errno` is this thread's.
        let is_readable = unsafe {
            let errno = libc::__errno_location();
            let before = *errno;
            let answer = libc::syscall(libc::SYS_futex, word, compare, 0usize, 0usize, word, 0usize);
            let cause = errno.replace(before);
            answer >= 0 || cause != libc::EFAULT
        };
        self.readable_page = page.filter(|_| is_readable);
        is_readable
    }
}

/// Leaves out what cannot be read, as in a list that has just been freed.
///
/// # Safety
/// `list` must be null, or have been such a list. Its strings must last while they are used.
pub unsafe fn entries<'a>(list: Strings) -> impl Iterator<Item = &'a CStr> + Clone {
    let mut in_list = Probe::default();
    let mut in_strings = Probe::default();
    let places = (0..).map(move |at| list.wrapping_add(at));
    let readable = places.take_while(move |place| !list.is_null() && in_list.can_read(place.addr()));
    // SAFETY: the place can be read.
    let pointers = readable.map(|place| unsafe { place.read_volatile() }).take_while(|text| !text.is_null());
    // SAFETY: the caller's promise. What is left of a freed list points into the heap, which is full of zeros.
    pointers.filter(move |text| in_strings.can_read(text.addr())).map(|text| unsafe { CStr::from_ptr(text) })
}

pub fn own_entries() -> impl Iterator<Item = &'static CStr> + Clone {
    // SAFETY: it is the process's own environment, whose strings the C library leaves in place.
    unsafe { entries(environment()) }
}

/// The value in `NAME=VALUE`, if the entry has this name.
pub fn value_of<'a>(entry: &'a CStr, name: &[u8]) -> Option<&'a [u8]> {
    entry.to_bytes().strip_prefix(name)?.strip_prefix(b"=")
}

pub fn variable(name: &CStr) -> Option<&'static [u8]> {
    own_entries().find_map(|entry| value_of(entry, name.to_bytes()))
}

/// Leaks `values`, since any thread may go on reading them. They are chained to a static, so that a leak checker does
/// not report them.
fn keep<T>(values: Vec<T>) -> *const T {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    let start = values.leak().as_ptr();
    let link = Box::leak(Box::new([start.addr(), 0]));
    link[1] = LAST.swap(link.as_ptr().addr(), SeqCst);
    start
}

/// Keeps the program's changes and the shim's apart, or one would undo the other.
///
/// The wait has a deadline, since a signal's handler may come here in the midst of its own thread's change.
pub fn one_change_at_a_time<T>(change: impl FnOnce() -> T) -> T {
    /// The process that has a change under way. A forked child finds its parent here, and need not wait.
    static CHANGER: AtomicI32 = AtomicI32::new(0);
    // SAFETY: the call takes nothing.
    let own = unsafe { libc::getpid() };
    let deadline = clock::now() + LONGEST_CHANGE;
    while CHANGER.swap(own, SeqCst) == own && clock::now() < deadline {
        clock::sleep(MILLIS / 20);
    }
    let outcome = change();
    CHANGER.store(0, SeqCst);
    outcome
}

/// Sets or removes a variable, by putting a changed copy in the place of the environment's list.
pub fn set_variable(name: &CStr, value: Option<&[u8]>) {
    let name = name.to_bytes();
    let own = value.map(|value| keep([name, b"=", value, b"\0"].concat()).cast());
    one_change_at_a_time(|| {
        let others = own_entries().filter(|entry| value_of(entry, name).is_none());
        let new = keep(others.map(CStr::as_ptr).chain(own).chain([ptr::null()]).collect());
        own_list().store(new.cast_mut(), SeqCst);
    });
}

/// Reads a variable as `variable` does, but cannot miss it while the program changes others.
pub fn settled_variable(name: &CStr) -> Option<Vec<u8>> {
    one_change_at_a_time(|| variable(name).map(Vec::from))
}
