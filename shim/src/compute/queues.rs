//! Whether a process has so many streams that some may share a hardware queue.

use crate::cuda::Outcome;
use crate::sys;
use crate::tenant::{self, Tenant};
use alloc::collections::BTreeSet;

/// Documented for `CUDA_DEVICE_MAX_CONNECTIONS`.
const USUAL_QUEUES: usize = 8;
const MOST_QUEUES: usize = 32;

/// Over all contexts, with those of ended contexts and threads, which errs on the safe side.
#[derive(Default)]
pub struct Streams {
    pub created: usize,
    /// The threads that have used their own default stream.
    threads: BTreeSet<usize>,
    /// Read once, since the driver does so too.
    hardware_queues: Option<usize>,
}

fn hardware_queues() -> usize {
    let Some(asked) = sys::variable(c"CUDA_DEVICE_MAX_CONNECTIONS") else { return USUAL_QUEUES };
    // Nothing says what the driver makes of any other text.
    asked.to_str().ok().and_then(|count| count.trim().parse().ok()).unwrap_or(1).min(MOST_QUEUES)
}

impl Tenant {
    pub(super) fn count_streams(&self, change: impl FnOnce(&mut Streams)) {
        let mut streams = self.compute.streams.lock();
        change(&mut streams);
        let queues = *streams.hardware_queues.get_or_insert_with(hardware_queues);
        let with_legacy = streams.created + streams.threads.len() + 1;
        self.slices.iter().for_each(|slice| slice.pacing.set_streams(with_legacy, queues));
    }

    pub(super) fn note_thread_stream(&self, thread: usize) {
        let streams = self.compute.streams.lock();
        let is_new = streams.threads.len() < MOST_QUEUES && !streams.threads.contains(&thread);
        drop(streams);
        if is_new {
            self.count_streams(|streams| _ = streams.threads.insert(thread));
        }
    }
}

pub fn create_stream(call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    if let Ok(tenant) = tenant::get() {
        tenant.count_streams(|streams| streams.created += 1);
    }
    Ok(())
}
