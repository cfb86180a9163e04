//! What a `ResourceQuota` cannot see by itself: the part of a pod that its resources do not name.

use crate::amounts::{containers, count, thousandths};
use crate::annotations::placement_of;
use crate::demand::Demand;
use crate::names::{BLOCK_MIB, BLOCKS, CORES, RESIZE};
use crate::resizing::resizes;
use gpuslice_allocation::Role;
use k8s_openapi::api::core::v1::{Pod, PodSpec, ResourceQuota, ScopedResourceSelectorRequirement};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use std::collections::BTreeMap;

const CHARGED: [&str; 2] = [BLOCKS, CORES];

/// Blocks and cores.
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
    /// At its peak, as Kubernetes counts it.
    pub fn named_by(spec: &PodSpec) -> Self {
        Self(CHARGED.map(|resource| {
            let (mut lasting, mut peak) = (0u64, 0);
            for (list, _, container) in containers(spec) {
                let with_it = lasting.saturating_add(count(container, resource));
                peak = with_it.max(peak);
                if list == "containers" || container.restart_policy.as_deref() == Some("Always") {
                    lasting = with_it;
                }
            }
            peak
        }))
    }

    /// What a pod has, or asks for, beyond its resources. A resize counts at once, so that two on
    /// different nodes see each other.
    pub fn growth_of(pod: &Pod) -> Self {
        let Some(spec) = &pod.spec else { return Self::default() };
        let placement = placement_of(&pod.metadata);
        let demand = pod.annotations().get(RESIZE).and_then(|_| Demand::of(&pod.metadata, spec).ok()?);
        let resizes =
            demand.as_ref().and_then(|demand| resizes(&pod.metadata, demand).ok()).unwrap_or_default();
        let of_container = |(.., container): (_, _, &k8s_openapi::api::core::v1::Container)| {
            let placed = placement.iter().filter_map(|placement| placement.of_container(&container.name));
            let placed = placed.filter(|placed| !placed.whole && placed.role != Role::Init).map(|placed| {
                let blocks = placed.cards.iter().map(|grant| u64::from(grant.mib).div_ceil(BLOCK_MIB)).sum();
                [blocks, placed.core.map_or(0, |core| core.percent().into()) * placed.cards.len() as u64]
            });
            let need = demand.as_ref().and_then(|demand| demand.need_of(&container.name));
            let requested = resizes.get(&container.name).zip(need).map(|(resize, need)| {
                let each = [
                    resize.mib.unwrap_or(0).div_ceil(BLOCK_MIB),
                    resize.core.flatten().map_or(0, |core| core.percent().into()),
                ];
                each.map(|amount| amount * u64::from(need.cards))
            });
            let most =
                |kind: usize| placed.clone().chain(requested).map(|amounts| amounts[kind]).max().unwrap_or(0);
            Self([0, 1].map(|kind| most(kind).saturating_sub(count(container, CHARGED[kind]))))
        };
        containers(spec).map(of_container).sum()
    }
}

/// What a quota's scopes look at in a pod.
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
    /// As the API server has counted.
    pub used: Charge,
}

impl Allowance {
    pub fn of(quota: &ResourceQuota) -> Option<Self> {
        let read = |amounts: Option<&BTreeMap<String, Quantity>>| {
            CHARGED
                .map(|resource| Some(thousandths(&amounts?.get(&format!("requests.{resource}"))?.0)? / 1000))
        };
        let (spec, used) =
            (quota.spec.clone()?, read(quota.status.as_ref().and_then(|status| status.used.as_ref())));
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

    /// `others` is what the namespace's other pods have, beyond `counted`.
    pub fn check(
        &self,
        (kind, asked): (&Kind, Charge),
        counted: Charge,
        others: &[(Kind, Charge)],
    ) -> Result<(), String> {
        let covered = others.iter().filter(|(kind, _)| self.covers(kind)).map(|(_, charge)| *charge);
        let Charge(used) = covered.chain([counted]).sum();
        (0..CHARGED.len()).try_for_each(|at| match self.hard[at].filter(|_| self.covers(kind)) {
            Some(hard) if asked.0[at] > hard.saturating_sub(used[at]) => Err(format!(
                "exceeded quota {}: {} more of {} are asked for, and {} of {hard} are in use, resized pods included",
                self.name, asked.0[at], CHARGED[at], used[at]
            )),
            _ => Ok(()),
        })
    }
}
