//! Preemption between whole cards and slices. A card that is used one way is withdrawn from the other's count,
//! so the scheduler sees nothing to gain from an eviction, and never asks the extender.

use crate::scheduler::{decisions::Candidate, eviction, preemption, suitability, waiting::CARD_RESOURCES};
use crate::state::{ControlPlane, is_leader};
use anyhow::{Context, Result};
use gpuslice_kubernetes::watch::LIVE_PODS;
use k8s_openapi::api::core::v1::{NodeSelector, PersistentVolume, PersistentVolumeClaim, Pod, PodSpec};
use kube::{Api, Client, ResourceExt, api::ListParams};
use std::{collections::HashMap, time::Duration};
use tokio::time::Instant;

/// A pod is tried again this often, since a budget or the like may relax without any change to the pod.
pub const RETRY: Duration = Duration::from_secs(30);
const MOST_NODES_TRIED: usize = 32;

async fn selectors_of_volumes(client: &Client, namespace: &str, spec: &PodSpec) -> Result<Vec<NodeSelector>> {
    let volume_claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let volumes = Api::<PersistentVolume>::all(client.clone());
    let mut selectors = Vec::new();
    for source in spec.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref()) {
        let name = volume_claims.get(&source.claim_name).await?.spec.and_then(|spec| spec.volume_name);
        let name = name.context("one of its volumes is not bound yet")?;
        let volume = volumes.get(&name).await?;
        if let Some(selector) = volume.spec.and_then(|spec| spec.node_affinity?.required) {
            selectors.push(selector);
        }
    }
    Ok(selectors)
}

async fn make_room(plane: &ControlPlane, pod: &Pod, candidate: &Candidate) -> Result<()> {
    let client = &plane.client;
    let spec = pod.spec.as_ref().context("the pod has no spec")?;
    let mut names = preemption::nodes_across_kinds(candidate, &plane.cache.lock());
    if names.is_empty() || !is_leader(client.clone()).await {
        return Ok(());
    }
    plane.take_over().await?;
    let of_volumes = selectors_of_volumes(client, &pod.namespace().unwrap_or_default(), spec).await?;
    let (nodes, exclusions) = {
        let cache = plane.cache.lock();
        let all = &cache.node_objects;
        names.retain(|name| all.get(name).is_some_and(|node| suitability::admits(node, spec, &of_volumes)));
        names.truncate(MOST_NODES_TRIED);
        let nodes = HashMap::<_, _>::from_iter(names.iter().map(|name| (name.as_str(), all[name].clone())));
        (nodes, cache.anti_affinities.exclusions(pod, all))
    };
    let mut pods = HashMap::new();
    for name in &names {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={name},{LIVE_PODS}"));
        pods.insert(name.as_str(), Api::<Pod>::all(client.clone()).list(&on_node).await?);
    }
    let suits = |name: &str, victims: &[String]| {
        let staying = pods[name].iter().filter(|other| !victims.contains(&other.uid().unwrap_or_default()));
        suitability::has_room(&nodes[name], spec, &Vec::from_iter(staying), &CARD_RESOURCES)
            && !exclusions.iter().any(|exclusion| exclusion.closes(&nodes[name], victims))
    };
    eviction::make_room(plane, candidate, &names, suits).await;
    // If the pod stays out for a reason that we cannot see, retries would evict others without end.
    if plane.cache.lock().pod(&candidate.uid).is_some() {
        plane.waiting.forget(&candidate.uid);
    }
    Ok(())
}

/// Never returns. A pod is tried when it changes, and again after each `retry`.
pub async fn serve(plane: &ControlPlane, retry: Duration) {
    let mut next_retry = Instant::now() + retry;
    loop {
        // The timeout is no failure: it means that a retry is due.
        let _ = tokio::time::timeout_at(next_retry, plane.waiting.news.notified()).await;
        let is_retry = Instant::now() >= next_retry;
        let lowest = plane.cache.lock().lowest_priority();
        for pod in plane.waiting.due(is_retry) {
            let candidate = Candidate::of(&pod, &plane.cache.lock(), plane.packing);
            let Ok(Some(candidate)) = candidate else { continue };
            if lowest.is_none_or(|lowest| lowest >= candidate.priority) {
                continue;
            }
            if let Err(cause) = make_room(plane, &pod, &candidate).await {
                tracing::warn!("cannot make room for {}: {cause:#}", candidate.name);
            }
        }
        if is_retry {
            next_retry = Instant::now() + retry;
        }
    }
}
