//! Memory for a process between `fork` or `vfork` and `exec`, which may not call `malloc` and may have little stack.
//!
//! A child of `vfork` maps into its parent, and cannot give anything back once its `exec` has succeeded.
//! So mappings are kept, and the parent's thread finds its own again.

use super::process::thread_id;
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use core::{ptr, slice};

const FREE: usize = 0;
const FEWEST_BYTES: usize = 16 << 10;

/// How a mapping begins. Its words follow.
struct Header {
    earlier: AtomicPtr<Header>,
    /// The thread that is using the mapping, or whose child did.
    user: AtomicUsize,
    words: usize,
}

static LATEST: AtomicPtr<Header> = AtomicPtr::new(ptr::null_mut());

fn reuse(words: usize, user: usize) -> Option<*mut Header> {
    let mut at = LATEST.load(SeqCst);
    // SAFETY: a header lies in a mapping that is never undone.
    while let Some(header) = unsafe { at.as_ref() } {
        if header.words >= words {
            let taken = header.user.compare_exchange(FREE, user, SeqCst, SeqCst);
            // A mapping that this thread's child has left behind is this thread's already.
            if taken.is_ok() || taken == Err(user) {
                return Some(at);
            }
        }
        at = header.earlier.load(SeqCst);
    }
    None
}

fn map(words: usize, user: usize) -> Option<*mut Header> {
    let needed = words.checked_mul(size_of::<usize>())?.checked_add(size_of::<Header>())?;
    let bytes = needed.checked_next_power_of_two()?.max(FEWEST_BYTES);
    let words = (bytes - size_of::<Header>()) / size_of::<usize>();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mapping is new, and long enough for its header.
    unsafe {
        let start =
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        if start == libc::MAP_FAILED {
            return None;
        }
        let header = start.cast::<Header>();
        header.write(Header { earlier: AtomicPtr::default(), user: user.into(), words });
        let earlier = LATEST.swap(header, SeqCst);
        (*header).earlier.store(earlier, SeqCst);
        Some(header)
    }
}

/// Lends `words` zeroed words to `borrow`. Returns None if there is no memory for them.
pub fn with_scratch<T>(words: usize, borrow: impl FnOnce(&mut [usize]) -> T) -> Option<T> {
    let user = thread_id();
    let header = reuse(words, user).or_else(|| map(words, user))?;
    // SAFETY: the words follow the header, and are this thread's until it is marked free.
    unsafe {
        let scratch = slice::from_raw_parts_mut(header.add(1).cast(), words);
        scratch.fill(0);
        let answer = borrow(scratch);
        (*header).user.store(FREE, SeqCst);
        Some(answer)
    }
}
