//! The way out of deadlock. Work in flight may be waiting for a launch that is held back, as in a
//! collective. So for as long as work is overdue, as much again may be launched, and is charged.

use super::admission::Launch;
use super::batch::Batch;
use super::pricing::{Prices, Shape};
use super::queue::Queue;
use super::shared::Shared;
use crate::mechanisms::Mechanism;
use crate::tuning::{ACTIVITY_WINDOW, FIRST_TRICKLE, REST, STALL_MARGIN, TURN};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::Nanos;

/// A batch of this process that has run far past its price.
struct Stall {
    batch: u64,
    since: Nanos,
    shapes: Vec<Shape>,
}

/// The launches that have been let through for the stall that began at `since`.
#[derive(Default)]
struct Released {
    since: Nanos,
    price: Nanos,
    /// Launches that passed although they were not earned.
    trickled: u64,
    at: Nanos,
}

#[derive(Default)]
pub(super) struct Stalls {
    own: Option<Stall>,
    released: Released,
}

impl Stalls {
    /// Returns whether all the stalled kernels have one block each, and so are most likely waiting for something.
    pub fn looks_like_a_wait(&self) -> bool {
        self.own.as_ref().is_some_and(|stall| stall.shapes.iter().all(|shape| shape.is_of_one_block()))
    }

    /// Returns whether a batch ended because of a launch that was let through.
    pub fn has_freed(&self, batch: &Batch) -> bool {
        let was_stalled = self.own.as_ref().is_some_and(|stall| stall.batch == batch.number);
        was_stalled && batch.span.end < self.released.at + REST
    }

    /// Returns whether the process is stalled.
    pub fn find(&mut self, shared: &Shared, queue: &Queue, prices: &mut Prices, now: Nanos) -> bool {
        let wait = shared.company(now).longest_wait();
        let taken = |batch: &Batch| batch.taken(wait);
        let mut is_overdue = |batch: &Batch| {
            // A kernel may have been timed since it was priced.
            let prices_now = batch.shapes.iter().map(|&shape| prices.kernel(shape).price());
            let price = prices_now.fold(batch.price, Nanos::max);
            taken(batch) > price.saturating_add(price / 2 + STALL_MARGIN)
        };
        let fronts = queue.lanes.values().filter_map(|lane| lane.marked.front());
        let overdue = fronts.filter(|batch| taken(batch) > STALL_MARGIN && is_overdue(batch));
        let stalled = overdue.min_by_key(|batch| batch.number);
        if stalled.map(|batch| batch.number) == self.own.as_ref().map(|stall| stall.batch) {
            return stalled.is_some();
        }
        self.own =
            stalled.map(|batch| Stall { batch: batch.number, since: now, shapes: batch.shapes.clone() });
        // The other cards hear later of a kernel that has never been timed, since it is most likely just long.
        let delay = |batch: &Batch| if batch.is_first_sample() { FIRST_TRICKLE } else { 0 };
        shared.usage.stalled_since.store(stalled.map_or(0, |batch| now + delay(batch)), Relaxed);
        stalled.is_some()
    }

    /// Lets a launch that is held back go, if a stall here or on another of the tenant's cards calls for it.
    pub fn release(&mut self, shared: &Shared, launch: &Launch, now: Nanos) -> bool {
        let price = launch.quote.price;
        let since = match &self.own {
            Some(stall) => stall.since,
            None => shared.busy_peers(now).map(|peer| peer.stalled_since.load(Relaxed)).max().unwrap_or(0),
        };
        // The marks are read after a first refusal. Until then, what is known of a stall may be stale.
        if since == 0 || since > now || launch.wait.is_none() || !shared.has(Mechanism::StallRelease) {
            return false;
        }
        if self.released.since != since {
            self.released = Released { since, ..Released::default() };
        }
        let overdue = now - since;
        let is_earned = match &self.own {
            // The stalled kernel may be merely long, and its repeats would be too.
            Some(stall) if stall.shapes.contains(&launch.shape) => false,
            // An overdrawn slice lets only a little through, or two cards' waits would deepen each other's debt.
            _ if shared.is_overdrawn() => self.released.price.saturating_add(price) <= overdue.min(TURN),
            _ => self.released.price <= overdue,
        };
        // Of several kernels, only one has stalled, and the others' repeats may lead to what it waits for.
        let is_mixed = self.own.as_ref().is_some_and(|stall| stall.shapes.len() > 1);
        let slowed = self.released.trickled.saturating_sub(if is_mixed { 64 } else { 0 });
        let trickles = self.own.is_some() && overdue >= FIRST_TRICKLE + slowed * ACTIVITY_WINDOW;
        if !is_earned && !trickles {
            return false;
        }
        self.released.price = self.released.price.saturating_add(price);
        self.released.trickled += u64::from(!is_earned);
        self.released.at = now;
        if self.own.is_none() {
            shared.all_usage.coupled_at.store(now, Relaxed);
        }
        true
    }
}
