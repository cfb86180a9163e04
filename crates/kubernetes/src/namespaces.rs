//! The permissions and defaults that an operator sets on a namespace.

use crate::names;
use crate::request::BadRequest;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

fn is_label_true(namespace: &Namespace, label: &str) -> bool {
    namespace.labels().get(label).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn allows(namespace: &Namespace, label: &str, what: &str, annotation: &str) -> Result<(), BadRequest> {
    if is_label_true(namespace, label) {
        return Ok(());
    }
    let fix =
        format!("{what} needs an operator's `kubectl label namespace {} {label}=true`", namespace.name_any());
    Err(BadRequest::in_annotation(annotation, fix))
}

pub fn allows_high_priority(namespace: &Namespace) -> Result<(), BadRequest> {
    allows(namespace, names::ALLOW_HIGH_PRIORITY, "high priority", names::PRIORITY)
}

pub fn allows_resizing(namespace: &Namespace) -> Result<(), BadRequest> {
    allows(namespace, names::ALLOW_RESIZE, "resizing", names::RESIZE)
}

pub fn defaults_to_suspendable(namespace: &Namespace) -> bool {
    is_label_true(namespace, names::SUSPENDABLE)
}

/// Whether the namespace's annotation names the pod. A name that ends in `*` is a prefix.
pub fn runs_without_shim(namespace: &Namespace, pod: &str) -> bool {
    let Some(list) = namespace.annotations().get(names::WITHOUT_SHIM) else { return false };
    list.split([',', '\n']).map(str::trim).any(|name| match name.strip_suffix('*') {
        Some(prefix) => pod.starts_with(prefix),
        None => name == pod,
    })
}
