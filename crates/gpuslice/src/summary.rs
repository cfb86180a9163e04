//! The line with which `run --summary` ends.

use gpuslice_admin::Client;
use gpuslice_admin::api::{Card, Slice};
use gpuslice_allocation::Bytes;
use std::{thread, time::Duration};

/// In this time the daemon has counted the job's last work.
const SETTLING: Duration = Duration::from_millis(350);
const MEMORY_STEP: u64 = 256 << 20;
const SHARE_STEP: u32 = 5;

/// A job's use of memory on its fullest card, and of time on its busiest.
#[derive(Clone, Copy)]
struct Use {
    peak: u64,
    quota: u64,
    was_refused: bool,
    has_whole_card: bool,
    share: Option<u32>,
    /// This time and those below are in seconds.
    run: f64,
    busy: f64,
    held_back: f64,
    idle: f64,
}

impl Use {
    fn of(slices: &[Slice], cards: &[Card], run: Duration) -> Option<Self> {
        let run = run.as_secs_f64();
        let fullest = slices.iter().max_by_key(|slice| (slice.refusals > 0, slice.memory_peak_bytes))?;
        let busiest = slices.iter().max_by(|one, other| one.busy_seconds.total_cmp(&other.busy_seconds))?;
        let card = cards.iter().find(|card| card.index == fullest.card);
        // A slice that grows may have shrunk again.
        let quota = fullest.memory_quota_bytes.max(fullest.memory_limit_bytes());
        Some(Self {
            peak: fullest.memory_peak_bytes.min(quota),
            quota,
            was_refused: fullest.refusals > 0,
            has_whole_card: card.is_some_and(|card| quota >= card.memory_bookable_bytes),
            share: fullest.core_percent,
            run,
            busy: busiest.busy_seconds.min(run),
            held_back: busiest.throttled_seconds.min(run),
            idle: busiest.idle_seconds,
        })
    }

    /// The advice is a tenth more than the peak. A program that fills whatever it is given is not told to grow.
    fn memory_to_ask(self) -> u64 {
        (self.peak + self.peak / 10).next_multiple_of(MEMORY_STEP).min(self.quota)
    }

    /// The advice is the part of the card that the job would have used if nothing had held it back.
    fn share_to_ask(self) -> u32 {
        // A restarted daemon has counted only a part of the run.
        let counted = self.run.min(self.busy + self.held_back + self.idle);
        let unhindered = (counted - self.held_back).max(self.busy).max(f64::MIN_POSITIVE);
        let percent = (self.busy / unhindered * 100.0).round() as u32;
        // A slow start lowers that percentage, but a job that was held back for long needs more than it had.
        let least = self.share.filter(|_| self.held_back > counted / 10.0).map_or(1, |share| share + 1);
        percent.max(least).next_multiple_of(SHARE_STEP).min(100)
    }

    fn in_words(self) -> String {
        if self.peak == 0 && !self.was_refused {
            return "the job had not used the card when its command ended".into();
        }
        let Self { run, busy, held_back, .. } = self;
        let peak = Bytes(self.peak);
        let quota = Bytes(self.quota);
        let core = self.share_to_ask();
        let advice = match self.was_refused {
            true if self.has_whole_card => "it was refused memory although it had all of its card's".into(),
            true => {
                format!("it was refused memory, so next time ask for more than {quota}, and --core {core}")
            }
            false => format!("next time ask for --memory {}Mi --core {core}", self.memory_to_ask() >> 20),
        };
        format!(
            "peak memory {peak} of {quota}, card time {busy:.1} s in {run:.1} s, held back {held_back:.1} s; {advice}"
        )
    }
}

pub fn line(client: &Client, name: &str, run: Duration) -> String {
    thread::sleep(SETTLING);
    let status = match client.status() {
        Ok(status) => status,
        Err(cause) => return format!("no summary: {cause}"),
    };
    let tenant = status.tenants.iter().find(|tenant| tenant.name == name);
    let used = tenant.and_then(|tenant| Use::of(&tenant.slices, &status.cards, run));
    used.map_or("no summary: the slice has ended".into(), Use::in_words)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEST: Use = Use {
        peak: 1000 << 20,
        quota: 8 << 30,
        was_refused: false,
        has_whole_card: false,
        share: Some(50),
        run: 100.0,
        busy: 12.0,
        held_back: 0.0,
        idle: 88.0,
    };

    #[test]
    fn a_modest_job_is_told_to_ask_for_less() {
        assert!(MODEST.in_words().ends_with("next time ask for --memory 1280Mi --core 15"));
    }

    #[test]
    fn a_job_that_was_held_back_is_told_what_it_would_have_used() {
        assert_eq!(Use { busy: 50.0, held_back: 50.0, ..MODEST }.share_to_ask(), 100);
        assert_eq!(Use { busy: 15.0, held_back: 15.0, ..MODEST }.share_to_ask(), 55);
    }

    #[test]
    fn the_time_before_a_restart_of_the_daemon_does_not_count_as_idle() {
        assert_eq!(Use { busy: 9.0, idle: 1.0, ..MODEST }.share_to_ask(), 90);
    }

    #[test]
    fn the_advice_is_for_the_card_that_refused_and_within_its_size() {
        let slice = |card, gib: u64, refusals| {
            let bytes = gib << 30;
            Slice { card, memory_quota_bytes: bytes, memory_peak_bytes: bytes, refusals, ..Slice::default() }
        };
        let words = |bookable: u64| {
            let cards = [Card { index: 1, memory_bookable_bytes: bookable << 30, ..Card::default() }];
            Use::of(&[slice(0, 20, 0), slice(1, 4, 1)], &cards, Duration::ZERO).unwrap().in_words()
        };
        assert!(words(16).contains("more than 4 GiB"));
        assert!(words(4).ends_with("although it had all of its card's"));
    }

    #[test]
    fn only_a_refusal_is_a_reason_to_ask_for_more_memory() {
        assert_eq!(Use { peak: 8 << 30, ..MODEST }.memory_to_ask(), 8 << 30);
        assert!(Use { was_refused: true, ..MODEST }.in_words().contains("ask for more than 8 GiB"));
    }
}
