//! Puts the API server's nodes and pods into the cache. No I/O.

use crate::scheduler::cache::{PodInfo, SchedulerCache};
use crate::scheduler::decisions::{full_name, millicpu_of};
use crate::scheduler::suitability::allocatable;
use gpuslice_kubernetes::{NodeReport, booked_placement, names::HAMI_REGISTER};
use k8s_openapi::api::core::v1::{Node, NodeStatus, Pod};
use kube::{ResourceExt, api::ObjectMeta};

fn trimmed(node: &Node) -> Node {
    let name = node.metadata.name.clone();
    let labels = node.metadata.labels.clone();
    let allocatable = node.status.as_ref().and_then(|status| status.allocatable.clone());
    Node {
        metadata: ObjectMeta { name, labels, ..ObjectMeta::default() },
        spec: node.spec.clone(),
        status: Some(NodeStatus { allocatable, ..NodeStatus::default() }),
    }
}

impl SchedulerCache {
    pub fn note_node(&mut self, node: &Node) {
        let name = node.name_any();
        self.set_node(&name, NodeReport::of(&node.metadata), node.labels().clone());
        self.set_millicpu(&name, allocatable(node, "cpu"));
        self.hami_nodes.remove(&name);
        if node.annotations().contains_key(HAMI_REGISTER) {
            self.hami_nodes.insert(name.clone());
        }
        self.node_objects.insert(name, trimmed(node));
    }

    pub fn forget_node(&mut self, name: &str) {
        self.set_node(name, None, Default::default());
        self.hami_nodes.remove(name);
        self.node_objects.remove(name);
    }

    pub fn note_bound_pod(&mut self, pod: &Pod, node: &str) {
        let uid = pod.uid().unwrap_or_default();
        let millicpu = millicpu_of(pod);
        self.anti_affinities.note(pod, node);
        self.budgets.note_pod(pod, node);
        if let Some(placement) = booked_placement(pod) {
            let info = PodInfo {
                placement,
                name: full_name(pod).into(),
                priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0),
                millicpu,
                is_leaving: pod.metadata.deletion_timestamp.is_some(),
                binding_since: None,
            };
            self.add_pod(&uid, node, info);
        } else {
            self.add_bystander(&uid, node, millicpu);
        }
        // A bystander's claims may have grown too.
        self.note_growth(&uid, pod);
    }
}
