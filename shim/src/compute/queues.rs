//! Counts a process's streams, to know when some of them may share a hardware queue.

use super::port;
use crate::sys::{self, Mutex, PerProcess};
use crate::tenant;
use alloc::collections::BTreeSet;

/// CUDA documents these as the default and the largest value of `CUDA_DEVICE_MAX_CONNECTIONS`.
const USUAL_QUEUES: usize = 8;
const MOST_QUEUES: usize = 32;

/// The streams of all contexts. Those of ended contexts and threads still count, which errs on the safe side.
#[derive(Default)]
pub struct Streams {
    pub created: usize,
    /// The threads that have used their own default stream.
    threads: BTreeSet<usize>,
    /// The variable is read only once, as the driver does.
    hardware_queues: Option<usize>,
}

static STREAMS: PerProcess<Mutex<Streams>> = PerProcess::new();

fn hardware_queues() -> usize {
    let Some(asked) = sys::variable(c"CUDA_DEVICE_MAX_CONNECTIONS") else { return USUAL_QUEUES };
    // Nothing says what the driver makes of any other text.
    str::from_utf8(asked).ok().and_then(|count| count.trim().parse().ok()).unwrap_or(1).min(MOST_QUEUES)
}

/// Applies `change` to the counts, and tells each slice's launcher the new number of streams.
pub fn count(change: impl FnOnce(&mut Streams)) {
    let mut streams = STREAMS.lock();
    change(&mut streams);
    let queues = *streams.hardware_queues.get_or_insert_with(hardware_queues);
    let with_legacy = streams.created + streams.threads.len() + 1;
    for slice in tenant::slices() {
        port::charges(slice).lock().set_streams(with_legacy, queues);
    }
}

pub fn note_thread_stream(thread: usize) {
    let streams = STREAMS.lock();
    let is_new = streams.threads.len() < MOST_QUEUES && !streams.threads.contains(&thread);
    drop(streams);
    if is_new {
        count(|streams| {
            streams.threads.insert(thread);
        });
    }
}
