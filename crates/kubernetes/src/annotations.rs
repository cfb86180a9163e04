//! Reads and writes annotations.

use crate::names::CARDS;
use gpuslice_allocation::Placement;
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

pub fn placement_text(placement: &Placement) -> String {
    serde_json::to_string(placement).expect("it is plain data")
}
