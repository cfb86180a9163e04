//! Which pods and containers use a claim. No I/O.

use crate::cluster::cache::Pods;
use gpuslice_admin::api::Container;
use gpuslice_allocation::Bytes;
use gpuslice_kubernetes::{containers, ram_holds, ram_limit};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

/// The name of the claim that the pod calls `own_name`.
fn claim_named<'a>(pod: &'a Pod, own_name: &str) -> Option<&'a str> {
    let given = pod.spec.as_ref()?.resource_claims.as_ref()?.iter().find(|claim| claim.name == own_name)?;
    let generated =
        || pod.status.as_ref()?.resource_claim_statuses.as_ref()?.iter().find(|claim| claim.name == own_name);
    given.resource_claim_name.as_deref().or_else(|| generated()?.resource_claim_name.as_deref())
}

/// The pod's uses of claims. Each is a container, a claim, and the request in that claim if the container
/// names one.
pub fn uses(pod: &Pod) -> impl Iterator<Item = (&str, &str, Option<&str>)> {
    pod.spec.iter().flat_map(containers).flat_map(move |(.., container)| {
        let claims = container.resources.iter().flat_map(|resources| resources.claims.iter().flatten());
        claims.filter_map(move |used| {
            Some((&*container.name, claim_named(pod, &used.name)?, used.request.as_deref()))
        })
    })
}

/// Whether a container that has `chosen` a request from a claim takes this one. Choosing none takes all.
pub fn takes(chosen: Option<&str>, request: &str) -> bool {
    chosen.is_none_or(|chosen| chosen.split('/').next() == Some(request))
}

/// Why the request's slice could never move to the host, if one of the pod's containers has no RAM for it.
pub fn lack_of_ram(pod: &Pod, claim: &str, request: &str, slice: Bytes) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let is_user = |name: &str| {
        uses(pod)
            .any(|(container, used, chosen)| container == name && used == claim && takes(chosen, request))
    };
    containers(spec).filter(|(.., container)| is_user(&container.name)).find_map(|(.., container)| {
        let limit = ram_limit(spec, container).map(Bytes).filter(|limit| !ram_holds(*limit, slice))?;
        Some(format!(
            "container {} of pod {} has a memory limit of {limit}, with no room for the slice; to have it suspended, add {slice} to that limit",
            container.name,
            pod.name_any()
        ))
    })
}

/// Whether the claim was made from a template for this pod, and no other has it. The kubelet prepares a
/// claim only for its first pod, so only such a claim can be given what is meant for one pod.
pub fn is_only_for(claim: &ResourceClaim, pod_uid: &str) -> bool {
    let mut consumers = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    claim.owner_references().iter().any(|owner| owner.uid == pod_uid)
        && consumers.all(|consumer| consumer.uid == pod_uid)
}

/// Another pod that uses the same claim as `first`, the claim's tenant, whose name is `CLAIM/REQUEST`.
pub fn another_user<'a>(first: &Container, pods: &'a Pods) -> Option<&'a Pod> {
    let neighbours = pods
        .iter()
        .filter(|(uid, pod)| **uid != first.pod_uid && pod.namespace().as_ref() == Some(&first.namespace));
    let uses_it = |pod: &&Pod| uses(pod).any(|(_, claim, _)| first.name.split('/').next() == Some(claim));
    neighbours.map(|(_, pod)| &**pod).find(uses_it)
}
