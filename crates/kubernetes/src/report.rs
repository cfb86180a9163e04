//! What a node tells the cluster about its cards. It is stored in the node's annotation.

use crate::annotations::ANNOTATION_VERSION;
use crate::names::*;
use gpuslice_allocation::{Amount, Bytes, Card, CardLoad, Occupancy, SLICES_PER_CARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It offers nothing, and its notes say why.
    #[default]
    Waiting,
    Whole,
    Slices,
    /// Slices, through DRA.
    Claims,
}

/// A card, with what is taken of it other than by our pods.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CardReport {
    pub uuid: String,
    pub model: String,
    pub bookable_mib: u32,
    pub taken_mib: u32,
    pub taken_core: u32,
    pub taken_slices: u32,
    /// Zero while it takes no pod of ours.
    pub most_slices: u32,
    pub faulty: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub serves_claims: bool,
}

impl From<Card> for CardReport {
    fn from(Card { uuid, model, load }: Card) -> Self {
        Self {
            uuid,
            model,
            bookable_mib: (load.bookable.0 >> 20) as u32,
            taken_mib: (load.bookable.saturating_sub(load.free()).0 >> 20) as u32,
            taken_core: load.booked.core,
            taken_slices: load.booked.slices,
            most_slices: if load.is_open_to(Occupancy::Pods) { load.max_slices } else { 0 },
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
    /// The pool's settings that it has acted on.
    pub settings: String,
    pub state: State,
    /// Its agent is being replaced, and the kubelet would fail a pod that came now.
    pub paused: bool,
    /// Volcano's annotations and resources on the node are ours.
    pub volcano: bool,
    /// How many slices claims hold.
    pub claims: u32,
    pub driver: String,
    pub notes: Vec<String>,
    pub cards: Vec<CardReport>,
    /// The node's labels that are ours to change and remove.
    pub own_labels: Vec<String>,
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
        let annotations = nulls(&mut [NODE_REPORT, XGPU_STATUS].into_iter().chain(volcanos));
        let labels = nulls(&mut self.own_labels.iter().map(String::as_str));
        let status =
            self.volcano.then(|| json!({"status": {"capacity": {VGPU_MEMORY: null, VGPU_CORES: null}}}));
        (json!({"metadata": {"annotations": annotations, "labels": labels}}), status)
    }

    pub fn cards(&self) -> Vec<Card> {
        let card = |(index, card): (u32, &CardReport)| Card {
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            load: CardLoad {
                max_slices: card.most_slices.min(SLICES_PER_CARD),
                booked: Amount {
                    memory: Bytes::mib(card.taken_mib.into()),
                    core: card.taken_core.min(100),
                    slices: card.taken_slices.min(SLICES_PER_CARD),
                    best_effort: 0,
                },
                occupancy: match card.most_slices {
                    _ if card.serves_claims => Occupancy::Claims,
                    0 => Occupancy::OtherPlugin,
                    _ => Occupancy::Open,
                },
                faulty: card.faulty,
                ..CardLoad::empty(index, Bytes::mib(card.bookable_mib.into()))
            },
        };
        (0..).zip(&self.cards).map(card).collect()
    }
}
