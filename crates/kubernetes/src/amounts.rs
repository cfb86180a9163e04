//! The amounts in a pod's resources.

use crate::names::MIG_PREFIX;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use std::collections::{BTreeMap, BTreeSet};

/// Each container with its field, init containers first.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = (&'static str, usize, &Container)> {
    let lists = [
        ("initContainers", spec.init_containers.as_deref().unwrap_or_default()),
        ("containers", &spec.containers),
    ];
    lists
        .into_iter()
        .flat_map(|(field, list)| list.iter().enumerate().map(move |(index, one)| (field, index, one)))
}

/// A Kubernetes quantity, in thousandths.
pub fn thousandths(text: &str) -> Option<u64> {
    let units = [
        ("Ki", 1024.0),
        ("Mi", 1024e0 * 1024.0),
        ("Gi", 1024e0f64.powi(3)),
        ("Ti", 1024e0f64.powi(4)),
        ("T", 1e12),
        ("m", 1e-3),
        ("k", 1e3),
        ("M", 1e6),
        ("G", 1e9),
        ("", 1.0),
    ];
    let (number, scale) =
        units.iter().find_map(|(unit, scale)| Some((text.trim().strip_suffix(unit)?, scale)))?;
    let value = number.parse::<f64>().ok()? * scale * 1000.0;
    (value >= 0.0).then_some((value - 1e-6).ceil() as u64)
}

/// In thousandths.
pub fn named(container: &Container, resource: &str) -> Result<Option<u64>, String> {
    let Some(resources) = &container.resources else { return Ok(None) };
    let read = |list: &Option<BTreeMap<String, Quantity>>| {
        let text = list.as_ref().and_then(|list| list.get(resource));
        let unreadable = |text| format!("{text:?} is no amount; give a number such as 40");
        text.map(|Quantity(text)| thousandths(text).ok_or_else(|| unreadable(text))).transpose()
    };
    match (read(&resources.limits)?, read(&resources.requests)?) {
        (Some(limit), Some(request)) if limit != request => {
            Err("the request differs from the limit; give only the limit".into())
        }
        (limit, request) => Ok(limit.or(request)),
    }
}

/// In whole units, and zero where the container does not name the resource.
pub fn count(container: &Container, resource: &str) -> u64 {
    named(container, resource).ok().flatten().unwrap_or(0) / 1000
}

/// Whether any container asks for some of any of them.
pub fn names_any(spec: &PodSpec, resources: &[&str]) -> bool {
    let names = |container, resource| !matches!(named(container, resource), Ok(None | Some(0)));
    containers(spec).any(|(.., container)| resources.iter().any(|resource| names(container, resource)))
}

/// The resources of MIG instances that the container asks for.
pub fn named_profiles(container: &Container) -> BTreeSet<&str> {
    let lists = container.resources.iter().flat_map(|resources| [&resources.limits, &resources.requests]);
    let names = lists.flatten().flat_map(|list| list.keys()).map(String::as_str);
    names.filter(|name| name.starts_with(MIG_PREFIX) && count(container, name) > 0).collect()
}

fn amount_in(list: Option<&BTreeMap<String, Quantity>>, resource: &str) -> Option<u64> {
    thousandths(&list?.get(resource)?.0)
}

/// In bytes: the container's own limit or its pod's, whichever is lower.
pub fn ram_limit(spec: &PodSpec, container: &Container) -> Option<u64> {
    let levels = container.resources.iter().chain(&spec.resources);
    levels.filter_map(|resources| Some(amount_in(resources.limits.as_ref(), "memory")? / 1000)).min()
}

/// A pod's request at its peak, as Kubernetes counts it, in thousandths.
pub fn peak_request(spec: &PodSpec, resource: &str) -> u64 {
    let of_pod =
        spec.resources.as_ref().and_then(|resources| amount_in(resources.requests.as_ref(), resource));
    let overhead = amount_in(spec.overhead.as_ref(), resource).unwrap_or(0);
    of_pod.unwrap_or_else(|| peak_of_containers(spec, resource)).saturating_add(overhead)
}

fn peak_of_containers(spec: &PodSpec, resource: &str) -> u64 {
    let (mut lasting, mut peak) = (0u64, 0);
    for (list, _, container) in containers(spec) {
        let lists = container.resources.iter().flat_map(|resources| [&resources.requests, &resources.limits]);
        let own = lists.flatten().find_map(|list| thousandths(&list.get(resource)?.0));
        let with_it = lasting.saturating_add(own.unwrap_or(0));
        peak = with_it.max(peak);
        if list == "containers" || container.restart_policy.as_deref() == Some("Always") {
            lasting = with_it;
        }
    }
    peak
}
