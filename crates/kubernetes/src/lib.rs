//! What the node agent and the control plane agree on. All is pure but `watch` and `events`.

mod amounts;
mod demand;
mod dialects;
pub mod events;
mod filters;
pub mod names;
mod packing;
mod placement;
mod pools;
mod quota;
mod report;
mod resizing;
pub mod watch;

pub use amounts::{containers, count, names_any, thousandths};
pub use demand::{BadRequest, Demand, Need, Role, Size, Want, annotation};
pub use dialects::{Conversion, Conversions, Dialect};
pub use packing::{Card, Fit, Preferences, Shortage, fit};
pub use placement::{CardGrant, Placed, Placement};
pub use pools::{BadPool, Cloud, Pool, Pools};
pub use quota::{Allowance, Charge, Kind};
pub use report::{CardReport, NodeReport, State};
pub use resizing::{Resize, resizes};

use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;

/// The version of the JSON in our annotations.
pub const ANNOTATION_VERSION: u32 = 1;

/// A pod that is being deleted still runs, and so still counts.
pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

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

/// Whether the namespace's annotation names the pod. A name that ends in `*` is a prefix.
pub fn runs_without_shim(namespace: &Namespace, pod: &str) -> bool {
    let mut names =
        namespace.annotations().get(names::WITHOUT_SHIM).into_iter().flat_map(|list| list.split([',', '\n']));
    names.any(|name| {
        name.trim().strip_suffix('*').map_or(name.trim() == pod, |prefix| pod.starts_with(prefix))
    })
}
