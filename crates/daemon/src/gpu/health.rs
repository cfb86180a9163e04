//! Decides whether a card is in service, from its Xids and what the driver says of it. No I/O and no clock.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// NVIDIA's catalogue, its device plugin or xGPU blames the program for these Xids.
const OF_APPLICATIONS: [u64; 9] = [8, 11, 13, 31, 43, 45, 68, 109, 137];
/// Memory errors that the card has corrected or contained.
const CONTAINED: [u64; 3] = [63, 92, 94];
/// NVML is slow for seconds while a large context is made or ended.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);
const FIRST_QUARANTINE: Duration = Duration::from_secs(10);
const LONGEST_QUARANTINE: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blame {
    Application,
    Contained,
    Device,
}

pub fn blame(xid: u64) -> Blame {
    match xid {
        _ if OF_APPLICATIONS.contains(&xid) => Blame::Application,
        _ if CONTAINED.contains(&xid) => Blame::Contained,
        _ => Blame::Device,
    }
}

/// A card's state, as the driver gives it now.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Sign {
    #[default]
    Well,
    /// Only a reset clears damage. It keeps a card out of service after an Xid, but takes none out by itself.
    Damaged,
    Unfit(String),
}

/// Times are counted from any fixed instant.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// The Xid that keeps the card out.
    xid: Option<u64>,
    quarantine: Duration,
    quarantined_until: Duration,
    fault: Option<String>,
}

impl Health {
    pub fn note_xid(&mut self, xid: u64, now: Duration) {
        if blame(xid) != Blame::Device {
            return;
        }
        // One fault raises many Xids, so only a relapse lengthens the quarantine.
        if self.xid.is_none() {
            let is_relapse = now < self.quarantined_until + LONGEST_QUARANTINE;
            let longer = if is_relapse { self.quarantine * 4 } else { Duration::ZERO };
            self.quarantine = longer.clamp(FIRST_QUARANTINE, LONGEST_QUARANTINE);
            self.xid = Some(xid);
        }
        self.quarantined_until = now + self.quarantine;
    }

    /// `sign` is as old as `silence`. Returns whether the card has left service or come back.
    pub fn update(&mut self, sign: &Sign, silence: Duration, now: Duration) -> bool {
        let is_silent = silence >= LONGEST_SILENCE;
        if now >= self.quarantined_until && *sign == Sign::Well && !is_silent {
            self.xid = None;
        }
        let fault = match (self.xid, sign) {
            (Some(xid), Sign::Unfit(why)) => Some(format!("Xid {xid}, and {why}")),
            (Some(xid), Sign::Damaged) => Some(format!("Xid {xid}, and it needs a reset")),
            (Some(xid), Sign::Well) => Some(format!("Xid {xid}")),
            (None, Sign::Unfit(why)) => Some(why.clone()),
            (None, _) => is_silent.then(|| "NVML does not answer for it".into()),
        };
        let has_turned = fault.is_some() != self.fault.is_some();
        self.fault = fault;
        has_turned
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    fn is_out(health: &mut Health, sign: Sign, second: u64) -> bool {
        health.update(&sign, Duration::ZERO, Duration::from_secs(second));
        health.fault().is_some()
    }

    #[test]
    fn a_card_that_relapses_stays_out_for_longer() {
        let mut health = Health::default();
        for (fault, back) in [(0, 10), (20, 60), (100, 260), (9000, 9010)] {
            [74, 45, 74].iter().for_each(|&xid| health.note_xid(xid, Duration::from_secs(fault)));
            assert!(is_out(&mut health, Sign::Well, back - 1) && !is_out(&mut health, Sign::Well, back));
        }
    }

    #[test]
    fn damage_keeps_a_card_out_but_takes_none_out() {
        let mut health = Health::default();
        assert!(!is_out(&mut health, Sign::Damaged, 0));
        health.note_xid(48, Duration::ZERO);
        assert!(is_out(&mut health, Sign::Damaged, 99_999) && !is_out(&mut health, Sign::Well, 99_999));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_a_devices_xid_takes_a_card_out_and_a_well_card_always_returns(
            xids in prop::collection::vec((0..150u64, 0..100u64), 0..40),
        ) {
            let (mut health, mut second) = (Health::default(), 0);
            for (xid, pause) in xids {
                second += pause;
                let was_out = is_out(&mut health, Sign::Well, second);
                health.note_xid(xid, Duration::from_secs(second));
                prop_assert_eq!(is_out(&mut health, Sign::Well, second), was_out || blame(xid) == Blame::Device);
            }
            prop_assert!(!is_out(&mut health, Sign::Well, second + LONGEST_QUARANTINE.as_secs()));
        }
    }
}
