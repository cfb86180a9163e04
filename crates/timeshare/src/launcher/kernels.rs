//! How long each kernel takes, and which launches are timed to find out.

use crate::tuning::{FIRST_TRICKLE, MEMORY, RAREST_SAMPLE, SAMPLE_PERIOD, UNTIMED_PRICE, UNTIMED_REPEATS};
use alloc::collections::BTreeMap;
use gpuslice_abi::Nanos;

/// A program with more shapes than this has them timed afresh.
const MOST_SHAPES: usize = 16_384;
/// The first samples are taken in a row, and the least counts: a first run is often slow.
const FIRST_SAMPLES: u64 = 3;

/// What tells launches that take different times apart: the code, and the magnitude of each size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape(u64);

impl Shape {
    #[inline]
    pub fn of(code: usize) -> Self {
        Self(0).mixed(code as u64)
    }

    /// Only the two leading bits count, so that seeds, counters and addresses make few shapes.
    #[inline]
    pub fn sized(self, size: u64) -> Self {
        let shift = 62u32.saturating_sub(size.leading_zeros());
        self.mixed(u64::from(shift) << 2 | size >> shift)
    }

    /// The last step, for a kernel of one block. If that runs long, it is most likely waiting for something.
    #[inline]
    pub fn of_one_block(self) -> Self {
        Self(self.0 | 1)
    }

    pub(super) fn is_of_one_block(self) -> bool {
        self.0 & 1 == 1
    }

    #[inline]
    fn mixed(self, word: u64) -> Self {
        Self((self.0.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15) & !1)
    }
}

#[derive(Default)]
pub(super) struct Kernel {
    /// In picoseconds, or small corrections would be rounded away.
    mean: u64,
    samples: u64,
    /// How many samples in a row were long, and far above the mean.
    outliers: u64,
    /// The last batch that held it.
    pub batch: u64,
    /// Its last timed launch kept the host long.
    pub was_slow: bool,
    /// Its untimed launches in flight, and when the last was made.
    pub untimed: u32,
    pub launched_at: Nanos,
}

impl Kernel {
    pub fn is_timed(&self) -> bool {
        self.samples > 0
    }

    pub fn is_settled(&self) -> bool {
        self.samples >= FIRST_SAMPLES
    }

    #[inline]
    pub fn price(&self) -> Nanos {
        if self.is_timed() { self.mean / 1000 } else { UNTIMED_PRICE }
    }

    #[inline]
    pub fn is_piling_up(&self, now: Nanos) -> bool {
        !self.is_timed()
            && self.untimed >= UNTIMED_REPEATS
            && now.saturating_sub(self.launched_at) < FIRST_TRICKLE
    }

    /// The chance that a launch is timed, out of `SAMPLE_PERIOD`.
    fn chance(&self) -> u64 {
        self.price().clamp(SAMPLE_PERIOD / RAREST_SAMPLE, SAMPLE_PERIOD)
    }

    #[inline]
    pub fn is_due(&self, random: u64) -> bool {
        !self.is_settled() || self.outliers > 0 || random % SAMPLE_PERIOD < self.chance()
    }

    /// Has its next launch timed.
    pub fn suspect(&mut self) {
        self.outliers = self.outliers.max(self.is_settled().into());
    }

    pub fn learn(&mut self, time: Nanos) {
        // The launches after an outlier are timed to see whether it lasts. They are no random sample.
        let is_outlier = self.is_settled() && time >= SAMPLE_PERIOD / 4 && time / 4 > self.price();
        let before = self.outliers;
        self.outliers = if is_outlier { before + 1 } else { 0 };
        if self.outliers == FIRST_SAMPLES {
            (self.samples, self.outliers) = (0, 0);
        } else if before > 0 {
            return;
        }
        // A sample weighs as much as the launches that it stands for, or a mean that is high would be
        // corrected sooner than one that is low. Where all are timed, it only has to keep up.
        let memory = if self.chance() == SAMPLE_PERIOD { 8 } else { MEMORY * self.chance() / SAMPLE_PERIOD };
        let sample = time.saturating_mul(1000);
        let weight = (self.samples + 1).min(memory).max(1);
        self.mean = match self.samples {
            0 => sample,
            _ if !self.is_settled() => self.mean.min(sample),
            _ => self.mean - self.mean / weight + sample / weight,
        };
        self.samples += 1;
    }
}

#[derive(Default)]
pub(super) struct Kernels(BTreeMap<Shape, Kernel>);

impl Kernels {
    #[inline]
    pub fn get(&mut self, shape: Shape) -> &mut Kernel {
        if self.0.len() > MOST_SHAPES {
            self.0.clear();
        }
        self.0.entry(shape).or_default()
    }

    pub fn forget(&mut self, shape: Shape) {
        self.0.remove(&shape);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_of_one_magnitude_make_one_shape() {
        let shape = |size| Shape::of(7).sized(size);
        assert_eq!(shape(0x7f00_1000_0000), shape(0x7e12_3456_7000));
        assert_eq!(shape(1024), shape(1535));
        let distinct: std::collections::BTreeSet<_> = [0, 1, 2, 3, 4, 1024, 1536, u64::MAX].map(shape).into();
        assert_eq!(distinct.len(), 8);
        assert_ne!(shape(1).sized(900), shape(900).sized(1));
    }

    #[test]
    fn a_slow_first_run_is_forgotten_and_a_large_rise_is_followed_once_it_lasts() {
        let mut kernel = Kernel::default();
        [900_000, 5000, 5000].into_iter().for_each(|time| kernel.learn(time));
        assert_eq!(kernel.price(), 5000);
        kernel.learn(20_000_000);
        assert!(kernel.is_due(SAMPLE_PERIOD - 1) && kernel.price() < 10_000_000);
        [90_000_000, 90_000_000].into_iter().for_each(|time| kernel.learn(time));
        assert_eq!(kernel.price(), 90_000_000);
    }
}
