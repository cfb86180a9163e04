//! The node's `ResourceSlice`, which offers its cards to claims.

use super::devices::devices;
use crate::cluster::cache::ClusterCache;
use crate::reconcile::view::NodeView;
use anyhow::{Context, Result};
use gpuslice_kubernetes::names::DRA_DRIVER;
use gpuslice_kubernetes::watch::{Update, follow};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::sync::{Notify, watch};

const RETRY: Duration = Duration::from_secs(5);
/// The kubelet looks for drivers once a second. A pod that comes before it has found ours waits a minute.
const REGISTRATION_LAG: Duration = Duration::from_secs(2);

fn slice_name(cluster: &ClusterCache) -> String {
    format!("{:.240}-gpuslice", cluster.node_name())
}

pub async fn withdraw(cluster: &ClusterCache) {
    let slices = Api::<ResourceSlice>::all(cluster.client());
    // A node that never offered devices has no such object, and an older cluster has no such kind. After any other
    // failure the kubelet deletes the object, as it does for every driver whose socket has gone.
    let _ = slices.delete(&slice_name(cluster), &Default::default()).await;
}

async fn publish(cluster: &ClusterCache, devices: Vec<Value>) -> Result<()> {
    let node = cluster.node().context("the node is not known yet")?;
    let name = slice_name(cluster);
    // The generation must rise with each change, also over a restart.
    let generation = k8s_openapi::jiff::Timestamp::now().as_millisecond();
    let slice = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice",
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": cluster.node_name(), "uid": node.uid()}]},
        "spec": {
            "driver": DRA_DRIVER, "nodeName": cluster.node_name(), "devices": devices,
            "pool": {"name": cluster.node_name(), "generation": generation, "resourceSliceCount": 1},
        },
    });
    let slices = Api::<ResourceSlice>::all(cluster.client());
    slices.patch(&name, &PatchParams::apply("gpuslice").force(), &Patch::Apply(slice)).await?;
    Ok(())
}

/// Keeps the `ResourceSlice` up to date, and returns when there are no devices to keep. The kubelet deletes
/// the object each time that it starts. `report` gets each attempt's failure, or None.
pub async fn keep_published(
    cluster: &ClusterCache,
    views: &mut watch::Receiver<Arc<NodeView>>,
    report: impl Fn(Option<String>),
) {
    let own = format!("metadata.name={}", slice_name(cluster));
    let lost = Notify::new();
    let watch = follow(Api::<ResourceSlice>::all(cluster.client()), &own, |update| {
        if let Update::Deleted(_) | Update::Listed = update {
            lost.notify_one();
        }
    });
    let keep = async {
        tokio::time::sleep(REGISTRATION_LAG).await;
        while let Some(wanted) = { devices(&views.borrow_and_update()) } {
            let failure = publish(cluster, wanted.clone()).await.err();
            report(failure.as_ref().map(|cause| {
                format!("cannot offer the cards to claims, which needs Kubernetes 1.34: {cause:#}")
            }));
            let devices_changed = async {
                // The wait fails only once the reconciler is gone, and the agent with it.
                let _ = views.wait_for(|view| devices(view).as_ref() != Some(&wanted)).await;
            };
            tokio::select! {
                () = devices_changed => {}
                () = lost.notified() => tokio::time::sleep(REGISTRATION_LAG).await,
                () = tokio::time::sleep(RETRY), if failure.is_some() => {}
            }
        }
    };
    tokio::select! {
        () = watch => {}
        () = keep => {}
    }
}
