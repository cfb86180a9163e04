//! What Kubernetes asks of the node: allocations for pods, and tenants for containers and claims.

use super::admission::{resize, take_in};
use super::allocations::Allocations;
use crate::containers::cdi::qualified;
use crate::error::Error;
use crate::gpu::cards::Cards;
use crate::state::shim::install_shim;
use crate::tenants::record::{Kind, Record};
use crate::tenants::registry::Tenants;
use gpuslice_admin::Home;
use gpuslice_admin::api::Container;
use gpuslice_allocation::{
    Allocation, AllocationTable, Arrival, Bytes, Change, Factor, Memory, Owner, Placed, Priority, Slices,
    TenantName,
};
use gpuslice_timeshare::Rules;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(Debug, Clone)]
pub struct CardInfo {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    /// The number in its device node's name.
    pub minor: u32,
    pub total: Bytes,
}

/// The node at one moment.
#[derive(Debug, Clone, Default)]
pub struct Inventory {
    pub driver_version: String,
    pub simulator: Option<PathBuf>,
    pub cards: Vec<CardInfo>,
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
    /// The namespace and name of each pod that has not ended, by UID.
    pub pods: BTreeMap<String, (String, String)>,
    /// False where the list is from the node's own record. Nothing is then released for being absent from it.
    pub is_current: bool,
    /// The keys of the containers that have ended for good.
    pub finished: BTreeSet<String>,
}

pub struct ContainerRequest {
    pub container: Container,
    pub name: TenantName,
    pub priority: Priority,
    pub without_shim: bool,
}

pub struct ClaimRequest {
    /// Its name in CDI.
    pub device: String,
    pub container: Container,
    pub name: TenantName,
    pub slices: Slices,
    pub without_shim: bool,
}

/// What a container mounts.
pub struct TenantFiles {
    pub folder: PathBuf,
    /// None for a tenant that runs without it.
    pub shim: Option<PathBuf>,
}

fn slices_of(placed: &Placed) -> Slices {
    let memory = placed.cards.iter().map(|grant| (grant.uuid.clone(), Bytes::mib(grant.mib.into())));
    Slices { memory: memory.collect(), core: placed.core, suspendable: placed.suspendable }
}

/// The parts of the node that these calls change. Each call may be repeated.
pub struct Orchestration<'a> {
    pub home: &'a Home,
    pub cards: &'a Cards,
    pub allocations: &'a mut Allocations,
    pub tenants: &'a mut Tenants,
}

impl Orchestration<'_> {
    /// The tenants of containers that will not run again end with their processes.
    pub fn release_ended(&mut self, PodUpdate { pods, is_current, finished, .. }: &PodUpdate) {
        let is_gone = |uid: &String| *is_current && !pods.contains_key(uid);
        let owners = self.allocations.table().iter().map(|(owner, _)| owner);
        let gone: Vec<Owner> =
            owners.filter(|owner| matches!(owner, Owner::Pod(uid) if is_gone(uid))).cloned().collect();
        gone.iter().for_each(|owner| self.allocations.release(owner));
        for tenant in self.tenants.iter_mut() {
            if let Kind::Container { container } = &tenant.record().kind {
                tenant.set_released(
                    is_gone(&container.pod_uid) || (*is_current && finished.contains(&container.key())),
                );
            }
        }
    }

    /// Returns why each of those that are refused is, by UID.
    pub fn admit_pods(&mut self, pods: Vec<(String, Allocation, Arrival)>) -> BTreeMap<String, String> {
        let refusal = |(uid, allocation, arrival): (String, _, _)| {
            let cause = self.allocations.admit(Owner::Pod(uid.clone()), allocation, arrival).err()?;
            Some((uid, format!("waiting for room: {cause}")))
        };
        let refusals = pods.into_iter().filter_map(refusal).collect();
        self.allocations.keep_up();
        refusals
    }

    /// Returns whether the tenant exists.
    fn set_without_shim(
        &mut self,
        is_meant: impl Fn(&Record) -> bool,
        without_shim: bool,
    ) -> Result<bool, Error> {
        let Some(tenant) = self.tenants.find_mut(is_meant) else { return Ok(false) };
        tenant.set_released(false);
        if tenant.record().without_shim != without_shim {
            tenant.rewrite(Record { without_shim, ..tenant.record().clone() })?;
        }
        Ok(true)
    }

    /// With the slices that its pod's allocation gives it. One that restarts gets its tenant again.
    pub fn open_container(
        &mut self,
        ContainerRequest { container, name, priority, without_shim }: ContainerRequest,
    ) -> Result<TenantFiles, Error> {
        let placed = self
            .allocations
            .table()
            .placement(&container.pod_uid)
            .and_then(|pod| pod.of_container(&container.name));
        let slices = slices_of(placed.ok_or_else(|| Error::NotBooked(container.name.clone()))?);
        let kind = Kind::Container { container };
        self.set_without_shim(|record| record.kind == kind, without_shim)?;
        let folder = match self.tenants.find(|record| record.kind == kind) {
            Some(tenant) => tenant.path().into(),
            None => {
                let record =
                    Record { priority, without_shim, ..Record::new(self.tenants.free_name(name)?, kind) }
                        .with(slices);
                take_in(record, self.allocations, self.tenants, self.cards)?.path().into()
            }
        };
        self.check_room(|tenant| tenant.path() == folder)?;
        Ok(TenantFiles { folder, shim: (!without_shim).then(|| install_shim(self.home)).transpose()? })
    }

    /// False where the container has not started yet.
    pub fn resize_container(&mut self, container: Container, new: &Placed) -> Result<bool, Error> {
        let (uid, slices) = (container.pod_uid.clone(), slices_of(new));
        let placement = self
            .allocations
            .table()
            .placement(&uid)
            .ok_or_else(|| Error::NotBooked(container.name.clone()))?;
        let (placement, kind) = (placement.replacing(new), Kind::Container { container });
        let Some(path) =
            self.tenants.find(|record| record.kind == kind).map(|tenant| tenant.path().to_owned())
        else {
            return Ok(false);
        };
        let change_on = |card: &str| Change {
            memory: slices
                .memory
                .iter()
                .find(|(uuid, _)| uuid == card)
                .map(|(_, bytes)| Memory::Amount(*bytes)),
            core: Some(slices.core),
        };
        let outcome = resize(
            &path,
            change_on,
            |_| (Owner::Pod(uid), Allocation::Pod(placement)),
            self.allocations,
            self.tenants,
        );
        self.allocations.keep_up();
        outcome.map(|()| true)
    }

    /// Returns the device's full name.
    pub fn prepare_claim(
        &mut self,
        ClaimRequest { device, container, name, slices, without_shim }: ClaimRequest,
    ) -> Result<String, Error> {
        if !self.set_claims_shim(&device, without_shim)? {
            let record =
                Record::new(self.tenants.free_name(name)?, Kind::Claim { device: device.clone(), container });
            take_in(
                Record { without_shim, ..record }.with(slices),
                self.allocations,
                self.tenants,
                self.cards,
            )?;
        }
        self.check_room(|tenant| tenant.record().kind.device() == Some(&device))?;
        Ok(qualified(&device))
    }

    /// The kubelet asks again.
    fn check_room(&self, is_meant: impl Fn(&crate::tenants::tenant::Tenant) -> bool) -> Result<(), Error> {
        let waits = self.tenants.iter().any(|tenant| is_meant(tenant) && tenant.must_not_start());
        if waits { Err(Error::MakingRoom) } else { Ok(()) }
    }

    /// For the containers that start from now on. Returns whether the device exists.
    pub fn set_claims_shim(&mut self, device: &str, without_shim: bool) -> Result<bool, Error> {
        let is_meant = |record: &Record| record.kind.device() == Some(device);
        self.set_without_shim(is_meant, without_shim)?;
        self.tenants
            .find(is_meant)
            .map_or(Ok(false), |tenant| self.tenants.write_spec(tenant, self.cards).map(|()| true))
    }
}
