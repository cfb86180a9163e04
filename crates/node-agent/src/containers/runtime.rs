//! Finds out whether the container runtime heeds CDI devices. A runtime that does not starts the container
//! without them, and says nothing.

use crate::api::cri::{StatusRequest, runtime_service_client::RuntimeServiceClient};
use crate::kubelet::client::connect;
use anyhow::Result;
use gpuslice_daemon::containers::rooted::resolve;
use k8s_openapi::api::core::v1::Node;
use std::path::Path;
use tonic::{Code, Status};

/// The sockets of k3s and RKE2, of k0s and of MicroK8s, and the usual one.
const CONTAINERD_SOCKETS: [&str; 4] = [
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/containerd/containerd.sock",
];

/// The node's container runtime, such as `containerd://1.7.2`.
pub fn runtime_of(node: &Node) -> Option<&str> {
    Some(&node.status.as_ref()?.node_info.as_ref()?.container_runtime_version)
}

/// Returns an error where containerd does not answer, and None where its answer does not say.
async fn has_cdi_enabled(socket: &Path) -> Result<Option<bool>> {
    let mut runtime = RuntimeServiceClient::new(connect(socket).await?);
    let status = runtime.status(StatusRequest { verbose: true }).await?.into_inner();
    let config =
        status.info.get("config").and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
    Ok(config.and_then(|config| config["enableCDI"].as_bool()))
}

/// The step that the operator must take for the runtime to have CDI. Returns None where the runtime has CDI
/// or does not tell, and an error while it cannot be asked, as in the middle of its restart.
pub async fn cdi_remedy(runtime: &str, host: &Path) -> Result<Option<&'static str>> {
    let Some(version) = runtime.strip_prefix("containerd://") else { return Ok(None) };
    let minor = version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    if minor.is_some_and(|minor| minor < 7) {
        return Ok(Some("upgrade it to 1.7, and set enable_cdi = true"));
    }
    let is_unimplemented = |cause: &anyhow::Error| {
        cause.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::Unimplemented)
    };
    let mut outcome = Ok(None);
    for socket in CONTAINERD_SOCKETS.iter().filter_map(|path| resolve(host, path.as_ref())) {
        match has_cdi_enabled(&socket).await {
            Ok(Some(false)) => return Ok(Some("set enable_cdi = true in its settings, and restart it")),
            Ok(_) => return Ok(None),
            // This is Docker's containerd, which serves no kubelet.
            Err(cause) if is_unimplemented(&cause) => {}
            Err(cause) => outcome = Err(cause.context("containerd does not answer")),
        }
    }
    outcome
}
