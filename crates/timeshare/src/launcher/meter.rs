//! Holds the charges to what the marks show.
//!
//! The time between two marks includes what went to other processes. The daemon says what part that
//! is, but can only estimate what the switches cost. A short kernel mostly runs without a switch, so
//! its price is exact. So beside others, prices stand unless the marks plainly contradict them.

use super::batch::Batch;
use super::queue::Queue;
use super::shared::{Company, Shared};
use crate::mechanisms::Mechanism;
use crate::tuning::{BATCH, REVIEW_PERIOD, TOLERANCE, VISIT_COST};
use alloc::vec::Vec;
use gpuslice_abi::{Nanos, Rate, part_of};

/// The sums since the charges were last reviewed.
#[derive(Default)]
struct Period {
    began_at: Nanos,
    /// The work that was in flight then, and all that has been charged since.
    paid: Nanos,
    /// While the process surely had work: the time that it took itself, and what went to others.
    own: Nanos,
    lost: Nanos,
    /// The charges of the batches that have ended, and all the time in which they can have run.
    paid_for_ended: Nanos,
    spanned: Nanos,
}

#[derive(Default)]
pub(super) struct Meter {
    period: Period,
    /// Time counts only from here on, so that streams which run side by side pay for it once.
    counted_until: Nanos,
    spanned_until: Nanos,
    /// The crowding at the last look.
    crowding: Rate,
}

impl Meter {
    /// Charges a launch that is about to join the queue.
    pub fn charge(&mut self, shared: &Shared, queue: &Queue, price: Nanos, now: Nanos) {
        shared.charge(price);
        self.period.paid = self.period.paid.saturating_add(price);
        // Unmarked launches ran before a long pause, so their batch does not span it.
        if queue.idle(now) > 2 * BATCH && !queue.has_marks() {
            self.spanned_until = now.saturating_sub(queue.unmarked_price());
        }
    }

    /// Shares out the time in which some stream surely had work. The batch that began first gets it.
    pub fn count(&mut self, mut batches: Vec<&mut Batch>, company: Company) {
        // The process may have been stopped for long, while the crowding changed.
        let crowding = self.crowding.min(company.crowding);
        self.crowding = company.crowding;
        let wait = if crowding > 0 { company.longest_wait() } else { VISIT_COST };
        let start_of = |batch: &Batch| batch.uncounted_from.max(batch.span.start);
        batches.retain(|batch| batch.launches > 0);
        batches.sort_unstable_by_key(|batch| (start_of(batch).max(self.counted_until), batch.number));
        for batch in batches {
            let follows_a_gap = batch.counted == 0 && start_of(batch) > self.counted_until;
            batch.may_have_waited |= follows_a_gap && batch.span.start < batch.recorded_at;
            let time = batch.span.end.saturating_sub(start_of(batch).max(self.counted_until));
            if batch.span.end > start_of(batch) {
                batch.has_its_end = time > 0;
            }
            let lost = part_of(time, crowding);
            let taken_before = batch.taken(wait);
            batch.counted += time;
            batch.own += time - lost;
            batch.uncounted_from = batch.uncounted_from.max(batch.span.end);
            self.counted_until = self.counted_until.max(batch.span.end);
            self.period.own += batch.taken(wait).saturating_sub(taken_before);
            self.period.lost += lost;
        }
    }

    /// Refunds what an ended batch was charged above `due`. Batches must come in the order of their starts.
    pub fn close(&mut self, shared: &Shared, batch: &Batch, due: Nanos) {
        if due < batch.price {
            shared.correct(batch.price, due);
            self.period.paid = self.period.paid.saturating_sub(batch.price - due);
        }
        let end = batch.span.end + batch.unseen;
        self.period.paid_for_ended += due.min(batch.price);
        self.period.spanned += end.saturating_sub(batch.span.start.max(self.spanned_until));
        self.spanned_until = self.spanned_until.max(end);
    }

    pub fn review(&mut self, shared: &Shared, queue: &Queue, now: Nanos) {
        let Period { began_at, paid, own, lost, paid_for_ended, spanned } = self.period;
        // A gross error is mended as soon as the work is done, since the process may end with it.
        let is_urgent = own > 2 * paid + BATCH && !queue.has_marks();
        if now.saturating_sub(began_at) < REVIEW_PERIOD && !is_urgent {
            return;
        }
        let marked: Nanos = queue.lanes.values().flat_map(|lane| &lane.marked).map(Batch::remaining).sum();
        let paid_ahead = marked.max(queue.depth(now)).min(paid);
        let paid = paid - paid_ahead;
        let tolerance = part_of(paid, TOLERANCE).min(2 * lost);
        if own > paid + tolerance && shared.has(Mechanism::Surcharges) {
            shared.correct(paid, own);
        } else if paid_for_ended > spanned && shared.has(Mechanism::Refunds) {
            shared.correct(paid_for_ended, spanned);
        }
        self.period = Period { began_at: now, paid: paid_ahead, ..Period::default() };
    }
}
