//! The chart's step before it is removed.

use crate::scheduler::decisions::full_name;
use anyhow::{Context, Result, ensure};
use gpuslice_kubernetes::{NodeReport, Pools, names::*, placement_of, watch::LIVE_PODS};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use std::time::{Duration, Instant};

/// Not a value of the chart, since Helm cannot upgrade a release whose uninstall was refused.
const FORCE: &str = "gpuslice.io/force-uninstall";
const PATIENCE: Duration = Duration::from_secs(60);
/// Nodes outside every pool have no annotation by which to say that they are done.
const LEAST_WAIT: Duration = Duration::from_secs(3);

/// Refuses while slices run, unless forced. Then has every node remove what it has made.
#[tokio::main(flavor = "current_thread")]
pub async fn prepare_uninstall() -> Result<()> {
    let client = Client::try_default().await.context("cannot reach the cluster")?;
    let maps = Api::<ConfigMap>::default_namespaced(client.clone());
    if maps.get(POOLS).await?.annotations().get(FORCE).is_none_or(|value| value != "true") {
        let pods = Api::<Pod>::all(client.clone()).list(&ListParams::default().fields(LIVE_PODS)).await?;
        let has_slice = |pod: &&Pod| {
            placement_of(&pod.metadata)
                .is_some_and(|placement| placement.containers.iter().any(|placed| !placed.whole))
        };
        let nodes = Api::<Node>::all(client.clone()).list(&Default::default()).await?;
        let claimed = nodes
            .iter()
            .filter(|node| NodeReport::of(&node.metadata).is_some_and(|report| report.claims > 0));
        let names: Vec<String> = pods
            .iter()
            .filter(has_slice)
            .map(full_name)
            .chain(claimed.map(|node| format!("claims on {}", node.name_any())))
            .collect();
        let shown = names[..names.len().min(10)].join(", ");
        ensure!(
            names.is_empty(),
            "slices are still held ({shown}); delete their pods, or force it with `kubectl -n {} annotate configmap {POOLS} {FORCE}=true`. To keep gpuslice, run `helm rollback`",
            client.default_namespace()
        );
    }
    let patch = Patch::Merge(json!({"data": {Pools::LEAVING_KEY: "true"}}));
    maps.patch(POOLS, &Default::default(), &patch).await?;
    let (nodes, began) = (Api::<Node>::all(client), Instant::now());
    tokio::time::sleep(LEAST_WAIT).await;
    loop {
        let all = nodes.list(&Default::default()).await?;
        let marked: Vec<_> =
            all.iter().filter_map(|node| Some((node, NodeReport::of(&node.metadata)?))).collect();
        if marked.is_empty() {
            return Ok(());
        }
        for (node, report) in marked.into_iter().filter(|_| began.elapsed() > PATIENCE) {
            tracing::warn!("{} does not answer, so its state folder stays", node.name_any());
            let (patch, of_status) = report.removal();
            if let Some(patch) = of_status {
                nodes.patch_status(&node.name_any(), &Default::default(), &Patch::Merge(patch)).await?;
            }
            nodes.patch(&node.name_any(), &Default::default(), &Patch::Merge(patch)).await?;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
