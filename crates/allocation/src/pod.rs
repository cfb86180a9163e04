//! The cards of a pod's containers. This is also the JSON of the pod's annotation.

use crate::card::{Amount, Card, Occupancy};
use crate::quantity::{Bytes, Share};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// An init container has ended before the next container starts.
    Init,
    Sidecar,
    Main,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardGrant {
    pub uuid: String,
    pub mib: u32,
}

/// One container's part of a placement.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub container: String,
    pub role: Role,
    pub cards: Vec<CardGrant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub core: Option<Share>,
    /// The container has its cards whole, without the shim.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspendable: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub version: u32,
    pub containers: Vec<Placed>,
}

impl Placed {
    /// As in xGPU, a container that books all of a card's time has the card to itself.
    pub fn is_exclusive(&self) -> bool {
        self.whole || self.core.map(Share::percent) == Some(100)
    }
}

impl Placement {
    pub fn of_container(&self, name: &str) -> Option<&Placed> {
        self.containers.iter().find(|placed| placed.container == name)
    }

    /// Returns this placement with `new` in the place of the container of its name.
    pub fn replacing(&self, new: &Placed) -> Self {
        let choose = |old: &Placed| if old.container == new.container { new.clone() } else { old.clone() };
        Self { containers: self.containers.iter().map(choose).collect(), ..*self }
    }

    pub fn uses(&self, uuid: &str) -> bool {
        self.containers.iter().flat_map(|placed| &placed.cards).any(|grant| grant.uuid == uuid)
    }

    /// The most that the pod has of a card at any moment: init containers run one at a time, before the main ones.
    pub fn peak_on(&self, uuid: &str) -> Option<(Occupancy, Amount)> {
        let mut main = Amount::default();
        let mut sidecars = Amount::default();
        let mut init = Amount::default();
        let mut occupancy = None;
        for placed in &self.containers {
            let Some(grant) = placed.cards.iter().find(|grant| grant.uuid == uuid) else { continue };
            let own =
                Amount::slice(Bytes::mib(grant.mib.into()), placed.core).suspendable_if(placed.suspendable);
            match placed.role {
                Role::Main => main = main.plus(own),
                Role::Sidecar => sidecars = sidecars.plus(own),
                Role::Init => init = init.max(own),
            }
            let own_occupancy = if placed.is_exclusive() { Occupancy::Whole } else { Occupancy::Pods };
            occupancy = occupancy.max(Some(own_occupancy));
        }
        Some((occupancy?, sidecars.plus(main.max(init))))
    }

    pub fn book(&self, cards: &mut [Card]) {
        for Card { uuid, load, .. } in cards {
            if let Some((occupancy, amount)) = self.peak_on(uuid) {
                load.add(occupancy, amount);
            }
        }
    }
}
