//! Events on pods and nodes.

use crate::names::SCHEDULER;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::{Api, Client};

pub fn pod(namespace: String, name: String, uid: String) -> ObjectReference {
    ObjectReference { namespace: Some(namespace), uid: Some(uid), ..named("Pod", name) }
}

/// Its name stands for its UID, as in the kubelet's events.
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
    /// Reports with the same one make one event.
    pub identity: u64,
}

pub async fn record(client: Client, Report { about, is_warning, reason, message, identity }: Report) {
    let events = Api::namespaced(client, about.namespace.as_deref().unwrap_or("default"));
    let now = Some(Time(k8s_openapi::jiff::Timestamp::now()));
    let event = Event {
        metadata: ObjectMeta { name: Some(format!("gpuslice.{identity:x}")), ..Default::default() },
        involved_object: about,
        type_: Some(if is_warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason.into()),
        message: Some(message),
        source: Some(EventSource { component: Some(SCHEDULER.into()), host: None }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Default::default()
    };
    match events.create(&Default::default(), &event).await {
        Err(kube::Error::Api(status)) if status.code == 409 => {}
        Err(cause) => tracing::warn!("cannot record the event {reason}: {cause}"),
        Ok(_) => {}
    }
}
