//! The objects that handles stand for.

use crate::ffi::{Error, Handle, Outcome};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Objects behind handles. A stale handle gives an error, since none is ever used twice.
pub struct Table<T>(pub BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Outcome<&mut T> {
        self.0.get_mut(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn remove(&mut self, handle: Handle) -> Outcome<T> {
        self.0.remove(&handle).ok_or(Error::InvalidHandle)
    }
}
