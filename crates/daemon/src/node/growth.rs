//! Lets slices grow when their processes ask, and takes back what they have freed.

use super::coordinator::Node;
use crate::books::growth::{entry_of, plan};
use crate::gpu::probe::Pending;
use crate::state::clock;
use crate::tenants::{record::Record, resize, tenant::Tenant};
use gpuslice_abi::Usage;
use gpuslice_admin::api::Container;
use gpuslice_allocation::{Arrival, Bytes};
use std::path::{Path, PathBuf};

/// How long unused growth is kept, in milliseconds. A program that frees a block and takes it again keeps its room.
const KEEP_UNUSED: u64 = 2000;

/// A tenant's wish for a larger quota on one slice.
#[derive(Debug, Clone)]
pub struct Wish {
    tenant: PathBuf,
    slice: usize,
    quota: Bytes,
}

/// A pod's wish that the card has room for. The quota of the pod's namespace must still allow it.
#[derive(Debug, Clone)]
pub struct PodsWish {
    pub(crate) wish: Wish,
    pub container: Container,
    pub more_blocks: u64,
}

impl Wish {
    /// Reads the wish of the tenant at `path`. None where the slice has that much already. The tenant's processes are
    /// then woken, since this wish may have hidden another.
    pub fn of(node: &mut Node, path: &Path) -> Option<Self> {
        let tenant = node.tenants.at(path)?;
        let (slice, quota) = tenant.folder().usage(Usage::wish);
        if tenant.record().slices.get(slice).is_some_and(|booked| booked.memory.0 < quota) {
            return Some(Self { tenant: path.into(), slice, quota: Bytes(quota) });
        }
        tenant.folder().signal();
        None
    }

    /// Asks the driver to raise its limit. The caller must await the returned calls before `grant`.
    pub fn raise_driver_limit(&self, node: &mut Node) -> Vec<Pending<()>> {
        node.tenants.driver_limits_mut().expect_growth(&self.tenant, self.slice, self.quota);
        node.limit_in_driver(&self.tenant)
    }

    /// Returns the grown record, if it fits by the latest survey. The error is a clause that can follow "as".
    fn plan(&self, node: &mut Node) -> Result<Record, String> {
        let old = node.tenants.at(&self.tenant).ok_or("it has ended")?.record().clone();
        node.refresh_users(None);
        node.refresh_cards();
        let need = self.quota.max(old.slices[self.slice].memory);
        plan(&node.books, &old, self.slice, need, clock::steady())
    }

    pub fn grant(&self, node: &mut Node) -> Result<(), String> {
        let new = self.plan(node)?;
        let (owner, allocation) = entry_of(&new);
        let tenant = node.tenants.at(&self.tenant).ok_or("it has ended")?;
        node.books.admit(owner, allocation, Arrival::New).map_err(|conflict| conflict.to_string())?;
        let stored = tenant.rewrite(new).map_err(|cause| format!("the daemon {cause}"));
        if stored.is_ok() {
            tenant.needed_growth_at = clock::steady();
            tenant.folder().signal();
        }
        node.note_change(&self.tenant);
        stored
    }

    pub fn refuse(&self, node: &mut Node, cause: &str) {
        if let Some(tenant) = node.tenants.at(&self.tenant) {
            tenant.refuse_growth(self.slice, self.quota, cause);
        }
    }

    /// Prepares the wish for the agent, which checks the namespace's quota. A wish that does not fit is refused here.
    pub fn for_agent(self, node: &mut Node) -> Option<PodsWish> {
        let new = match self.plan(node) {
            Ok(new) => new,
            Err(cause) => {
                self.refuse(node, &cause);
                return None;
            }
        };
        let old_blocks = node.tenants.at(&self.tenant)?.record().blocks_grown();
        let more_blocks = new.blocks_grown().saturating_sub(old_blocks);
        Some(PodsWish { container: new.kind.container()?.clone(), more_blocks, wish: self })
    }
}

pub fn is_a_pods(node: &mut Node, path: &Path) -> bool {
    node.tenants.at(path).is_some_and(|tenant| tenant.record().kind.container().is_some())
}

/// Each container and claim that has grown, with its blocks.
pub fn of_pods(node: &Node) -> Vec<(Container, u64)> {
    let grown = node.books.records().filter(|record| record.has_grown());
    grown.filter_map(|record| Some((record.kind.container()?.clone(), record.blocks_grown()))).collect()
}

/// Takes back growth that the tenant has not needed for a while. Returns true if its record may have changed.
fn shrink_if_due(tenant: &mut Tenant, now: u64) -> bool {
    if resize::shrunk(tenant).amount() == tenant.record().amount() {
        tenant.needed_growth_at = now;
    }
    if now < tenant.needed_growth_at + KEEP_UNUSED {
        return false;
    }
    // A shrink that fails is tried again in the next round.
    let _ = resize::apply(tenant, |tenant| Ok(resize::shrunk(tenant)));
    tenant.folder().signal();
    true
}

pub fn take_back(node: &mut Node) {
    let mut shrunk = Vec::new();
    for tenant in node.tenants.iter_mut().filter(|tenant| tenant.record().has_grown()) {
        if shrink_if_due(tenant, clock::steady()) {
            shrunk.push(tenant.path().to_owned());
        }
    }
    for path in shrunk {
        node.note_change(&path);
    }
}
