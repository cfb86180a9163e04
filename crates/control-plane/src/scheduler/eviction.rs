//! Evicts pods for a more important one that only the cards' fragmentation keeps out.

use crate::scheduler::decisions::Candidate;
use crate::scheduler::preemption::{Budget, Victim, hold_room, protected_from, violations};
use crate::state::ControlPlane;
use gpuslice_kubernetes::events::{self, Report};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use std::{collections::HashSet, time::Instant};

/// The most plans that one call tries. The scheduler waits meanwhile, and asks again later.
const MOST_PLANS: usize = 8;

/// Evicts the victim through the Eviction API, which heeds disruption budgets. Returns whether that worked.
/// A pod that is gone counts as evicted.
async fn evict(plane: &ControlPlane, Victim { uid, name }: &Victim, is_trial: bool) -> bool {
    let (namespace, pod) = name.split_once('/').unwrap_or_default();
    let preconditions = Some(Preconditions { uid: Some(uid.clone()), resource_version: None });
    let delete_options = Some(DeleteParams { dry_run: is_trial, preconditions, ..DeleteParams::default() });
    let pods = Api::<Pod>::namespaced(plane.client.clone(), namespace);
    match pods.evict(pod, &EvictParams { delete_options, ..EvictParams::default() }).await {
        Ok(_) => true,
        Err(kube::Error::Api(status)) if status.code == 404 => true,
        Err(cause) => {
            tracing::info!("{name} cannot be evicted: {cause}");
            false
        }
    }
}

async fn still_waits(plane: &ControlPlane, pod: &Candidate) -> bool {
    let (namespace, name) = pod.name.split_once('/').unwrap_or_default();
    let stored = Api::<Pod>::namespaced(plane.client.clone(), namespace).get(name).await;
    stored.is_ok_and(|stored| {
        stored.metadata.uid.as_ref() == Some(&pod.uid) && stored.metadata.deletion_timestamp.is_none()
    })
}

fn record_eviction(plane: &ControlPlane, Victim { uid, name }: Victim, pod: &Candidate) {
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

/// The pods that the next plan must spare. The set is empty where all of these victims may go.
async fn protected(plane: &ControlPlane, victims: &[Victim], budgets: &[Budget]) -> HashSet<String> {
    let uids = Vec::from_iter(victims.iter().map(|victim| victim.uid.clone()));
    // A trial eviction looks at each pod by itself, so it would miss two that share a budget of one.
    if violations(&uids, budgets).next().is_some() {
        return protected_from(&uids, budgets);
    }
    for victim in victims {
        if !evict(plane, victim, true).await {
            return [victim.uid.clone()].into();
        }
    }
    HashSet::new()
}

/// Evicts pods from one of the `nodes`, and holds their room for `pod`. `suits` says whether a node passes
/// the scheduler's own filters, once the given victims have gone.
pub async fn make_room(
    plane: &ControlPlane,
    pod: &Candidate,
    nodes: &[String],
    suits: impl Fn(&str, &[String]) -> bool,
) {
    if !pod.may_preempt || plane.cache.lock().awaits_victims(&pod.uid) {
        return;
    }
    let mut spared = HashSet::new();
    for _ in 0..MOST_PLANS {
        let Some(victims) = hold_room(pod, &mut plane.cache.lock(), nodes, &suits, &spared, Instant::now())
        else {
            return;
        };
        let budgets = plane.cache.lock().budgets.on_nodes(nodes);
        // Nobody goes unless all of them may.
        let protected = protected(plane, &victims, &budgets).await;
        if !protected.is_empty() {
            spared.extend(protected);
            plane.cache.lock().release(&pod.uid);
            continue;
        }
        // If the pod was deleted just before its room was held, nothing else would release that room.
        if !still_waits(plane, pod).await {
            plane.cache.lock().release(&pod.uid);
            return;
        }
        for victim in victims {
            if evict(plane, &victim, false).await {
                record_eviction(plane, victim, pod);
            } else if let Some(awaited) = plane.cache.lock().evictions.get_mut(&*pod.uid) {
                // The room stays held, and the next call plans the rest.
                awaited.retain(|uid| *uid != victim.uid);
            }
        }
        return;
    }
}
