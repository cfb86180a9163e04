//! Makes the scheduler ask again about the pods that the extender has refused.
//!
//! The scheduler does so when it sees the cluster change, and otherwise after five minutes. But a refusal may
//! end without a change that the scheduler heeds: our watch catches up with a pod's end, or a disruption
//! budget relaxes. Any change to a running pod counts as news, so a replica changes a condition of its own
//! pod.

use crate::state::ControlPlane;
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Api, api::Patch};
use serde_json::json;
use std::time::Duration;
use tokio::time::timeout;

/// The scheduler's longest backoff, at which a busy cluster tries such pods anyway.
pub const INTERVAL: Duration = Duration::from_secs(10);
const CONDITION: &str = "gpuslice.io/RemindedScheduler";

/// Never returns. A pod that is refused again brings the next reminder, so none is sent while no pod waits.
pub async fn serve(plane: &ControlPlane, own_pod: &str, interval: Duration) {
    let pods = Api::<Pod>::default_namespaced(plane.client.clone());
    loop {
        plane.refused.notified().await;
        // The reminder waits until the refusals pause. The scheduler takes pods by priority, so if it were
        // reminded in mid-round, it would never come to the last ones.
        while timeout(interval, plane.refused.notified()).await.is_ok() {}
        let condition = json!({"type": CONDITION, "status": "True", "lastProbeTime": Timestamp::now()});
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        if let Err(cause) = pods.patch_status(own_pod, &Default::default(), &patch).await {
            tracing::warn!("cannot remind the scheduler of waiting pods: {cause}");
            plane.refused.notify_one();
        }
    }
}
