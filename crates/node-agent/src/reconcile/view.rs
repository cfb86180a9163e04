//! The node as one pass of the reconciler left it. It never changes, so it is read without a lock.

use crate::cluster::cache::{NodeSettings, Pods};
use crate::kubelet::checkpoint::Entry;
use gpuslice_allocation::{Allocation, Card, Occupancy, Placed, Placement};
use gpuslice_daemon::Inventory;
use gpuslice_kubernetes::State;
use k8s_openapi::api::core::v1::Pod;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct NodeView {
    pub settings: NodeSettings,
    pub inventory: Inventory,
    /// The cards with everything booked.
    pub cards: Vec<Card>,
    pub pods: Pods,
    /// The kubelet's entries for live pods.
    pub entries: Vec<Entry>,
    /// Why a pod has no placement yet, by UID.
    pub refusals: BTreeMap<String, String>,
    pub state: State,
    /// Another device plugin offers the cards.
    pub has_other_plugin: bool,
    pub is_paused: bool,
}

impl NodeView {
    pub fn placements(&self) -> impl Iterator<Item = (&Pod, &Placement)> {
        self.inventory
            .table
            .placements()
            .filter_map(|(uid, placement)| Some((&**self.pods.get(uid)?, placement)))
    }

    pub fn placed(&self, pod_uid: &str, container: &str) -> Option<&Placed> {
        self.inventory.table.placement(pod_uid)?.of_container(container)
    }

    pub fn cards_held_as(&self, occupancy: Occupancy) -> impl Iterator<Item = &Card> {
        self.cards.iter().filter(move |card| card.load.occupancy == occupancy)
    }

    /// Whether a container has the card without the shim.
    pub fn is_held_whole(&self, card: &Card) -> bool {
        let containers = self.inventory.table.placements().flat_map(|(_, placement)| &placement.containers);
        containers
            .filter(|placed| placed.whole)
            .flat_map(|placed| &placed.cards)
            .any(|grant| grant.uuid == card.uuid)
    }

    pub fn claimed_slices(&self) -> u32 {
        let claimed =
            self.inventory.table.cards_with(|_, allocation| matches!(allocation, Allocation::Claim(_)));
        claimed.iter().map(|card| card.load.booked.slices).sum()
    }
}
