//! The cards on which every scenario runs.

use gpuslice_sim::{Behaviour, FAMILY};
use gpuslice_timeshare::Mechanism;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Debug, Clone, Copy)]
pub struct FamilyCard {
    pub name: &'static str,
    pub behaviour: Behaviour,
    /// What the programs have in `CUDA_DEVICE_MAX_CONNECTIONS`.
    pub hardware_queues: usize,
    pub without: Option<Mechanism>,
}

/// A scenario's own bounds are for the usual card. On the others they are at least these, in points.
const MOST_ABOVE: f64 = 2.0;
const MOST_BELOW: f64 = 3.0;

impl FamilyCard {
    pub fn is_usual(self) -> bool {
        self.name == FAMILY[0].0
    }

    /// For scenarios that rest on the exact length of one kernel.
    pub fn with_even_kernels(mut self) -> Self {
        self.behaviour.spread = 1;
        self
    }

    /// The part of the time that this card loses when a busy context is switched out after each time slice.
    pub fn switching_loss(self) -> f64 {
        let Behaviour { time_slice, switch, preemption, .. } = self.behaviour;
        (switch + preemption) as f64 / (time_slice + switch + preemption) as f64
    }

    /// The gate takes that loss to be what an H200 has shown. Where no sample escapes the switches, as with
    /// long kernels, a share is off by so many more points.
    pub fn switching_error(self, share: f64) -> f64 {
        share * (self.switching_loss() - 0.11).abs() / 0.89
    }

    #[track_caller]
    pub fn assert_near(self, got: &[f64], asked: &[f64], points: f64) {
        let bounds =
            if self.is_usual() { -points..=points } else { -points.max(MOST_BELOW)..=points.max(MOST_ABOVE) };
        assert_within(got, asked, bounds);
    }

    /// Where `got` is to be all that `possible` is, or nearly.
    #[track_caller]
    pub fn assert_reaches(self, got: &[f64], possible: &[f64], percent: f64) {
        let part = got.iter().sum::<f64>() * 100.0 / possible.iter().sum::<f64>();
        let least = if self.is_usual() { percent } else { percent - MOST_BELOW };
        assert!((least..115.0).contains(&part), "{got:.1?} is {part:.1}% of {possible:.1?}");
    }
}

#[track_caller]
pub fn assert_within(got: &[f64], asked: &[f64], points: RangeInclusive<f64>) {
    let is_within = got.iter().zip(asked).all(|(got, asked)| points.contains(&(got - asked)));
    assert!(got.len() >= asked.len() && is_within, "{got:.1?} for {asked:.1?}");
}

/// The simulator's family, and its usual card with one hardware queue. `CARDS=a,b` picks some of them.
pub fn family() -> Vec<FamilyCard> {
    let card = |name, line: &str, hardware_queues| FamilyCard {
        name,
        behaviour: line.parse().unwrap(),
        hardware_queues,
        without: None,
    };
    let mut cards = FAMILY.map(|(name, line)| card(name, line, 8)).to_vec();
    cards.push(card("one-queue", "", 1));
    if let Ok(name) = std::env::var("CARDS") {
        cards.retain(|card| name.split(',').any(|name| name == card.name));
        assert!(!cards.is_empty(), "no card {name:?}");
    }
    cards
}

/// Goes on after a failure, to name all cards that have it.
#[track_caller]
pub fn on_every_card(scenario: impl Fn(FamilyCard)) {
    let fails = |card: &FamilyCard| {
        let has_failed = catch_unwind(AssertUnwindSafe(|| scenario(*card))).is_err();
        if has_failed {
            eprintln!("That was on {}.", card.name);
        }
        has_failed
    };
    let failed: Vec<_> = family().into_iter().filter(fails).map(|card| card.name).collect();
    assert!(failed.is_empty(), "failed on {failed:?}");
}
