//! Estimates the part of the card that goes to others while a slice has work on it. The slice does not pay for that.
//!
//! Light slices take what they are charged, and the switches to them. Busy contexts get equal time.

use crate::tuning::{ACTIVITY_WINDOW, LONGEST_TURN, SWITCHING_LOSS, VISIT_COST};
use gpuslice_abi::{Nanos, PERCENT, Rate, WHOLE_CARD, part_of};

/// NVML's utilisation and our own count may differ by so much with no outsider at work.
const NOISE: Rate = 5 * PERCENT;

/// A part of the card's time, in which the recent past weighs most.
#[derive(Debug, Clone, Copy, Default)]
struct Average(Rate);

impl Average {
    fn add(&mut self, time: Nanos, elapsed: Nanos, memory: Nanos) {
        let sum = self.0 * memory + time.min(elapsed + memory) * WHOLE_CARD;
        self.0 = (sum / (memory + elapsed)).min(WHOLE_CARD);
    }
}

/// The parts of the card's time that a light slice takes, by its work and by the switches to it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Visits {
    work: Average,
    switches: Average,
}

impl Visits {
    /// Only the time beside a heavy slice matters, and a light slice gets less done then. So the averages follow
    /// faster while the card is held.
    pub fn observe(&mut self, work: Nanos, arrivals: u64, is_card_held: bool, elapsed: Nanos) {
        let memory = if is_card_held { LONGEST_TURN } else { ACTIVITY_WINDOW / 2 };
        self.work.add(work, elapsed, memory);
        let most = part_of(elapsed, SWITCHING_LOSS).max(VISIT_COST);
        self.switches.add(arrivals.saturating_mul(VISIT_COST).min(most), elapsed, memory);
    }

    /// A heavy slice is interrupted no more than once in each of its time slices.
    pub fn switching(&self) -> Rate {
        self.switches.0.min(SWITCHING_LOSS)
    }
}

/// Processes on the card that no slice holds. Nothing says what they do, but the card is busy for more
/// of the time than our slices have work on it.
#[derive(Debug, Default)]
pub struct Outsiders {
    pub count: u32,
    /// The card's utilisation, as NVML shows it.
    pub card_busy: Rate,
    busy: Average,
    ours: Average,
}

impl Outsiders {
    /// `ours` is the time in which some slice had work.
    pub fn observe(&mut self, ours: Nanos, elapsed: Nanos) {
        let elapsed = elapsed.min(ACTIVITY_WINDOW);
        self.busy.add(part_of(elapsed, self.card_busy), elapsed, ACTIVITY_WINDOW / 2);
        self.ours.add(ours.min(elapsed), elapsed, ACTIVITY_WINDOW / 2);
    }

    /// Returns the part of the time in which outsiders have work, judged by the time that our slices leave them.
    pub fn duty(&self) -> Rate {
        let theirs = if self.count == 0 { 0 } else { self.busy.0.saturating_sub(self.ours.0 + NOISE) };
        // The utilisation may leave out the switches.
        let left =
            WHOLE_CARD.saturating_sub(self.ours.0 + part_of(self.ours.0, SWITCHING_LOSS) + NOISE).max(NOISE);
        (theirs * WHOLE_CARD / left).min(WHOLE_CARD)
    }
}

/// Each of the other slices comes with whether it is heavy and has work on the card.
pub fn crowding(others: impl Iterator<Item = (bool, Visits)>, outsiders_duty: Rate) -> Rate {
    let mut busy_contexts = outsiders_duty;
    let mut light_work = 0;
    let mut switching = part_of(SWITCHING_LOSS, outsiders_duty);
    for (is_busy, visits) in others {
        if is_busy {
            busy_contexts += WHOLE_CARD;
            switching += SWITCHING_LOSS;
        } else {
            light_work += visits.work.0;
            switching += visits.switching();
        }
    }
    let left = WHOLE_CARD.saturating_sub(light_work + switching.min(SWITCHING_LOSS)).max(10 * PERCENT);
    let crowding = WHOLE_CARD - left * WHOLE_CARD / (WHOLE_CARD + busy_contexts);
    // The averages never quite reach zero.
    if crowding < PERCENT / 10 { 0 } else { crowding }
}
