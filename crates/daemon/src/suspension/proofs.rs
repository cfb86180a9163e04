//! A card has suspendable slices only once a process of the daemon's own has been moved off it and back.

use super::trial::{Trial, room_for};
use crate::error::Error;
use crate::gpu::cards::{Card, Cards};
use crate::state::{files::read_stored, storage::Storage};
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_allocation::{AllocationTable, Factor};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::process::Child;
use std::time::{Duration, Instant};
use std::{io, path::PathBuf, thread};

/// Driver 570 has the calls, but they fail in a container that sees only some cards.
const OLDEST_DRIVER: u32 = 580;
/// The calls can hang.
const LONGEST_TRIAL: Duration = Duration::from_secs(15);
const NO_ROOM: &str = "it has no unbooked memory for the trial move that must come first";

/// A card that is full after a restart has no room for another trial.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The boot and the driver.
    valid_for: String,
    /// By UUID.
    proven: BTreeSet<String>,
}

pub struct Proofs {
    storage: Storage,
    path: PathBuf,
    /// The driver's file.
    library: PathBuf,
    stored: Stored,
    /// Why each card has failed, by UUID.
    failures: BTreeMap<String, String>,
    factor: Factor,
    under_way: Vec<Attempt>,
}

struct Attempt {
    card: u32,
    card_uuid: String,
    trial: Trial,
    began: Instant,
}

impl Attempt {
    fn is_over(&mut self) -> bool {
        self.began.elapsed() > LONGEST_TRIAL || !matches!(self.trial.child.try_wait(), Ok(None))
    }
}

fn verdict(mut trial: Child) -> io::Result<Result<(), String>> {
    if trial.try_wait()?.is_none() {
        trial.kill()?;
        // One that hangs in the driver may never end.
        thread::Builder::new().spawn(move || trial.wait())?;
        return Ok(Err(format!("it did not end within {} s", LONGEST_TRIAL.as_secs())));
    }
    let output = trial.wait_with_output()?;
    let said =
        String::from_utf8_lossy(&output.stderr).lines().last().map(|line| line.replace("gpuslice: ", ""));
    Ok(if output.status.success() { Ok(()) } else { Err(said.unwrap_or(output.status.to_string())) })
}

impl Proofs {
    pub fn load(storage: &Storage, boot_id: &str, cards: &Cards, library: PathBuf) -> Result<Self, Error> {
        let (path, valid_for) =
            (storage.state.path().join("proofs.json"), format!("{boot_id} {}", cards.driver_version()));
        let stored = read_stored::<Stored>(&path)?.filter(|stored| stored.valid_for == valid_for);
        let stored = stored.unwrap_or(Stored { version: FORMAT_VERSION, valid_for, ..Stored::default() });
        Ok(Self {
            storage: storage.clone(),
            path,
            library,
            stored,
            failures: BTreeMap::new(),
            factor: Factor::ONE,
            under_way: Vec::new(),
        })
    }

    /// A card that has failed is tried again. Returns whether the factor has changed.
    pub fn set_factor(&mut self, factor: Factor) -> bool {
        self.failures.retain(|_, _| factor == self.factor);
        std::mem::replace(&mut self.factor, factor) != factor
    }

    pub fn wants_overbooking(&self) -> bool {
        self.factor > Factor::ONE
    }

    pub fn overbook(&self, card: &Card) -> Option<Factor> {
        self.stored.proven.contains(&card.uuid).then_some(self.factor)
    }

    pub fn failure(&self, card_uuid: &str) -> Option<&String> {
        self.failures.get(card_uuid)
    }

    /// Nothing may be admitted meanwhile, so that the trials take nobody's memory.
    pub fn is_under_way(&self) -> bool {
        !self.under_way.is_empty()
    }

    /// Starts a trial on each card that has no verdict yet.
    pub fn begin(&mut self, cards: &Cards, table: &AllocationTable) {
        if self.is_under_way() {
            return;
        }
        let version = cards.driver_version();
        let is_too_old =
            version.split('.').next().and_then(|branch| branch.parse().ok()) < Some(OLDEST_DRIVER);
        for (card, booked) in cards.list().iter().zip(table.cards()) {
            if self.overbook(card).is_some()
                || self.failure(&card.uuid).is_some_and(|reason| reason != NO_ROOM)
            {
                continue;
            }
            // Suspendable slices on such a card are from before a reboot, and hold nothing.
            let has_room = booked.load.room_for_turns().0 >= room_for(card).0
                && !(booked.load.faulty || booked.load.occupancy.is_exclusive());
            let reason = match () {
                _ if is_too_old => {
                    format!("its driver is {version}, and that takes {OLDEST_DRIVER} or newer")
                }
                _ if !has_room => NO_ROOM.into(),
                _ => match Trial::start(&self.storage, &self.library, card) {
                    Err(cause) => format!("a trial move failed: {cause}"),
                    Ok(trial) => {
                        let (card_uuid, began) = (card.uuid.clone(), Instant::now());
                        self.under_way.push(Attempt { card: card.index, card_uuid, trial, began });
                        continue;
                    }
                },
            };
            self.failures.insert(card.uuid.clone(), reason);
        }
    }

    /// Judges the trials that are over. Returns whether there were any.
    pub fn collect(&mut self) -> bool {
        let over = Vec::from_iter(self.under_way.extract_if(.., Attempt::is_over));
        let has_news = !over.is_empty();
        for Attempt { card, card_uuid, trial, .. } in over {
            match verdict(trial.child).unwrap_or_else(|cause| Err(cause.to_string())) {
                Ok(()) => {
                    tracing::info!("card {card} has suspended and restored a process");
                    self.failures.remove(&card_uuid);
                    self.stored.proven.insert(card_uuid);
                    self.storage.writer.store_for_this_boot(self.path.clone(), self.stored.clone());
                }
                Err(cause) => {
                    tracing::warn!("card {card} cannot suspend a process: {cause}");
                    self.failures.insert(card_uuid, format!("a trial move failed: {cause}"));
                }
            }
        }
        has_news
    }
}
