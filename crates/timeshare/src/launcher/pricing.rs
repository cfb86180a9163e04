//! How long each kernel takes, and which launches are timed to find out.

use crate::tuning::{
    AVERAGED_LAUNCHES, FIRST_TRICKLE, INTERRUPTIBLE, MOST_UNPRICED, RAREST_SAMPLE, SAMPLE_PERIOD,
};
use alloc::collections::BTreeMap;
use core::ops::RangeInclusive;
use gpuslice_abi::{MICROS, Nanos};

/// A program with more shapes than this has them timed afresh.
const MOST_SHAPES: usize = 16_384;
/// The first samples are taken in a row, and the least counts: a first run is often slow.
const FIRST_SAMPLES: u64 = 3;

/// A hash that tells apart launches which take different times. It covers the code, and the magnitude of each size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape(u64);

impl Shape {
    pub fn of(code: usize) -> Self {
        Self(0).mixed(code as u64)
    }

    /// Only the two leading bits count, so that seeds, counters and addresses make few shapes.
    pub fn sized(self, size: u64) -> Self {
        let shift = 62u32.saturating_sub(size.leading_zeros());
        self.mixed(u64::from(shift) << 2 | size >> shift)
    }

    /// Marks a kernel of one block, and must be the last step. If such a kernel runs long, it is most likely waiting.
    pub fn of_one_block(self) -> Self {
        Self(self.0 | 1)
    }

    pub(super) fn is_of_one_block(self) -> bool {
        self.0 & 1 == 1
    }

    fn mixed(self, word: u64) -> Self {
        Self((self.0.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15) & !1)
    }
}

/// A launch's price and its need for a sample, as known before it goes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Quote {
    pub price: Nanos,
    /// Its kernel has not been timed yet.
    pub is_unpriced: bool,
    /// Several launches of the kernel are in flight, and none could be timed: something holds them up.
    pub is_piling_up: bool,
    pub needs_sample: bool,
    /// The launch was drawn by lot for a sample, which keeps the price fresh.
    pub is_drawn: bool,
}

#[derive(Default)]
pub(super) struct Kernel {
    /// The mean time in picoseconds, since small corrections would be rounded away in nanoseconds.
    mean: u64,
    samples: u64,
    /// How many samples in a row were far above the mean.
    outliers: u64,
    /// Until the kernel has this many samples, its times are taken to vary with its data.
    erratic_until: u64,
    /// Its last timed launch kept the host long.
    pub was_slow: bool,
    /// The number of launches in flight that were made without a price, and the time of the last.
    unpriced: u32,
    launched_at: Nanos,
}

impl Kernel {
    pub fn is_settled(&self) -> bool {
        self.samples >= FIRST_SAMPLES
    }

    /// No launch is free, and one that has not been timed counts as long.
    pub fn price(&self) -> Nanos {
        if self.samples > 0 { (self.mean / 1000).max(MICROS) } else { INTERRUPTIBLE }
    }

    pub fn is_erratic(&self) -> bool {
        self.is_settled() && self.samples < self.erratic_until
    }

    pub fn note_unpriced(&mut self, now: Nanos) {
        self.unpriced += 1;
        self.launched_at = now;
    }

    pub fn note_priced(&mut self) {
        self.unpriced = self.unpriced.saturating_sub(1);
    }

    /// Learns from a long sample that nothing can have interrupted, which shows that the kernel's times vary.
    pub fn learn_erratic(&mut self, time: Nanos) {
        self.erratic_until = self.samples + RAREST_SAMPLE;
        self.learn(time);
    }

    /// The chance that a launch is timed, out of `SAMPLE_PERIOD`.
    fn chance(&self) -> u64 {
        self.price().clamp(SAMPLE_PERIOD / RAREST_SAMPLE, SAMPLE_PERIOD)
    }

    pub fn learn(&mut self, time: Nanos) {
        let is_outlier = self.is_settled() && time >= SAMPLE_PERIOD / 4 && time / 4 > self.price();
        // The launches after an outlier are timed to see whether it lasts. They are no random sample.
        if self.outliers == 0 {
            self.add(time);
        }
        if is_outlier {
            self.doubt(time);
        } else {
            self.outliers = 0;
        }
    }

    /// Notes a sample that is too long, perhaps by chance. The price follows once several come in a row.
    pub fn doubt(&mut self, time: Nanos) {
        self.outliers += 1;
        if self.outliers == FIRST_SAMPLES {
            self.samples = 0;
            self.erratic_until = 0;
            self.outliers = 0;
            self.add(time);
        }
    }

    /// Makes the kernel's next launch a sample.
    pub fn suspect(&mut self) {
        self.outliers = self.outliers.max(self.is_settled().into());
    }

    /// Moves the price into `times`, for a sample of which only these bounds are known.
    pub fn bound(&mut self, times: RangeInclusive<Nanos>) {
        // A host that was held up sees no lower bound, and a first price that is far too low lets a deep queue through.
        let guess = if self.samples == 0 { self.price().max(times.end() / 4) } else { self.price() };
        self.mean = guess.max(*times.start()).min(*times.end()).saturating_mul(1000);
        self.samples = self.samples.max(1);
        self.outliers = 0;
    }

    fn add(&mut self, time: Nanos) {
        // A sample weighs as much as the launches that it stands for, or a mean that is high would be
        // corrected sooner than one that is low. Where all are timed, it only has to keep up.
        let memory = if self.chance() == SAMPLE_PERIOD {
            8
        } else {
            AVERAGED_LAUNCHES * self.chance() / SAMPLE_PERIOD
        };
        let weight = (self.samples + 1).min(memory).max(1);
        let sample = time.saturating_mul(1000);
        self.mean = match self.samples {
            0 => sample,
            1..FIRST_SAMPLES => self.mean.min(sample),
            _ => self.mean - self.mean / weight + sample / weight,
        };
        self.samples += 1;
    }
}

#[derive(Default)]
pub(super) struct Prices {
    kernels: BTreeMap<Shape, Kernel>,
    random: u64,
}

impl Prices {
    pub fn kernel(&mut self, shape: Shape) -> &mut Kernel {
        if self.kernels.len() > MOST_SHAPES {
            self.kernels.clear();
        }
        self.kernels.entry(shape).or_default()
    }

    pub fn quote(&mut self, shape: Shape, now: Nanos) -> Quote {
        self.random = self.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        let draw = (self.random >> 32) % SAMPLE_PERIOD;
        let kernel = self.kernel(shape);
        let is_unpriced = kernel.samples == 0;
        let is_fresh = now.saturating_sub(kernel.launched_at) < FIRST_TRICKLE;
        Quote {
            price: kernel.price(),
            is_unpriced,
            is_piling_up: is_unpriced && kernel.unpriced > MOST_UNPRICED && is_fresh,
            needs_sample: !kernel.is_settled() || kernel.outliers > 0 || kernel.chance() == SAMPLE_PERIOD,
            is_drawn: draw < kernel.chance(),
        }
    }

    pub fn forget(&mut self, shape: Shape) {
        self.kernels.remove(&shape);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_abi::MILLIS;

    #[test]
    fn a_first_sample_that_the_host_slept_through_does_not_make_a_long_kernel_cheap() {
        let mut kernel = Kernel::default();
        kernel.bound(0..=20 * MILLIS);
        assert_eq!(kernel.price(), 5 * MILLIS);
        kernel.bound(0..=50 * MICROS);
        kernel.bound(0..=20 * MILLIS);
        assert_eq!(kernel.price(), 50 * MICROS);
    }
}
