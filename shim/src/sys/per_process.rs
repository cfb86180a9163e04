//! State that a forked child does not share: its parent's books and locks stay the parent's.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ops::Deref;
use core::ptr;
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering::*};

/// How many forks lie between the program's start and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Makes every `PerProcess` value start afresh, in a child that has just been forked.
pub fn note_fork() {
    GENERATION.fetch_add(1, Relaxed);
}

/// A value that each process makes for itself at its first use.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// The parent's value may be half changed, so it is not dropped.
    #[cold]
    #[inline(never)]
    fn replace(&self, stale: *mut (u32, T)) {
        let fresh = Box::into_raw(Box::new((GENERATION.load(Relaxed), T::default())));
        if self.0.compare_exchange(stale, fresh, Release, Relaxed).is_err() {
            // SAFETY: another thread's value has won, so nobody has seen this box.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

impl<T: Default> Deref for PerProcess<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: it is null or a box that is never freed.
            match unsafe { current.as_ref() } {
                Some((generation, value)) if *generation == GENERATION.load(Relaxed) => return value,
                _ => self.replace(current),
            }
        }
    }
}
