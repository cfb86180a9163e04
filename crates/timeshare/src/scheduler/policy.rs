//! The policies, and the part of a card to which each entitles a slice.

use alloc::{format, string::String, string::ToString, vec::Vec};
use core::{fmt, str::FromStr};
use gpuslice_abi::{PERCENT, Rate, WHOLE_CARD};

/// The share and the priority that a slice was granted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Terms {
    pub percent: Option<u32>,
    pub high_priority: bool,
    /// Its memory is on the host, so its share counts as unbooked.
    pub is_suspended: bool,
}

/// The numbers up to 6 are xGPU's.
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
    /// The daemon runs MPS for the card. While any tenant is no client of MPS, all take turns as under `Hybrid`.
    Parallel = 7,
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
    /// The rate is never zero.
    pub rate: Rate,
    pub spare: Spare,
}

/// How a slice may use the time that no slice with credit wants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Spare {
    #[default]
    Nothing,
    /// As much as it has saved, for a burst.
    Saved,
    Borrowed,
}

/// A slice without a share counts as having booked an equal part of the rest.
fn bookings(slices: &[(Terms, bool)]) -> Vec<Rate> {
    let share = |terms: &Terms| if terms.is_suspended { Some(0) } else { terms.percent };
    let shares = || slices.iter().map(|(terms, _)| share(terms).map(|percent| Rate::from(percent) * PERCENT));
    // Slices without a share get one percent even of a fully booked card, so that nobody starves.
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
                Policy::Fixed | Policy::Hybrid | Policy::Parallel => booking,
                Policy::Average => WHOLE_CARD / Rate::from(self.most_slices).max(slices.len() as Rate),
                Policy::Preemptive => {
                    WHOLE_CARD / (attached + Rate::from(!is_attached || terms.is_suspended))
                }
                Policy::Weighted | Policy::Elastic => booking * WHOLE_CARD / booked,
            };
            let spare = match self.policy {
                Policy::Native | Policy::Fixed | Policy::Average => Spare::Nothing,
                Policy::Elastic => Spare::Borrowed,
                Policy::Hybrid | Policy::Parallel if terms.percent.is_none() => Spare::Borrowed,
                Policy::Hybrid | Policy::Parallel | Policy::Preemptive | Policy::Weighted => Spare::Saved,
            };
            Entitlement { rate: rate.max(1), spare }
        };
        slices.iter().zip(bookings).map(entitle).collect()
    }
}

impl Policy {
    pub const ALL: [Self; 8] = [
        Self::Native,
        Self::Fixed,
        Self::Average,
        Self::Preemptive,
        Self::Weighted,
        Self::Hybrid,
        Self::Elastic,
        Self::Parallel,
    ];

    /// Checks that the policy may be the default for all of a machine's or a pool's cards.
    pub fn as_default(self) -> Result<Self, String> {
        match self {
            Self::Parallel => {
                Err("parallel is never a default, as one tenant's fault reaches all on its card; \
                outside Kubernetes, give it to a card with `gpuslice policy parallel --card CARD`"
                    .into())
            }
            policy => Ok(policy),
        }
    }

    pub fn heeds_shares(self) -> bool {
        !matches!(self, Self::Native | Self::Average | Self::Preemptive)
    }
}

impl FromStr for Policy {
    type Err = String;

    /// Accepts a policy's name or its number.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let is_meant = |policy: &Self| {
            text.eq_ignore_ascii_case(&policy.to_string()) || text.parse() == Ok(*policy as u8)
        };
        let names = Self::ALL.map(|policy| format!("{policy} ({})", policy as u8));
        Self::ALL.into_iter().find(is_meant).ok_or(format!("no such policy; use {}", names.join(", ")))
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
