//! Tenants get the driver's limits on a card only once a process of the daemon's own has been held to one there.

use super::trial;
use crate::error::Error;
use crate::gpu::cards::Cards;
use crate::gpu::trials::{Trials, room_for};
use crate::os::{cgroups, nvml::LimitCalls};
use crate::state::storage::Storage;
use gpuslice_allocation::AllocationTable;

const NO_CGROUPS: &str = "only root's daemon outside Kubernetes gives jobs the cgroups that they need";
const NO_OWN_CGROUP: &str = "the daemon can make no cgroup of version 2 for the trial that must come first";
const NO_ROOM: &str = "it has no room for the trial that must come first";

pub struct LimitProofs {
    driver_has_limits: bool,
    makes_cgroups: bool,
    pub trials: Trials,
}

impl LimitProofs {
    pub fn load(storage: &Storage, boot_id: &str, cards: &Cards, makes_cgroups: bool) -> Result<Self, Error> {
        Ok(Self {
            driver_has_limits: LimitCalls::find(cards.library().path()).is_some(),
            makes_cgroups,
            trials: Trials::load(
                "a trial of the driver's memory limit",
                "limits.json",
                storage,
                boot_id,
                cards,
            )?,
        })
    }

    pub fn holds_on(&self, card_uuid: &str) -> bool {
        self.makes_cgroups && self.trials.has_passed(card_uuid)
    }

    /// Starts a trial on each card that has no verdict yet.
    pub fn begin(&mut self, cards: &Cards, table: &AllocationTable) {
        if !self.driver_has_limits {
            return;
        }
        for (card, booked) in cards.list().iter().zip(table.cards()) {
            if !self.makes_cgroups {
                self.trials.rule_out(card, NO_CGROUPS.into());
            } else if !self.trials.lacks_verdict(card) {
                continue;
            } else if card.parent().is_some() {
                self.trials.rule_out(card, "the driver has none for MIG instances".into());
            } else if booked.load.slots_free() == 0 || booked.load.free() < room_for(card) {
                self.trials.put_off(card, NO_ROOM);
            } else if let Some(cgroup) =
                cgroups::beside_daemon(&format!("trial-{}-{}", std::process::id(), card.index))
            {
                self.trials.add(card, trial::start(cards.library().path(), &card.uuid, cgroup));
            } else {
                self.trials.rule_out(card, NO_OWN_CGROUP.into());
            }
        }
    }
}
