//! Counts what a `ResourceQuota` cannot see by itself: the part of a pod that its resources do not name.

use crate::amounts::{containers, count, peak_request, thousandths};
use crate::annotations::placement_of;
use crate::demand::{Demand, Need};
use crate::growth::blocks_grown;
use crate::names::{BLOCK_MIB, BLOCKS, CORES, DRA_DRIVER, RESIZE};
use crate::resizing::{Resize, resizes};
use gpuslice_allocation::{Bytes, Placed, Placement, Role};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceQuota, ScopedResourceSelectorRequirement};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use std::collections::BTreeMap;

const CHARGED: [&str; 2] = [BLOCKS, CORES];

/// A number of blocks and a number of cores, in that order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Charge(pub [u64; 2]);

impl std::iter::Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::default(), |sum, charge| {
            Self([0, 1].map(|kind| sum.0[kind].saturating_add(charge.0[kind])))
        })
    }
}

impl Charge {
    /// The charge that the pod's resources name at its peak, as Kubernetes counts it.
    pub fn named_by(spec: &PodSpec) -> Self {
        Self(CHARGED.map(|resource| peak_request(spec, resource) / 1000))
    }

    /// The charge for a claim's slices. Where the cluster has no consumable capacity, each slice is a whole
    /// card of the size `card`.
    pub fn of_claim(claim: &ResourceClaim, card: Bytes) -> Self {
        let results = claim
            .status
            .as_ref()
            .and_then(|status| status.allocation.as_ref()?.devices.as_ref()?.results.as_ref());
        let of_result = |result: &DeviceRequestAllocationResult| {
            let consumed =
                |name: &str| Some(thousandths(&result.consumed_capacity.as_ref()?.get(name)?.0)? / 1000);
            match consumed("memory") {
                Some(bytes) => Self([bytes.div_ceil(BLOCK_MIB << 20), consumed("compute").unwrap_or(0)]),
                None => Self([(card.0 >> 20) / BLOCK_MIB, 100]),
            }
        };
        results.into_iter().flatten().filter(|result| result.driver == DRA_DRIVER).map(of_result).sum()
    }

    /// The charge for a container's cards.
    fn of_placed(placed: &Placed) -> Self {
        let blocks_in = |mib: u64| if placed.whole { mib / BLOCK_MIB } else { mib.div_ceil(BLOCK_MIB) };
        let blocks = placed.cards.iter().map(|grant| blocks_in(grant.mib.into())).sum();
        let core = if placed.whole { 100 } else { placed.core.map_or(0, |core| core.percent().into()) };
        Self([blocks, core * placed.cards.len() as u64])
    }

    /// The charge for the amounts that a resize names, over all of the container's cards.
    fn of_resize(resize: &Resize, need: &Need) -> Self {
        let blocks = resize.mib.unwrap_or(0).div_ceil(BLOCK_MIB);
        let core: u64 = resize.core.flatten().map_or(0, |core| core.percent().into());
        let cards = u64::from(need.cards);
        Self([blocks * cards, core * cards])
    }

    /// The charge for what a pod has, or asks for, beyond its resources. A resize counts as soon as it is
    /// asked for, so that two resizes on different nodes see each other.
    pub fn growth_of(pod: &Pod) -> Self {
        Self::beyond_resources(pod, placement_of(&pod.metadata).as_ref())
    }

    /// Like `growth_of`, for a placement that the pod's annotation may not show yet.
    pub fn beyond_resources(pod: &Pod, placement: Option<&Placement>) -> Self {
        let Some(spec) = &pod.spec else { return Self::default() };
        let demand = pod.annotations().get(RESIZE).and_then(|_| Demand::of(&pod.metadata, spec).ok()?);
        let resizes =
            demand.as_ref().and_then(|demand| resizes(&pod.metadata, demand).ok()).unwrap_or_default();
        let of_container = |container: &Container| {
            let placed = placement.and_then(|placement| placement.of_container(&container.name));
            let is_counted = |placed: &&Placed| placed.role != Role::Init || count(container, BLOCKS) == 0;
            let Self(held) = placed.filter(is_counted).map(Self::of_placed).unwrap_or_default();
            let need = demand.as_ref().and_then(|demand| demand.need_of(&container.name));
            let Self(requested) = match (resizes.get(&container.name), need) {
                (Some(resize), Some(need)) => Self::of_resize(resize, need),
                _ => Self::default(),
            };
            let beyond =
                |kind: usize| held[kind].max(requested[kind]).saturating_sub(count(container, CHARGED[kind]));
            Self([0, 1].map(beyond))
        };
        let grown = Self([blocks_grown(&pod.metadata), 0]);
        containers(spec).map(|(.., container)| of_container(container)).chain([grown]).sum()
    }
}

/// The traits of a pod that a quota's scopes look at.
#[derive(Debug, Clone, Default)]
pub struct Kind {
    priority_class: Option<String>,
    has_deadline: bool,
}

impl Kind {
    pub fn of(spec: Option<&PodSpec>) -> Self {
        Self {
            priority_class: spec.and_then(|spec| spec.priority_class_name.clone()),
            has_deadline: spec.is_some_and(|spec| spec.active_deadline_seconds.is_some()),
        }
    }
}

/// A `ResourceQuota` that limits blocks or cores.
#[derive(Debug, Clone)]
pub struct Allowance {
    pub namespace: String,
    name: String,
    scopes: Vec<ScopedResourceSelectorRequirement>,
    hard: [Option<u64>; 2],
    /// The use that the API server has counted.
    pub used: Charge,
}

impl Allowance {
    pub fn of(quota: &ResourceQuota) -> Option<Self> {
        let read = |amounts: Option<&BTreeMap<String, Quantity>>| {
            CHARGED
                .map(|resource| Some(thousandths(&amounts?.get(&format!("requests.{resource}"))?.0)? / 1000))
        };
        let spec = quota.spec.clone()?;
        let used = read(quota.status.as_ref().and_then(|status| status.used.as_ref()));
        let plain = |scope_name| ScopedResourceSelectorRequirement {
            scope_name,
            operator: "Exists".into(),
            values: None,
        };
        let selected =
            spec.scope_selector.into_iter().flat_map(|selector| selector.match_expressions).flatten();
        let allowance = Self {
            namespace: quota.namespace().unwrap_or_default(),
            name: quota.name_any(),
            scopes: spec.scopes.into_iter().flatten().map(plain).chain(selected).collect(),
            hard: read(spec.hard.as_ref()),
            used: Charge(used.map(Option::unwrap_or_default)),
        };
        Some(allowance).filter(|allowance| allowance.hard != [None; 2])
    }

    pub fn most_memory(&self) -> Option<Bytes> {
        Some(Bytes(self.hard[0]?.saturating_mul(BLOCK_MIB << 20)))
    }

    pub fn most_cores(&self) -> Option<u64> {
        self.hard[1]
    }

    /// Whether the quota covers only some of its namespace's pods.
    pub fn has_scopes(&self) -> bool {
        !self.scopes.is_empty()
    }

    /// Returns None where the quota does not limit cores.
    pub fn cores_left(&self) -> Option<u64> {
        Some(self.hard[1]?.saturating_sub(self.used.0[1]))
    }

    /// A scope that we do not know covers every pod.
    pub fn covers(&self, Kind { priority_class, has_deadline }: &Kind) -> bool {
        self.scopes.iter().all(|scope| {
            let is_listed = scope.values.iter().flatten().any(|value| Some(value) == priority_class.as_ref());
            match (&*scope.scope_name, &*scope.operator) {
                ("Terminating", _) => *has_deadline,
                ("NotTerminating", _) => !has_deadline,
                ("PriorityClass", "In") => is_listed,
                ("PriorityClass", "NotIn") => !is_listed,
                ("PriorityClass", operator) => priority_class.is_some() == (operator == "Exists"),
                _ => true,
            }
        })
    }

    /// Checks that a pod of this `kind` may have what is `asked`. The quota's use is `counted`, plus the
    /// charges of those `others` that it covers.
    pub fn check(
        &self,
        (kind, asked): (&Kind, Charge),
        counted: Charge,
        others: &[(Kind, Charge)],
    ) -> Result<(), String> {
        if !self.covers(kind) {
            return Ok(());
        }
        let covered = others.iter().filter(|(kind, _)| self.covers(kind)).map(|(_, charge)| *charge);
        let Charge(used) = covered.chain([counted]).sum();
        for (at, resource) in CHARGED.into_iter().enumerate() {
            if let Some(hard) = self.hard[at]
                && asked.0[at] > hard.saturating_sub(used[at])
            {
                return Err(format!(
                    "exceeded quota {}: {} more of {resource} are asked for, and {} of {hard} are in use, with growth, claims and whole cards",
                    self.name, asked.0[at], used[at]
                ));
            }
        }
        Ok(())
    }
}
