//! The calls that Kubernetes makes of the node: allocations for pods, and tenants for containers and claims.
//!
//! Each call may be repeated.

use super::{card_changes, coordinator::Node, hardware::Hardware, resizing};
use crate::containers::cdi::qualified;
use crate::error::Error;
use crate::gpu::topology::Topology;
use crate::state::{clock, shim::install_shim};
use crate::tenants::record::{Kind, Record};
use crate::tenants::tenant::Tenant;
use gpuslice_admin::api::Container;
use gpuslice_allocation::{
    Allocation, AllocationTable, Arrival, Bytes, Change, Factor, Memory, Owner, Placed, Priority, Slices,
    TenantName,
};
use gpuslice_timeshare::Rules;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct CardInfo {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    /// The number in its device node's name.
    pub minor: u32,
    /// The files in `/dev` that a container needs for this card alone.
    pub device_nodes: Vec<String>,
    pub total: Bytes,
}

/// The node at one moment.
#[derive(Debug, Clone, Default)]
pub struct Inventory {
    pub driver_version: String,
    pub simulator: Option<PathBuf>,
    pub cards: Vec<CardInfo>,
    pub topology: Arc<Topology>,
    pub table: AllocationTable,
    /// Why each card that is to be overbooked is not.
    pub not_overbooked: Vec<String>,
    /// The devices of claims that run without the shim, each with the pod that it was made for.
    pub claims_without_shim: Vec<(String, Container)>,
}

#[derive(Debug, Default)]
pub struct PodUpdate {
    pub rules: Rules,
    pub overbook: Factor,
    /// The pods that have not ended, by UID.
    pub pods: BTreeMap<String, super::pods::PodName>,
    /// False where the list is from the node's own record. Nothing is then released for being absent from it.
    pub is_current: bool,
    /// The keys of the containers that have ended for good.
    pub finished: BTreeSet<String>,
    /// NVIDIA's MIG manager is at work, so the cards that it may divide are to be let go.
    pub is_being_divided: bool,
}

pub struct ContainerRequest {
    pub container: Container,
    pub name: TenantName,
    pub priority: Priority,
    pub memory_limit: Option<Memory>,
    pub without_shim: bool,
}

pub struct ClaimRequest {
    /// The device's name in CDI.
    pub device: String,
    pub container: Container,
    pub name: TenantName,
    pub slices: Slices,
    pub memory_limit: Option<Memory>,
    pub without_shim: bool,
}

/// The files that a container mounts.
pub struct TenantFiles {
    pub folder: PathBuf,
    /// None for a tenant that runs without the shim.
    pub shim: Option<PathBuf>,
}

fn slices_of(placed: &Placed) -> Slices {
    let memory = placed.cards.iter().map(|grant| (grant.uuid.clone(), Bytes::mib(grant.mib.into())));
    Slices { memory: memory.collect(), core: placed.core, suspendable: placed.suspendable }
}

/// The tenants of containers that will not run again end with their processes.
pub fn update_pods(
    node: &mut Node,
    PodUpdate { rules, overbook, pods, is_current, finished, is_being_divided }: PodUpdate,
) {
    node.hardware.set_default_rules(rules, node.tenants.arbiter());
    node.set_overbooking(overbook);
    let is_gone = |uid: &String| is_current && !pods.contains_key(uid);
    let owners = node.books.table().iter().map(|(owner, _)| owner);
    let gone =
        Vec::from_iter(owners.filter(|owner| matches!(owner, Owner::Pod(uid) if is_gone(uid))).cloned());
    for owner in &gone {
        node.books.release(owner);
    }
    for tenant in node.tenants.iter_mut() {
        if let Kind::Container { container } = &tenant.record().kind {
            let has_finished = is_current && finished.contains(&container.key());
            tenant.set_released(is_gone(&container.pod_uid) || has_finished);
        }
    }
    node.pods.names = pods;
    if node.tenants.iter().any(Tenant::is_released) {
        node.reap();
    }
    node.hardware.is_being_divided = is_being_divided;
    card_changes::follow_releases(node);
    node.follow_books();
}

pub fn inventory(node: &mut Node) -> Inventory {
    node.refresh_cards();
    let Hardware { cards, proofs, .. } = &node.hardware;
    let infos = cards.list().iter().map(|card| CardInfo {
        index: card.index,
        uuid: card.uuid.clone(),
        name: card.name.clone(),
        minor: card.minor,
        device_nodes: card.device_nodes.clone(),
        total: card.total,
    });
    let exempt = node.books.records().filter_map(|record| match record {
        Record { kind: Kind::Claim { device, container }, without_shim: true, .. } => {
            Some((device.clone(), container.clone()))
        }
        _ => None,
    });
    let not_overbooked = cards.list().iter().filter(|_| proofs.wants_overbooking()).filter_map(|card| {
        Some(format!("card {} is not overbooked: {}", card.index, proofs.failure(&card.uuid)?))
    });
    Inventory {
        driver_version: cards.driver_version().into(),
        simulator: node.hardware.driver.own_folder.clone(),
        cards: infos.collect(),
        topology: cards.topology.latest(),
        table: node.books.table().clone(),
        not_overbooked: not_overbooked.collect(),
        claims_without_shim: exempt.collect(),
    }
}

fn admit(node: &mut Node, owner: Owner, allocation: Allocation, arrival: Arrival) -> Result<(), Error> {
    if node.books.table().get(&owner).is_none() && arrival == Arrival::New {
        node.holds.take(&allocation)?;
    }
    Ok(node.books.admit(owner, allocation, arrival)?)
}

/// Returns the reason for each pod that is refused, by UID.
pub fn admit_pods(node: &mut Node, pods: Vec<(String, Allocation, Arrival)>) -> BTreeMap<String, String> {
    node.refresh_cards();
    let mut refusals = BTreeMap::new();
    for (uid, allocation, arrival) in pods {
        if let Err(cause) = admit(node, Owner::Pod(uid.clone()), allocation, arrival) {
            refusals.insert(uid, format!("waiting for room: {cause}"));
        }
    }
    node.follow_books();
    refusals
}

/// Makes a tenant whose room the books have admitted. Returns its folder.
fn open(node: &mut Node, record: Record) -> Result<PathBuf, Error> {
    let workload = record.kind.container().and_then(|container| node.pods.workload_of(container));
    let record =
        Record { started_at: Some(clock::steady()), command: workload.unwrap_or_default(), ..record };
    let path = node.tenants.register(record, &node.hardware.cards)?.path().to_owned();
    node.note_change(&path);
    Ok(path)
}

/// Sets whether an existing tenant runs without the shim, and keeps it from ending. Returns its folder, or None if
/// there is no such tenant.
fn set_without_shim(
    node: &mut Node,
    is_meant: impl Fn(&Record) -> bool,
    without_shim: bool,
) -> Result<Option<PathBuf>, Error> {
    let Some(tenant) = node.tenants.find_mut(is_meant) else { return Ok(None) };
    let path = tenant.path().to_owned();
    tenant.set_released(false);
    if tenant.record().without_shim != without_shim {
        tenant.rewrite(Record { without_shim, ..tenant.record().clone() })?;
        node.note_change(&path);
    }
    Ok(Some(path))
}

/// Fails while others still move out to make room for the tenant. The kubelet then asks again.
fn check_room(node: &Node, is_meant: impl Fn(&Record) -> bool) -> Result<(), Error> {
    if node.tenants.find(is_meant).is_some_and(Tenant::must_not_start) {
        Err(Error::MakingRoom)
    } else {
        Ok(())
    }
}

/// Makes a container's tenant, with the slices that its pod's allocation gives it. A container that restarts gets its
/// old tenant again.
pub fn open_container(
    node: &mut Node,
    ContainerRequest { container, name, priority, memory_limit, without_shim }: ContainerRequest,
) -> Result<TenantFiles, Error> {
    let placed =
        node.books.table().placement(&container.pod_uid).and_then(|pod| pod.of_container(&container.name));
    let slices = slices_of(placed.ok_or_else(|| Error::NotBooked(container.name.clone()))?);
    let kind = Kind::Container { container };
    let folder = match set_without_shim(node, |record| record.kind == kind, without_shim)? {
        Some(folder) => folder,
        None => {
            let blank = Record::new(node.books.free_name(name)?, kind.clone());
            open(node, Record { priority, memory_limit, without_shim, ..blank }.with(slices))?
        }
    };
    check_room(node, |record| record.kind == kind)?;
    let shim = if without_shim { None } else { Some(install_shim(&node.tenants.storage().state)?) };
    Ok(TenantFiles { folder, shim })
}

/// Returns false where the container has not started yet.
pub fn resize_container(node: &mut Node, container: Container, new: &Placed) -> Result<bool, Error> {
    let uid = container.pod_uid.clone();
    let placement =
        node.books.table().placement(&uid).ok_or_else(|| Error::NotBooked(container.name.clone()))?;
    let placement = placement.replacing(new);
    let kind = Kind::Container { container };
    let Some(tenant) = node.tenants.find(|record| record.kind == kind) else { return Ok(false) };
    let path = tenant.path().to_owned();
    let slices = slices_of(new);
    let change_on = |card: &str| Change {
        memory: slices.memory.iter().find(|(uuid, _)| uuid == card).map(|(_, bytes)| Memory::Amount(*bytes)),
        core: Some(slices.core),
    };
    node.refresh_cards();
    resizing::carry_out(node, &path, change_on, |_| (Owner::Pod(uid), Allocation::Pod(placement)))?;
    Ok(true)
}

/// Returns the device's full name.
pub fn prepare_claim(
    node: &mut Node,
    ClaimRequest { device, container, name, slices, memory_limit, without_shim }: ClaimRequest,
) -> Result<String, Error> {
    let exists = set_claims_shim(node, &device, without_shim)?;
    if !exists {
        let blank =
            Record::new(node.books.free_name(name)?, Kind::Claim { device: device.clone(), container });
        let record = Record { memory_limit, without_shim, ..blank }.with(slices);
        let owner = record.owner();
        node.refresh_cards();
        admit(node, owner.clone(), record.allocation(), Arrival::New)?;
        if let Err(cause) = open(node, record) {
            node.books.release(&owner);
            return Err(cause);
        }
    }
    check_room(node, |record| record.kind.device() == Some(&device))?;
    Ok(qualified(&device))
}

/// Sets whether a claim's containers run without the shim, from their next start on. Returns whether the device exists.
pub fn set_claims_shim(node: &mut Node, device: &str, without_shim: bool) -> Result<bool, Error> {
    let is_meant = |record: &Record| record.kind.device() == Some(device);
    set_without_shim(node, is_meant, without_shim)?;
    let Some(tenant) = node.tenants.find(is_meant) else { return Ok(false) };
    node.tenants.write_spec(tenant, &node.hardware.cards)?;
    Ok(true)
}
