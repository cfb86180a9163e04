//! The kubelet's record of which container has which ids. No other source has the ids of init containers.

use crate::api::ContainerAllocateResponse;
use crate::containers::handover::Answer;
use anyhow::{Context, Result};
use k8s_openapi::{ByteString, api::core::v1::Pod};
use prost::Message;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::{io::ErrorKind, path::Path};

/// The ids of one resource that one container has.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The pod's UID.
    pub pod: String,
    pub container: String,
    pub resource: String,
    pub ids: BTreeSet<String>,
    /// This is None where the answer was another plugin's, or gave the container nothing.
    pub answer: Option<Answer>,
}

impl Entry {
    pub fn is_for(&self, pod: &Pod, container: &str) -> bool {
        pod.metadata.uid.as_ref() == Some(&self.pod) && self.container == container
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<serde_json::Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Stored {
    #[serde(rename = "PodUID")]
    pod: String,
    container_name: String,
    resource_name: String,
    /// The ids by NUMA node.
    #[serde(rename = "DeviceIDs")]
    ids: BTreeMap<String, Vec<String>>,
    alloc_resp: Option<ByteString>,
}

pub fn read(plugins: &Path) -> Result<Vec<Entry>> {
    let path = plugins.join("kubelet_internal_checkpoint");
    let bytes = match std::fs::read(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        read => read.with_context(|| format!("cannot read {path:?}"))?,
    };
    let file: File = serde_json::from_slice(&bytes).with_context(|| format!("cannot read {path:?}"))?;
    let entry = |stored: Stored| Entry {
        answer: stored
            .alloc_resp
            .and_then(|bytes| Answer::of(&ContainerAllocateResponse::decode(&bytes.0[..]).ok()?)),
        pod: stored.pod,
        container: stored.container_name,
        resource: stored.resource_name,
        ids: stored.ids.into_values().flatten().collect(),
    };
    let mut entries = Vec::new();
    for stored in file.data.pod_device_entries.unwrap_or_default() {
        match Stored::deserialize(stored) {
            Ok(stored) => entries.push(entry(stored)),
            // One entry in a form that we do not know, perhaps another vendor's, must not stop every
            // container.
            Err(cause) => tracing::warn!("an entry of {path:?} is passed over: {cause}"),
        }
    }
    Ok(entries)
}
