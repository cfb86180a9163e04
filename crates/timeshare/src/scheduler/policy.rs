//! What each slice of a card is entitled to.

use crate::{Rate, WHOLE_CARD};
use alloc::{format, string::ToString, vec::Vec};
use core::{fmt, str::FromStr};

const PERCENT: Rate = WHOLE_CARD / 100;

/// What a slice was granted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Terms {
    pub percent: Option<u32>,
    pub high_priority: bool,
    /// Its memory is on the host, so its share counts as unbooked.
    pub is_suspended: bool,
}

/// The numbers are xGPU's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    Native = 0,
    Fixed = 1,
    Average = 2,
    Preemptive = 3,
    Weighted = 4,
    #[default]
    Hybrid = 5,
    Elastic = 6,
}

/// How one card is divided.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rules {
    pub policy: Policy,
    pub most_slices: u32,
}

impl Default for Rules {
    fn default() -> Self {
        Self { policy: Policy::default(), most_slices: 20 }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Entitlement {
    /// Never zero.
    pub rate: Rate,
    /// The time that it leaves unused goes to those that borrow.
    pub lends: bool,
    pub borrows: bool,
}

/// A slice without a share counts as having booked an equal part of the rest.
fn bookings(slices: &[(Terms, bool)]) -> Vec<Rate> {
    let share = |terms: &Terms| if terms.is_suspended { Some(0) } else { terms.percent };
    let shares = || slices.iter().map(|(terms, _)| share(terms).map(|percent| Rate::from(percent) * PERCENT));
    // One percent even of a fully booked card, so that nobody starves.
    let rest = WHOLE_CARD.saturating_sub(shares().flatten().sum()).max(PERCENT);
    let without = shares().filter(Option::is_none).count() as Rate;
    shares().map(|share| share.unwrap_or_else(|| rest / without).max(1)).collect()
}

impl Rules {
    /// Each slice comes with whether any of its processes has the card open.
    pub(super) fn entitlements(self, slices: &[(Terms, bool)]) -> Vec<Entitlement> {
        let bookings = bookings(slices);
        let booked: Rate = bookings.iter().sum();
        let attached =
            slices.iter().filter(|(terms, is_attached)| *is_attached && !terms.is_suspended).count() as Rate;
        let entitle = |(&(terms, is_attached), booking): (&(Terms, bool), Rate)| {
            let rate = match self.policy {
                Policy::Native => WHOLE_CARD,
                Policy::Fixed | Policy::Hybrid => booking,
                Policy::Average => WHOLE_CARD / Rate::from(self.most_slices).max(slices.len() as Rate),
                Policy::Preemptive => {
                    WHOLE_CARD / (attached + Rate::from(!is_attached || terms.is_suspended))
                }
                Policy::Weighted | Policy::Elastic => booking * WHOLE_CARD / booked,
            };
            let is_hybrid = self.policy == Policy::Hybrid;
            let borrows = self.policy == Policy::Elastic || (is_hybrid && terms.percent.is_none());
            Entitlement { rate: rate.max(1), lends: borrows || (is_hybrid && terms.high_priority), borrows }
        };
        slices.iter().zip(bookings).map(entitle).collect()
    }
}

impl Policy {
    pub const ALL: [Self; 7] = [
        Self::Native,
        Self::Fixed,
        Self::Average,
        Self::Preemptive,
        Self::Weighted,
        Self::Hybrid,
        Self::Elastic,
    ];

    pub fn heeds_shares(self) -> bool {
        !matches!(self, Self::Native | Self::Average | Self::Preemptive)
    }

    pub fn summary(self) -> &'static str {
        match self {
            Self::Native => "only memory is limited, and the driver divides the time",
            Self::Fixed => "each slice gets its share and no more",
            Self::Average => "each slice gets a twentieth, whatever it asked for",
            Self::Preemptive => "equal parts for the slices that have the card open",
            Self::Weighted => "the whole card, in proportion to the shares",
            Self::Hybrid => "as fixed, but slices without a share lend to each other",
            Self::Elastic => "as weighted, and idle slices lend their time",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnknownPolicy;

impl fmt::Display for UnknownPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Policy::ALL.map(|policy| format!("{policy} ({})", policy as u8));
        write!(f, "no such policy; use {}", names.join(", "))
    }
}

impl core::error::Error for UnknownPolicy {}

impl FromStr for Policy {
    type Err = UnknownPolicy;

    /// A name or a number.
    fn from_str(text: &str) -> Result<Self, UnknownPolicy> {
        let text = text.trim();
        let is_meant = |policy: &Self| {
            text.eq_ignore_ascii_case(&policy.to_string()) || text.parse() == Ok(*policy as u8)
        };
        Self::ALL.into_iter().find(is_meant).ok_or(UnknownPolicy)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
