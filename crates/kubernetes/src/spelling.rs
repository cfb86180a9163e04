//! Names that look like ours, and that nothing would read.

use crate::amounts::containers;
use crate::names::*;
use crate::request::BadRequest;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

const OWN_PREFIX: &str = "gpuslice.io/";
const USER_ANNOTATIONS: [&str; 11] = [
    MEMORY_LIMIT,
    MODELS,
    EXCLUDED_MODELS,
    UUIDS,
    EXCLUDED_UUIDS,
    PLACEMENT,
    PRIORITY,
    RESIZE,
    SUSPENDABLE,
    CUDA_COMPAT,
    ISOLATED,
];
const TYPED_RESOURCES: [&str; 3] = [MEMORY, BLOCKS, CORES];
/// Volcano's older plugin offers these resources, so they are no misspellings.
const OTHERS_RESOURCES: [&str; 2] = ["volcano.sh/gpu-memory", "volcano.sh/gpu-number"];

fn nearest(typed: &str, known: &[&'static str]) -> &'static str {
    let stem = |name: &str| name.rsplit('/').next().unwrap_or(name).to_lowercase().replace("gpu-", "");
    let likeness = |name: &&str| (strsim::jaro_winkler(&stem(typed), &stem(name)) * 1000.0) as u32;
    known.iter().copied().max_by_key(likeness).unwrap_or_default()
}

/// Refuses unknown names under our prefix. Other prefixes are not ours to rule, so they only get warnings.
pub fn check_spelling(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Vec<String>, BadRequest> {
    let mut warnings = Vec::new();
    for name in metadata.annotations.iter().flat_map(|all| all.keys()).map(String::as_str) {
        let is_known = USER_ANNOTATIONS.contains(&name)
            || [CARDS, CONVERTED, MARKED, COUNTED, GROWN, ACCESS_KEY].contains(&name);
        if [WITHOUT_SHIM, ALLOW_RESIZE, ALLOW_HIGH_PRIORITY].contains(&name) {
            return Err(BadRequest::in_annotation(
                name,
                "an operator sets this on the namespace; remove it here",
            ));
        }
        if name.starts_with(OWN_PREFIX) && !is_known {
            let meant = nearest(name, &USER_ANNOTATIONS);
            return Err(BadRequest::in_annotation(
                name,
                format!("there is no such annotation; the nearest is {meant}"),
            ));
        }
        if name == CARD_COUNT && metadata.labels.as_ref().is_none_or(|labels| !labels.contains_key(name)) {
            warnings.push(format!("{CARD_COUNT} has no effect as an annotation; make it a label"));
        }
    }
    for (list, index, container) in containers(spec) {
        let limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
        for name in limits.map(|(name, _)| name.as_str()).filter(|name| !TYPED_RESOURCES.contains(name)) {
            if name.starts_with(OWN_PREFIX) && name != SLICES {
                return Err(BadRequest {
                    field: format!("spec.{list}[{index}].resources.limits[{name}]"),
                    problem: format!(
                        "there is no such resource; the nearest is {}",
                        nearest(name, &TYPED_RESOURCES)
                    ),
                });
            }
            if name == CARD_COUNT {
                warnings.push(format!("no node offers {name} as a resource; make it a label"));
            } else if name.starts_with("volcano.sh/gpu-") && !OTHERS_RESOURCES.contains(&name) {
                let meant = nearest(name, &[BLOCKS, CORES]);
                warnings.push(format!("no node offers {name}, so the pod will wait for good; write {meant}"));
            }
        }
    }
    Ok(warnings)
}
