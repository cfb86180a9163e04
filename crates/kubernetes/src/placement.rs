//! Which cards a pod's containers have. It is stored in the pod's annotation.

use crate::demand::Role;
use crate::names::CARDS;
use crate::packing::Card;
use gpuslice_allocation::{Bytes, SLICES_PER_CARD, Share};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardGrant {
    pub uuid: String,
    pub mib: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub container: String,
    pub role: Role,
    pub cards: Vec<CardGrant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub core: Option<Share>,
    /// It has its cards without the shim.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub version: u32,
    pub containers: Vec<Placed>,
}

impl Placed {
    pub fn is_exclusive(&self) -> bool {
        self.whole || self.core.map(Share::percent) == Some(100)
    }
}

impl Placement {
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let placement: Self = serde_json::from_str(metadata.annotations.as_ref()?.get(CARDS)?).ok()?;
        (placement.version <= crate::ANNOTATION_VERSION).then_some(placement)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it is plain data")
    }

    pub fn of_container(&self, name: &str) -> Option<&Placed> {
        self.containers.iter().find(|placed| placed.container == name)
    }

    pub fn uses(&self, uuid: &str) -> bool {
        self.containers.iter().flat_map(|placed| &placed.cards).any(|grant| grant.uuid == uuid)
    }

    /// Books the pod's peak: init containers run one at a time, before the main ones.
    pub fn book(&self, cards: &mut [Card]) {
        for Card { uuid, book, .. } in cards {
            let (mut main, mut sidecars, mut init) = ([0u64; 3], [0u64; 3], [0u64; 3]);
            for placed in &self.containers {
                let Some(grant) = placed.cards.iter().find(|grant| grant.uuid == *uuid) else { continue };
                let taken = [grant.mib.into(), placed.core.map_or(0, Share::percent).into(), 1];
                let (totals, combine): (_, fn(u64, u64) -> u64) = match placed.role {
                    Role::Main => (&mut main, u64::saturating_add),
                    Role::Sidecar => (&mut sidecars, u64::saturating_add),
                    Role::Init => (&mut init, u64::max),
                };
                totals.iter_mut().zip(taken).for_each(|(total, part)| *total = combine(*total, part));
                if placed.is_exclusive() {
                    book.withheld = SLICES_PER_CARD;
                }
            }
            let [mib, core, slices] = [0, 1, 2].map(|kind| sidecars[kind] + main[kind].max(init[kind]));
            book.booked = [book.booked, Bytes::mib(mib)].into_iter().sum();
            book.core_booked = book.core_booked.saturating_add(core as u32);
            book.slices = book.slices.saturating_add(slices as u32);
        }
    }
}
