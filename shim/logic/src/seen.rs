//! A set of handles that launches consult without a lock. When full, it forgets: a handle is then
//! merely checked again.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const BITS: u32 = 14;
const PROBES: usize = 8;

pub struct Seen(Box<[AtomicUsize]>);

impl Default for Seen {
    fn default() -> Self {
        Self((0..(1 << BITS) + PROBES).map(|_| AtomicUsize::new(0)).collect())
    }
}

impl Seen {
    /// Entries hold the complement, so that zero is empty and a null handle is an ordinary one.
    #[inline(always)]
    fn places(&self, handle: usize) -> impl Iterator<Item = &AtomicUsize> {
        self.0.iter().skip(handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - BITS)).take(PROBES)
    }

    #[inline(always)]
    pub fn contains(&self, handle: usize) -> bool {
        self.places(handle).any(|place| place.load(Relaxed) == !handle)
    }

    /// Returns whether the handle is new.
    pub fn insert(&self, handle: usize) -> bool {
        if self.contains(handle) {
            return false;
        }
        let free = self.places(handle).find(|place| place.load(Relaxed) == 0);
        if let Some(place) = free.or(self.places(handle).next()) {
            place.store(!handle, Relaxed);
        }
        true
    }

    pub fn clear(&self) {
        for place in self.0.iter().filter(|place| place.load(Relaxed) != 0) {
            place.store(0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_a_large_programs_kernels_and_never_invents_one() {
        let seen = Seen::default();
        let handles = |first: usize| (first..first + 5000).map(|number| number * 0x130);
        assert!(handles(0).all(|handle| seen.insert(handle)));
        assert!(handles(0).all(|handle| seen.contains(handle) && !seen.insert(handle)));
        assert!(!handles(5000).any(|handle| seen.contains(handle)));
        assert!((10_000..100_000).all(|handle| seen.insert(handle << 24) && seen.contains(handle << 24)));
        seen.clear();
        assert!(!handles(0).any(|handle| seen.contains(handle)));
    }
}
