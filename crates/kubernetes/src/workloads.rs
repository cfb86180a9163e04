//! The workload that a pod belongs to, as far as the pod itself tells.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

/// The most minutes between a CronJob's due time and its pod's creation. A Job whose name only happens to end
/// in a number, such as a date, is much further off.
const LONGEST_CRON_DELAY: u64 = 31 * 24 * 60;

/// A CronJob names its Jobs by the minute since 1970 at which they were due.
fn cron_job_of<'a>(job: &'a str, pod: &Pod) -> Option<&'a str> {
    let (name, due) = job.rsplit_once('-')?;
    let created = pod.creation_timestamp()?.0.as_second() / 60;
    (created.abs_diff(due.parse().ok()?) < LONGEST_CRON_DELAY).then_some(name)
}

fn deployment_of<'a>(replica_set: &'a str, pod: &Pod) -> Option<&'a str> {
    replica_set.strip_suffix(pod.labels().get("pod-template-hash")?.as_str())?.strip_suffix('-')
}

/// The pod's workload as kubectl would name it, such as `deployment/web`.
pub fn workload_of(pod: &Pod) -> String {
    let Some(owner) = pod.owner_references().iter().find(|owner| owner.controller == Some(true)) else {
        return format!("pod/{}", pod.name_any());
    };
    let parent = match &*owner.kind {
        "ReplicaSet" => deployment_of(&owner.name, pod).map(|name| format!("deployment/{name}")),
        "Job" => cron_job_of(&owner.name, pod).map(|name| format!("cronjob/{name}")),
        _ => None,
    };
    parent.unwrap_or_else(|| format!("{}/{}", owner.kind.to_lowercase(), owner.name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    #[test]
    fn replicas_and_runs_count_for_what_made_them() {
        for (kind, name, expected) in [
            ("ReplicaSet", "web-5d9c", "deployment/web"),
            ("ReplicaSet", "web", "replicaset/web"),
            ("Job", "nightly-29453760", "cronjob/nightly"),
            ("Job", "train-20260101", "job/train-20260101"),
        ] {
            let owner =
                json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": "1", "controller": true});
            let labels = json!({"pod-template-hash": "5d9c"});
            let metadata = json!({"ownerReferences": [owner], "labels": labels, "creationTimestamp": "2026-01-01T00:00:09Z"});
            assert_eq!(workload_of(&from_value(json!({"metadata": metadata})).unwrap()), expected);
        }
    }
}
