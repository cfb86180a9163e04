//! Lets slices grow when their processes ask, and takes back what they have freed.

use super::coordinator::Node;
use crate::books::growth::{entry_of, plan};
use crate::state::clock;
use crate::tenants::{record::Record, resize, tenant::Tenant};
use gpuslice_admin::api::Container;
use gpuslice_allocation::{Arrival, Bytes};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// In milliseconds. A program that frees a block and takes it again keeps its room meanwhile.
const HOLD: u64 = 2000;

/// A pod's tenant that may grow, if its namespace's quota allows.
#[derive(Debug, Clone)]
pub struct Wish {
    pub(crate) tenant: PathBuf,
    pub container: Container,
    /// The blocks that all of the pod's tenants would then have grown by.
    pub blocks_of_pod: u64,
    /// The same for this tenant.
    blocks: u64,
}

/// What each slice needs, where one needs more than it has.
fn needs_of(tenant: &Tenant) -> Option<Vec<Bytes>> {
    let slices = &tenant.record().slices;
    let needs = Vec::from_iter((0..slices.len()).map(|slice| resize::in_use(tenant, slice)));
    slices.iter().zip(&needs).any(|(slice, need)| *need > slice.memory).then_some(needs)
}

/// None where the tenant needs no more than it has.
fn planned(node: &mut Node, path: &Path) -> Option<Result<Record, String>> {
    let tenant = node.tenants.at(path)?;
    let (needs, old) = (needs_of(tenant)?, tenant.record().clone());
    node.refresh_users(None);
    node.refresh_cards();
    Some(plan(&node.books, &old, &needs, clock::steady()))
}

fn carry_out(node: &mut Node, path: &Path, new: Record) -> Result<(), String> {
    let (owner, allocation) = entry_of(&new);
    let Some(tenant) = node.tenants.at(path) else { return Ok(()) };
    node.books.admit(owner, allocation, Arrival::New).map_err(|conflict| conflict.to_string())?;
    let stored = tenant.rewrite(new).map_err(|cause| format!("the daemon {cause}"));
    if stored.is_ok() {
        tenant.grew_at = clock::steady();
        tenant.folder().signal();
    }
    node.note_change(path);
    stored
}

pub fn refuse(node: &mut Node, path: &Path, cause: &str) {
    let Some(tenant) = node.tenants.at(path) else { return };
    let needs = needs_of(tenant).unwrap_or_default();
    let slices = tenant.record().slices.iter().zip(needs).enumerate();
    let short = slices.filter(|(_, (slice, need))| *need > slice.memory);
    tenant.refuse_growth(short.map(|(position, _)| position), cause);
}

pub fn is_a_pods(node: &mut Node, path: &Path) -> bool {
    node.tenants.at(path).is_some_and(|tenant| tenant.record().kind.container().is_some())
}

/// For a tenant that is not a pod's. It goes by the latest survey, and answers only if it succeeds.
pub fn try_to_grow(node: &mut Node, path: &Path) -> Result<(), String> {
    planned(node, path).map_or(Ok(()), |new| carry_out(node, path, new?))
}

/// The blocks that each pod's tenants have grown by, by its UID.
pub fn of_pods(node: &Node) -> BTreeMap<String, u64> {
    let mut growth = BTreeMap::new();
    for record in node.books.records() {
        if let Some(container) = record.kind.container() {
            *growth.entry(container.pod_uid.clone()).or_default() += record.blocks_grown();
        }
    }
    growth
}

/// For a pod's tenant. One that the card has no room for is refused here.
pub fn wish_of(node: &mut Node, path: &Path) -> Option<Wish> {
    let new = planned(node, path)?.inspect_err(|cause| refuse(node, path, cause)).ok()?;
    let container = new.kind.container()?.clone();
    let blocks = new.blocks_grown();
    let more = blocks.saturating_sub(node.tenants.at(path)?.record().blocks_grown());
    let blocks_of_pod = of_pods(node).get(&container.pod_uid).unwrap_or(&0) + more;
    Some(Wish { tenant: path.into(), container, blocks_of_pod, blocks })
}

/// A tenant that needs more by now asks again.
pub fn grant(node: &mut Node, wish: &Wish) -> Result<(), String> {
    match planned(node, &wish.tenant).transpose()? {
        Some(new) if new.blocks_grown() <= wish.blocks => carry_out(node, &wish.tenant, new),
        _ => Ok(()),
    }
}

pub fn take_back(node: &mut Node) {
    let may_shrink = |tenant: &&Tenant| {
        tenant.record().has_grown()
            && clock::steady() >= tenant.grew_at + HOLD
            && resize::shrunk(tenant).amount().memory < tenant.record().amount().memory
    };
    let paths = Vec::from_iter(node.tenants.iter().filter(may_shrink).map(|tenant| tenant.path().to_owned()));
    for path in &paths {
        if let Some(tenant) = node.tenants.at(path) {
            // It is tried again in the next round.
            let _ = resize::apply(tenant, |tenant| Ok(resize::shrunk(tenant)));
            tenant.folder().signal();
        }
        node.note_change(path);
    }
}
