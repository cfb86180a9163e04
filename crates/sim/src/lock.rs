//! A lock in shared memory that nobody can keep.
//!
//! A card goes on when a process is stopped or killed, so a holder that takes too long loses the lock.
//! Such a holder may wake later and finish what it was doing. All that the lock guards must bear that.

use crate::clock::Nanos;
use crate::os;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

const HELD: u32 = 1;
const AWAITED: u32 = 2;
/// The rest of the word counts the holders, which tells one from the next.
const NEXT_HOLDER: u32 = 4;
/// A waiter takes the lock from its holder after this time, which is thousands of times what a holder needs.
const PATIENCE: Nanos = 10_000_000;

/// Zero is a free lock.
#[repr(C)]
#[derive(Default)]
pub struct Lock(AtomicU32);

impl Lock {
    pub fn hold<T>(&self, action: impl FnOnce() -> T) -> T {
        let own = self.take();
        let result = action();
        self.release(own);
        result
    }

    /// `own` is the word that `take` returned. A holder that has lost the lock leaves it alone.
    fn release(&self, own: u32) {
        let freed = |word| {
            let is_still_own = word | AWAITED == own | AWAITED;
            is_still_own.then_some(word & !(HELD | AWAITED))
        };
        let before = self.0.fetch_update(SeqCst, SeqCst, freed);
        if before.is_ok_and(|word| word & AWAITED != 0) {
            os::wake_one(&self.0);
        }
    }

    fn take(&self) -> u32 {
        let mut flags = HELD;
        // The word of a holder that has kept the lock for all of `PATIENCE`.
        let mut overdue = None;
        loop {
            let word = self.0.load(SeqCst);
            let is_free = word & HELD == 0 || overdue == Some(word);
            let next = if is_free { word.wrapping_add(NEXT_HOLDER) | flags } else { word | AWAITED };
            if self.0.compare_exchange(word, next, SeqCst, SeqCst).is_err() {
                continue;
            }
            if is_free {
                return next;
            }
            // Other waiters may be asleep too, so this one must wake the next when it releases the lock.
            flags |= AWAITED;
            let timed_out = !os::wait_for_change(&self.0, next, PATIENCE);
            overdue = timed_out.then_some(next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_stands_still_loses_the_lock_and_cannot_free_it_later() {
        let lock = Lock::default();
        let successor = lock.hold(|| lock.take());
        assert_eq!(lock.0.load(SeqCst), successor);
        assert_eq!(successor & HELD, HELD);
    }
}
