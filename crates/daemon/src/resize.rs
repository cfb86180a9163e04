//! Changes a tenant's quotas while it runs.

use crate::admission::starvation_notice;
use crate::error::Error;
use crate::folder::UsageCopy;
use crate::node::{Caller, Node};
use crate::tenant::Tenant;
use gpuslice_abi::tenant_total;
use gpuslice_allocation::{Bytes, Change, Held, resize};
use std::sync::atomic::{Ordering::SeqCst, fence};

/// With what is claimed, since that may be granted at any moment.
fn in_use(tenant: &Tenant, snapshot: &mut UsageCopy) -> Vec<Bytes> {
    let usage = tenant.folder.live_usage(snapshot);
    let of_slice = |slice: usize| {
        let unseen = tenant.folder.limits.slices[slice].correction(usage.slices[slice].found.load(SeqCst));
        Bytes(tenant_total(usage.holdings(slice), true).saturating_add(unseen))
    };
    (0..tenant.record.slices.len()).map(of_slice).collect()
}

impl Node {
    /// Changes all of the tenant's slices, or none. Returns what the user should know.
    pub fn resize(&mut self, name: &str, change: Change, caller: Caller) -> Result<Option<String>, Error> {
        let position = self.authorize(name, caller)?;
        self.resize_at(position, |_| change)?;
        tracing::info!(tenant = name, uid = caller.uid, "resized");
        Ok(change.core.and_then(|_| self.notice_on_shares(position)))
    }

    /// `change_on` is given a card's UUID. The share is the same on all.
    pub(crate) fn resize_at(
        &mut self,
        position: usize,
        change_on: impl Fn(&str) -> Change,
    ) -> Result<(), Error> {
        let (books, _) = self.books();
        let (tenant, snapshot) = (&mut self.tenants[position], &mut self.snapshot);
        let before = tenant.record.clone();
        let mut quotas = |tenant: &Tenant| -> Result<Vec<Bytes>, Error> {
            let of_slice = |(booking, used): (&crate::tenant::Booking, Bytes)| {
                let book =
                    books.iter().zip(&self.cards.list).find(|(_, card)| card.uuid == booking.card_uuid);
                let (book, _) = book.ok_or_else(|| Error::NoSuchCard(booking.card_uuid.clone()))?;
                Ok(resize(
                    book,
                    Held { memory: booking.memory, core: before.core, used },
                    change_on(&booking.card_uuid),
                )?)
            };
            before.slices.iter().zip(in_use(tenant, snapshot)).map(of_slice).collect()
        };
        for (quota, booking) in quotas(tenant)?.into_iter().zip(&mut tenant.record.slices) {
            booking.memory = quota;
        }
        tenant.record.core = before
            .slices
            .first()
            .and_then(|booking| change_on(&booking.card_uuid).core)
            .unwrap_or(before.core);
        // The shim publishes a claim and then reads the quota, so one of the two sides sees the other.
        // Growth comes last: it cannot be taken back.
        for ((limits, old), new) in
            tenant.folder.limits.slices.iter().zip(&before.slices).zip(&tenant.record.slices)
        {
            limits.quota.store(old.memory.min(new.memory).0, SeqCst);
        }
        fence(SeqCst);
        let outcome = quotas(tenant).and_then(|_| tenant.save());
        if outcome.is_err() {
            tenant.record = before;
        }
        tenant.publish_quotas();
        outcome?;
        self.arbitration.set_terms(tenant.folder.clone(), tenant.record.terms());
        Ok(())
    }

    fn notice_on_shares(&mut self, position: usize) -> Option<String> {
        let (books, _) = self.books();
        let own = self
            .cards
            .list
            .iter()
            .zip(books)
            .filter(|(card, _)| self.tenants[position].slice_on(&card.uuid).is_some());
        own.into_iter().find_map(|(card, book)| {
            let lacks_share =
                |tenant: &Tenant| tenant.record.core.is_none() && tenant.slice_on(&card.uuid).is_some();
            match self.policies.of(&card.uuid) {
                policy if !policy.heeds_shares() => {
                    Some(format!("card {} has the {policy} policy, which ignores shares", card.index))
                }
                _ => (book.core_free() == 0 && self.tenants.iter().any(lacks_share))
                    .then(|| starvation_notice(card.index)),
            }
        })
    }
}
