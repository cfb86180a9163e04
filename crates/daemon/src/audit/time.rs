//! The card's time by NVML: for slices that the shim does not time, and for work that the gate does not see. No I/O.

use gpuslice_abi::Nanos;

/// Uncharged time is suspicious from this percentage of the card. Less may be switches, or two clocks that differ.
const SUSPICIOUS: u32 = 30;
/// A slice must be suspect in so many rounds in a row, about three seconds.
/// NVML's figure and the charges are each up to a second old.
const STRIKES: u32 = 10;

/// One slice's time, as NVML has shown it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Observed {
    /// `busy` and `idle` count only the time in which the shim did not time the slice.
    pub busy: Nanos,
    pub idle: Nanos,
    unexplained: u32,
    strikes: u32,
}

impl Observed {
    /// The percentage of the card that the slice takes past the gate, once that is certain.
    pub fn ungated(&self) -> Option<u32> {
        (self.strikes >= STRIKES).then_some(self.unexplained)
    }
}

/// The part of the card's `busy` time that is put down to the `own` among all `pids`. NVML may give
/// all of it to one of two busy processes, so this is rough.
fn part_of(busy: u32, own: &[i32], pids: &[i32], samples: &[(i32, u32)]) -> u32 {
    let sampled =
        |pids: &[i32]| samples.iter().filter(|(pid, _)| pids.contains(pid)).map(|(_, percent)| percent).sum();
    let (own_weight, all_weight): (u32, u32) = match sampled(pids) {
        0 => (own.len() as u32, pids.len() as u32),
        all => (sampled(own), all),
    };
    busy * own_weight / all_weight.max(1)
}

/// One slice at the moment of a sample.
pub struct SliceTime {
    pub pids: Vec<i32>,
    /// The slice's recent charge, in thousandths of the card. A slice that is not timed has None.
    pub charge: Option<u32>,
}

/// One card at the moment of a sample.
pub struct CardTime {
    pub busy_percent: u32,
    pub pids: Vec<i32>,
    pub slices: Vec<SliceTime>,
}

impl CardTime {
    /// The percentage of the card that was busy, and that no slice was charged for.
    fn unexplained(&self) -> u32 {
        let charged_thousandths: u32 = self.slices.iter().filter_map(|slice| slice.charge).sum();
        self.busy_percent.saturating_sub(charged_thousandths / 10)
    }

    fn is_suspicious(&self) -> bool {
        self.unexplained() >= SUSPICIOUS && self.slices.iter().any(|slice| slice.charge.is_some())
    }

    /// NVML takes milliseconds to say which process was busy, so it is asked only when that matters.
    pub fn needs_samples(&self) -> bool {
        self.is_suspicious()
            || (self.pids.len() > 1 && self.slices.iter().any(|slice| slice.charge.is_none()))
    }

    /// Adds the last `span` to what is known of a slice.
    /// Returns whether the slice has just been found to bypass the gate.
    pub fn observe(
        &self,
        slice: &SliceTime,
        samples: &[(i32, u32)],
        span: Nanos,
        observed: &mut Observed,
    ) -> bool {
        let SliceTime { pids: own, charge } = slice;
        if charge.is_none() {
            let percent = part_of(self.busy_percent, own, &self.pids, samples).min(100);
            let used = span * u64::from(percent) / 100;
            observed.busy += used;
            observed.idle += span - used;
        }
        // NVML may put a neighbour's time down to this slice,
        // unless the slice has launched nothing or has no neighbour.
        let is_beyond_doubt = *charge == Some(0) || (charge.is_some() && own.len() == self.pids.len());
        let sampled = samples.iter().filter(|(pid, _)| own.contains(pid)).map(|(_, percent)| *percent).max();
        let beyond_charge = sampled.unwrap_or(0).saturating_sub(charge.unwrap_or(0) / 10);
        let is_struck = self.is_suspicious() && is_beyond_doubt && beyond_charge >= SUSPICIOUS;
        observed.strikes = if is_struck { observed.strikes.saturating_add(1) } else { 0 };
        observed.unexplained = self.unexplained().min(beyond_charge);
        observed.strikes == STRIKES
    }
}

#[cfg(test)]
mod tests {
    use super::part_of;

    #[test]
    fn time_follows_the_samples_and_is_split_evenly_without_them() {
        let parts = |samples: &[_]| [1, 2].map(|pid| part_of(80, &[pid], &[1, 2], samples));
        assert_eq!(
            [parts(&[(1, 60), (2, 20)]), parts(&[(2, 99), (7, 50)]), parts(&[])],
            [[60, 20], [0, 80], [40, 40]]
        );
    }
}
