//! Whether turns pay.
//!
//! A thread that waits for its turn prepares no work. So programs with much to do on the host can
//! leave the card idler in turns than its own switching would. Turns are then suspended, and tried
//! again later. Credit holds the shares meanwhile.

use super::contender::{Contender, Observed, Standing};
use super::credit::TokenBucket;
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

    /// `contenders` are as they were at the start of `span`.
    pub fn observe(
        &mut self,
        contenders: &[Contender],
        buckets: &[TokenBucket],
        observed: &[Observed],
        span: Range<Nanos>,
    ) {
        // Priority, and a tenant's cards that work together, rest on turns.
        let needs_turns = |contender: &Contender| {
            contender.standing != Standing::Single
                || (contender.terms.high_priority && contender.is_active(span.end))
        };
        if contenders.iter().any(needs_turns) {
            *self = Self::default();
        }
        if self.holds(span.start) {
            return;
        }
        let waits = |(contender, bucket): (&Contender, &TokenBucket)| {
            contender.is_asking() && bucket.credit >= bucket.savings() / 2
        };
        let (trial, elapsed) = (&mut self.trial, span.end - span.start);
        trial.elapsed += elapsed;
        trial.waited += if contenders.iter().zip(buckets).any(waits) { elapsed } else { 0 };
        trial.done += contenders
            .iter()
            .zip(observed)
            .map(|(contender, seen)| seen.done_since(&contender.seen, &span))
            .sum::<i64>();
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
