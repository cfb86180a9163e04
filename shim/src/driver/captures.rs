//! The stream captures in progress, beside which many of the driver's calls are forbidden.

use super::cuda::{CUcontext, CUstream, PER_THREAD_STREAM};
use crate::sys::{self, Mutex, PerProcess};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[derive(PartialEq, Eq)]
struct Origin {
    stream: CUstream,
    /// The thread's number, if the stream is that thread's own default stream.
    thread: Option<u32>,
}

impl Origin {
    fn of(stream: CUstream) -> Self {
        Self { stream, thread: (stream == PER_THREAD_STREAM).then(sys::thread_number) }
    }
}

#[derive(Default)]
struct Captures {
    list: Mutex<Vec<(Origin, CUcontext)>>,
    /// The list's length, for launches, which take no lock.
    count: AtomicUsize,
}

static CAPTURES: PerProcess<Captures> = PerProcess::new();

fn change(action: impl FnOnce(&mut Vec<(Origin, CUcontext)>)) {
    let mut list = CAPTURES.list.lock();
    action(&mut list);
    CAPTURES.count.store(list.len(), SeqCst);
}

#[inline]
pub fn any() -> bool {
    CAPTURES.count.load(SeqCst) > 0
}

pub fn add(stream: CUstream, context: CUcontext) {
    change(|list| list.push((Origin::of(stream), context)));
}

/// Does nothing for a stream on which no capture began.
pub fn remove(stream: CUstream) {
    let origin = Origin::of(stream);
    change(|list| {
        if let Some(position) = list.iter().rposition(|(known, _)| *known == origin) {
            list.remove(position);
        }
    });
}

pub fn forget_context(context: CUcontext) {
    change(|list| list.retain(|(_, owner)| *owner != context));
}

/// A thread's default stream ends with it.
pub fn forget_ended_threads() {
    change(|list| list.retain(|(origin, _)| origin.thread.is_none_or(sys::is_own_thread)));
}
