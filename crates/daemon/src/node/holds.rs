//! Keeps two daemons off one card: by leases while both run, and by claims while one is stopped.

use crate::error::Error;
use crate::gpu::claims::{Claim, Claims};
use crate::gpu::leases::CardLeases;
use crate::tenants::registry::Tenants;
use gpuslice_allocation::{Allocation, AllocationTable, Card, Occupancy};
use std::collections::BTreeMap;

pub struct Holds {
    pub leases: CardLeases,
    /// None where no other daemon could see them, or has the same cards.
    pub claims: Option<Claims>,
}

impl Holds {
    /// Marks the cards that are another daemon's.
    pub fn mark_others(&self, cards: &mut [Card]) {
        let claimed =
            std::cell::LazyCell::new(|| self.claims.as_ref().map(Claims::of_others).unwrap_or_default());
        for card in cards.iter_mut().filter(|card| !self.leases.holds(&card.uuid)) {
            let holder = self.leases.other_holder(&card.uuid).or_else(|| claimed.get(&card.uuid).copied());
            if let Some(uid) = holder {
                card.load.occupancy = Occupancy::OtherDaemon { uid };
            }
        }
    }

    pub fn take(&mut self, allocation: &Allocation) -> Result<(), Error> {
        let has_all = allocation.uuids().into_iter().all(|uuid| self.leases.take(uuid));
        if has_all { Ok(()) } else { Err(Error::CardTaken) }
    }

    pub fn follow(&mut self, table: &AllocationTable, tenants: &Tenants) {
        self.leases.follow(table.cards_in_use());
        let Some(claims) = &mut self.claims else { return };
        let mut cards = BTreeMap::<String, Claim>::new();
        for tenant in tenants.iter() {
            for slice in &tenant.record().slices {
                let claim = cards.entry(slice.card_uuid.clone()).or_default();
                if tenant.is_kept() {
                    claim.lasts = true;
                } else {
                    claim.processes.extend(tenant.members.all());
                }
            }
        }
        claims.set(cards);
    }
}
