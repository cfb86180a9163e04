//! The pods that the scheduler has given up on for want of cards, and that displacement may help. No I/O.

use crate::scheduler::suitability;
use gpuslice_kubernetes::names::*;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};
use tokio::sync::Notify;

pub const CARD_RESOURCES: [&str; 4] = [GPUS, BLOCKS, CORES, SLICES];

/// Whether the scheduler's message blames a lack of cards. It may instead have a reason that no eviction
/// mends.
fn lacks_cards(pod: &Pod) -> bool {
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut messages = conditions.filter_map(|condition| condition.message.as_ref());
    messages
        .any(|message| CARD_RESOURCES.iter().any(|name| message.contains(&format!("Insufficient {name}"))))
}

#[derive(Default)]
pub struct Waiting {
    /// The pods by UID, each with whether it has changed since it was last tried.
    pods: Mutex<HashMap<String, (Arc<Pod>, bool)>>,
    pub news: Notify,
}

impl Waiting {
    /// Notes a pod that the scheduler has found no node for, if displacement may help it.
    pub fn note(&self, pod: &Pod) {
        let uid = pod.uid().unwrap_or_default();
        let is_preempting = pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some());
        if is_preempting || !lacks_cards(pod) || !pod.spec.as_ref().is_some_and(suitability::can_be_judged) {
            return self.forget(&uid);
        }
        let mut pod = Pod { status: None, ..pod.clone() };
        pod.metadata.managed_fields = None;
        self.pods.lock().insert(uid, (pod.into(), true));
        self.news.notify_one();
    }

    pub fn forget(&self, uid: &str) {
        self.pods.lock().remove(uid);
    }

    /// The pods that have changed since the last call, or `all` of them. The most important come first.
    pub fn due(&self, all: bool) -> Vec<Arc<Pod>> {
        let mut pods = Vec::new();
        for (pod, has_changed) in self.pods.lock().values_mut() {
            if *has_changed || all {
                pods.push(pod.clone());
            }
            *has_changed = false;
        }
        pods.sort_by_key(|pod| std::cmp::Reverse(pod.spec.as_ref().and_then(|spec| spec.priority)));
        pods
    }
}
