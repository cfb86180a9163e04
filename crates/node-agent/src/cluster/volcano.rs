//! The node's side of Volcano's vGPU protocol. No I/O.

use crate::kubelet::checkpoint::Entry;
use gpuslice_allocation::{Card, CardGrant, Occupancy, Placed, Placement, Role};
use gpuslice_kubernetes::{ANNOTATION_VERSION, annotation, count, names::*};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

/// The annotation by which Volcano locks a node for each pod that it binds. The agent needs no such lock.
pub const LOCK: &str = "hamivgpu";
const ASSIGNMENT: &str = "volcano.sh/vgpu-ids-new";
const PHASE: &str = "volcano.sh/bind-phase";

/// The names of the containers that ask in Volcano's resources.
fn askers(pod: &Pod) -> impl Iterator<Item = &String> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers.filter(|container| count(container, VGPU_COUNT) > 0).map(|container| &container.name)
}

/// The cards that Volcano chose for the pod. Volcano writes one group for each container that asks, in order.
pub fn assignment(pod: &Pod) -> Option<Placement> {
    let grant = |card: &str| {
        let fields: Vec<&str> = card.split(',').collect();
        Some(CardGrant { uuid: fields.first()?.to_string(), mib: fields.get(2)?.parse().ok()? })
    };
    let placed = |(container, group): (&String, &str)| Placed {
        container: container.clone(),
        role: Role::Main,
        cards: group.split(':').filter_map(grant).collect(),
        core: None,
        whole: false,
        suspendable: false,
    };
    let groups = annotation(&pod.metadata, ASSIGNMENT)?.split(';');
    Some(Placement { version: ANNOTATION_VERSION, containers: askers(pod).zip(groups).map(placed).collect() })
}

/// The annotation that offers the cards to Volcano. Volcano subtracts its own pods from the amounts, and
/// knows of no other pods. So each card is given with what is free, plus what Volcano's pods have.
pub fn register<'a>(cards: &[Card], pods: impl Iterator<Item = &'a Pod>) -> String {
    let assignments: Vec<Placement> = pods.filter_map(assignment).collect();
    let line = |Card { uuid, model, load }: &Card| {
        let grants =
            assignments.iter().flat_map(|assignment| &assignment.containers).flat_map(|placed| &placed.cards);
        let own: Vec<u64> =
            grants.filter(|grant| grant.uuid == *uuid).map(|grant| grant.mib.into()).collect();
        let mib = ((load.free().0 >> 20) + own.iter().sum::<u64>()).min(load.bookable.0 >> 20);
        // Volcano ignores the field for health, so a card that is closed gets no free slots.
        let slots = own.len() + if load.is_open_to(Occupancy::Pods) { load.slots_free() as usize } else { 0 };
        format!("{uuid},{slots},{mib},NVIDIA-{},{},hami-core:", model.replace([',', ':'], " "), !load.faulty)
    };
    cards.iter().map(line).collect()
}

/// The node's extended resources for Volcano. As device ids, a large node's MiB would not fit the kubelet's
/// largest message.
pub fn capacity(cards: &[Card]) -> [(&'static str, u64); 2] {
    [
        (VGPU_MEMORY, cards.iter().map(|card| card.load.bookable.0 >> 20).sum()),
        (VGPU_CORES, 100 * cards.len() as u64),
    ]
}

/// The annotations that tell Volcano that a pod has its cards. None until the kubelet has given them, and
/// after Volcano has been told.
pub fn receipt(pod: &Pod, entries: &[Entry]) -> Option<Value> {
    let has_entry =
        |name: &String| entries.iter().any(|entry| entry.is_for(pod, name) && entry.resource == VGPU_COUNT);
    if annotation(&pod.metadata, PHASE) != Some("allocating") || !askers(pod).all(has_entry) {
        return None;
    }
    Some(json!({
        PHASE: "success",
        "volcano.sh/devices-to-allocate": ";".repeat(askers(pod).count().saturating_sub(1)),
        "volcano.sh/vgpu-time": u64::MAX.to_string(),
    }))
}
