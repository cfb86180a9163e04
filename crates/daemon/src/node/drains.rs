//! The cards that an operator has closed to new jobs, and the file that keeps that over a reboot.

use crate::error::Error;
use crate::gpu::cards::DriverCard;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use gpuslice_abi::FORMAT_VERSION;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub struct Drains {
    pub path: PathBuf,
    writer: Writer,
    /// Why each card is drained, by UUID.
    reasons: BTreeMap<String, String>,
    /// The real cards that the daemon is also to let go of. They go by index, since their UUIDs change with MIG.
    released: BTreeMap<u32, String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    cards: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    released: BTreeMap<u32, String>,
}

impl Drains {
    pub fn load(storage: &Storage) -> Result<Self, Error> {
        let path = storage.state.path().join("drained.json");
        let Stored { cards, released, .. } = read_stored(&path)?.unwrap_or_default();
        Ok(Self { path, writer: storage.writer.clone(), reasons: cards, released })
    }

    pub fn save(&self) {
        let stored =
            Stored { version: FORMAT_VERSION, cards: self.reasons.clone(), released: self.released.clone() };
        self.writer.store_for_good(self.path.clone(), stored, 0o644);
    }

    /// A card's drain also covers the instances that it is divided into later.
    pub fn reason(&self, card: &DriverCard) -> Option<&String> {
        let by_uuid = self.reasons.get(&card.uuid).or(self.reasons.get(&card.real_uuid));
        by_uuid.or(self.released.get(&card.address.card))
    }

    pub fn released(&self) -> BTreeSet<u32> {
        self.released.keys().copied().collect()
    }

    /// Marks a real card as one to let go of. Without a reason, the card is taken back.
    pub fn set_released(&mut self, real_card: u32, reason: Option<&str>) {
        match reason {
            Some(reason) => self.released.insert(real_card, reason.into()),
            None => self.released.remove(&real_card),
        };
        self.save();
    }

    /// Drains the cards. Without a reason, they are opened again.
    pub fn set(&mut self, cards: &[&DriverCard], reason: Option<&str>) {
        for card in cards {
            match reason {
                Some(reason) => {
                    tracing::info!("card {} is drained: {reason}", card.index);
                    self.reasons.insert(card.uuid.clone(), reason.into());
                }
                None => {
                    tracing::info!("card {} takes jobs again", card.index);
                    self.reasons.remove(&card.uuid);
                    self.reasons.remove(&card.real_uuid);
                    self.released.remove(&card.address.card);
                }
            }
        }
        self.save();
    }
}
