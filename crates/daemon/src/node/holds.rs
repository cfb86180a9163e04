//! Keeps two daemons off one card: by leases while both run, and by notes while one is stopped.

use crate::error::Error;
use crate::gpu::leases::CardLeases;
use crate::gpu::notes::{CardNotes, CardUse};
use crate::tenants::registry::Tenants;
use gpuslice_allocation::{Allocation, AllocationTable, Card, Occupancy};
use std::collections::BTreeMap;

pub struct Holds {
    pub leases: CardLeases,
    /// None where no other daemon could see the notes, or could have the same cards.
    pub notes: Option<CardNotes>,
}

impl Holds {
    /// Marks the cards that are another daemon's.
    pub fn mark_others(&self, cards: &mut [Card]) {
        let noted =
            std::cell::LazyCell::new(|| self.notes.as_ref().map(CardNotes::of_others).unwrap_or_default());
        for card in cards.iter_mut().filter(|card| !self.leases.holds(&card.uuid)) {
            let holder = self.leases.other_holder(&card.uuid).or_else(|| noted.get(&card.uuid).copied());
            if let Some(uid) = holder {
                card.load.occupancy = Occupancy::OtherDaemon { uid };
            }
        }
    }

    pub fn take(&mut self, allocation: &Allocation) -> Result<(), Error> {
        for uuid in allocation.uuids() {
            let has_lease = self.leases.take(uuid);
            if !has_lease {
                return Err(Error::CardTaken);
            }
        }
        Ok(())
    }

    pub fn follow(&mut self, table: &AllocationTable, tenants: &Tenants) {
        self.leases.follow(table.cards_in_use());
        let Some(notes) = &mut self.notes else { return };
        let mut cards = BTreeMap::<String, CardUse>::new();
        for tenant in tenants.iter() {
            for slice in &tenant.record().slices {
                let used = cards.entry(slice.card_uuid.clone()).or_default();
                if tenant.is_kept() {
                    used.lasts = true;
                } else {
                    used.processes.extend(tenant.members.all());
                }
            }
        }
        notes.set(cards);
    }
}
