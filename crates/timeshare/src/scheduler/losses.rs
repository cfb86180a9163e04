//! Who pays for time in which a heavy slice had work queued, and nobody was charged.
//!
//! Neighbours that run beside it explain some of it by their switches, and pay for that once a slice goes short.
//! Programs outside gpuslice explain their own part of the card. The slice itself pays for the rest:
//! it is switching between its own processes, or its probes mislead it.

use super::contender::{Contender, Observed};
use super::credit::TokenBucket;
use crate::tuning::{LIGHT_DEPTH, TURN};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use gpuslice_abi::Nanos;

/// Charges are estimates at first, so this much means nothing.
const NOISE: i64 = LIGHT_DEPTH as i64;
/// The least of a card's time that is left after switches. A card has shown 89.
const PERCENT_LEFT: i64 = 80;

/// Since the last fees.
#[derive(Debug, Default)]
pub struct Losses {
    occupied: i64,
    lost: i64,
    /// What the slices have been excused. No more than that can be lost to switches.
    excused: i64,
    /// Two heavy slices had work queued at once.
    was_crowded: bool,
    /// What each contender was charged while it was light, or had cut into a turn.
    interruptions: Vec<i64>,
}

impl Losses {
    /// Each contender's fee for `span`. `contenders` are as they were at its start.
    pub fn share_out(
        &mut self,
        contenders: &[Contender],
        buckets: &[TokenBucket],
        observed: &[Observed],
        outsiders: u32,
        span: Range<Nanos>,
    ) -> Vec<i64> {
        let mut fees = vec![0; contenders.len()];
        self.count(contenders, observed, &span);
        let holder = (0..contenders.len())
            .filter(|&number| contenders[number].has_work(span.start))
            .max_by_key(|&number| contenders[number].dry_at());
        let Some(holder) = holder.filter(|_| self.lost > NOISE) else { return fees };
        let Self { occupied, lost, was_crowded, interruptions, .. } = core::mem::take(self);
        let all: i64 = interruptions.iter().sum();
        let left = occupied * PERCENT_LEFT / 100 / (i64::from(outsiders) + 1);
        let explained = if outsiders > 0 || all > 0 { lost.min(occupied - left) } else { 0 };
        let is_short = |(contender, bucket): (&Contender, &TokenBucket)| {
            bucket.wants_card
                && bucket.credit + bucket.income(contender.queued(span.start)) >= bucket.savings() / 2
        };
        if outsiders == 0 && contenders.iter().zip(buckets).any(is_short) {
            for (fee, own) in fees.iter_mut().zip(interruptions) {
                *fee = (i128::from(explained) * i128::from(own) / i128::from(all.max(1))) as i64;
            }
        }
        fees[holder] += if was_crowded { 0 } else { lost - explained };
        fees
    }

    fn count(&mut self, contenders: &[Contender], observed: &[Observed], span: &Range<Nanos>) {
        let elapsed = (span.end - span.start) as i64;
        let occupied = |(before, seen): (&Contender, &Observed)| match seen {
            _ if !before.has_work(span.start) => 0,
            Observed { busy: true, ends_at: None, .. } => elapsed,
            _ => elapsed.min(seen.queued(span.start).max(before.seen.queued(span.start))),
        };
        let occupied = contenders.iter().zip(observed).map(occupied).max().unwrap_or(0);
        (self.occupied, self.lost) = (self.occupied + occupied, self.lost + occupied);
        self.was_crowded |=
            contenders.iter().filter(|contender| contender.has_work(span.start + NOISE as Nanos)).count() > 1;
        self.interruptions.resize(contenders.len(), 0);
        for ((before, seen), interruptions) in contenders.iter().zip(observed).zip(&mut self.interruptions) {
            let is_light = !before.seen.busy && !seen.busy;
            let done = match is_light {
                // A large refund is garbage, and must not be put down to the holder.
                true => {
                    (i128::from(seen.spent.max(-NOISE / 4)) * i128::from(occupied)
                        / i128::from(elapsed.max(1))) as i64
                }
                false => seen.done_since(&before.seen, span),
            };
            self.lost -= done;
            self.excused += seen.excused as i64;
            if is_light || before.has_cut_in {
                *interruptions = (*interruptions + done).max(0);
            }
        }
        self.lost = self.lost.clamp(-(TURN as i64), self.excused.min(self.occupied + TURN as i64));
    }
}
