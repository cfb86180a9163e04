//! The factor by which a card's suspendable slices may be overbooked.

use crate::quantity::{Bytes, InvalidValue};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// A factor above 1 gets this many percent on top. A card that is sold as 80 GiB offers 79, and a factor of 5
/// should still give it twenty slices of 20 GiB.
const BONUS_PERCENT: u64 = 2;

/// The factor is kept in hundredths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Factor(u32);

impl Default for Factor {
    fn default() -> Self {
        Self::ONE
    }
}

impl Factor {
    pub const ONE: Self = Self(100);
    const OUT_OF_RANGE: InvalidValue = InvalidValue("give a factor from 1 to 20, such as 5 or 1.5");

    /// Returns the factor with `BONUS_PERCENT` on top, in ten-thousandths.
    fn rounded(self) -> u64 {
        u64::from(self.0) * if self == Self::ONE { 100 } else { 100 + BONUS_PERCENT }
    }

    /// Returns the memory that suspendable slices may book together, if they have this much room on a card.
    pub fn capacity(self, room: Bytes) -> Bytes {
        Bytes(room.0.saturating_mul(self.rounded()) / 10_000)
    }

    /// Returns the least room whose capacity is `booked`.
    pub fn backing(self, booked: Bytes) -> Bytes {
        Bytes(booked.0.saturating_mul(10_000).div_ceil(self.rounded()))
    }
}

impl TryFrom<f64> for Factor {
    type Error = InvalidValue;

    fn try_from(factor: f64) -> Result<Self, InvalidValue> {
        if !(1.0..=20.0).contains(&factor) {
            return Err(Self::OUT_OF_RANGE);
        }
        Ok(Self((factor * 100.0).round() as u32))
    }
}

impl From<Factor> for f64 {
    fn from(factor: Factor) -> Self {
        Self::from(factor.0) / 100.0
    }
}

impl FromStr for Factor {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.trim().trim_end_matches(['x', 'X']).parse::<f64>().map_err(|_| Self::OUT_OF_RANGE)?.try_into()
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f64::from(*self).fmt(f)
    }
}
