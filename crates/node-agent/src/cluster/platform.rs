//! Tells a node's cloud and its other device plugin from its labels, and gives advice for them. No I/O.

use gpuslice_kubernetes::names::MIG_MANAGER_STATE;
use gpuslice_kubernetes::{Cloud, names::HAMI_REGISTER};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use std::collections::BTreeMap;

/// The label and value that turn the node's other device plugin off, where its marks tell which it is.
fn other_plugins_switch(node: &Node) -> Option<(&'static str, &'static str)> {
    const OPERATORS: &str = "nvidia.com/gpu.deploy.device-plugin";
    let labels = node.labels();
    match Cloud::of(labels) {
        _ if node.annotations().contains_key(HAMI_REGISTER)
            && labels.get("gpu").is_some_and(|value| value == "on") =>
        {
            Some(("gpu", "off"))
        }
        _ if labels.get(OPERATORS).is_some_and(|value| value != "false") => Some((OPERATORS, "false")),
        Some((Cloud::Gke, _)) => Some(("gke-no-default-nvidia-gpu-device-plugin", "true")),
        Some((Cloud::Oke, _)) => Some(("oci.oraclecloud.com/disable-gpu-device-plugin", "true")),
        _ => None,
    }
}

pub fn expects_other_plugin(node: &Node) -> bool {
    other_plugins_switch(node)
        .is_some_and(|(name, off)| node.labels().get(name).is_none_or(|value| value != off))
}

pub fn label_against_other_plugin(node: &Node) -> String {
    let unknown = "nvidia.com/gpu.deploy.device-plugin=false (for the GPU Operator's; for another, change its DaemonSet's selector)";
    other_plugins_switch(node).map_or(unknown.into(), |(name, off)| format!("{name}={off}"))
}

pub fn driver_remedy(labels: &BTreeMap<String, String>, count: usize) -> String {
    match Cloud::of(labels) {
        _ if labels.get("nvidia.com/gpu.deploy.driver").is_some_and(|value| value == "true") => "set gpuOperator.enabled in the chart's values".into(),
        Some((Cloud::Gke, pool)) => {
            let kind = labels.get("cloud.google.com/gke-accelerator").map_or("TYPE", |kind| kind);
            format!("gcloud container node-pools update {pool} --cluster CLUSTER --accelerator type={kind},count={count},gpu-driver-version=latest (or default)")
        }
        Some((Cloud::Eks, pool)) => format!("aws eks update-nodegroup-version --cluster-name CLUSTER --nodegroup-name {pool} --release-version RELEASE"),
        Some((Cloud::Aks, pool)) => format!("az aks nodepool upgrade --resource-group GROUP --cluster-name CLUSTER --name {pool} --node-image-only"),
        Some((Cloud::Oke, _)) => r#"oci ce node-pool update --node-pool-id ID --node-source-details '{"sourceType":"IMAGE","imageId":"IMAGE"}'"#.into(),
        Some((Cloud::Cce, pool)) => format!("set the driver of pool {pool} in CCE's GPU add-on, and restart the node"),
        Some((Cloud::Karpenter, pool)) => format!("choose another image in the node class of the NodePool {pool}"),
        None => "install that driver on the node".into(),
    }
}

/// Whether NVIDIA's MIG manager is at work on the node's cards.
pub fn is_being_divided(node: &Node) -> bool {
    node.labels()
        .get(MIG_MANAGER_STATE)
        .is_some_and(|state| ["pending", "rebooting"].contains(&state.as_str()))
}
