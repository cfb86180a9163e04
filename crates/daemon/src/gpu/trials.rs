//! Has a process of the daemon's own try something on a card before the daemon relies on it, and keeps the verdicts.

use super::cards::{Cards, DriverCard, HEADROOM};
use crate::error::Error;
use crate::state::{files::read_stored, storage::Storage, writer::Writer};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_allocation::Bytes;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::process::Child;
use std::time::{Duration, Instant};
use std::{io, path::PathBuf, thread};

/// The driver's calls can hang.
const LONGEST_TRIAL: Duration = Duration::from_secs(15);

/// The cards that have passed are stored, since one that is full after a restart has no room for another trial.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The boot's id and the driver's version, under which the cards have passed.
    valid_for: String,
    /// The UUIDs of the cards that have passed.
    proven: BTreeSet<String>,
}

/// The child says on its stderr why it has failed.
pub struct Trial {
    pub child: Child,
    /// The files or cgroup that the child needs. They are dropped once the child has ended.
    pub _belongings: Box<dyn Any>,
}

struct Attempt {
    card: u32,
    card_uuid: String,
    trial: Trial,
    began: Instant,
}

struct Failure {
    reason: String,
    /// No trial could be made, but one may be later.
    is_put_off: bool,
}

pub struct Trials {
    /// The trial's name in messages, such as "a trial move".
    name: &'static str,
    path: PathBuf,
    writer: Writer,
    stored: Stored,
    /// The key is the card's UUID.
    failures: BTreeMap<String, Failure>,
    under_way: Vec<Attempt>,
}

/// The most memory that a trial takes on a card.
pub fn room_for(card: &DriverCard) -> Bytes {
    Bytes(card.context_estimate.0 + HEADROOM.0)
}

impl Attempt {
    fn is_over(&mut self) -> bool {
        self.began.elapsed() > LONGEST_TRIAL || !matches!(self.trial.child.try_wait(), Ok(None))
    }
}

fn verdict(mut trial: Child) -> io::Result<Result<(), String>> {
    if trial.try_wait()?.is_none() {
        trial.kill()?;
        // A child that hangs in the driver may never end, so another thread waits for it.
        thread::Builder::new().spawn(move || trial.wait())?;
        return Ok(Err(format!("it did not end within {} s", LONGEST_TRIAL.as_secs())));
    }
    let output = trial.wait_with_output()?;
    if output.status.success() {
        return Ok(Ok(()));
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let last_line = stderr.lines().last().map(|line| line.replace("gpuslice: ", ""));
    Ok(Err(last_line.unwrap_or(output.status.to_string())))
}

impl Trials {
    pub fn load(
        name: &'static str,
        file: &str,
        storage: &Storage,
        boot_id: &str,
        cards: &Cards,
    ) -> Result<Self, Error> {
        let path = storage.state.path().join(file);
        let valid_for = format!("{boot_id} {}", cards.driver_version());
        let stored = read_stored::<Stored>(&path)?.filter(|stored| stored.valid_for == valid_for);
        let stored = stored.unwrap_or(Stored { version: FORMAT_VERSION, valid_for, ..Stored::default() });
        Ok(Self {
            name,
            path,
            writer: storage.writer.clone(),
            stored,
            failures: BTreeMap::new(),
            under_way: Vec::new(),
        })
    }

    pub fn has_passed(&self, card_uuid: &str) -> bool {
        self.stored.proven.contains(card_uuid)
    }

    pub fn failure(&self, card_uuid: &str) -> Option<&String> {
        Some(&self.failures.get(card_uuid)?.reason)
    }

    pub fn forget_failures(&mut self) {
        self.failures.clear();
    }

    /// Nothing may be admitted while a trial is under way, so that it takes nobody's memory.
    pub fn is_under_way(&self) -> bool {
        !self.under_way.is_empty()
    }

    pub fn lacks_verdict(&self, card: &DriverCard) -> bool {
        !self.has_passed(&card.uuid) && self.failures.get(&card.uuid).is_none_or(|failure| failure.is_put_off)
    }

    pub fn rule_out(&mut self, card: &DriverCard, reason: String) {
        self.failures.insert(card.uuid.clone(), Failure { reason, is_put_off: false });
    }

    pub fn put_off(&mut self, card: &DriverCard, reason: &str) {
        self.failures.insert(card.uuid.clone(), Failure { reason: reason.into(), is_put_off: true });
    }

    /// Forgets that the card's trial was put off. A real failure stays.
    pub fn resume(&mut self, card: &DriverCard) {
        self.failures.retain(|uuid, failure| *uuid != card.uuid || !failure.is_put_off);
    }

    pub fn add(&mut self, card: &DriverCard, started: Result<Trial, Error>) {
        match started {
            Ok(trial) => self.under_way.push(Attempt {
                card: card.index,
                card_uuid: card.uuid.clone(),
                trial,
                began: Instant::now(),
            }),
            Err(cause) => self.rule_out(card, format!("{} failed: {cause}", self.name)),
        }
    }

    /// Judges the trials that are over. Returns whether there were any.
    pub fn collect(&mut self) -> bool {
        let over = Vec::from_iter(self.under_way.extract_if(.., Attempt::is_over));
        let has_news = !over.is_empty();
        for Attempt { card, card_uuid, trial, .. } in over {
            match verdict(trial.child).unwrap_or_else(|cause| Err(cause.to_string())) {
                Ok(()) => {
                    tracing::info!("card {card} has passed {}", self.name);
                    self.failures.remove(&card_uuid);
                    self.stored.proven.insert(card_uuid);
                    self.writer.store_for_this_boot(self.path.clone(), self.stored.clone());
                }
                Err(cause) => {
                    let reason = format!("{} failed: {cause}", self.name);
                    tracing::warn!("on card {card}, {reason}");
                    self.failures.insert(card_uuid, Failure { reason, is_put_off: false });
                }
            }
        }
        has_news
    }
}
