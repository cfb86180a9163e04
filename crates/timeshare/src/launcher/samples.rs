//! Learns a kernel's price from the time between a sample's marks.

use super::batch::Batch;
use super::pricing::Kernel;
use super::shared::{Company, Shared};
use crate::mechanisms::Mechanism;
use crate::tuning::{EXACT_DATING, INTERRUPTIBLE, TIME_SLICE, VISIT_COST};
use gpuslice_abi::{MICROS, Nanos, part_of};

#[derive(Default)]
pub(super) struct Samples {
    /// The time that a timed mark adds to the span before it.
    mark_cost: Option<Nanos>,
    /// One bit for each of the last 32 samples, set if it was queued whole before the card began it.
    sheltered: u32,
    count: u64,
}

impl Samples {
    /// Counts a sample, and returns whether it is also to measure what a mark costs.
    pub fn count_and_want_blank(&mut self, shared: &Shared) -> bool {
        self.count += 1;
        self.count % 8 == 1 && shared.has(Mechanism::BlankMarks)
    }

    /// The cost follows the median, since a switch can fall between the two marks.
    pub fn read_blank(&mut self, blank: &Batch) {
        let span = blank.span.end.saturating_sub(blank.span.start.max(blank.recorded_at));
        let cost = self.mark_cost.unwrap_or(span.min(2 * MICROS));
        self.mark_cost = Some(span.clamp(cost - cost / 8, cost + cost / 8 + 50));
    }

    pub fn read(&mut self, shared: &Shared, sample: &Batch, kernel: &mut Kernel, company: Company) {
        let span = sample.span.end.saturating_sub(sample.span.start);
        if sample.blur > EXACT_DATING.max(span / 2) {
            let least = sample.taken(company.longest_wait()).saturating_sub(sample.blur);
            return kernel.bound(least..=span + sample.unseen);
        }
        // Beside an older batch, which was given its time, only its own span is known.
        let counted = if sample.has_its_end { sample.counted } else { span };
        let mark_cost = self.mark_cost.filter(|_| sample.mark.is_timed).unwrap_or(0);
        let is_exposed = sample.span.start < sample.recorded_at;
        let unseen_start = if is_exposed { 0 } else { sample.blur - sample.unseen };
        let whole = (counted + sample.unseen / 2).saturating_sub(unseen_start / 2 + mark_cost);
        let is_short = kernel.is_settled() && kernel.price() < INTERRUPTIBLE;

        // A context that runs dry between two of a sample's calls may be switched out there.
        self.sheltered = self.sheltered << 1 | u32::from(!is_exposed);
        let has_better = self.sheltered.count_ones() >= 8 && shared.has(Mechanism::ShelteredSamples);
        if is_short && is_exposed && has_better && whole < 2 * company.longest_wait() {
            return;
        }

        // A context that has just been switched in is not interrupted for a time slice.
        let is_deep = sample.work_before >= INTERRUPTIBLE / 2;
        let sure = if is_deep && whole >= INTERRUPTIBLE { 0 } else { whole.min(TIME_SLICE) };
        let lost = (sample.counted - sample.own).saturating_sub(part_of(sure, company.crowding));
        let own = whole.saturating_sub(lost).max(sure);
        let is_far_above = is_short && whole > kernel.price() + VISIT_COST * 3 / 4;
        let may_be_interrupted = is_deep && company.count > 0 && shared.has(Mechanism::DoubtedSamples);
        match (is_far_above, may_be_interrupted) {
            (true, false) => kernel.learn_erratic(own),
            // An erratic kernel's long runs cannot be told from interruptions, so it pays for both.
            (true, true) if !kernel.is_erratic() => kernel.doubt(own),
            _ => kernel.learn(own),
        }
    }
}
