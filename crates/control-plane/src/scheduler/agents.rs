//! Which nodes have no agent now. For ten seconds the kubelet goes on offering a dead plugin's resources,
//! and fails every pod that comes for them.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

pub const PORT: u16 = 2112;
/// A network policy may drop the attempt, which says nothing of the agent.
const PATIENCE: Duration = Duration::from_millis(100);

/// What an agent's pod says.
pub struct Agent {
    pub uid: String,
    pub address: Option<SocketAddr>,
    pub is_ready: bool,
}

impl Agent {
    /// None for any other pod. `namespace` is the chart's.
    pub fn of(pod: &Pod, namespace: &str) -> Option<Self> {
        let is_agent = pod.metadata.namespace.as_deref() == Some(namespace)
            && pod.labels().get("app.kubernetes.io/name").is_some_and(|name| name == "gpuslice-node");
        let status = pod.status.as_ref().filter(|_| is_agent)?;
        let address = status.pod_ip.as_ref().and_then(|address| address.parse::<IpAddr>().ok());
        let mut containers = status.container_statuses.iter().flatten();
        Some(Self {
            uid: pod.uid()?,
            address: address.map(|address| (address, PORT).into()),
            is_ready: containers.any(|container| container.name == "node" && container.ready),
        })
    }
}

/// The pod's status shows a crash a second or two later, in which a Deployment loses dozens of pods.
pub async fn refuses_connections(address: SocketAddr) -> bool {
    let attempt = tokio::time::timeout(PATIENCE, tokio::net::TcpStream::connect(address)).await;
    matches!(attempt, Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused)
}
