//! A lock in shared memory that nobody can keep.
//!
//! A card goes on when a process is stopped or killed, so a holder that takes too long loses the lock.
//! It may wake later and finish what it was doing. All that the lock guards must bear that.

use crate::clock::Nanos;
use crate::os;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

const HELD: u32 = 1;
const AWAITED: u32 = 2;
/// The rest of the word counts the holders, which tells one from the next.
const NEXT_HOLDER: u32 = 4;
/// Thousands of times as long as a holder needs.
const PATIENCE: Nanos = 10_000_000;

/// Zero is a free lock.
#[repr(C)]
#[derive(Default)]
pub struct Lock(AtomicU32);

impl Lock {
    pub fn hold<T>(&self, action: impl FnOnce() -> T) -> T {
        let own = self.take();
        let result = action();
        let release = |word| (word | AWAITED == own | AWAITED).then_some(word & !(HELD | AWAITED));
        if self.0.fetch_update(SeqCst, SeqCst, release).is_ok_and(|word| word & AWAITED != 0) {
            os::wake_one(&self.0);
        }
        result
    }

    fn take(&self) -> u32 {
        let (mut flags, mut overdue) = (HELD, None);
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
            // Others may be asleep too.
            flags |= AWAITED;
            overdue = (!os::wait_for_change(&self.0, next, PATIENCE)).then_some(next);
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
