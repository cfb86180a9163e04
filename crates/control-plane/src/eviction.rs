//! Evicts pods for a more important one that only the cards' fragmentation keeps out.

use crate::decisions::Candidate;
use crate::preemption::{Victim, hold_room};
use crate::state::Shared;
use gpuslice_kubernetes::events::{self, Report};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// The scheduler waits meanwhile, and asks again later.
const MOST_PLANS: usize = 8;

/// Through the Eviction API, which heeds disruption budgets. A pod that is gone counts as evicted.
async fn evict(shared: &Shared, Victim { uid, name }: &Victim, is_trial: bool) -> bool {
    let (namespace, pod) = name.split_once('/').unwrap_or_default();
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod},
        "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": is_trial.then_some(["All"])},
    });
    let pods = Api::<Pod>::namespaced(shared.client.clone(), namespace);
    match pods.create_subresource::<_, Value>("eviction", pod, &Default::default(), &eviction).await {
        Err(kube::Error::Api(status)) if status.code == 404 => true,
        evicted => evicted.inspect_err(|cause| tracing::info!("{name} cannot be evicted: {cause}")).is_ok(),
    }
}

async fn still_waits(shared: &Shared, pod: &Candidate) -> bool {
    let (namespace, name) = pod.name.split_once('/').unwrap_or_default();
    let stored = Api::<Pod>::namespaced(shared.client.clone(), namespace).get(name).await;
    stored.is_ok_and(|stored| {
        stored.metadata.uid.as_ref() == Some(&pod.uid) && stored.metadata.deletion_timestamp.is_none()
    })
}

fn tell(shared: &Shared, Victim { uid, name }: Victim, pod: &Candidate) {
    let (namespace, own) = name.split_once('/').unwrap_or_default();
    let report = Report {
        identity: RandomState::new().hash_one(&uid),
        about: events::pod(namespace.into(), own.into(), uid),
        is_warning: true,
        reason: "GPUEvicted",
        message: format!(
            "evicted to make room on its card for {}, which has priority {}",
            pod.name, pod.priority
        ),
    };
    tokio::spawn(events::record(shared.client.clone(), report));
}

/// The first that may not go together with those before it. A trial eviction looks at each by itself.
async fn first_protected<'a>(shared: &Shared, victims: &'a [Victim]) -> Option<&'a Victim> {
    let mut spent = HashMap::new();
    for victim in victims {
        let (namespace, name) = victim.name.split_once('/').unwrap_or_default();
        let (pods, budgets) = (
            Api::<Pod>::namespaced(shared.client.clone(), namespace),
            Api::<PodDisruptionBudget>::namespaced(shared.client.clone(), namespace),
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
        if !evict(shared, victim, true).await {
            return Some(victim);
        }
    }
    None
}

/// `nodes` have passed all of the scheduler's own filters.
pub async fn make_room(shared: &Shared, pod: &Candidate, nodes: &[String]) {
    let mut spared = Vec::new();
    if !pod.may_preempt || shared.cache.lock().awaits_victims(&pod.uid) {
        return;
    }
    for _ in 0..MOST_PLANS {
        let Some(victims) = hold_room(pod, &mut shared.cache.lock(), nodes, &spared, Instant::now()) else {
            return;
        };
        // Nobody goes unless all of them may.
        if let Some(victim) = first_protected(shared, &victims).await {
            spared.push(victim.uid.clone());
            shared.cache.lock().release(&pod.uid);
            continue;
        }
        // Had it gone just before, nothing would take the room back.
        if !still_waits(shared, pod).await {
            shared.cache.lock().release(&pod.uid);
            return;
        }
        for victim in victims {
            if evict(shared, &victim, false).await {
                tell(shared, victim, pod);
            } else if let Some(awaited) = shared.cache.lock().evictions.get_mut(&*pod.uid) {
                // The room stays held, and the next call plans the rest.
                awaited.retain(|uid| *uid != victim.uid);
            }
        }
        return;
    }
}
