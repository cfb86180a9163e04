//! What an operator allows in a namespace.

use crate::names;
use crate::request::BadRequest;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

fn allows(namespace: &Namespace, label: &str, what: &str, annotation: &str) -> Result<(), BadRequest> {
    let is_allowed = namespace.labels().get(label).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let fix =
        format!("{what} needs an operator's `kubectl label namespace {} {label}=true`", namespace.name_any());
    is_allowed.then_some(()).ok_or_else(|| BadRequest::in_annotation(annotation, fix))
}

pub fn allows_high_priority(namespace: &Namespace) -> Result<(), BadRequest> {
    allows(namespace, names::ALLOW_HIGH_PRIORITY, "high priority", names::PRIORITY)
}

pub fn allows_resizing(namespace: &Namespace) -> Result<(), BadRequest> {
    allows(namespace, names::ALLOW_RESIZE, "resizing", names::RESIZE)
}

pub fn defaults_to_suspendable(namespace: &Namespace) -> bool {
    allows(namespace, names::SUSPENDABLE, "", "").is_ok()
}

/// Whether the namespace's annotation names the pod. A name that ends in `*` is a prefix.
pub fn runs_without_shim(namespace: &Namespace, pod: &str) -> bool {
    let mut names =
        namespace.annotations().get(names::WITHOUT_SHIM).into_iter().flat_map(|list| list.split([',', '\n']));
    names.any(|name| {
        name.trim().strip_suffix('*').map_or(name.trim() == pod, |prefix| pod.starts_with(prefix))
    })
}
