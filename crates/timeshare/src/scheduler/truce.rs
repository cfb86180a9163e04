//! Whether turns pay.
//!
//! A thread that waits for its turn prepares no work. So programs with much to do on the host can
//! leave the card idler in turns than its own switching would. Turns are then suspended, and tried
//! again later. Credit holds the shares meanwhile.

use super::credit::Purse;
use super::seat::{Observed, Seat, Standing};
use crate::tuning::{LONGEST_TRUCE, SWITCHING_YIELD, TRIAL};
use core::ops::Range;
use gpuslice_abi::Nanos;

#[derive(Debug, Default)]
pub struct Truce {
    until: Nanos,
    /// Of the next truce. It grows while turns keep failing, and one failure alone may be chance.
    length: Nanos,
    trial: Trial,
}

#[derive(Debug, Default)]
struct Trial {
    elapsed: Nanos,
    /// The time in which a slice waited for a turn although it was short of its share.
    waited: Nanos,
    done: i64,
}

impl Truce {
    pub fn holds(&self, now: Nanos) -> bool {
        now < self.until
    }

    /// `seats` are as they were at the start of `span`.
    pub fn observe(&mut self, seats: &[Seat], purses: &[Purse], observed: &[Observed], span: Range<Nanos>) {
        // Priority, and a tenant's cards that work together, rest on turns.
        let needs_turns = |seat: &Seat| {
            seat.standing != Standing::Single || (seat.terms.high_priority && seat.is_active(span.end))
        };
        if seats.iter().any(needs_turns) {
            *self = Self::default();
        }
        if self.holds(span.start) {
            return;
        }
        let waits = |(seat, purse): (&Seat, &Purse)| seat.is_asking() && purse.credit >= purse.savings() / 2;
        let (trial, elapsed) = (&mut self.trial, span.end - span.start);
        trial.elapsed += elapsed;
        trial.waited += if seats.iter().zip(purses).any(waits) { elapsed } else { 0 };
        trial.done +=
            seats.iter().zip(observed).map(|(seat, seen)| seen.done_since(&seat.seen, &span)).sum::<i64>();
        if trial.elapsed < TRIAL {
            return;
        }
        let Trial { elapsed, waited, done } = core::mem::take(trial);
        if waited > elapsed / 4 && done < (elapsed * SWITCHING_YIELD / 100) as i64 {
            self.until = span.end + self.length;
            self.length = (2 * self.length).clamp(LONGEST_TRUCE / 2, LONGEST_TRUCE);
        } else {
            self.length = 0;
        }
    }
}
