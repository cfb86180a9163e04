//! Evicts pods for a more important one that only the cards' fragmentation keeps out.

use crate::scheduler::decisions::Candidate;
use crate::scheduler::preemption::{Victim, hold_room};
use crate::state::ControlPlane;
use gpuslice_kubernetes::events::{self, Report};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use std::collections::HashMap;
use std::time::Instant;

/// The scheduler waits meanwhile, and asks again later.
const MOST_PLANS: usize = 8;

/// Through the Eviction API, which heeds disruption budgets. A pod that is gone counts as evicted.
async fn evict(plane: &ControlPlane, Victim { uid, name }: &Victim, is_trial: bool) -> bool {
    let (namespace, pod) = name.split_once('/').unwrap_or_default();
    let preconditions = Some(Preconditions { uid: Some(uid.clone()), resource_version: None });
    let delete_options = Some(DeleteParams { dry_run: is_trial, preconditions, ..DeleteParams::default() });
    let pods = Api::<Pod>::namespaced(plane.client.clone(), namespace);
    match pods.evict(pod, &EvictParams { delete_options, ..EvictParams::default() }).await {
        Err(kube::Error::Api(status)) if status.code == 404 => true,
        evicted => evicted.inspect_err(|cause| tracing::info!("{name} cannot be evicted: {cause}")).is_ok(),
    }
}

async fn still_waits(plane: &ControlPlane, pod: &Candidate) -> bool {
    let (namespace, name) = pod.name.split_once('/').unwrap_or_default();
    let stored = Api::<Pod>::namespaced(plane.client.clone(), namespace).get(name).await;
    stored.is_ok_and(|stored| {
        stored.metadata.uid.as_ref() == Some(&pod.uid) && stored.metadata.deletion_timestamp.is_none()
    })
}

fn tell(plane: &ControlPlane, Victim { uid, name }: Victim, pod: &Candidate) {
    let (namespace, own) = name.split_once('/').unwrap_or_default();
    let report = Report {
        about: events::pod(namespace.into(), own.into(), uid),
        is_warning: true,
        reason: "GPUEvicted",
        message: format!(
            "evicted to make room on its card for {}, which has priority {}",
            pod.name, pod.priority
        ),
    };
    tokio::spawn(events::record(plane.client.clone(), report));
}

/// The first that may not go together with those before it. A trial eviction looks at each by itself.
async fn first_protected<'a>(plane: &ControlPlane, victims: &'a [Victim]) -> Option<&'a Victim> {
    let mut spent = HashMap::new();
    for victim in victims {
        let (namespace, name) = victim.name.split_once('/').unwrap_or_default();
        let (pods, budgets) = (
            Api::<Pod>::namespaced(plane.client.clone(), namespace),
            Api::<PodDisruptionBudget>::namespaced(plane.client.clone(), namespace),
        );
        let (Ok(pod), Ok(budgets)) = (pods.get_opt(name).await, budgets.list(&Default::default()).await)
        else {
            return Some(victim);
        };
        let covers = |budget: &&PodDisruptionBudget| {
            let selector =
                budget.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()?).ok());
            selector.zip(pod.as_ref()).is_some_and(|(selector, pod)| selector.matches(pod.labels()))
        };
        for budget in budgets.iter().filter(covers) {
            let count = spent.entry(budget.uid()).and_modify(|count| *count += 1).or_insert(1);
            if *count > budget.status.as_ref().map_or(0, |status| status.disruptions_allowed) {
                return Some(victim);
            }
        }
        if !evict(plane, victim, true).await {
            return Some(victim);
        }
    }
    None
}

/// `nodes` have passed all of the scheduler's own filters.
pub async fn make_room(plane: &ControlPlane, pod: &Candidate, nodes: &[String]) {
    let mut spared = Vec::new();
    if !pod.may_preempt || plane.cache.lock().awaits_victims(&pod.uid) {
        return;
    }
    for _ in 0..MOST_PLANS {
        let Some(victims) = hold_room(pod, &mut plane.cache.lock(), nodes, &spared, Instant::now()) else {
            return;
        };
        // Nobody goes unless all of them may.
        if let Some(victim) = first_protected(plane, &victims).await {
            spared.push(victim.uid.clone());
            plane.cache.lock().release(&pod.uid);
            continue;
        }
        // Had it gone just before, nothing would take the room back.
        if !still_waits(plane, pod).await {
            plane.cache.lock().release(&pod.uid);
            return;
        }
        for victim in victims {
            if evict(plane, &victim, false).await {
                tell(plane, victim, pod);
            } else if let Some(awaited) = plane.cache.lock().evictions.get_mut(&*pod.uid) {
                // The room stays held, and the next call plans the rest.
                awaited.retain(|uid| *uid != victim.uid);
            }
        }
        return;
    }
}
