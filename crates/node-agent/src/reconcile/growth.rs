//! Holds the growth of pods' slices to their namespaces' quotas, and keeps it in their annotation.
//!
//! One task does both, so that no annotation is lowered while a wish is being checked.

use super::reconciler::Reconciler;
use crate::cluster::{cache::ClusterCache, quotas::Quotas};
use anyhow::{Context, Result};
use gpuslice_daemon::{NodeHandle, Wish};
use gpuslice_kubernetes::{blocks_grown, names::GROWN};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

async fn annotate(quotas: &Quotas, pod: &Pod, blocks: u64) -> Result<Pod> {
    let blocks = (blocks > 0).then(|| blocks.to_string());
    quotas.patch(pod, json!({"metadata": {"uid": pod.uid(), "annotations": {GROWN: blocks}}})).await
}

/// The wish is written down first, so that two on different nodes see each other.
async fn check(wish: &Wish, quotas: &Quotas, reconciler: &Reconciler) -> Result<()> {
    let view = reconciler.view();
    let pod = view.pods.get(&wish.container.pod_uid).context("the pod that it was made for has ended")?;
    let allowances = quotas.allowances(pod).await?;
    if allowances.is_empty() {
        return Ok(());
    }
    let annotated = annotate(quotas, pod, wish.blocks_of_pod).await?;
    quotas.check_growth(&annotated, &allowances, &view.cards).await.context("the namespace does not allow it")
}

/// What fails is tried again after the next pass.
async fn publish(quotas: &Quotas, reconciler: &Reconciler, node: &NodeHandle) {
    let (view, growth) = (reconciler.view(), node.growth_of_pods().await);
    for (uid, pod) in view.pods.iter().filter(|_| view.settings.is_current) {
        let blocks = growth.get(uid).copied().unwrap_or(0);
        if blocks != blocks_grown(&pod.metadata) {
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
                let verdict = check(&wish, &Quotas(cluster.client()), reconciler).await;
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
