//! The amounts in a pod's resources.

use crate::names::MIG_PREFIX;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use std::collections::{BTreeMap, BTreeSet};

/// The pod's containers, init containers first. Each comes with the name of its list and its index there.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = (&'static str, usize, &Container)> {
    let lists = [
        ("initContainers", spec.init_containers.as_deref().unwrap_or_default()),
        ("containers", &spec.containers),
    ];
    lists
        .into_iter()
        .flat_map(|(field, list)| list.iter().enumerate().map(move |(index, one)| (field, index, one)))
}

/// A quantity's suffix, as a power of two and a power of ten.
fn powers_of(suffix: &str) -> Option<(u32, i32)> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|unit| *unit == suffix);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|unit| *unit == suffix);
    match (binary, decimal) {
        (Some(step), _) => Some((10 * (step as u32 + 1), 0)),
        (_, Some(step)) => Some((0, 3 * (step as i32 - 3))),
        _ => Some((0, suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into())),
    }
}

/// Reads a Kubernetes quantity, in thousandths. As in Kubernetes, the result is rounded up, and capped if
/// it is too large.
pub fn thousandths(text: &str) -> Option<u64> {
    let text = text.trim();
    let text = text.strip_prefix('+').unwrap_or(text);
    let suffix_start = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(suffix_start);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (twos, tens) = powers_of(suffix)?;
    let tens = tens + 3 - fraction.len() as i32;
    let scale = 10u128.saturating_pow(tens.unsigned_abs());
    let value = digits.saturating_mul(1 << twos);
    let value = if tens >= 0 { value.saturating_mul(scale) } else { value.div_ceil(scale) };
    Some(value.try_into().unwrap_or(u64::MAX))
}

/// The amount of `resource` that the container names, in thousandths.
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

/// The amount of `resource` in whole units. It is zero where the container names no valid amount.
pub fn count(container: &Container, resource: &str) -> u64 {
    named(container, resource).ok().flatten().unwrap_or(0) / 1000
}

/// Whether any container asks for one of the `resources`. An invalid amount counts as asking.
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

/// The container's limit on RAM or its pod's, whichever is lower, in bytes.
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
    // Sidecars and main containers keep running, so their requests add up. Other init containers end in turn.
    let mut lasting = 0u64;
    let mut peak = 0;
    for (list, _, container) in containers(spec) {
        let lists = container.resources.iter().flat_map(|resources| [&resources.requests, &resources.limits]);
        let own = lists.flatten().find_map(|list| thousandths(&list.get(resource)?.0));
        let while_running = lasting.saturating_add(own.unwrap_or(0));
        peak = while_running.max(peak);
        if list == "containers" || container.restart_policy.as_deref() == Some("Always") {
            lasting = while_running;
        }
    }
    peak
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_exactly() {
        for (text, expected) in [
            ("0.25", 250),
            (".5", 500),
            ("500m", 500),
            ("1u", 1),
            ("1.5Gi", 1_610_612_736_000),
            ("3e2", 300_000),
            ("+2k", 2_000_000),
            ("9007199254740993", 9_007_199_254_740_993_000),
            ("1Pi", 1000 << 50),
            ("8Ei", u64::MAX),
        ] {
            assert_eq!(thousandths(text), Some(expected), "{text}");
        }
        for text in ["", "-1", "Gi", "1.2.3", "4GB", "inf", "1e"] {
            assert_eq!(thousandths(text), None, "{text}");
        }
    }
}
