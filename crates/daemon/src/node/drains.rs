//! The cards that an operator has closed to new jobs, and the file that keeps that over a reboot.

use crate::error::Error;
use crate::gpu::cards::Card;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use gpuslice_abi::FORMAT_VERSION;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf};

pub struct Drains {
    pub path: PathBuf,
    writer: Writer,
    /// By UUID.
    reasons: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    cards: BTreeMap<String, String>,
}

impl Drains {
    pub fn load(storage: &Storage) -> Result<Self, Error> {
        let path = storage.state.path().join("drained.json");
        let reasons = read_stored::<Stored>(&path)?.map(|stored| stored.cards).unwrap_or_default();
        Ok(Self { path, writer: storage.writer.clone(), reasons })
    }

    pub fn save(&self) {
        let stored = Stored { version: FORMAT_VERSION, cards: self.reasons.clone() };
        self.writer.store_for_good(self.path.clone(), stored, 0o644);
    }

    pub fn reason(&self, card_uuid: &str) -> Option<&String> {
        self.reasons.get(card_uuid)
    }

    /// Without a reason, the cards are opened again.
    pub fn set(&mut self, cards: &[&Card], reason: Option<&str>) {
        for card in cards {
            match reason {
                Some(reason) => {
                    tracing::info!("card {} is drained: {reason}", card.index);
                    self.reasons.insert(card.uuid.clone(), reason.into());
                }
                None => {
                    tracing::info!("card {} takes jobs again", card.index);
                    self.reasons.remove(&card.uuid);
                }
            }
        }
        self.save();
    }
}
