//! The agent's writes to the cluster: its node's annotations and labels, its pods' cards, and events.

use super::cache::{API_PATIENCE, ClusterCache, NodeSettings};
use super::platform::{driver_remedy, label_against_other_plugin};
use super::volcano;
use crate::reconcile::view::NodeView;
use gpuslice_abi::INSTANCE_PREFIX;
use gpuslice_allocation::{Access, Allocation, Card, Occupancy};
use gpuslice_daemon::{Inventory, Notice, containers::driver::Driver};
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{
    ANNOTATION_VERSION, CardReport, LinkTable, NodeReport, State, names::*, placement_of, placement_text,
    thousandths,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tokio::sync::broadcast::{Receiver, error::RecvError};

/// The least time between two answers to Volcano. Older Volcanos drop a node that has not answered for a
/// minute, and ask again as soon as it has.
const HANDSHAKE_PERIOD: Duration = Duration::from_secs(20);

type Labels = BTreeMap<String, String>;
/// The labels or annotations in a merge patch, where None removes one.
type Changes = BTreeMap<String, Option<String>>;

pub enum Write {
    Node(Value),
    NodeStatus(Value),
    Pod { namespace: String, name: String, patch: Value },
}

/// The labels that describe the node's cards, under the names that GPU feature discovery gives them.
fn discovery_labels(Inventory { driver_version, cards, .. }: &Inventory) -> Labels {
    // GPU feature discovery names MIG instances only in its labels for each profile.
    let cards = Vec::from_iter(cards.iter().filter(|card| !card.uuid.starts_with(INSTANCE_PREFIX)));
    let Some(card) = cards.first() else { return Labels::new() };
    let words =
        card.name.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').filter(|word| !word.is_empty());
    let mut labels = Labels::from([
        ("nvidia.com/gpu.product".into(), words.collect::<Vec<_>>().join("-")),
        ("nvidia.com/gpu.memory".into(), (card.total.0 >> 20).to_string()),
        ("nvidia.com/gpu.count".into(), cards.len().to_string()),
        ("nvidia.com/cuda.driver-version.full".into(), driver_version.clone()),
    ]);
    for (part, number) in ["major", "minor", "revision"].iter().zip(driver_version.split('.')) {
        labels.insert(format!("nvidia.com/cuda.driver-version.{part}"), number.into());
    }
    labels
}

/// The notes for operators in the node's report.
fn notes(view: &NodeView, driver: &Driver) -> Vec<String> {
    let settings = &view.settings;
    let Inventory { driver_version, cards, .. } = &view.inventory;
    let mut notes = Vec::new();
    if view.has_other_plugin {
        let is_enabled = settings.pool.as_ref().is_some_and(|pool| pool.virtualization);
        notes.push(match is_enabled {
            true => format!(
                "another device plugin offers {GPUS}; turn it off with the node label {}",
                label_against_other_plugin(&settings.node)
            ),
            false => format!("another device plugin offers {GPUS}"),
        });
    }
    // With the dots, 570 matches 570.86.15, and 57 does not.
    if let Some(wanted) = &settings.wanted_driver
        && !format!("{driver_version}.").starts_with(&format!("{wanted}."))
    {
        let remedy = driver_remedy(settings.node.labels(), cards.len());
        notes.push(format!("the driver is {driver_version}, not {wanted}; to change it: {remedy}"));
    }
    if driver.shared_devices().all(|name| name != "nvidia-uvm") {
        notes.push("/dev/nvidia-uvm is missing; run `nvidia-modprobe -u -c 0` on the node".into());
    }
    if view.is_paused {
        notes.push("its gpuslice-node pod has ended, and no other has started yet".into());
    }
    for Card { uuid, .. } in view.cards_held_as(Occupancy::OtherPlugin) {
        if view.placements().any(|(_, placement)| placement.uses(uuid)) {
            notes.push(format!(
                "another plugin has given a pod {uuid}, which has pods of gpuslice; delete one or the other"
            ));
        } else if !view.has_other_plugin {
            notes.push(format!("another plugin's pod still holds {uuid}"));
        }
    }
    for Card { load, .. } in &view.cards {
        if load.faulty || load.access == Access::Prohibited {
            notes.push(load.to_string());
        }
    }
    notes.extend(view.inventory.not_overbooked.clone());
    notes
}

/// The annotations that the node is to have and to lose, as its `earlier` report gives way to `report`.
fn annotation_changes(
    node: &Node,
    earlier: &NodeReport,
    report: Option<&NodeReport>,
    for_volcano: Labels,
) -> Changes {
    let mut changes = Changes::new();
    if report.is_some_and(|report| report.state == State::Slices) {
        changes.insert(XGPU_STATUS.into(), Some(r#"{"enableXGPU":true}"#.into()));
    } else if node.annotations().contains_key(NODE_REPORT) {
        // On a node without a report of ours, the status may be xGPU's own, and so must stay.
        changes.insert(XGPU_STATUS.into(), None);
    }
    for (name, value) in for_volcano {
        changes.insert(name, Some(value));
    }
    if report.is_some_and(|report| report.volcano) {
        changes.insert(volcano::LOCK.into(), None);
    } else if earlier.volcano {
        changes.insert(VGPU_REGISTER.into(), None);
        changes.insert(VGPU_HANDSHAKE.into(), None);
    }
    for name in &earlier.own_annotations {
        changes.insert(name.clone(), None);
    }
    for name in report.iter().flat_map(|report| &report.own_annotations) {
        changes.insert(name.clone(), Some("true".into()));
    }
    changes.insert(NODE_REPORT.into(), report.map(|report| json!(report).to_string()));
    changes
}

/// The merge patches that give the node this report, these labels and these annotations for Volcano. They
/// leave out whatever the node has already.
fn node_writes(
    node: &Node,
    mut report: Option<NodeReport>,
    mut labels: Labels,
    for_volcano: Labels,
) -> Vec<Write> {
    let earlier = NodeReport::of(&node.metadata).unwrap_or_default();
    // Labels and annotations that somebody else has set stay theirs.
    labels.retain(|name, _| earlier.own_labels.contains(name) || !node.labels().contains_key(name));
    if let Some(report) = &mut report {
        report.version = ANNOTATION_VERSION;
        report.own_labels = labels.keys().cloned().collect();
        report
            .own_annotations
            .retain(|name| earlier.own_annotations.contains(name) || !node.annotations().contains_key(name));
    }

    let mut annotations = annotation_changes(node, &earlier, report.as_ref(), for_volcano);
    annotations.retain(|name, value| node.annotations().get(name) != value.as_ref());
    let mut label_changes: Changes = earlier.own_labels.iter().map(|name| (name.clone(), None)).collect();
    label_changes.extend(labels.into_iter().map(|(name, value)| (name, Some(value))));
    label_changes.retain(|name, value| node.labels().get(name) != value.as_ref());

    let mut writes = Vec::new();
    if !annotations.is_empty() || !label_changes.is_empty() {
        writes.push(Write::Node(json!({"metadata": {"annotations": annotations, "labels": label_changes}})));
    }
    let speaks_volcano = report.is_some_and(|report| report.volcano);
    if !speaks_volcano && let (_, Some(patch)) = earlier.removal() {
        writes.push(Write::NodeStatus(patch));
    }
    writes
}

/// The patches that bring the annotations of the pods with cards up to date.
fn pod_writes(view: &NodeView) -> Vec<Write> {
    let mut writes = Vec::new();
    for (pod, placement) in view.placements() {
        let mut annotations = volcano::receipt(pod, &view.entries).unwrap_or_default();
        if placement_of(&pod.metadata).as_ref() != Some(placement) {
            annotations[CARDS] = placement_text(placement).into();
        }
        if annotations.is_null() {
            continue;
        }
        // The UID makes the patch fail on a later pod of the same name.
        let patch = json!({"metadata": {"uid": pod.uid(), "annotations": annotations}});
        writes.push(Write::Pod {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            patch,
        });
    }
    writes
}

/// Works out what to write.
#[derive(Default)]
pub struct Publisher {
    last_handshake: Option<Instant>,
}

impl Publisher {
    /// The node's annotations for Volcano, and the change to its resources if one is due.
    fn for_volcano(&mut self, view: &NodeView) -> (Labels, Option<Write>) {
        let node = &view.settings.node;
        let is_asked =
            node.annotations().get(VGPU_HANDSHAKE).is_none_or(|word| !word.starts_with("Reported"));
        let register = volcano::register(&view.cards, view.placements().map(|(pod, _)| pod));
        let mut annotations = Labels::from([(VGPU_REGISTER.into(), register)]);
        if is_asked && self.last_handshake.is_none_or(|at| at.elapsed() >= HANDSHAKE_PERIOD) {
            self.last_handshake = Some(Instant::now());
            annotations
                .insert(VGPU_HANDSHAKE.into(), format!("Reported {}", k8s_openapi::jiff::Timestamp::now()));
        }
        let present = |name: &str| thousandths(&node.status.as_ref()?.capacity.as_ref()?.get(name)?.0);
        let differing = volcano::capacity(&view.cards)
            .into_iter()
            .filter(|(name, amount)| present(name) != Some(amount * 1000));
        let capacity: BTreeMap<_, _> = differing.map(|(name, amount)| (name, amount.to_string())).collect();
        let write =
            (!capacity.is_empty()).then(|| Write::NodeStatus(json!({"status": {"capacity": capacity}})));
        (annotations, write)
    }

    /// The node's state is published only once the kubelet has been told.
    pub fn writes(
        &mut self,
        view: &NodeView,
        driver: &Driver,
        dra_failure: Option<String>,
        is_registered: bool,
    ) -> Vec<Write> {
        let NodeSettings { node, pool, speaks_volcano, .. } = &view.settings;
        let volcano = *speaks_volcano && view.state == State::Slices;
        let (annotations, capacity) =
            if volcano && is_registered { self.for_volcano(view) } else { Default::default() };
        // Our pods are left out of the report, since the scheduler books them by itself.
        let cards = match view.state {
            State::Waiting => Vec::new(),
            _ => view.inventory.table.cards_with(|_, allocation| !matches!(allocation, Allocation::Pod(_))),
        };
        // Autoscalers must be kept off a node with slices. They go by `nvidia.com/gpu`, of which slices name
        // none.
        let has_slices = view.claimed_slices() > 0
            || view
                .placements()
                .any(|(_, placement)| placement.containers.iter().any(|placed| !placed.whole));
        let report = pool.as_ref().map(|pool| NodeReport {
            own_annotations: if has_slices { KEEP_NODE.map(String::from).into() } else { Vec::new() },
            pool: pool.name.clone(),
            settings: pool.fingerprint(),
            state: view.state,
            paused: view.is_paused,
            volcano,
            claims: view.claimed_slices(),
            driver: view.inventory.driver_version.clone(),
            notes: notes(view, driver).into_iter().chain(dra_failure).collect(),
            links: if view.state == State::Waiting { LinkTable::default() } else { LinkTable::of(&cards) },
            cards: cards.into_iter().map(CardReport::from).collect(),
            ..NodeReport::default()
        });
        let labels = if report.is_some() { discovery_labels(&view.inventory) } else { Labels::new() };
        let mut writes = pod_writes(view);
        if is_registered {
            writes.extend(node_writes(node, report, labels, annotations));
        }
        if let Some(capacity) = capacity {
            writes.push(capacity);
        }
        writes
    }
}

async fn send_one(cluster: &ClusterCache, write: Write) -> kube::Result<()> {
    let nodes = Api::<Node>::all(cluster.client());
    let options = PatchParams::default();
    match write {
        Write::Node(patch) => {
            nodes.patch(cluster.node_name(), &options, &Patch::Merge(patch)).await?;
        }
        Write::NodeStatus(patch) => {
            nodes.patch_status(cluster.node_name(), &options, &Patch::Merge(patch)).await?;
        }
        Write::Pod { namespace, name, patch } => {
            let pods = Api::<Pod>::namespaced(cluster.client(), &namespace);
            pods.patch(&name, &options, &Patch::Merge(patch)).await?;
        }
    }
    Ok(())
}

/// Sends all writes at once, and logs those that fail.
pub async fn send(cluster: &ClusterCache, writes: impl IntoIterator<Item = Write>) {
    let send_or_log = async |write| {
        if let Err(cause) = send_one(cluster, write).await {
            tracing::warn!("cannot write an annotation: {cause}");
        }
    };
    let all = futures_util::future::join_all(writes.into_iter().map(send_or_log));
    // A write that times out is worked out and sent again by the next pass, unless the agent is leaving.
    let _ = tokio::time::timeout(API_PATIENCE, all).await;
}

/// Publishes why the node has no cards to offer yet.
pub async fn waiting(cluster: &ClusterCache, reason: &str) {
    let Some(NodeSettings { node, pool, is_current: true, .. }) = cluster.settings() else { return };
    let report = pool.map(|pool| NodeReport {
        settings: pool.fingerprint(),
        pool: pool.name,
        notes: vec![reason.into()],
        ..NodeReport::default()
    });
    send(cluster, node_writes(&node, report, Labels::new(), Labels::new())).await;
}

/// Takes our report, and all that it stands for, off the node.
pub async fn withdraw(cluster: &ClusterCache) {
    if let Some(node) = cluster.node() {
        send(cluster, node_writes(&node, None, Labels::new(), Labels::new())).await;
    }
}

/// Records the daemon's notices as events.
pub async fn events(cluster: &ClusterCache, mut notices: Receiver<Notice>) -> anyhow::Result<()> {
    loop {
        let Notice { container, reason, message, is_warning } = match notices.recv().await {
            Err(RecvError::Lagged(_)) => continue,
            notice => notice?,
        };
        let about = match container {
            Some(container) => events::pod(container.namespace, container.pod, container.pod_uid),
            None => events::node(cluster.node_name().into()),
        };
        let report = Report { about, is_warning, reason, message };
        // A notice whose event times out is still in the daemon's log.
        let _ = tokio::time::timeout(API_PATIENCE, events::record(cluster.client(), report)).await;
    }
}
