//! A card has suspendable slices only once a process of the daemon's own has been moved off it and back.

use super::trial;
use crate::error::Error;
use crate::gpu::cards::{Cards, DriverCard};
use crate::gpu::sharing::{Mode, Sharing};
use crate::gpu::trials::{Trials, room_for};
use crate::state::storage::Storage;
use gpuslice_allocation::{Access, AllocationTable, Factor};
use std::path::PathBuf;

/// Driver 570 has the calls, but they fail in a container that sees only some cards.
const OLDEST_DRIVER: u32 = 580;
const NO_ROOM: &str = "it has no unbooked memory for the trial move that must come first";
/// NVIDIA does not say that checkpoints work with MPS or MIG.
const NOT_PLAIN: &str = "it is a MIG instance, runs MPS, or is not in the default compute mode";

pub struct Proofs {
    storage: Storage,
    /// The driver's file.
    library: PathBuf,
    factor: Factor,
    pub trials: Trials,
}

pub fn may_suspend(card: &DriverCard, sharing: Sharing, access: Access) -> bool {
    card.parent().is_none()
        && sharing.mode == Mode::Default
        && sharing.mps_runs_all.is_none()
        && access == Access::Shared
}

impl Proofs {
    pub fn load(storage: &Storage, boot_id: &str, cards: &Cards, library: PathBuf) -> Result<Self, Error> {
        let trials = Trials::load("a trial move", "proofs.json", storage, boot_id, cards)?;
        Ok(Self { storage: storage.clone(), library, factor: Factor::ONE, trials })
    }

    /// With a new factor, the cards that have failed are tried again. Returns whether the factor has changed.
    pub fn set_factor(&mut self, factor: Factor) -> bool {
        let has_changed = self.factor != factor;
        if has_changed {
            self.trials.forget_failures();
        }
        self.factor = factor;
        has_changed
    }

    pub fn wants_overbooking(&self) -> bool {
        self.factor > Factor::ONE
    }

    pub fn overbook(&self, card: &DriverCard) -> Option<Factor> {
        self.trials.has_passed(&card.uuid).then_some(self.factor)
    }

    pub fn failure(&self, card_uuid: &str) -> Option<&String> {
        self.trials.failure(card_uuid)
    }

    /// Starts a trial on each card that has no verdict yet.
    pub fn begin(
        &mut self,
        cards: &Cards,
        table: &AllocationTable,
        sharing_of: impl Fn(&DriverCard) -> Sharing,
    ) {
        let version = cards.driver_version();
        let branch = version.split('.').next().and_then(|branch| branch.parse::<u32>().ok());
        let is_too_old = branch.is_none_or(|branch| branch < OLDEST_DRIVER);
        for (card, booked) in cards.list().iter().zip(table.cards()) {
            if !may_suspend(card, sharing_of(card), booked.load.access) {
                self.trials.put_off(card, NOT_PLAIN);
                continue;
            }
            if !self.trials.lacks_verdict(card) {
                self.trials.resume(card);
                continue;
            }
            // Any suspendable slices on a card without a verdict are from before a reboot, and hold nothing.
            let has_room = booked.load.room_for_turns().0 >= room_for(card).0
                && !(booked.load.faulty || booked.load.occupancy.is_exclusive());
            if is_too_old {
                self.trials.rule_out(
                    card,
                    format!("its driver is {version}, and that takes {OLDEST_DRIVER} or newer"),
                );
            } else if !has_room {
                self.trials.put_off(card, NO_ROOM);
            } else {
                self.trials.add(card, trial::start(&self.storage, &self.library, card));
            }
        }
    }
}
