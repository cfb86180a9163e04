//! A node's report on its cards, which is stored in the node's annotation.

use crate::annotations::ANNOTATION_VERSION;
use crate::link_table::LinkTable;
use crate::names::*;
use gpuslice_allocation::{Access, Amount, Bytes, Card, CardLoad, Factor, Occupancy, SLICES_PER_CARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The node offers nothing, and its report's notes say why.
    #[default]
    Waiting,
    /// The node offers whole cards.
    Whole,
    /// The node offers slices, through resources.
    Slices,
    /// The node offers slices, through DRA.
    Claims,
}

/// A card's capacity, and its use by anything but our pods.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CardReport {
    pub uuid: String,
    pub model: String,
    pub bookable_mib: u32,
    pub taken_mib: u32,
    pub taken_core: u32,
    pub taken_slices: u32,
    /// This is zero while the card takes no pod of ours.
    pub most_slices: u32,
    pub faulty: bool,
    /// This is set only where the card is not shared as usual.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub serves_claims: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overbook: Option<Factor>,
    /// Three amounts in MiB, beside `taken_mib`: the suspendable slices, the largest of them, and the memory
    /// that cannot move out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspendable_mib: Option<[u32; 3]>,
}

/// Rounds up by less than a quarter, so that each allocation of an outside program does not rewrite the node.
fn coarse(bytes: Bytes) -> Bytes {
    Bytes(bytes.0.next_multiple_of((bytes.0.next_power_of_two() / 8).max(1)))
}

impl From<Card> for CardReport {
    fn from(Card { uuid, model, load }: Card) -> Self {
        let Amount { suspendable, largest_suspendable, .. } = load.booked;
        // This is rounded up to whole GiB, so that each allocation does not rewrite the node.
        let immovable = Bytes(load.immovable.0.next_multiple_of(1 << 30));
        let suspendable_mib =
            [suspendable, largest_suspendable, immovable].map(|bytes| (bytes.0 >> 20) as u32);
        let taken = (load.booked.resident().0 + coarse(load.foreign).0).min(load.bookable.0);
        Self {
            uuid,
            overbook: load.overbook,
            suspendable_mib: Some(suspendable_mib).filter(|mib| *mib != [0; 3]),
            model,
            bookable_mib: (load.bookable.0 >> 20) as u32,
            taken_mib: (taken >> 20) as u32,
            taken_core: load.booked.core,
            taken_slices: load.booked.slices,
            most_slices: if load.is_open_to(Occupancy::Pods) { load.most_slices() } else { 0 },
            access: Some(load.access).filter(|access| *access != Access::Shared),
            faulty: load.faulty,
            serves_claims: load.occupancy == Occupancy::Claims,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    pub version: u32,
    pub pool: String,
    /// The fingerprint of the pool's settings that the node has acted on.
    pub settings: String,
    pub state: State,
    /// The node's agent is being replaced, and the kubelet would fail a pod that came now.
    pub paused: bool,
    /// Volcano's annotations and resources on the node are ours.
    pub volcano: bool,
    /// How many slices claims hold.
    pub claims: u32,
    pub driver: String,
    pub notes: Vec<String>,
    pub cards: Vec<CardReport>,
    #[serde(skip_serializing_if = "LinkTable::is_empty")]
    pub links: LinkTable,
    /// The node's labels that are ours to change and remove.
    pub own_labels: Vec<String>,
    /// The node's annotations against autoscalers that are ours to change and remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub own_annotations: Vec<String>,
}

impl NodeReport {
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let report: Self = serde_json::from_str(metadata.annotations.as_ref()?.get(NODE_REPORT)?).ok()?;
        (report.version <= ANNOTATION_VERSION).then_some(report)
    }

    /// The merge patches for a node, and for its status, that take away all that this report stands for.
    pub fn removal(&self) -> (Value, Option<Value>) {
        let nulls = |names: &mut dyn Iterator<Item = &str>| {
            Map::from_iter(names.map(|name| (name.into(), Value::Null)))
        };
        let volcanos = [VGPU_REGISTER, VGPU_HANDSHAKE].into_iter().filter(|_| self.volcano);
        let own = self.own_annotations.iter().map(String::as_str);
        let annotations = nulls(&mut [NODE_REPORT, XGPU_STATUS].into_iter().chain(volcanos).chain(own));
        let labels = nulls(&mut self.own_labels.iter().map(String::as_str));
        let status =
            self.volcano.then(|| json!({"status": {"capacity": {VGPU_MEMORY: null, VGPU_CORES: null}}}));
        (json!({"metadata": {"annotations": annotations, "labels": labels}}), status)
    }

    pub fn cards(&self) -> Vec<Card> {
        let card = |(index, card): (u32, &CardReport)| {
            let [suspendable, largest_suspendable, immovable] =
                card.suspendable_mib.unwrap_or_default().map(|mib| Bytes::mib(mib.into()));
            Card {
                uuid: card.uuid.clone(),
                model: card.model.clone(),
                load: CardLoad {
                    max_slices: card.most_slices.min(SLICES_PER_CARD),
                    booked: Amount {
                        memory: Bytes(Bytes::mib(card.taken_mib.into()).0 + suspendable.0),
                        suspendable,
                        largest_suspendable,
                        core: card.taken_core.min(100),
                        slices: card.taken_slices.min(SLICES_PER_CARD),
                        best_effort: 0,
                    },
                    occupancy: match card.most_slices {
                        _ if card.serves_claims => Occupancy::Claims,
                        0 if card.access.is_none() => Occupancy::OtherPlugin,
                        _ => Occupancy::Open,
                    },
                    faulty: card.faulty,
                    access: card.access.unwrap_or_default(),
                    is_instance: card.uuid.starts_with("MIG-"),
                    overbook: card.overbook,
                    immovable,
                    links: self.links.links_at(index),
                    ..CardLoad::empty(index, Bytes::mib(card.bookable_mib.into()))
                },
            }
        };
        (0..).zip(&self.cards).map(card).collect()
    }
}
