//! Gives a tenant another size, once the books have admitted it.

use super::coordinator::Node;
use super::jobs::starvation;
use crate::books::requests::{Caller, check_owners_resize};
use crate::error::Error;
use crate::tenants::{record::Record, resize};
use gpuslice_allocation::{Allocation, Arrival, Change, Owner};
use std::path::Path;

/// Plans a resize, has the books admit it, and applies it to the tenant at `path`.
///
/// `change_on` is given a card's UUID. `wanted` gives the allocation that must be admitted for the planned record.
pub fn carry_out(
    node: &mut Node,
    path: &Path,
    change_on: impl Fn(&str) -> Change,
    wanted: impl FnOnce(&Record) -> (Owner, Allocation),
) -> Result<(), Error> {
    let cards = node.books.table().cards();
    let tenant = node.tenants.at(path).ok_or(Error::Closing)?;
    let planned = resize::plan(tenant, &cards, &change_on)?;
    let (owner, allocation) = wanted(&planned);
    // A new request takes the place of a pod's growth. If it is refused, the record brings that back below.
    if !planned.has_grown() {
        node.books.release(&Owner::Growth(planned.name));
    }
    let outcome = match node.books.admit(owner, allocation, Arrival::New) {
        Ok(()) => resize::apply(tenant, |tenant| resize::plan(tenant, &cards, &change_on)),
        Err(conflict) => Err(conflict.into()),
    };
    let folder = tenant.folder().clone();
    let terms = tenant.record().terms();
    node.tenants.arbiter().set_terms(folder, terms);
    node.note_change(path);
    node.follow_books();
    outcome
}

/// Changes all of the tenant's slices, or none. Returns what the user should know.
pub fn resize(node: &mut Node, name: &str, change: Change, caller: Caller) -> Result<Option<String>, Error> {
    node.reap();
    node.refresh_users(None);
    node.refresh_cards();
    let tenant = node.authorize(name, caller)?;
    let path = tenant.path().to_owned();
    if tenant.record().is_isolated && change.memory.is_some() {
        return Err(Error::NeverFits(format!(
            "{name} is isolated, so it has all of its MIG instance's memory"
        )));
    }
    if !caller.is_operator {
        let new = resize::plan(tenant, &node.books.table().cards(), |_| change)?;
        check_owners_resize(&node.books, tenant.record(), &new)?;
    }
    carry_out(node, &path, |_| change, |planned| (planned.owner(), planned.allocation()))?;
    let tenant = node.tenants.at(&path).ok_or(Error::Closing)?;
    let record = tenant.record().clone();
    if caller.uid != record.uid {
        let mut fixed = Record { is_size_fixed: true, ..record.clone() };
        if change.memory.is_some() {
            for slice in &mut fixed.slices {
                slice.limit = None;
            }
        }
        tenant.rewrite(fixed)?;
        tenant.advise();
        node.note_change(&path);
    }
    tracing::info!(tenant = name, uid = caller.uid, "resized");
    Ok(if change.core.is_some() { remark_on_share(node, &record) } else { None })
}

/// Tells why a new share may not have the effect that the user expects.
fn remark_on_share(node: &Node, record: &Record) -> Option<String> {
    let mut cards = record.slices.iter().filter_map(|slice| node.hardware.cards.with_uuid(&slice.card_uuid));
    if let Some(card) = cards.find(|card| node.hardware.sharing_of(card).mps_runs_all.is_some()) {
        return Some(format!(
            "card {} runs MPS, so the new share holds only for processes that start from now on",
            card.index
        ));
    }
    for slice in &record.slices {
        let policy = node.hardware.policies.of(&slice.card_uuid);
        if !policy.heeds_shares() {
            return Some(format!("card {} has the {policy} policy, which ignores shares", slice.card));
        }
    }
    starvation(node, record)
}
