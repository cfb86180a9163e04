//! Changes a tenant's quotas while it runs.

use super::record::{Record, SliceRecord};
use super::tenant::Tenant;
use crate::error::Error;
use gpuslice_abi::tenant_total;
use gpuslice_allocation::{Bytes, Card, Change, Held, growth::Range, resize};
use std::sync::atomic::{Ordering::SeqCst, fence};

/// With what is claimed, since that may be granted at any moment.
fn in_use(tenant: &Tenant, slice: usize) -> Bytes {
    tenant.folder().live_usage(|usage| {
        let unseen = tenant.folder().limits.slices[slice].correction(usage.slices[slice].found.load(SeqCst));
        Bytes(tenant_total(usage.holdings(slice), true).saturating_add(unseen))
    })
}

/// The record as it would be, or why it cannot. `change_on` is given a card's UUID. The share is the same on all.
pub fn plan(tenant: &Tenant, cards: &[Card], change_on: impl Fn(&str) -> Change) -> Result<Record, Error> {
    let mut record = tenant.record().clone();
    for (slice, SliceRecord { card_uuid, memory, grown, .. }) in record.slices.iter_mut().enumerate() {
        let card = cards
            .iter()
            .find(|card| card.uuid == *card_uuid)
            .ok_or_else(|| Error::NoSuchCard(card_uuid.clone()))?;
        let (held, change) = (
            Held {
                memory: *memory,
                core: tenant.record().core,
                used: in_use(tenant, slice),
                suspendable: tenant.record().suspendable,
            },
            change_on(card_uuid),
        );
        let asked = change.memory.map(|asked| asked.on_card(card.load.bookable));
        // A slice whose request stays keeps what it has grown by.
        let is_same = asked.is_none_or(|asked| asked == memory.saturating_sub(*grown));
        *memory = resize(&card.load, held, Change { memory: change.memory.filter(|_| !is_same), ..change })?;
        if !is_same {
            *grown = Bytes(0);
        }
        record.core = change.core.unwrap_or(held.core);
    }
    Ok(record)
}

/// Changes all of the tenant's slices as the `plan` says, or none.
pub fn apply(tenant: &mut Tenant, plan: impl Fn(&Tenant) -> Result<Record, Error>) -> Result<(), Error> {
    let planned = plan(tenant)?;
    // The shim publishes a claim and then reads the quota, so one of the two sides sees the other.
    // Growth comes last: it cannot be taken back.
    for ((limits, old), new) in
        tenant.folder().limits.slices.iter().zip(&tenant.record().slices).zip(&planned.slices)
    {
        limits.quota.store(old.memory.min(new.memory).0, SeqCst);
    }
    fence(SeqCst);
    let outcome = plan(tenant).and_then(|record| tenant.rewrite(record));
    outcome.and(tenant.folder().publish(tenant.record()))
}

/// The record without the growth that it no longer uses.
pub fn shrunk(tenant: &Tenant) -> Record {
    let mut record = tenant.record().clone();
    for (position, slice) in record.slices.iter_mut().enumerate() {
        let range = Range { request: slice.request(), limit: slice.memory };
        *slice = slice.sized(range.roomy(in_use(tenant, position)));
    }
    record
}
