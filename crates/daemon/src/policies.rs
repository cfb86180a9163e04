//! Each card's policy, and the file that carries changes over to the next daemon.

use crate::error::{Error, OnPath};
use crate::home::{Home, write_atomically};
use crate::node::{Caller, Node};
use crate::stored::read_stored;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_timeshare::{Policy, Rules};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fs};

const FILE: &str = "policies.json";

#[derive(Clone)]
pub struct Policies {
    default: Policy,
    pub most_slices: u32,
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
    /// Earlier choices hold unless the default has changed, which is then the later wish.
    pub fn load(home: &Home, Rules { policy: default, most_slices }: Rules) -> Result<Self, Error> {
        let (path, mut policies) =
            (home.path().join(FILE), Self { default, most_slices, chosen: BTreeMap::new() });
        match read_stored::<Stored>(&path)? {
            Some(stored) if stored.default.parse() == Ok(default) => {
                let known = |(uuid, name): (String, String)| Some((uuid, name.parse().ok()?));
                policies.chosen = stored.cards.into_iter().filter_map(known).collect();
            }
            Some(_) => fs::remove_file(&path).on("remove", &path)?,
            None => {}
        }
        Ok(policies)
    }

    fn save(&self, home: &Home) -> Result<(), Error> {
        let cards = self.chosen.iter().map(|(uuid, policy)| (uuid.clone(), policy.to_string())).collect();
        let stored = Stored { version: FORMAT_VERSION, default: self.default.to_string(), cards };
        let path = home.path().join(FILE);
        write_atomically(&path, &serde_json::to_vec_pretty(&stored).on("write", &path)?, 0o644)
    }

    pub fn of(&self, card_uuid: &str) -> Policy {
        self.chosen.get(card_uuid).copied().unwrap_or(self.default)
    }
}

impl Node {
    pub(crate) fn announce_rules(&self) {
        for card in &self.cards.list {
            let rules =
                Rules { policy: self.policies.of(&card.uuid), most_slices: self.policies.most_slices };
            self.arbitration.set_rules(card.index, rules);
        }
    }

    /// A pool's settings. As at a start, another default ends the earlier choices.
    pub(crate) fn set_default_rules(&mut self, Rules { policy, most_slices }: Rules) {
        if (policy, most_slices) != (self.policies.default, self.policies.most_slices) {
            self.policies.chosen.retain(|_, _| policy == self.policies.default);
            (self.policies.default, self.policies.most_slices) = (policy, most_slices);
            self.announce_rules();
        }
    }

    /// With no `cards`, for all of them.
    pub fn set_policy(&mut self, policy: Policy, cards: &[String], caller: Caller) -> Result<(), Error> {
        if !caller.is_operator() {
            return Err(Error::NotOperator("change a card's policy"));
        }
        let list = &self.cards.list;
        if let Some(unknown) = cards.iter().find(|name| !list.iter().any(|card| card.is_named_in(name))) {
            return Err(Error::NoSuchCard(unknown.clone()));
        }
        let mut policies = self.policies.clone();
        for card in list.iter().filter(|card| cards.is_empty() || card.is_named_in(&cards.join(","))) {
            tracing::info!(uid = caller.uid, "card {} has the {policy} policy", card.index);
            policies.chosen.insert(card.uuid.clone(), policy);
        }
        policies.save(&self.home)?;
        self.policies = policies;
        self.announce_rules();
        Ok(())
    }
}
