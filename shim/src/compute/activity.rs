//! Whether this process has work on a slice, as the arbiter is told.

use super::gate::Stall;
use crate::sys;
use crate::tenant::{Slice, Tenant};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use gpuslice_abi::{MILLIS, Nanos};

/// A batch that ends this soon after a forced launch was waiting for it, and was not long in itself.
const RELEASED_WITHIN: Nanos = 20 * MILLIS;

#[derive(Default)]
pub struct Activity {
    /// Zero while idle.
    pub(super) busy_since: AtomicU64,
    pub(super) waiters: AtomicU32,
    pub(super) stall: Stall,
}

impl Slice {
    #[inline]
    pub(super) fn turn_busy(&self, tenant: &Tenant) {
        if self.activity.busy_since.load(SeqCst) != 0 {
            return;
        }
        let now = sys::now();
        if self.activity.busy_since.compare_exchange(0, now, SeqCst, SeqCst).is_ok() {
            self.usage.progress_at.fetch_max(now, Relaxed);
            self.account.presence().busy_at.store(now, Release);
            tenant.compute.watcher.wake();
        }
    }

    /// Only for the watcher, which must then look once more for work.
    pub(super) fn turn_idle(&self) {
        self.account.presence().busy_at.store(0, Release);
        self.activity.busy_since.store(0, SeqCst);
    }

    pub(super) fn note_progress(&self, now: Nanos, batch_took: Nanos) {
        self.usage.progress_at.fetch_max(now, Relaxed);
        if now.saturating_sub(self.usage.forced_at.load(Relaxed)) > RELEASED_WITHIN {
            self.usage.longest_batch.fetch_max(batch_took, Relaxed);
        }
    }
}
