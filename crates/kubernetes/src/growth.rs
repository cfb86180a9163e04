//! The annotations that give a slice a request and a limit: ours, and those of KAI and Run:ai.

use crate::amounts::{containers, thousandths};
use crate::annotations::annotation;
use crate::names::{GROWN, KAI_LIMIT, KAI_OF_CONTAINER, KAI_REQUEST, MEMORY_LIMIT};
use crate::request::BadRequest;
use gpuslice_allocation::{Bytes, Memory};
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Each of KAI's annotations, with the container that it names.
pub fn kai_annotations(metadata: &ObjectMeta) -> impl Iterator<Item = (&str, &str)> {
    metadata.annotations.iter().flatten().filter_map(|(name, _)| {
        let rest = name.strip_prefix(KAI_OF_CONTAINER)?;
        Some((&**name, rest.strip_suffix(KAI_REQUEST).or(rest.strip_suffix(KAI_LIMIT))?))
    })
}

/// Reads one of KAI's sizes for a container. The size is a Kubernetes quantity, in which `G` is decimal.
fn kai_amount(metadata: &ObjectMeta, container: &str, ending: &str) -> Result<Option<Bytes>, BadRequest> {
    let name = format!("{KAI_OF_CONTAINER}{container}{ending}");
    let Some(text) = annotation(metadata, &name) else { return Ok(None) };
    match thousandths(text).map(|amount| (amount / 1000).div_ceil(1 << 20)) {
        Some(mib @ 2..=0x10_0000) => Ok(Some(Bytes::mib(mib))),
        _ => Err(BadRequest::in_annotation(&name, "give a size with its unit, such as 4Gi")),
    }
}

/// Without a request, the limit is the request.
pub fn kai_request(metadata: &ObjectMeta, container: &str) -> Result<Option<Bytes>, BadRequest> {
    Ok(kai_amount(metadata, container, KAI_REQUEST)?.or(kai_amount(metadata, container, KAI_LIMIT)?))
}

/// How far the slices of all the pod's containers and claims may grow.
pub fn pods_memory_limit(metadata: &ObjectMeta) -> Result<Option<Memory>, BadRequest> {
    let limit = annotation(metadata, MEMORY_LIMIT).map(str::parse).transpose();
    limit.map_err(|problem| BadRequest::in_annotation(MEMORY_LIMIT, problem))
}

/// How far the container's slice may grow. The container's own limit overrides the pod's.
pub fn memory_limit(metadata: &ObjectMeta, container: &str) -> Result<Option<Memory>, BadRequest> {
    Ok(kai_amount(metadata, container, KAI_LIMIT)?.map(Memory::Amount).or(pods_memory_limit(metadata)?))
}

/// Checks the annotations for requests and limits of a new pod or template.
pub fn check_limits(metadata: &ObjectMeta, spec: &PodSpec) -> Result<(), BadRequest> {
    pods_memory_limit(metadata)?;
    for (name, named) in kai_annotations(metadata) {
        if containers(spec).all(|(.., container)| container.name != named) {
            return Err(BadRequest::in_annotation(name, "name one of the pod's containers"));
        }
        let limit = kai_amount(metadata, named, KAI_LIMIT)?;
        if limit.is_some() && limit < kai_request(metadata, named)? {
            return Err(BadRequest::in_annotation(name, "the limit is below the request; raise it"));
        }
    }
    Ok(())
}

pub fn blocks_grown(metadata: &ObjectMeta) -> u64 {
    annotation(metadata, GROWN).and_then(|text| text.parse().ok()).unwrap_or(0)
}
