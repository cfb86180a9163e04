//! How a card divides its time between processes. Time is computed from the clock, not burned.

use crate::{Nanos, SEATS};

/// Assumed. With `PREEMPTION` it gives the measured total of 89 to 90% for two busy contexts.
const TIME_SLICE: Nanos = 2_000_000;
const PREEMPTION: Nanos = 235_000;
/// From a context with no running kernel to save. Assumed, to fit the measured overlapping turns.
const SWITCH: Nanos = 50_000;

/// A process's work is one queue, measured in card time since the card was made.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Queue {
    submitted: Nanos,
    served: Nanos,
}

#[repr(C)]
pub struct Timeline {
    clock: Nanos,
    current: usize,
    switch_left: Nanos,
    slice_left: Nanos,
    seats: usize,
    busy_total: Nanos,
    queues: [Queue; SEATS],
}

impl Timeline {
    pub fn advance(&mut self, now: Nanos) {
        while self.clock < now {
            let span = now - self.clock;
            let run = self.slice_left.min(self.backlog(self.current)).min(span);
            if self.switch_left > 0 {
                let spent = self.switch_left.min(span);
                self.switch_left -= spent;
                self.clock += spent;
            } else if run > 0 {
                self.queues[self.current].served += run;
                self.slice_left -= run;
                self.busy_total += run;
                self.clock += run;
            } else if !self.start_slice() {
                self.clock = now;
            }
        }
    }

    /// Round robin. A context that runs dry gives up the rest of its slice.
    fn start_slice(&mut self) -> bool {
        let mut order = (1..=self.seats).map(|step| (self.current + step) % self.seats);
        let Some(next) = order.find(|&seat| self.backlog(seat) > 0) else { return false };
        self.switch_left = match self.backlog(self.current) {
            _ if next == self.current => 0,
            0 => SWITCH,
            _ => PREEMPTION,
        };
        self.slice_left = TIME_SLICE;
        self.current = next;
        true
    }

    /// Returns the value that `served` has once this work is done.
    pub fn submit(&mut self, seat: usize, work: Nanos) -> Nanos {
        self.seats = self.seats.max(seat + 1);
        self.queues[seat].submitted += work;
        self.queues[seat].submitted
    }

    pub fn served(&self, seat: usize) -> Nanos {
        self.queues[seat].served
    }

    pub fn backlog(&self, seat: usize) -> Nanos {
        self.queues[seat].submitted.saturating_sub(self.queues[seat].served)
    }

    pub fn busy_total(&self) -> Nanos {
        self.busy_total
    }

    pub fn abandon(&mut self, seat: usize) {
        self.queues[seat].served = self.queues[seat].submitted;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROS: Nanos = 1_000;
    const SPAN: Nanos = 4_000_000 * MICROS;

    /// Percentages of the card, where `feed` says how much each of two processes submits now.
    fn shares(mut feed: impl FnMut(&Timeline, usize) -> Nanos) -> [f64; 2] {
        let queues = [Queue::default(); SEATS];
        let mut card =
            Timeline { clock: 0, current: 0, switch_left: 0, slice_left: 0, seats: 0, busy_total: 0, queues };
        for now in (0..SPAN).step_by(10_000) {
            card.advance(now);
            for seat in 0..2 {
                let work = feed(&card, seat);
                card.submit(seat, work);
            }
        }
        [0, 1].map(|seat| card.served(seat) as f64 * 100.0 / SPAN as f64)
    }

    const KERNELS: [Nanos; 2] = [20_000 * MICROS, 200 * MICROS];

    #[test]
    fn one_context_gets_the_whole_card() {
        let [got, _] =
            shares(|card, seat| if seat == 0 && card.backlog(0) < KERNELS[1] { KERNELS[1] } else { 0 });
        assert!(got > 99.9, "{got}");
    }

    #[test]
    fn two_busy_contexts_get_equal_time_and_lose_a_tenth() {
        let [long, mid] =
            shares(|card, seat| if card.backlog(seat) < 50 * KERNELS[seat] { KERNELS[seat] } else { 0 });
        assert!((long - mid).abs() < 0.5 && (89.0..=90.0).contains(&(long + mid)), "{long} and {mid}");
    }

    /// The scheme that gave 75.6 and 17.0 for 70 and 30 on an H200: paced queues, gates that are
    /// open together, and each of two busy tenants charged half.
    #[test]
    fn turns_that_overlap_fail_as_on_a_card() {
        let mut credit = [0.0; 2];
        let [long, mid] = shares(|card, seat| {
            let busy = (0..2).filter(|&seat| card.backlog(seat) > 0).count() as f64;
            credit[seat] += [0.7, 0.3][seat] - if card.backlog(seat) > 0 { 1.0 / busy } else { 0.0 };
            // One long kernel in flight, or two batches of two short ones.
            let batch = KERNELS[seat] * [1, 2][seat];
            let has_room = card.backlog(seat) <= [0, batch][seat];
            if credit[seat] > 0.0 && has_room { batch } else { 0 }
        });
        assert!((long - 75.6).abs() < 4.0 && (mid - 17.0).abs() < 1.0, "{long} and {mid}");
    }
}
