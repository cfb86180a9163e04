//! What the node writes to the cluster: its own annotations and labels, its pods' cards, and events.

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

/// Older Volcanos drop a node that has not answered for a minute, and ask again as soon as it has.
const HANDSHAKE_PERIOD: Duration = Duration::from_secs(20);

type Labels = BTreeMap<String, String>;

pub enum Write {
    Node(Value),
    NodeStatus(Value),
    Pod { namespace: String, name: String, patch: Value },
}

/// Under GPU feature discovery's names.
fn discovery_labels(Inventory { driver_version, cards, .. }: &Inventory) -> Labels {
    // GPU feature discovery names MIG instances only in its labels for each profile.
    let cards = Vec::from_iter(cards.iter().filter(|card| !card.uuid.starts_with(INSTANCE_PREFIX)));
    let Some(card) = cards.first() else { return Labels::new() };
    let words =
        card.name.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').filter(|word| !word.is_empty());
    let version = ["major", "minor", "revision"].iter().zip(driver_version.split('.'));
    let labels = [
        ("gpu.product".into(), words.collect::<Vec<_>>().join("-")),
        ("gpu.memory".into(), (card.total.0 >> 20).to_string()),
        ("gpu.count".into(), cards.len().to_string()),
        ("cuda.driver-version.full".into(), driver_version.clone()),
    ];
    let all = labels
        .into_iter()
        .chain(version.map(|(part, number)| (format!("cuda.driver-version.{part}"), number.into())));
    all.map(|(name, value): (String, String)| (format!("nvidia.com/{name}"), value)).collect()
}

fn notes(view: &NodeView, driver: &Driver) -> Vec<String> {
    let setting = &view.settings;
    let (labels, Inventory { driver_version, cards, .. }) = (setting.node.labels(), &view.inventory);
    let other_driver = setting
        .wanted_driver
        .as_ref()
        .filter(|wanted| !format!("{driver_version}.").starts_with(&format!("{wanted}.")));
    let is_enabled = setting.pool.as_ref().is_some_and(|pool| pool.virtualization);
    let notes = [
        view.has_other_plugin.then(|| match is_enabled {
            true => format!(
                "another device plugin offers {GPUS}; turn it off with the node label {}",
                label_against_other_plugin(&setting.node)
            ),
            false => format!("another device plugin offers {GPUS}"),
        }),
        other_driver.map(|wanted| {
            format!(
                "the driver is {driver_version}, not {wanted}; to change it: {}",
                driver_remedy(labels, cards.len())
            )
        }),
        driver
            .shared_devices()
            .all(|name| name != "nvidia-uvm")
            .then(|| "/dev/nvidia-uvm is missing; run `nvidia-modprobe -u -c 0` on the node".into()),
        view.is_paused.then(|| "its gpuslice-node pod has ended, and no other has started yet".into()),
    ];
    let held = view.cards_held_as(Occupancy::OtherPlugin).map(|card| &card.uuid).filter_map(
        |uuid| match view.placements().any(|(_, placement)| placement.uses(uuid)) {
            true => Some(format!(
                "another plugin has given a pod {uuid}, which has pods of gpuslice; delete one or the other"
            )),
            false => (!view.has_other_plugin).then(|| format!("another plugin's pod still holds {uuid}")),
        },
    );
    let is_out = |card: &&Card| card.load.faulty || card.load.access == Access::Prohibited;
    let faulty = view.cards.iter().filter(is_out).map(|card| card.load.to_string());
    notes
        .into_iter()
        .flatten()
        .chain(held)
        .chain(faulty)
        .chain(view.inventory.not_overbooked.clone())
        .collect()
}

/// The merge patches that give the node this report, these labels and these annotations for Volcano, unless it has them.
fn node_writes(
    node: &Node,
    report: Option<NodeReport>,
    mut labels: Labels,
    for_volcano: Labels,
) -> Vec<Write> {
    let earlier = NodeReport::of(&node.metadata).unwrap_or_default();
    let speaks_volcano = report.as_ref().is_some_and(|report| report.volcano);
    let (dropped, status_patch) = match (earlier.volcano, speaks_volcano) {
        (_, true) => (vec![volcano::LOCK], None),
        (true, false) => (vec![VGPU_REGISTER, VGPU_HANDSHAKE], earlier.removal().1),
        (false, false) => (Vec::new(), None),
    };
    let for_volcano = for_volcano
        .into_iter()
        .map(|(name, value)| (name, Some(value)))
        .chain(dropped.into_iter().map(|name| (name.into(), None)));
    // What somebody else has set stays theirs.
    let is_ours =
        |name: &String| earlier.own_annotations.contains(name) || !node.annotations().contains_key(name);
    let kept =
        Vec::from_iter(report.iter().flat_map(|report| report.own_annotations.clone()).filter(is_ours));
    let for_autoscalers = earlier
        .own_annotations
        .iter()
        .map(|name| (name.clone(), None))
        .chain(kept.iter().map(|name| (name.clone(), Some("true".into()))));
    let own = earlier.own_labels;
    labels.retain(|name, _| own.contains(name) || !node.labels().contains_key(name));
    let report = report.map(|report| NodeReport {
        version: ANNOTATION_VERSION,
        own_labels: labels.keys().cloned().collect(),
        own_annotations: kept.clone(),
        ..report
    });
    // Without a report of ours, the status may be xGPU's own.
    let status = report
        .as_ref()
        .filter(|report| report.state == State::Slices)
        .map(|_| r#"{"enableXGPU":true}"#.to_string());
    let status = (status.is_some() || node.annotations().contains_key(NODE_REPORT))
        .then_some((XGPU_STATUS.to_string(), status));
    let annotations = status
        .into_iter()
        .chain(for_volcano)
        .chain(for_autoscalers)
        .chain([(NODE_REPORT.into(), report.map(|report| json!(report).to_string()))]);
    let labels = own
        .into_iter()
        .map(|name| (name, None))
        .chain(labels.into_iter().map(|(name, value)| (name, Some(value))));
    let differing = |mut wanted: BTreeMap<String, Option<String>>, present: &Labels| {
        wanted.retain(|name, value| present.get(name) != value.as_ref());
        wanted
    };
    let (annotations, labels) =
        (differing(annotations.collect(), node.annotations()), differing(labels.collect(), node.labels()));
    let patch = (annotations.len() + labels.len() > 0)
        .then(|| json!({"metadata": {"annotations": annotations, "labels": labels}}));
    patch.map(Write::Node).into_iter().chain(status_patch.map(Write::NodeStatus)).collect()
}

/// Works out what to write.
#[derive(Default)]
pub struct Publisher {
    last_handshake: Option<Instant>,
}

impl Publisher {
    /// The node's annotations, and the change to its resources.
    fn for_volcano(&mut self, view: &NodeView) -> (Labels, Option<Write>) {
        let node = &view.settings.node;
        let is_asked =
            node.annotations().get(VGPU_HANDSHAKE).is_none_or(|word| !word.starts_with("Reported"));
        let handshake = (is_asked && self.last_handshake.is_none_or(|at| at.elapsed() >= HANDSHAKE_PERIOD))
            .then(|| {
                self.last_handshake = Some(Instant::now());
                format!("Reported {}", k8s_openapi::jiff::Timestamp::now())
            });
        let register = volcano::register(&view.cards, view.placements().map(|(pod, _)| pod));
        let annotations = [(VGPU_REGISTER, Some(register)), (VGPU_HANDSHAKE, handshake)];
        let present = |name: &str| thousandths(&node.status.as_ref()?.capacity.as_ref()?.get(name)?.0);
        let differing = volcano::capacity(&view.cards)
            .into_iter()
            .filter(|(name, amount)| present(name) != Some(amount * 1000));
        let capacity: BTreeMap<_, _> = differing.map(|(name, amount)| (name, amount.to_string())).collect();
        (
            annotations.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
            (!capacity.is_empty()).then(|| Write::NodeStatus(json!({"status": {"capacity": capacity}}))),
        )
    }

    /// The node's state is published only once the kubelet has been told.
    pub fn writes(
        &mut self,
        view: &NodeView,
        driver: &Driver,
        dra_failure: Option<String>,
        is_registered: bool,
    ) -> Vec<Write> {
        let (NodeSettings { node, pool, speaks_volcano, .. }, table) =
            (&view.settings, &view.inventory.table);
        let volcano = *speaks_volcano && view.state == State::Slices;
        let (annotations, capacity) =
            if volcano && is_registered { self.for_volcano(view) } else { Default::default() };
        // The scheduler books our pods by itself.
        let cards = table.cards_with(|_, allocation| !matches!(allocation, Allocation::Pod(_)));
        // Autoscalers go by `nvidia.com/gpu`, of which slices name none.
        let has_slices = view.claimed_slices() > 0
            || view
                .placements()
                .any(|(_, placement)| placement.containers.iter().any(|placed| !placed.whole));
        let report = pool.as_ref().map(|pool| NodeReport {
            own_annotations: KEEP_NODE.into_iter().filter(|_| has_slices).map(String::from).collect(),
            pool: pool.name.clone(),
            settings: pool.fingerprint(),
            state: view.state,
            paused: view.is_paused,
            volcano,
            claims: view.claimed_slices(),
            driver: view.inventory.driver_version.clone(),
            notes: notes(view, driver).into_iter().chain(dra_failure).collect(),
            links: if view.state == State::Waiting { LinkTable::default() } else { LinkTable::of(&cards) },
            cards: cards.into_iter().filter(|_| view.state != State::Waiting).map(CardReport::from).collect(),
            ..NodeReport::default()
        });
        let labels = report.as_ref().map(|_| discovery_labels(&view.inventory)).unwrap_or_default();
        let of_pods = view.placements().filter_map(|(pod, placement)| {
            let mut annotations = volcano::receipt(pod, &view.entries).unwrap_or_default();
            if placement_of(&pod.metadata).as_ref() != Some(placement) {
                annotations[CARDS] = placement_text(placement).into();
            }
            // With the UID, a namesake refuses it.
            let patch = json!({"metadata": {"uid": pod.uid(), "annotations": annotations.as_object()?}});
            Some(Write::Pod { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any(), patch })
        });
        let of_node = node_writes(node, report, labels, annotations).into_iter().filter(|_| is_registered);
        of_pods.chain(of_node).chain(capacity).collect()
    }
}

/// What fails is tried again at the next look.
pub async fn send(cluster: &ClusterCache, writes: impl IntoIterator<Item = Write>) {
    let (client, options) = (|| cluster.client(), PatchParams::default());
    let send = async |change| {
        let sent = match change {
            Write::Node(patch) => Api::<Node>::all(client())
                .patch(cluster.node_name(), &options, &Patch::Merge(patch))
                .await
                .map(drop),
            Write::NodeStatus(patch) => Api::<Node>::all(client())
                .patch_status(cluster.node_name(), &options, &Patch::Merge(patch))
                .await
                .map(drop),
            Write::Pod { namespace, name, patch } => Api::<Pod>::namespaced(client(), &namespace)
                .patch(&name, &options, &Patch::Merge(patch))
                .await
                .map(drop),
        };
        let _ = sent.inspect_err(|cause| tracing::warn!("cannot write an annotation: {cause}"));
    };
    let _ = tokio::time::timeout(API_PATIENCE, futures_util::future::join_all(writes.into_iter().map(send)))
        .await;
}

/// For a node that has no cards to offer yet.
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

pub async fn withdraw(cluster: &ClusterCache) {
    send(
        cluster,
        cluster.node().into_iter().flat_map(|node| node_writes(&node, None, Labels::new(), Labels::new())),
    )
    .await;
}

/// One that cannot be recorded is still in the log.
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
        let _ = tokio::time::timeout(API_PATIENCE, events::record(cluster.client(), report)).await;
    }
}
