//! Changes a tenant's quotas while it runs.

use super::record::{Record, SliceRecord};
use super::tenant::Tenant;
use crate::error::Error;
use gpuslice_abi::tenant_total;
use gpuslice_allocation::{Bytes, Card, Change, Held, growth::Range, resize};
use std::sync::atomic::{Ordering::SeqCst, fence};

/// The memory that a slice uses. Earmarks count, since the driver may grant them at any moment.
fn in_use(tenant: &Tenant, slice: usize) -> Bytes {
    tenant.folder().live_usage(|usage| {
        let unseen = tenant.folder().limits.slices[slice].correction(usage.slices[slice].found.load(SeqCst));
        Bytes(tenant_total(usage.holdings(slice), true).saturating_add(unseen))
    })
}

/// Returns the record as it would be after the change, or why that is refused. `change_on` is given a card's UUID,
/// and must give the same share for all cards.
pub fn plan(tenant: &Tenant, cards: &[Card], change_on: impl Fn(&str) -> Change) -> Result<Record, Error> {
    let mut record = tenant.record().clone();
    for (slice, SliceRecord { card_uuid, memory, grown, .. }) in record.slices.iter_mut().enumerate() {
        let card = cards
            .iter()
            .find(|card| card.uuid == *card_uuid)
            .ok_or_else(|| Error::NoSuchCard(card_uuid.clone()))?;
        let held = Held {
            memory: *memory,
            core: tenant.record().core,
            used: in_use(tenant, slice),
            suspendable: tenant.record().suspendable,
        };
        let change = change_on(card_uuid);
        let asked = change.memory.map(|asked| asked.on_card(card.load.bookable));
        // A slice whose request stays keeps what it has grown by.
        let is_same = asked.is_none_or(|asked| asked == memory.saturating_sub(*grown));
        let change = if is_same { Change { memory: None, ..change } } else { change };
        *memory = resize(&card.load, held, change)?;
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
    // Quotas are lowered first, and then the plan is checked again. The shim publishes an earmark and then reads the
    // quota, so one of the two sides sees the other. Quotas are raised last, since that cannot be taken back.
    let sizes = tenant.record().slices.iter().zip(&planned.slices);
    for (limits, (old, new)) in tenant.folder().limits.slices.iter().zip(sizes) {
        limits.quota.store(old.memory.min(new.memory).0, SeqCst);
    }
    fence(SeqCst);
    let outcome = plan(tenant).and_then(|record| tenant.rewrite(record));
    // After a failure, this puts the old quotas back.
    let published = tenant.folder().publish(tenant.record());
    outcome.and(published)
}

/// Returns the record without the growth that the tenant no longer uses.
pub fn shrunk(tenant: &Tenant) -> Record {
    let mut record = tenant.record().clone();
    for (position, slice) in record.slices.iter_mut().enumerate() {
        let range = Range { request: slice.request(), limit: slice.memory };
        *slice = slice.sized(range.roomy(in_use(tenant, position)));
    }
    record
}
