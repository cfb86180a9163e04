//! Preemption between whole cards and slices. A card that is used one way is withdrawn from the other's count,
//! so the scheduler sees nothing to gain from an eviction, and never asks the extender.

use crate::scheduler::{decisions::Candidate, eviction, preemption, suitability};
use crate::state::{ControlPlane, is_leader};
use anyhow::{Context, Result};
use gpuslice_kubernetes::{names::*, watch::LIVE_PODS};
use k8s_openapi::api::core::v1::{Node, NodeSelector, PersistentVolume, PersistentVolumeClaim, Pod, PodSpec};
use kube::{Api, Client, ResourceExt, api::ListParams};

const MOST_NODES_TRIED: usize = 32;
const CARD_RESOURCES: [&str; 4] = [GPUS, BLOCKS, CORES, SLICES];

async fn selectors_of_volumes(client: &Client, namespace: &str, spec: &PodSpec) -> Result<Vec<NodeSelector>> {
    let (claims, mut selectors) =
        (Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace), Vec::new());
    for source in spec.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref()) {
        let name = claims.get(&source.claim_name).await?.spec.and_then(|spec| spec.volume_name);
        let volume = Api::<PersistentVolume>::all(client.clone())
            .get(&name.context("one of its volumes is not bound yet")?)
            .await?;
        selectors.extend(volume.spec.and_then(|spec| spec.node_affinity?.required));
    }
    Ok(selectors)
}

/// By the scheduler's own account. It may have given up for a reason that no eviction mends.
fn lacks_cards(pod: &Pod) -> bool {
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut messages = conditions.filter_map(|condition| condition.message.as_ref());
    messages
        .any(|message| CARD_RESOURCES.iter().any(|name| message.contains(&format!("Insufficient {name}"))))
}

async fn make_room(plane: &ControlPlane, pod: &Pod, candidate: &Candidate) -> Result<()> {
    let (client, spec) = (&plane.client, pod.spec.as_ref().context("the pod has no spec")?);
    let is_preempting = pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some());
    if is_preempting || !lacks_cards(pod) || !suitability::can_be_judged(spec) {
        return Ok(());
    }
    let plans = preemption::plans_across_kinds(candidate, &plane.cache.lock());
    if plans.is_empty() || !is_leader(client.clone()).await {
        return Ok(());
    }
    plane.take_over().await?;
    let of_volumes = selectors_of_volumes(client, &pod.namespace().unwrap_or_default(), spec).await?;
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default().match_any()).await?;
    let admitted = plans.into_iter().filter_map(|(name, victims)| {
        let node = nodes.iter().find(|node| node.metadata.name.as_ref() == Some(&name))?;
        suitability::admits(node, spec, &of_volumes).then_some((node, victims))
    });
    let mut suited = Vec::new();
    for (node, victims) in Vec::from_iter(admitted.take(MOST_NODES_TRIED)) {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={},{LIVE_PODS}", node.name_any()));
        let pods = Api::<Pod>::all(client.clone()).list(&on_node).await?;
        let staying =
            Vec::from_iter(pods.iter().filter(|other| !victims.contains(&other.uid().unwrap_or_default())));
        let is_repelled = staying.iter().any(|other| suitability::may_repel(other, pod));
        if !is_repelled && suitability::has_room(node, spec, &staying, &CARD_RESOURCES) {
            suited.push(node.name_any());
        }
    }
    eviction::make_room(plane, candidate, &suited).await;
    Ok(())
}

/// Never returns.
pub async fn serve(plane: &ControlPlane) {
    let mut pods = plane.unschedulable.1.lock().await;
    while let Some(pod) = pods.recv().await {
        let candidate = Candidate::of(&pod, &plane.cache.lock(), plane.packing);
        if let Ok(Some(candidate)) = candidate
            && let Err(cause) = make_room(plane, &pod, &candidate).await
        {
            tracing::warn!("cannot make room for {}: {cause:#}", candidate.name);
        }
    }
}
