//! Each card's policy, and the file that carries changes over to the next daemon.

use crate::error::{Error, OnPath};
use crate::gpu::cards::DriverCard;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_timeshare::{Policy, Rules};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::{fs, path::PathBuf};

pub struct Policies {
    pub path: PathBuf,
    writer: Writer,
    default: Rules,
    /// The policies that an operator has chosen, by the card's UUID.
    chosen: BTreeMap<String, Policy>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    default: String,
    cards: BTreeMap<String, String>,
}

impl Policies {
    /// The stored choices hold unless the default has changed, since the new default is then the later choice.
    pub fn load(storage: &Storage, default: Rules) -> Result<Self, Error> {
        let path = storage.state.path().join("policies.json");
        let mut own = Self { path, writer: storage.writer.clone(), default, chosen: BTreeMap::new() };
        let Some(stored) = read_stored::<Stored>(&own.path)? else { return Ok(own) };
        for (uuid, name) in stored.cards {
            // A card whose stored policy is unknown gets the default.
            if let Ok(policy) = name.parse() {
                own.chosen.insert(uuid, policy);
            }
        }
        if stored.default.parse() != Ok(default.policy) {
            fs::remove_file(&own.path).on("remove", &own.path)?;
            own.forget_choices();
        }
        Ok(own)
    }

    /// Forgets all choices but those of `parallel`, whose MPS may have clients.
    fn forget_choices(&mut self) {
        self.chosen.retain(|_, policy| *policy == Policy::Parallel);
        self.save();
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

    pub fn rules_of(&self, card_uuid: &str) -> Rules {
        Rules { policy: self.of(card_uuid), ..self.default }
    }

    /// The UUIDs of the cards for which the daemon is to run MPS.
    pub fn parallel_cards(&self) -> BTreeSet<String> {
        self.chosen
            .iter()
            .filter(|(_, policy)| **policy == Policy::Parallel)
            .map(|(uuid, _)| uuid.clone())
            .collect()
    }

    /// Sets the default rules. As at a start, a new default policy ends the earlier choices. Returns whether anything
    /// has changed.
    pub fn set_default(&mut self, rules: Rules) -> bool {
        let old = std::mem::replace(&mut self.default, rules);
        if rules.policy != old.policy {
            self.forget_choices();
        }
        old != rules
    }

    pub fn choose(&mut self, policy: Policy, cards: &[&DriverCard], uid: u32) {
        for card in cards {
            tracing::info!(uid, "card {} has the {policy} policy", card.index);
            self.chosen.insert(card.uuid.clone(), policy);
        }
        self.save();
    }
}
