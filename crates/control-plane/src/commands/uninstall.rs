//! The chart's step before it is removed.

use crate::commands::installation::Installation;
use crate::scheduler::decisions::full_name;
use anyhow::{Result, ensure};
use gpuslice_kubernetes::{NodeReport, Pools, booked_placement, names::*, watch::LIVE_PODS};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::{ListParams, Patch};
use kube::{Api, ResourceExt};
use serde_json::json;
use std::time::{Duration, Instant};

/// This is an annotation and no value of the chart, since Helm cannot upgrade a release whose uninstall was
/// refused.
const FORCE: &str = "gpuslice.io/force-uninstall";
const PATIENCE: Duration = Duration::from_secs(60);
/// Nodes outside every pool have no annotation by which to say that they are done.
const LEAST_WAIT: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Uninstall {
    /// Where the chart is installed. By default it is looked for
    #[arg(long, short)]
    namespace: Option<String>,
    /// Helm's name for the release, and its revision
    #[arg(long, hide = true)]
    release: Option<String>,
}

/// Refuses while pods have cards, unless forced: the next plugin would hand those out again.
/// Then has every node remove what it has made.
#[tokio::main(flavor = "current_thread")]
pub async fn prepare_uninstall(options: Uninstall) -> Result<()> {
    let Installation { client, namespace, pools } = Installation::find(options.namespace.as_deref()).await?;
    let maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
    if pools.annotations().get(FORCE).is_none_or(|value| value != "true") {
        let pods = Api::<Pod>::all(client.clone()).list(&ListParams::default().fields(LIVE_PODS)).await?;
        let nodes = Api::<Node>::all(client.clone()).list(&Default::default()).await?;
        let claimed = nodes
            .iter()
            .filter(|node| NodeReport::of(&node.metadata).is_some_and(|report| report.claims > 0));
        let names: Vec<String> = pods
            .iter()
            .filter(|pod| booked_placement(pod).is_some())
            .map(full_name)
            .chain(claimed.map(|node| format!("claims on {}", node.name_any())))
            .collect();
        let shown = names[..names.len().min(10)].join(", ");
        let way_back = options
            .release
            .map(|release| format!(". To keep gpuslice, run `helm -n {namespace} rollback {release}`"));
        ensure!(
            names.is_empty(),
            "cards are still held ({shown}); delete their pods, or force it with `kubectl -n {namespace} annotate configmap {POOLS} {FORCE}=true`{}",
            way_back.unwrap_or_default()
        );
    }
    let patch = Patch::Merge(json!({"data": {Pools::LEAVING_KEY: "true"}}));
    maps.patch(POOLS, &Default::default(), &patch).await?;
    let nodes = Api::<Node>::all(client);
    let began = Instant::now();
    tokio::time::sleep(LEAST_WAIT).await;
    loop {
        let all = nodes.list(&Default::default()).await?;
        let marked: Vec<_> =
            all.iter().filter_map(|node| Some((node, NodeReport::of(&node.metadata)?))).collect();
        if marked.is_empty() {
            return Ok(());
        }
        if began.elapsed() > PATIENCE {
            for (node, report) in marked {
                tracing::warn!("{} does not answer, so its state folder stays", node.name_any());
                let (patch, of_status) = report.removal();
                if let Some(patch) = of_status {
                    nodes.patch_status(&node.name_any(), &Default::default(), &Patch::Merge(patch)).await?;
                }
                nodes.patch(&node.name_any(), &Default::default(), &Patch::Merge(patch)).await?;
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
