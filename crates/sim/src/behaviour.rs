//! The parts of a card's timing that NVIDIA does not document, and a family of cards that spans their likely values.

use crate::clock::Nanos;
use std::{fmt, str::FromStr};

const MICROS: f64 = 1000.0;

/// Each card, and how it differs from `Behaviour::USUAL`. `gpuslice selftest` prints a real card's line.
pub const FAMILY: [(&str, &str); 14] = [
    ("usual", ""),
    ("slow-events", "event=5"),
    ("slower-events", "event=10"),
    ("short-slices", "slice=1000"),
    ("long-slices", "slice=4000"),
    ("fast-switches", "switch=25"),
    ("slow-switches", "switch=228"),
    ("instant-idle-events", "idle-event-waits=0"),
    ("slow-idle-events", "idle-event=40"),
    ("slower-idle-events", "idle-event=200"),
    ("side-by-side", "side-by-side=1"),
    ("slow-starts", "start=5"),
    ("loose-queues", "event-holds-queue=0"),
    ("uneven-kernels", "spread=4"),
];

/// All fields are plain numbers, since they lie in a shared file. Where one says yes or no, zero is no.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Behaviour {
    /// The card time that a timed event takes.
    pub event: Nanos,
    /// How long a busy context runs before a waiting one gets the card.
    pub time_slice: Nanos,
    /// A switch from a context that has run dry.
    pub switch: Nanos,
    /// A switch from a context with a running kernel to save.
    pub preemption: Nanos,
    /// The least time from a launch to its kernel's start.
    pub start: Nanos,
    /// The time that a timed event on an empty stream takes, beyond `event`.
    pub idle_event: Nanos,
    /// A timed event on an empty stream waits until its context is on the card.
    pub idle_event_waits: u64,
    /// A timed event waits for all streams of its hardware queue, and holds up their later work.
    pub event_holds_queue: u64,
    /// Kernels on different streams of a context run at the same time.
    pub side_by_side: u64,
    /// The longest run of a kernel is so many times its shortest, with no sign in its grid or small arguments.
    pub spread: u64,
}

impl Behaviour {
    /// The time slice is what CUDA asks of the kernel driver. The switches are fitted to the measured
    /// 89 to 90% of two busy contexts, and to measured turns that overlap. That an event holds its
    /// queue is reported. The rest is assumed.
    pub const USUAL: Self = Self {
        event: 1_500,
        time_slice: 2_048_000,
        switch: 50_000,
        preemption: 228_000,
        start: 0,
        idle_event: 0,
        idle_event_waits: 1,
        event_holds_queue: 1,
        side_by_side: 0,
        spread: 1,
    };

    /// Returns each parameter's key, field, unit and least value. Times are written in microseconds.
    fn parameters(&mut self) -> [(&'static str, &mut u64, f64, f64); 10] {
        [
            ("event", &mut self.event, MICROS, 0.1),
            ("slice", &mut self.time_slice, MICROS, 1.0),
            ("switch", &mut self.switch, MICROS, 0.0),
            ("preemption", &mut self.preemption, MICROS, 0.0),
            ("start", &mut self.start, MICROS, 0.0),
            ("idle-event", &mut self.idle_event, MICROS, 0.0),
            ("idle-event-waits", &mut self.idle_event_waits, 1.0, 0.0),
            ("event-holds-queue", &mut self.event_holds_queue, 1.0, 0.0),
            ("side-by-side", &mut self.side_by_side, 1.0, 0.0),
            ("spread", &mut self.spread, 1.0, 1.0),
        ]
    }

    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        const MOST: f64 = 100_000.0;
        let parameters = self.parameters();
        let keys = parameters.each_ref().map(|(key, ..)| *key).join(", ");
        let (_, field, unit, least) = parameters
            .into_iter()
            .find(|(known, ..)| *known == key)
            .ok_or_else(|| format!("no parameter {key:?}; choose from {keys}"))?;
        let number = text.parse().ok().filter(|number| (least..=MOST).contains(number));
        let number: f64 = number.ok_or_else(|| format!("{key} must be a number from {least} to {MOST}"))?;
        if unit == 1.0 && number.fract() != 0.0 {
            return Err(format!("{key} must be a whole number"));
        }
        *field = (number * unit).round() as u64;
        Ok(())
    }

    fn apply(&mut self, line: &str) -> Result<(), String> {
        for word in line.split('+').map(str::trim).filter(|word| !word.is_empty()) {
            if let Some((key, number)) = word.split_once('=') {
                self.set(key.trim(), number.trim())?;
                continue;
            }
            let Some((_, line)) = FAMILY.iter().find(|(name, _)| *name == word) else {
                let names = FAMILY.map(|(name, _)| name).join(", ");
                return Err(format!("no behaviour {word:?}; choose from {names}"));
            };
            self.apply(line)?;
        }
        Ok(())
    }
}

impl FromStr for Behaviour {
    type Err = String;

    /// Names from the family and single parameters, as in `short-slices+event=3`.
    fn from_str(line: &str) -> Result<Self, String> {
        let mut behaviour = Self::USUAL;
        behaviour.apply(&line.to_lowercase())?;
        Ok(behaviour)
    }
}

impl fmt::Display for Behaviour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut copy = *self;
        let words = copy.parameters().map(|(key, value, unit, _)| format!("{key}={}", *value as f64 / unit));
        f.write_str(&words.join("+"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_card_of_the_family_is_different_and_reads_back_from_its_line() {
        let mut lines = std::collections::BTreeSet::new();
        for (name, _) in FAMILY {
            let behaviour: Behaviour = name.parse().unwrap();
            assert_eq!(behaviour.to_string().parse(), Ok(behaviour));
            assert!(lines.insert(behaviour.to_string()), "{name}");
        }
    }

    #[test]
    fn names_and_parameters_combine() {
        let expected = Behaviour { time_slice: 1_000_000, event: 2_500, ..Behaviour::USUAL };
        assert_eq!(" Short-Slices + event = 2.5 ".parse(), Ok(expected));
    }

    #[test]
    fn a_mistake_is_named() {
        for (line, cause) in [
            ("quick", "no behaviour \"quick\""),
            ("speed=1", "no parameter \"speed\""),
            ("slice=0", "slice must be a number from 1 to"),
            ("spread=1.4", "spread must be a whole number"),
            ("event=nan", "event must be a number"),
        ] {
            assert!(line.parse::<Behaviour>().unwrap_err().contains(cause), "{line}");
        }
    }
}
