//! The cards, with all that decides what they offer.

use super::{drains::Drains, policies::Policies};
use crate::audit::outsiders::Foreign;
use crate::gpu::{cards, cards::Cards, driver::DriverSite, monitor::HealthMonitor};
use crate::suspension::{mover::Mover, proofs::Proofs};
use crate::tenants::{arbiter::Arbiter, record::SliceRecord};
use gpuslice_allocation::{Card, CardLoad};
use gpuslice_timeshare::Rules;

pub struct Hardware {
    pub driver: DriverSite,
    pub cards: Cards,
    pub health: HealthMonitor,
    pub policies: Policies,
    pub drains: Drains,
    pub proofs: Proofs,
}

impl Hardware {
    /// With nothing booked. `foreign` has an entry for each card.
    pub fn offers(&self, foreign: &[Foreign], mover: &Mover) -> Vec<Card> {
        let links = self.cards.topology.latest().links_for_placement(&self.cards.names());
        let offers = self.cards.list().iter().zip(foreign).zip(links).map(|((card, foreign), links)| {
            let load = CardLoad {
                max_slices: self.policies.most_slices(),
                faulty: self.health.fault(card).is_some(),
                is_drained: self.drains.reason(&card.uuid).is_some(),
                foreign: foreign.memory,
                overbook: self.proofs.overbook(card),
                immovable: mover.immovable(card.index),
                links,
                ..CardLoad::empty(card.index, card.bookable)
            };
            Card { uuid: card.uuid.clone(), model: card.name.clone(), load }
        });
        offers.collect()
    }

    pub fn announce_policies(&self, arbiter: &Arbiter) {
        self.policies.announce(self.cards.list(), arbiter);
    }

    pub fn set_default_rules(&mut self, rules: Rules, arbiter: &Arbiter) {
        if self.policies.set_default(rules) {
            self.announce_policies(arbiter);
        }
    }

    /// Why the slice's card is out of service, if it is.
    pub fn fault_of(&self, slice: &SliceRecord) -> Option<String> {
        let card = self.cards.with_uuid(&slice.card_uuid);
        let fault = card.map_or(Some("the driver does not show it"), |card| self.health.fault(card))?;
        Some(format!("card {} is out of service: {fault}", slice.card))
    }

    /// The first of these cards that is drained, with the reason.
    pub fn drain_among(&self, is_meant: impl Fn(&cards::Card) -> bool) -> Option<String> {
        let mut cards = self.cards.list().iter().filter(|card| is_meant(card));
        cards.find_map(|card| {
            Some(format!("card {} is drained: {}", card.index, self.drains.reason(&card.uuid)?))
        })
    }

    /// The folder that programs must be given to find the driver, where it is not the machine's.
    pub fn drivers_folder(&self) -> Option<String> {
        self.driver.own_folder.as_ref().map(|folder| folder.display().to_string())
    }
}
