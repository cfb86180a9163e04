//! The cards, with all that decides what they offer.

use super::{drains::Drains, policies::Policies};
use crate::audit::outsiders::Foreign;
use crate::backstop::proofs::LimitProofs;
use crate::gpu::sharing::{MPS_SERVER_ROOM, Sharing};
use crate::gpu::{cards, cards::Cards, driver::DriverSite, monitor::HealthMonitor};
use crate::mps::keeper::Keeper;
use crate::suspension::{mover::Mover, proofs::Proofs, proofs::may_suspend};
use crate::tenants::{arbiter::ArbiterThread, record::SliceRecord};
use gpuslice_allocation::{Access, Bytes, Card, CardLoad};
use gpuslice_timeshare::{Policy, Rules};
use std::collections::BTreeMap;

pub struct Hardware {
    pub driver: DriverSite,
    pub cards: Cards,
    pub health: HealthMonitor,
    pub policies: Policies,
    pub drains: Drains,
    pub proofs: Proofs,
    pub limit_proofs: LimitProofs,
    pub mps: Keeper,
    /// How each card is shared, by UUID, as of the last survey that the card answered.
    pub sharing: BTreeMap<String, Sharing>,
    /// NVIDIA's MIG manager is dividing the node's cards anew.
    pub is_being_divided: bool,
}

impl Hardware {
    /// Describes what each card offers, with nothing booked. `foreign` has an entry for each card.
    pub fn offers(&self, foreign: &[Foreign], mover: &Mover) -> Vec<Card> {
        let links = self.cards.topology.latest().links_for_placement(&self.cards.names());
        let offers = self.cards.list().iter().zip(foreign).zip(links).map(|((card, foreign), links)| {
            let sharing = self.sharing_of(card);
            let access = sharing.access(self.policies.of(&card.uuid) == Policy::Parallel);
            let for_mps = if access == Access::Parallel { MPS_SERVER_ROOM } else { Bytes(0) };
            let load = CardLoad {
                access,
                is_instance: card.parent().is_some(),
                max_slices: self.policies.most_slices(),
                faulty: self.health.fault(card).is_some(),
                is_drained: self.drains.reason(card).is_some(),
                foreign: foreign.memory,
                overbook: self.proofs.overbook(card).filter(|_| may_suspend(card, sharing, access)),
                immovable: mover.immovable(card.index),
                links,
                ..CardLoad::empty(card.index, card.bookable.saturating_sub(for_mps))
            };
            Card { uuid: card.uuid.clone(), model: card.name.clone(), load }
        });
        offers.collect()
    }

    pub fn sharing_of(&self, card: &cards::DriverCard) -> Sharing {
        self.sharing.get(&card.uuid).copied().unwrap_or_default()
    }

    pub fn is_on_trial(&self) -> bool {
        self.proofs.trials.is_under_way() || self.limit_proofs.trials.is_under_way()
    }

    pub fn announce_policies(&self, arbiter: &ArbiterThread) {
        for card in self.cards.list() {
            let mut rules = self.policies.rules_of(&card.uuid);
            // Kernels that overlap cannot be timed, and turns would undo what MPS gains.
            if self.sharing_of(card).mps_runs_all == Some(true) {
                rules.policy = Policy::Native;
            }
            arbiter.set_rules(card.index, rules);
        }
    }

    pub fn set_default_rules(&mut self, rules: Rules, arbiter: &ArbiterThread) {
        let has_changed = self.policies.set_default(rules);
        if has_changed {
            self.announce_policies(arbiter);
        }
    }

    /// Why the slice's card is out of service, if it is.
    pub fn fault_of(&self, slice: &SliceRecord) -> Option<String> {
        let fault = match self.cards.with_uuid(&slice.card_uuid) {
            Some(card) => self.health.fault(card)?,
            None => "the driver does not show it",
        };
        Some(format!("card {} is out of service: {fault}", slice.card))
    }

    /// Names the first drained card among those that are meant, with the reason.
    pub fn drain_among(&self, is_meant: impl Fn(&cards::DriverCard) -> bool) -> Option<String> {
        let mut cards = self.cards.list().iter().filter(|card| is_meant(card));
        cards.find_map(|card| Some(format!("card {} is drained: {}", card.index, self.drains.reason(card)?)))
    }

    /// The folder that programs must be given to find the driver, where it is not the machine's.
    pub fn drivers_folder(&self) -> Option<String> {
        self.driver.own_folder.as_ref().map(|folder| folder.display().to_string())
    }
}
