//! Reads and writes annotations.

use crate::amounts::{containers, count, named_profiles};
use crate::names::{BLOCK_MIB, BLOCKS, CARDS, CONVERTED, GPUS, VGPU_COUNT};
use gpuslice_allocation::{Placed, Placement};
use k8s_openapi::api::core::v1::Pod;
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

/// The annotation as far as the pod's resources bear it out, since anyone can write one. A container starts
/// only once its node has written the truth there, and only then can it grow.
pub fn booked_placement(pod: &Pod) -> Option<Placement> {
    let (mut placement, spec) = (placement_of(&pod.metadata)?, pod.spec.as_ref()?);
    let has_started = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"));
    let is_borne_out = |placed: &Placed| {
        containers(spec).filter(|(.., container)| container.name == placed.container).any(
            |(.., container)| {
                let [blocks, gpus, vgpus] =
                    [BLOCKS, GPUS, VGPU_COUNT].map(|resource| count(container, resource));
                let (cards, mib) = (
                    placed.cards.len() as u64,
                    placed.cards.iter().map(|grant| u64::from(grant.mib)).sum::<u64>(),
                );
                let instances =
                    named_profiles(container).into_iter().map(|resource| count(container, resource));
                match blocks {
                    _ if placed.whole => cards <= instances.fold(gpus, u64::max),
                    0 => cards <= vgpus,
                    _ => {
                        has_started
                            || mib <= blocks.saturating_mul(BLOCK_MIB)
                            || annotation(&pod.metadata, CONVERTED).is_some()
                    }
                }
            },
        )
    };
    placement.containers.retain(is_borne_out);
    Some(placement).filter(|placement| !placement.containers.is_empty())
}

pub fn placement_text(placement: &Placement) -> String {
    serde_json::to_string(placement).expect("it is plain data")
}
