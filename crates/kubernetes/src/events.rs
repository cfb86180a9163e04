//! Events on pods and nodes.

use crate::names::SCHEDULER;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Client, ResourceExt};

/// The API server refuses a longer message.
const LONGEST_MESSAGE: usize = 1024;

pub fn pod(namespace: String, name: String, uid: String) -> ObjectReference {
    ObjectReference { namespace: Some(namespace), uid: Some(uid), ..named("Pod", name) }
}

pub fn about(stored: &Pod) -> ObjectReference {
    pod(stored.namespace().unwrap_or_default(), stored.name_any(), stored.uid().unwrap_or_default())
}

/// A node's name stands for its UID, as in the kubelet's events.
pub fn node(name: String) -> ObjectReference {
    ObjectReference { uid: Some(name.clone()), ..named("Node", name) }
}

fn named(kind: &str, name: String) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        name: Some(name),
        ..Default::default()
    }
}

pub struct Report {
    pub about: ObjectReference,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Records the event, and logs a failure.
pub async fn record(client: Client, Report { about, is_warning, reason, mut message }: Report) {
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    let type_ = if is_warning { EventType::Warning } else { EventType::Normal };
    let event =
        Event { type_, reason: reason.into(), note: Some(message), action: reason.into(), secondary: None };
    // Each event gets a new recorder. One that has seen this reason would count the event and drop its
    // message.
    if let Err(cause) = Recorder::new(client, SCHEDULER.into()).publish(&event, &about).await {
        tracing::warn!("cannot record the event {reason}: {cause}");
    }
}
