//! What each slice of a card is entitled to.

use crate::{Rate, WHOLE_CARD};
use std::{fmt, str::FromStr};

const PERCENT: Rate = WHOLE_CARD / 100;

/// What a slice was granted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Terms {
    pub percent: Option<u32>,
    pub high_priority: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    /// A slice with a share gets just that, and slices without one divide the rest.
    #[default]
    Hybrid,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Entitlement {
    /// Never zero.
    pub rate: Rate,
    /// Pooled slices pass the time that they leave unused to each other.
    pub pooled: bool,
}

impl Policy {
    pub(crate) fn entitlements(self, slices: &[Terms]) -> Vec<Entitlement> {
        let Self::Hybrid = self;
        let booked: Rate =
            slices.iter().filter_map(|slice| slice.percent).map(|p| Rate::from(p) * PERCENT).sum();
        // One percent even of a fully booked card, so that nobody starves.
        let rest = WHOLE_CARD.saturating_sub(booked).max(PERCENT);
        let pooled = slices.iter().filter(|slice| slice.percent.is_none()).count() as Rate;
        let entitle = |slice: &Terms| Entitlement {
            rate: slice.percent.map_or_else(|| rest / pooled, |percent| Rate::from(percent) * PERCENT).max(1),
            pooled: slice.percent.is_none(),
        };
        slices.iter().map(entitle).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnknownPolicy;

impl fmt::Display for UnknownPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no such policy; use hybrid")
    }
}

impl std::error::Error for UnknownPolicy {}

impl FromStr for Policy {
    type Err = UnknownPolicy;

    /// A name, or xGPU's number.
    fn from_str(text: &str) -> Result<Self, UnknownPolicy> {
        match text.trim().to_ascii_lowercase().as_str() {
            "hybrid" | "5" => Ok(Self::Hybrid),
            _ => Err(UnknownPolicy),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hybrid => "hybrid",
        })
    }
}
