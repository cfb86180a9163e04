//! Amounts of memory and of card time.

use serde::{Deserialize, Serialize};
use std::{fmt, iter::Sum, str::FromStr};

/// The reason why a value that a user typed was refused, and what to type instead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub(crate) &'static str);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub const fn whole_mib(self) -> Self {
        Self::mib(self.0 >> 20)
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        Self(amounts.fold(0, |sum, amount| sum.saturating_add(amount.0)))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 >> 20 {
            mib if mib > 0 && mib % 1024 == 0 => write!(f, "{} GiB", mib / 1024),
            mib => write!(f, "{mib} MiB"),
        }
    }
}

/// The memory asked for on each card.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Memory {
    Amount(Bytes),
    /// Millionths of what the card offers, so that four requests for 25% fill it.
    Millionths(u32),
}

impl Memory {
    pub const ALL: Self = Self::Millionths(1_000_000);

    pub fn amount(bytes: u64) -> Result<Self, InvalidValue> {
        match Bytes(bytes) {
            bytes if bytes < Bytes::mib(1) => Err(InvalidValue("ask for at least 1Mi")),
            bytes if bytes > Bytes(1 << 50) => Err(InvalidValue("no card is that large; ask for less")),
            bytes => Ok(Self::Amount(bytes)),
        }
    }

    pub fn millionths(part: u32) -> Result<Self, InvalidValue> {
        let out_of_range = InvalidValue("a percentage of the card must be from 0.01% to 100%");
        (100..=1_000_000).contains(&part).then_some(Self::Millionths(part)).ok_or(out_of_range)
    }

    /// The quota on a card that offers `bookable`, in whole MiB.
    pub fn on_card(self, bookable: Bytes) -> Bytes {
        let quota = match self {
            Self::Amount(bytes) => bytes,
            Self::Millionths(part) => Bytes(bookable.0.saturating_mul(part.into()) / 1_000_000),
        };
        quota.whole_mib()
    }
}

impl FromStr for Memory {
    type Err = InvalidValue;

    /// Units are binary however they are spelt: nobody who types `4G` for a GPU means 3.7 GiB.
    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, unit) = text.split_at(digits);
        let unreadable = InvalidValue("write an amount such as 4Gi, 1.5Gi, 512Mi or 25%");
        let number: f64 = number.parse().map_err(|_| unreadable.clone())?;
        let shift = match unit.trim_start().to_ascii_lowercase().as_str() {
            "" => return Err(InvalidValue("the number has no unit; add one, as in 4Gi, 4096Mi or 25%")),
            "%" => return Self::millionths((number * 1e4).round() as u32),
            "k" | "ki" | "kb" | "kib" => 10,
            "m" | "mi" | "mb" | "mib" => 20,
            "g" | "gi" | "gb" | "gib" => 30,
            "t" | "ti" | "tb" | "tib" => 40,
            _ => return Err(unreadable),
        };
        Self::amount((number * (1u64 << shift) as f64) as u64)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Amount(bytes) => bytes.fmt(f),
            Self::Millionths(part) => write!(f, "{}%", f64::from(*part) / 1e4),
        }
    }
}

/// A part of a card's time: a whole percentage from 1 to 100.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Share(u32);

impl Share {
    const OUT_OF_RANGE: InvalidValue =
        InvalidValue("give a whole percentage from 1 to 100, or leave it out to share the unbooked time");

    pub const fn percent(self) -> u32 {
        self.0
    }
}

impl TryFrom<u32> for Share {
    type Error = InvalidValue;

    fn try_from(percent: u32) -> Result<Self, InvalidValue> {
        (1..=100).contains(&percent).then_some(Self(percent)).ok_or(Self::OUT_OF_RANGE)
    }
}

impl From<Share> for u32 {
    fn from(share: Share) -> Self {
        share.0
    }
}

impl FromStr for Share {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        let number = text.strip_suffix('%').unwrap_or(text).trim_end();
        number.parse::<u32>().map_err(|_| Self::OUT_OF_RANGE)?.try_into()
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_four_gibibytes_is_the_same() {
        for text in ["4Gi", "4GiB", "4G", "4g", "4gb", "4096Mi", "4096m", " 4 GiB ", "4.0Gi", "4194304Ki"] {
            assert_eq!(text.parse(), Ok(Memory::Amount(Bytes::mib(4096))), "{text}");
        }
        assert_eq!("1.5Gi".parse(), Ok(Memory::Amount(Bytes::mib(1536))));
    }

    #[test]
    fn a_percentage_rounds_down_so_that_the_parts_fit() {
        let quarter: Memory = "25%".parse().unwrap();
        assert_eq!(quarter.on_card(Bytes::mib(1003)), Bytes::mib(250));
        assert_eq!("12.5%".parse::<Memory>().unwrap().to_string(), "12.5%");
    }

    #[test]
    fn bad_memory_names_its_cause() {
        for (text, cause) in [
            ("4096", "no unit"),
            ("", "such as"),
            ("-4Gi", "such as"),
            ("4Gx", "such as"),
            ("1,5Gi", "such as"),
            ("1e3Gi", "such as"),
            ("0Gi", "at least"),
            ("0%", "percentage"),
            ("101%", "percentage"),
            ("99999999999999999999Ti", "that large"),
        ] {
            let error = text.parse::<Memory>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_share_is_a_whole_percentage() {
        assert_eq!("25%".parse(), Ok(Share(25)));
        assert_eq!("100".parse(), Ok(Share(100)));
        for text in ["0", "101", "-5", "0.25", "", "half"] {
            assert!(text.parse::<Share>().is_err(), "{text}");
        }
    }
}
