//! Holds the growth of pods' slices to their namespaces' quotas, and records it in the pods' annotations.
//!
//! One task both checks and records, so that no annotation is lowered while a wish is being checked.

use super::reconciler::Reconciler;
use crate::cluster::{cache::ClusterCache, cache::Pods, quotas::Quotas};
use crate::dra::sharing::another_user;
use anyhow::{Context, Result};
use gpuslice_admin::api::Container;
use gpuslice_daemon::{NodeHandle, PodsWish};
use gpuslice_kubernetes::{blocks_grown, names::GROWN};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

async fn annotate(quotas: &Quotas, pod: &Pod, blocks: u64) -> Result<Pod> {
    let blocks = (blocks > 0).then(|| blocks.to_string());
    quotas.patch(pod, json!({"metadata": {"uid": pod.uid(), "annotations": {GROWN: blocks}}})).await
}

/// The pod that is charged for the container's growth. A claim that has outlasted its first pod is charged to
/// another pod that uses it.
fn payer<'a>(container: &Container, pods: &'a Pods) -> Option<&'a Pod> {
    pods.get(&container.pod_uid).map(|pod| &**pod).or_else(|| another_user(container, pods))
}

fn blocks_of(pod: &Pod, growth: &[(Container, u64)], pods: &Pods) -> u64 {
    let is_own = |container| payer(container, pods).is_some_and(|payer| payer.uid() == pod.uid());
    growth.iter().filter(|(container, _)| is_own(container)).map(|(_, blocks)| blocks).sum()
}

/// Checks a wish to grow. The wish is written to the pod first, so that wishes on different nodes see each
/// other.
async fn check(wish: &PodsWish, quotas: &Quotas, reconciler: &Reconciler, node: &NodeHandle) -> Result<()> {
    let view = reconciler.view();
    let pod = payer(&wish.container, &view.pods).context("its pod has ended")?;
    let allowances = quotas.allowances(pod).await?;
    if allowances.is_empty() {
        return Ok(());
    }
    let blocks = blocks_of(pod, &node.growth_of_pods().await, &view.pods) + wish.more_blocks;
    let annotated = annotate(quotas, pod, blocks).await?;
    quotas.check_growth(&annotated, &allowances, &view.cards).await.context("the namespace does not allow it")
}

/// Brings each pod's annotation in line with its slices' growth.
async fn publish(quotas: &Quotas, reconciler: &Reconciler, node: &NodeHandle) {
    let view = reconciler.view();
    let growth = node.growth_of_pods().await;
    if !view.settings.is_current {
        return;
    }
    for pod in view.pods.values() {
        let blocks = blocks_of(pod, &growth, &view.pods);
        if blocks != blocks_grown(&pod.metadata) {
            // A patch that fails is tried again after the next pass.
            let _ = annotate(quotas, pod, blocks).await;
        }
    }
}

pub async fn serve(cluster: &ClusterCache, reconciler: &Reconciler, node: &NodeHandle) -> Result<()> {
    let mut views = reconciler.views();
    let mut next_wish = Box::pin(node.next_wish());
    loop {
        tokio::select! {
            wish = &mut next_wish => {
                let verdict = check(&wish, &Quotas(cluster.client()), reconciler, node).await;
                node.answer_wish(wish, verdict.map_err(|cause| format!("{cause:#}"))).await;
                cluster.note_change();
                next_wish = Box::pin(node.next_wish());
            }
            changed = views.changed() => {
                changed?;
                publish(&Quotas(cluster.client()), reconciler, node).await;
            }
        }
    }
}
