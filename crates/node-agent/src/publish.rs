//! What the node writes to the cluster: its own annotations and labels, its pods' cards, and events.

use crate::agent::Ledger;
use crate::volcano;
use crate::world::{Setting, World};
use gpuslice_allocation::SLICES_PER_CARD;
use gpuslice_daemon::{CardFacts, Driver, Inventory, Notice};
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{
    ANNOTATION_VERSION, CardReport, Cloud, NodeReport, Placement, State, names::*, thousandths,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use std::{collections::BTreeMap, time::Duration};
use tokio::sync::broadcast::{Receiver, error::RecvError};

pub const API_PATIENCE: Duration = Duration::from_secs(5);

type Labels = BTreeMap<String, String>;

pub enum Change {
    Node(Value),
    NodeStatus(Value),
    Pod { namespace: String, name: String, patch: Value },
}

/// Under GPU feature discovery's names.
fn discovery_labels(Inventory { driver_version, cards, .. }: &Inventory) -> Labels {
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

/// The label and value that turn the node's rival off, where its marks tell which it is.
fn rival_switch(node: &Node) -> Option<(&'static str, &'static str)> {
    const OPERATORS: &str = "nvidia.com/gpu.deploy.device-plugin";
    let labels = node.labels();
    match Cloud::of(labels) {
        _ if node.annotations().contains_key(HAMI_REGISTER)
            && labels.get("gpu").is_some_and(|value| value == "on") =>
        {
            Some(("gpu", "off"))
        }
        _ if labels.get(OPERATORS).is_some_and(|value| value != "false") => Some((OPERATORS, "false")),
        Some((Cloud::Gke, _)) => Some(("gke-no-default-nvidia-gpu-device-plugin", "true")),
        Some((Cloud::Oke, _)) => Some(("oci.oraclecloud.com/disable-gpu-device-plugin", "true")),
        _ => None,
    }
}

pub fn is_rival_due(node: &Node) -> bool {
    rival_switch(node).is_some_and(|(name, off)| node.labels().get(name).is_none_or(|value| value != off))
}

pub fn rival_label(node: &Node) -> String {
    let unknown = "nvidia.com/gpu.deploy.device-plugin=false (for the GPU Operator's; for another, change its DaemonSet's selector)";
    rival_switch(node).map_or(unknown.into(), |(name, off)| format!("{name}={off}"))
}

fn driver_remedy(labels: &Labels, count: usize) -> String {
    match Cloud::of(labels) {
        _ if labels.get("nvidia.com/gpu.deploy.driver").is_some_and(|value| value == "true") => "set gpuOperator.enabled in the chart's values".into(),
        Some((Cloud::Gke, pool)) => {
            let kind = labels.get("cloud.google.com/gke-accelerator").map_or("TYPE", |kind| kind);
            format!("gcloud container node-pools update {pool} --cluster CLUSTER --accelerator type={kind},count={count},gpu-driver-version=latest (or default)")
        }
        Some((Cloud::Eks, pool)) => format!("aws eks update-nodegroup-version --cluster-name CLUSTER --nodegroup-name {pool} --release-version RELEASE"),
        Some((Cloud::Aks, pool)) => format!("az aks nodepool upgrade --resource-group GROUP --cluster-name CLUSTER --name {pool} --node-image-only"),
        Some((Cloud::Oke, _)) => r#"oci ce node-pool update --node-pool-id ID --node-source-details '{"sourceType":"IMAGE","imageId":"IMAGE"}'"#.into(),
        Some((Cloud::Cce, pool)) => format!("set the driver of pool {pool} in CCE's GPU add-on, and restart the node"),
        None => "install that driver on the node".into(),
    }
}

fn notes(setting: &Setting, ledger: &Ledger, driver: &Driver) -> Vec<String> {
    let (labels, Inventory { driver_version, cards, .. }) = (setting.node.labels(), &ledger.books.inventory);
    let other_driver = setting
        .wanted_driver
        .as_ref()
        .filter(|wanted| !format!("{driver_version}.").starts_with(&format!("{wanted}.")));
    let is_enabled = setting.pool.as_ref().is_some_and(|pool| pool.virtualization);
    let notes = [
        ledger.has_rival().then(|| match is_enabled {
            true => format!(
                "another device plugin offers {GPUS}; turn it off with the node label {}",
                rival_label(&setting.node)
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
        ledger.is_paused.then(|| "its gpuslice-node pod has ended, and no other has started yet".into()),
        ledger.dra_failure.clone(),
    ];
    let held = ledger.books.held_by_rival.iter().filter_map(|uuid| {
        match ledger.books.placements.values().any(|placement| placement.uses(uuid)) {
            true => Some(format!(
                "another plugin has given a pod {uuid}, which has pods of gpuslice; delete one or the other"
            )),
            false => (!ledger.has_rival()).then(|| format!("another plugin's pod still holds {uuid}")),
        }
    });
    let faulty = cards.iter().filter(|card| card.book.faulty).map(|card| card.book.to_string());
    notes.into_iter().flatten().chain(held).chain(faulty).collect()
}

/// The merge patches that give the node this report, these labels and these annotations for Volcano, unless it has them.
fn node_changes(
    node: &Node,
    report: Option<NodeReport>,
    mut labels: Labels,
    for_volcano: Labels,
) -> Vec<Change> {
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
    let own = earlier.own_labels;
    labels.retain(|name, _| own.contains(name) || !node.labels().contains_key(name));
    let report = report.map(|report| NodeReport {
        version: ANNOTATION_VERSION,
        own_labels: labels.keys().cloned().collect(),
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
    patch.map(Change::Node).into_iter().chain(status_patch.map(Change::NodeStatus)).collect()
}

/// The node's annotations, and the change to its resources.
fn for_volcano(node: &Node, ledger: &mut Ledger) -> (Labels, Option<Change>) {
    let is_asked = node.annotations().get(VGPU_HANDSHAKE).is_none_or(|word| !word.starts_with("Reported"));
    let greeting = (is_asked && ledger.takes_turn_to_greet())
        .then(|| format!("Reported {}", k8s_openapi::jiff::Timestamp::now()));
    let annotations =
        [(VGPU_REGISTER, Some(volcano::register(&ledger.books, &ledger.pods))), (VGPU_HANDSHAKE, greeting)];
    let present = |name: &str| thousandths(&node.status.as_ref()?.capacity.as_ref()?.get(name)?.0);
    let differing = volcano::capacity(&ledger.books)
        .into_iter()
        .filter(|(name, amount)| present(name) != Some(amount * 1000));
    let capacity: BTreeMap<_, _> = differing.map(|(name, amount)| (name, amount.to_string())).collect();
    (
        annotations.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
        (!capacity.is_empty()).then(|| Change::NodeStatus(json!({"status": {"capacity": capacity}}))),
    )
}

/// The node's state is published only once the kubelet has been told.
pub fn changes(setting: &Setting, ledger: &mut Ledger, driver: &Driver, is_registered: bool) -> Vec<Change> {
    let volcano = setting.speaks_volcano && ledger.state == State::Slices;
    let (annotations, capacity) =
        if volcano && is_registered { for_volcano(&setting.node, ledger) } else { Default::default() };
    let books = &ledger.books;
    let card = |CardFacts { uuid, name, book, .. }: &CardFacts| {
        let is_held = books.held_by_rival.contains(uuid);
        CardReport {
            uuid: uuid.clone(),
            model: name.clone(),
            bookable_mib: (book.bookable.0 >> 20) as u32,
            taken_mib: if is_held { 0 } else { (book.bookable.saturating_sub(book.free()).0 >> 20) as u32 },
            taken_core: book.core_booked,
            taken_slices: book.slices,
            most_slices: if is_held { 0 } else { SLICES_PER_CARD - book.withheld },
            faulty: book.faulty,
        }
    };
    let report = setting.pool.as_ref().map(|pool| NodeReport {
        pool: pool.name.clone(),
        settings: pool.fingerprint(),
        state: ledger.state,
        paused: ledger.is_paused,
        volcano,
        claims: books.inventory.cards.iter().map(|card| card.claimed.slices).sum(),
        driver: books.inventory.driver_version.clone(),
        notes: notes(setting, ledger, driver),
        cards: books.inventory.cards.iter().filter(|_| ledger.state != State::Waiting).map(card).collect(),
        ..NodeReport::default()
    });
    let labels = report.as_ref().map(|_| discovery_labels(&books.inventory)).unwrap_or_default();
    let write_back = |(uid, placement): (&String, &Placement)| {
        let pod = &ledger.pods[uid];
        let mut annotations = volcano::receipt(pod, &ledger.entries).unwrap_or_default();
        if Placement::of(&pod.metadata).as_ref() != Some(placement) {
            annotations[CARDS] = placement.to_json().into();
        }
        // With the UID, a namesake refuses it.
        let patch = json!({"metadata": {"uid": uid, "annotations": annotations.as_object()?}});
        Some(Change::Pod { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any(), patch })
    };
    let of_node =
        node_changes(&setting.node, report, labels, annotations).into_iter().filter(|_| is_registered);
    books.placements.iter().filter_map(write_back).chain(of_node).chain(capacity).collect()
}

/// What fails is tried again at the next look.
pub async fn send(world: &World, changes: impl IntoIterator<Item = Change>) {
    let (client, options) = (|| world.client.clone(), PatchParams::default());
    let send = async |change| {
        let sent = match change {
            Change::Node(patch) => Api::<Node>::all(client())
                .patch(&world.node_name, &options, &Patch::Merge(patch))
                .await
                .map(drop),
            Change::NodeStatus(patch) => Api::<Node>::all(client())
                .patch_status(&world.node_name, &options, &Patch::Merge(patch))
                .await
                .map(drop),
            Change::Pod { namespace, name, patch } => Api::<Pod>::namespaced(client(), &namespace)
                .patch(&name, &options, &Patch::Merge(patch))
                .await
                .map(drop),
        };
        let _ = sent.inspect_err(|cause| tracing::warn!("cannot write an annotation: {cause}"));
    };
    let _ = tokio::time::timeout(API_PATIENCE, futures_util::future::join_all(changes.into_iter().map(send)))
        .await;
}

/// For a node that has no cards to offer yet.
pub async fn waiting(world: &World, reason: &str) {
    let Some(Setting { node, pool, .. }) = world.setting() else { return };
    let report = pool.map(|pool| NodeReport {
        settings: pool.fingerprint(),
        pool: pool.name,
        notes: vec![reason.into()],
        ..NodeReport::default()
    });
    send(world, node_changes(&node, report, Labels::new(), Labels::new())).await;
}

pub async fn withdraw(world: &World) {
    send(
        world,
        world.node().into_iter().flat_map(|node| node_changes(&node, None, Labels::new(), Labels::new())),
    )
    .await;
}

/// One that cannot be recorded is still in the log.
pub async fn events(world: &World, mut notices: Receiver<Notice>) -> anyhow::Result<()> {
    loop {
        let Notice { container, reason, message, is_warning } = match notices.recv().await {
            Err(RecvError::Lagged(_)) => continue,
            notice => notice?,
        };
        let about = match container {
            Some(container) => events::pod(container.namespace, container.pod, container.pod_uid),
            None => events::node(world.node_name.clone()),
        };
        let report =
            Report { about, is_warning, reason, message, identity: uuid::Uuid::new_v4().as_u64_pair().1 };
        let _ = tokio::time::timeout(API_PATIENCE, events::record(world.client.clone(), report)).await;
    }
}
