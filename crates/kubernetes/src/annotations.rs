//! Reads and writes annotations.

use crate::amounts::{containers, count, named_profiles};
use crate::names::{BLOCK_MIB, BLOCKS, CARDS, CONVERTED, GPUS, VGPU_COUNT};
use gpuslice_allocation::{Placed, Placement};
use k8s_openapi::api::core::v1::{Container, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// The version of the JSON in our annotations.
pub const ANNOTATION_VERSION: u32 = 1;

pub fn annotation<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    Some(metadata.annotations.as_ref()?.get(name)?.trim()).filter(|text| !text.is_empty())
}

pub fn placement_of(pod: &ObjectMeta) -> Option<Placement> {
    let placement: Placement = serde_json::from_str(annotation(pod, CARDS)?).ok()?;
    (placement.version <= ANNOTATION_VERSION).then_some(placement)
}

/// Whether the container's resources cover the cards that the pod's annotation gives it.
fn is_covered_by_resources(placed: &Placed, container: &Container, pod: &Pod) -> bool {
    let cards = placed.cards.len() as u64;
    if placed.whole {
        let instances = named_profiles(container).into_iter().map(|resource| count(container, resource));
        return cards <= instances.fold(count(container, GPUS), u64::max);
    }
    let blocks = count(container, BLOCKS);
    if blocks == 0 {
        return cards <= count(container, VGPU_COUNT);
    }
    // A running pod's slice may have been resized. Its node wrote the annotation before the pod could start.
    let has_started = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"));
    let mib: u64 = placed.cards.iter().map(|grant| u64::from(grant.mib)).sum();
    has_started || mib <= blocks.saturating_mul(BLOCK_MIB) || annotation(&pod.metadata, CONVERTED).is_some()
}

/// The placement in the pod's annotation. Anyone can write that annotation, so containers whose resources do
/// not cover their cards are left out.
pub fn booked_placement(pod: &Pod) -> Option<Placement> {
    let mut placement = placement_of(&pod.metadata)?;
    let spec = pod.spec.as_ref()?;
    placement.containers.retain(|placed| {
        containers(spec).any(|(.., container)| {
            container.name == placed.container && is_covered_by_resources(placed, container, pod)
        })
    });
    Some(placement).filter(|placement| !placement.containers.is_empty())
}

pub fn placement_text(placement: &Placement) -> String {
    serde_json::to_string(placement).expect("it is plain data")
}
