//! Each card's policy, and the file that carries changes over to the next daemon.

use crate::error::{Error, OnPath};
use crate::gpu::cards::Card;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use crate::tenants::arbiter::Arbiter;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_timeshare::{Policy, Rules};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fs, path::PathBuf};

pub struct Policies {
    pub path: PathBuf,
    writer: Writer,
    default: Rules,
    /// By UUID.
    chosen: BTreeMap<String, Policy>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    default: String,
    cards: BTreeMap<String, String>,
}

impl Policies {
    /// Earlier choices hold unless the default has changed, which is then the later choice.
    pub fn load(storage: &Storage, default: Rules) -> Result<Self, Error> {
        let (path, mut chosen) = (storage.state.path().join("policies.json"), BTreeMap::new());
        match read_stored::<Stored>(&path)? {
            Some(stored) if stored.default.parse() == Ok(default.policy) => {
                chosen.extend(
                    stored
                        .cards
                        .into_iter()
                        .filter_map(|(uuid, name)| Some((uuid, name.parse::<Policy>().ok()?))),
                );
            }
            Some(_) => fs::remove_file(&path).on("remove", &path)?,
            None => {}
        }
        Ok(Self { path, writer: storage.writer.clone(), default, chosen })
    }

    pub fn save(&self) {
        if self.chosen.is_empty() {
            return;
        }
        let cards = self.chosen.iter().map(|(uuid, policy)| (uuid.clone(), policy.to_string())).collect();
        let stored = Stored { version: FORMAT_VERSION, default: self.default.policy.to_string(), cards };
        self.writer.store_for_good(self.path.clone(), stored, 0o644);
    }

    pub fn of(&self, card_uuid: &str) -> Policy {
        self.chosen.get(card_uuid).copied().unwrap_or(self.default.policy)
    }

    pub fn most_slices(&self) -> u32 {
        self.default.most_slices
    }

    pub fn announce(&self, cards: &[Card], arbiter: &Arbiter) {
        cards.iter().for_each(|card| {
            arbiter.set_rules(card.index, Rules { policy: self.of(&card.uuid), ..self.default })
        });
    }

    /// A pool's settings. As at a start, another default ends the earlier choices. Returns whether anything has changed.
    pub fn set_default(&mut self, rules: Rules) -> bool {
        self.chosen.retain(|_, _| rules.policy == self.default.policy);
        std::mem::replace(&mut self.default, rules) != rules
    }

    pub fn choose(&mut self, policy: Policy, cards: &[&Card], uid: u32) {
        for card in cards {
            tracing::info!(uid, "card {} has the {policy} policy", card.index);
            self.chosen.insert(card.uuid.clone(), policy);
        }
        self.save();
    }
}
