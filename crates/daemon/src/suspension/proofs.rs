//! A card has suspendable slices only once a process of the daemon's own has been moved off it and back.

use super::trial::{Trial, room_for};
use crate::error::Error;
use crate::gpu::cards::{Card, Cards};
use crate::state::files::{read_stored, write_durably};
use crate::state::home::Home;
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
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The boot and the driver.
    valid_for: String,
    /// By UUID.
    proven: BTreeSet<String>,
}

pub struct Proofs {
    home: Home,
    path: PathBuf,
    /// The driver's file.
    library: PathBuf,
    stored: Stored,
    /// Why each card has failed, by UUID.
    failures: BTreeMap<String, String>,
    factor: Factor,
}

fn verdict(mut trial: Child, began: Instant) -> io::Result<Result<(), String>> {
    while trial.try_wait()?.is_none() {
        if began.elapsed() > LONGEST_TRIAL {
            trial.kill()?;
            // One that hangs in the driver may never end.
            thread::Builder::new().spawn(move || trial.wait())?;
            return Ok(Err(format!("it did not end within {} s", LONGEST_TRIAL.as_secs())));
        }
        thread::sleep(Duration::from_millis(10));
    }
    let output = trial.wait_with_output()?;
    let said =
        String::from_utf8_lossy(&output.stderr).lines().last().map(|line| line.replace("gpuslice: ", ""));
    Ok(if output.status.success() { Ok(()) } else { Err(said.unwrap_or(output.status.to_string())) })
}

impl Proofs {
    pub fn load(home: &Home, boot_id: &str, cards: &Cards, library: PathBuf) -> Result<Self, Error> {
        let (path, valid_for) =
            (home.path().join("proofs.json"), format!("{boot_id} {}", cards.driver_version()));
        let stored = read_stored::<Stored>(&path)?.filter(|stored| stored.valid_for == valid_for);
        let stored = stored.unwrap_or(Stored { version: FORMAT_VERSION, valid_for, ..Stored::default() });
        Ok(Self { home: home.clone(), path, library, stored, failures: BTreeMap::new(), factor: Factor::ONE })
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

    /// Tries the cards that have no verdict yet. Nothing is admitted meanwhile, so the trials take nobody's memory.
    pub fn complete(&mut self, cards: &Cards, table: &AllocationTable) {
        let (version, began, mut trials) = (cards.driver_version(), Instant::now(), Vec::new());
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
                _ => {
                    trials.push((card, Trial::start(&self.home, &self.library, card)));
                    continue;
                }
            };
            self.failures.insert(card.uuid.clone(), reason);
        }
        for (card, trial) in trials {
            let judge =
                |trial: Trial| verdict(trial.child, began).unwrap_or_else(|cause| Err(cause.to_string()));
            match trial.map_err(|cause| cause.to_string()).and_then(judge) {
                Ok(()) => {
                    tracing::info!("card {} has suspended and restored a process", card.index);
                    self.failures.remove(&card.uuid);
                    self.stored.proven.insert(card.uuid.clone());
                    // On a full disk the next daemon tries again.
                    let _ = write_durably(&self.path, &self.stored, 0o644);
                }
                Err(cause) => {
                    tracing::warn!("card {} cannot suspend a process: {cause}", card.index);
                    self.failures.insert(card.uuid.clone(), format!("a trial move failed: {cause}"));
                }
            }
        }
    }
}
