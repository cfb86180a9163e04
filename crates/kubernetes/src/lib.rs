//! The requests, names and reports that the node agent and the control plane share. Only `watch` and `events`
//! do I/O.

mod amounts;
mod annotations;
mod demand;
mod dialects;
pub mod events;
mod filters;
mod growth;
mod instances;
mod link_table;
pub mod names;
mod namespaces;
mod packing;
mod pools;
mod quota;
mod quota_names;
mod report;
mod request;
mod resizing;
mod spelling;
pub mod watch;
mod workloads;

pub use amounts::{containers, count, named_profiles, names_any, peak_request, ram_limit, thousandths};
pub use annotations::{ANNOTATION_VERSION, annotation, booked_placement, placement_of, placement_text};
pub use demand::{Demand, Need, ram_holds};
pub use dialects::{Conversion, Conversions, Dialect};
pub use growth::{blocks_grown, check_limits, memory_limit, pods_memory_limit};
pub use instances::{Hardware, is_card_resource, is_whole_resource, profile_of, whole_resource};
pub use link_table::LinkTable;
pub use namespaces::{allows_high_priority, allows_resizing, defaults_to_suspendable, runs_without_shim};
pub use packing::{Fit, Preferences, Shortage, fit};
pub use pools::{BadPool, Cloud, Pool, Pools};
pub use quota::{Allowance, Charge, Kind};
pub use quota_names::{companion_of, uncounted_limits};
pub use report::{CardReport, NodeReport, State};
pub use request::{BadRequest, Size, Want};
pub use resizing::{Resize, resizes};
pub use spelling::check_spelling;
pub use workloads::workload_of;

use k8s_openapi::api::core::v1::Pod;

/// A pod that is being deleted still runs, and so still counts.
pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}
