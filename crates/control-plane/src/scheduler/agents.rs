//! Tracks which nodes have no agent now. For ten seconds the kubelet goes on offering a dead plugin's
//! resources, and fails every pod that comes for them. A dead node stays `Ready` for most of a minute.
//! No I/O.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

pub const PORT: u16 = 2112;
/// After this time Kubernetes has tainted a dead node. So a silent node that is still offered only has its
/// port blocked.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// An agent, as its pod's status shows it.
pub struct Agent {
    pub uid: String,
    pub address: Option<SocketAddr>,
    pub is_ready: bool,
}

impl Agent {
    /// Returns None for a pod that is not an agent's. `namespace` is the chart's.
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

/// The outcome of the connections to an agent so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    #[default]
    Untried,
    /// A network policy may drop each attempt, so silence says nothing of this node.
    Blocked,
    Answers,
    SilentSince(Instant),
}

impl Reach {
    pub fn after_attempt(self, has_answered: bool, now: Instant) -> Self {
        match self {
            _ if has_answered => Self::Answers,
            Self::Answers => Self::SilentSince(now),
            Self::SilentSince(since) if now - since < LONGEST_SILENCE => self,
            _ => Self::Blocked,
        }
    }

    pub fn is_silent(self) -> bool {
        matches!(self, Self::SilentSince(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_has_answered_is_taken_for_dead_and_not_for_ever() {
        let mut reach = Reach::Untried;
        let start = Instant::now();
        let attempts = [(0, false), (1, true), (2, false), (61, false), (63, false), (64, false)];
        let silences = attempts.map(|(second, has_answered)| {
            reach = reach.after_attempt(has_answered, start + Duration::from_secs(second));
            reach.is_silent()
        });
        assert_eq!(silences, [false, false, true, true, false, false]);
    }
}
