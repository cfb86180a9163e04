//! Whether the container runtime heeds CDI devices. One that does not starts the container without them, and says nothing.

use crate::api::cri::{StatusRequest, runtime_service_client::RuntimeServiceClient};
use crate::kubelet::client::connect;
use gpuslice_daemon::containers::rooted::resolve;
use k8s_openapi::api::core::v1::Node;
use std::path::Path;

/// Those of k3s and RKE2, k0s, MicroK8s, and the usual one.
const CONTAINERD_SOCKETS: [&str; 4] = [
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/containerd/containerd.sock",
];

/// Such as `containerd://1.7.2`.
pub fn runtime_of(node: &Node) -> Option<&str> {
    Some(&node.status.as_ref()?.node_info.as_ref()?.container_runtime_version)
}

async fn has_cdi_enabled(socket: &Path) -> Option<bool> {
    let status = RuntimeServiceClient::new(connect(socket).await.ok()?)
        .status(StatusRequest { verbose: true })
        .await
        .ok()?;
    serde_json::from_str::<serde_json::Value>(status.get_ref().info.get("config")?).ok()?["enableCDI"]
        .as_bool()
}

/// What the operator must do for the runtime to have CDI. None where it has, or does not tell.
pub async fn cdi_remedy(runtime: &str, host: &Path) -> Option<&'static str> {
    let version = runtime.strip_prefix("containerd://")?;
    if version
        .strip_prefix("1.")
        .and_then(|rest| rest.split('.').next()?.parse::<u32>().ok())
        .is_some_and(|minor| minor < 7)
    {
        return Some("upgrade it to 1.7, and set enable_cdi = true");
    }
    for socket in CONTAINERD_SOCKETS.iter().filter_map(|path| resolve(host, path.as_ref())) {
        if let Some(is_enabled) = has_cdi_enabled(&socket).await {
            return (!is_enabled).then_some("set enable_cdi = true in its settings, and restart it");
        }
    }
    None
}
