//! The parts of the self-test, and how its time is divided among them.

use std::time::Duration;

/// In the order in which they run: what no simulator can show comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Links,
    Frameworks,
    Suspension,
    Facts,
    Checks,
    Modes,
    Demo,
    Shares,
}

impl Part {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// A part that sleeps through its measurements cannot stop at a deadline, so it starts only with this much time.
    pub fn least_time(self) -> Duration {
        Duration::from_secs(match self {
            Self::Facts => 15,
            Self::Demo => 25,
            _ => 0,
        })
    }

    /// Returns the seconds that earlier parts must leave to this one, out of a budget of eight minutes.
    fn reserve(self) -> u32 {
        match self {
            // This part only prints what the daemon has read.
            Self::Links => 0,
            Self::Frameworks => 155,
            Self::Suspension => 80,
            Self::Facts => 40,
            Self::Checks => 75,
            Self::Modes => 30,
            Self::Demo => 30,
            Self::Shares => 70,
        }
    }
}

/// Returns the time that the first of the `remaining` parts may take: all that is `left` and not kept for the others.
pub fn allowance(remaining: &[Part], left: Duration) -> Duration {
    let reserve =
        |parts: &[Part]| Duration::from_secs(parts.iter().map(|part| u64::from(part.reserve())).sum());
    let all = reserve(remaining);
    let kept = reserve(&remaining[1..]);
    // Where too little time is left for all reserves, each shrinks in proportion.
    let scale = left.div_duration_f64(all).min(1.0);
    left - kept.mul_f64(scale).min(left)
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::ValueEnum;

    #[test]
    fn parts_that_all_hang_each_get_some_time_and_keep_the_budget() {
        for seconds in [1, 60, 480, 3600] {
            let mut left = Duration::from_secs(seconds);
            for first in 0..Part::value_variants().len() {
                let taken = allowance(&Part::value_variants()[first..], left);
                let needs_time = Part::value_variants()[first].reserve() > 0;
                assert!(
                    !needs_time || taken >= Duration::from_secs(seconds.min(480)) / 17,
                    "{seconds} s: {taken:?}"
                );
                left -= taken;
            }
            assert!(left.is_zero());
        }
    }
}
