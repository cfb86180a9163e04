//! Takes cards out of service and back in, and remembers that for the next daemon.

use super::cards::{Cards, DriverCard};
use super::health::{Blame, Health, blame};
use crate::error::Error;
use crate::notices::Notices;
use crate::os::sync::now;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use gpuslice_abi::FORMAT_VERSION;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf, time::Duration};

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// A reboot resets the cards, and the clock of their quarantines.
    boot_id: String,
    /// The key is the card's UUID.
    cards: BTreeMap<String, Health>,
}

pub struct HealthMonitor {
    path: PathBuf,
    writer: Writer,
    state: Stored,
    is_saved: bool,
    /// For each card's index, how often each Xid has been raised.
    xids: BTreeMap<u32, BTreeMap<u64, u64>>,
    /// For each card's index, the figures that could not be read at the last check, and so have been logged.
    unwatched: BTreeMap<u32, Vec<String>>,
}

impl HealthMonitor {
    pub fn load(storage: &Storage, boot_id: &str) -> Result<Self, Error> {
        let path = storage.state.path().join("health.json");
        let stored = read_stored::<Stored>(&path)?.filter(|stored| stored.boot_id == boot_id);
        let state = stored.unwrap_or(Stored {
            version: FORMAT_VERSION,
            boot_id: boot_id.into(),
            cards: BTreeMap::new(),
        });
        Ok(Self {
            path,
            writer: storage.writer.clone(),
            state,
            is_saved: true,
            xids: BTreeMap::new(),
            unwatched: BTreeMap::new(),
        })
    }

    /// The reason why the card is out of service, if it is.
    pub fn fault(&self, card: &DriverCard) -> Option<&str> {
        self.state.cards.get(&card.uuid)?.fault()
    }

    pub fn xids(&self, card: &DriverCard) -> BTreeMap<u64, u64> {
        self.xids.get(&card.index).cloned().unwrap_or_default()
    }

    pub fn save_again(&mut self) {
        self.is_saved = false;
    }

    /// Returns the cards that have just left service, with the reason.
    pub fn check<'a>(&mut self, cards: &'a Cards, notices: &Notices) -> Vec<(&'a DriverCard, String)> {
        let mut lost = Vec::new();
        for card in cards.list() {
            if let Some(fault) = self.check_card(cards, card, notices) {
                lost.push((card, fault));
            }
        }
        if !self.is_saved {
            self.writer.store_for_this_boot(self.path.clone(), self.state.clone());
            self.is_saved = true;
        }
        lost
    }

    /// Returns the fault if the card has just left service.
    fn check_card(&mut self, cards: &Cards, card: &DriverCard, notices: &Notices) -> Option<String> {
        let index = card.index;
        let probe = cards.probe(card);
        let now = Duration::from_nanos(now());
        let xids = probe.take_xids();
        let (reading, silence) = probe.reading();
        let health = self.state.cards.entry(card.uuid.clone()).or_default();
        let before = health.clone();
        for xid in xids {
            health.note_xid(xid, now);
            let count = self.xids.entry(index).or_default().entry(xid).or_default();
            *count += 1;
            let kind = match blame(xid) {
                Blame::Application => "a program's error",
                Blame::Contained => "a memory error that it has dealt with",
                Blame::Device => continue,
            };
            // A program in a crash loop would flood the log.
            if count.is_power_of_two() {
                notices.of_node(
                    "GPUXidError",
                    format!("card {index} stays in service after Xid {xid}, {kind}"),
                    false,
                );
            }
        }
        let logged = self.unwatched.insert(index, reading.unwatched.clone()).unwrap_or_default();
        for what in reading.unwatched.iter().filter(|what| !logged.contains(what)) {
            notices.of_node(
                "GPUUnwatched",
                format!("card {index} may have a fault that goes unseen: {what}"),
                true,
            );
        }
        let has_turned = health.update(&reading.sign, silence, now);
        if *health != before {
            self.is_saved = false;
        }
        if !has_turned {
            return None;
        }
        match health.fault() {
            Some(fault) => notices.of_node(
                "GPUFault",
                format!("card {index} ({}) is out of service: {fault}", card.uuid),
                true,
            ),
            None => notices.of_node("GPURecovered", format!("card {index} is in service again"), false),
        }
        health.fault().map(String::from)
    }
}
