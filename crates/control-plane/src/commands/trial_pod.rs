//! Finds out whether the webhook answers, by creating a GPU pod in a dry run.

use anyhow::Result;
use gpuslice_kubernetes::names::{BLOCKS, SCHEDULER};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::PostParams};
use serde_json::json;

/// Returns whether the webhook has given the pod to our scheduler. It fails if the pod is refused.
pub async fn is_taken(pods: &Api<Pod>) -> Result<bool> {
    let container = json!({"name": "main", "image": "none", "resources": {"limits": {BLOCKS: "1"}}});
    let pod: Pod = serde_json::from_value(
        json!({"metadata": {"name": "gpuslice-doctor"}, "spec": {"containers": [container]}}),
    )?;
    let stored = pods.create(&PostParams { dry_run: true, ..Default::default() }, &pod).await?;
    Ok(stored.spec.is_some_and(|spec| spec.scheduler_name.as_deref() == Some(SCHEDULER)))
}
