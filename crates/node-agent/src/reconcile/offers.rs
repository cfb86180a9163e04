//! How many ids of each resource the kubelet is offered. The ids only count, and stand for no particular
//! card.

use super::{pods::demand_of, view::NodeView};
use crate::api::{Device, NumaNode, TopologyInfo};
use gpuslice_allocation::{Card, Occupancy};
use gpuslice_kubernetes::{
    Cloud, State, Want, containers, count, is_card_resource, is_whole_resource, names::*, whole_resource,
};
use kube::ResourceExt;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use tokio::sync::watch;

/// Beside these resources, there is one for each MIG profile that the node has had.
const RESOURCES: [&str; 5] = [BLOCKS, CORES, SLICES, GPUS, VGPU_COUNT];
const ID_PREFIX: &str = "gs-";
/// Keeps the list of ids within what the kubelet takes.
const MOST_IDLE_SLOTS: usize = 50_000;

pub fn is_own(id: &str) -> bool {
    id.starts_with(ID_PREFIX)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Offer {
    #[default]
    Nothing,
    /// Another plugin has the resource. A new list from us would disturb that plugin, and so would our
    /// hanging up.
    Yielded,
    Ids(Ids),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ids {
    capacity: usize,
    healthy: usize,
    /// These ids stay healthy, or a kubelet that restarts would end their pods.
    in_use: BTreeSet<String>,
    numa_node: Option<u32>,
}

impl Offer {
    fn of(capacity: usize, healthy: usize, mut in_use: BTreeSet<String>) -> Self {
        let is_among_all = |id: &String| {
            id.strip_prefix(ID_PREFIX)
                .and_then(|number| number.parse().ok())
                .is_some_and(|number: usize| number < capacity)
        };
        // With all ids healthy, the list is the same whichever are in use, and need not be sent again for
        // each pod.
        if healthy >= capacity && in_use.iter().all(is_among_all) {
            in_use.clear();
        }
        if capacity == 0 && in_use.is_empty() {
            Self::Nothing
        } else {
            Self::Ids(Ids { capacity, healthy: healthy.min(capacity), in_use, numa_node: None })
        }
    }

    fn on_numa_node(self, numa_node: Option<u32>) -> Self {
        match self {
            Self::Ids(ids) => Self::Ids(Ids { numa_node, ..ids }),
            other => other,
        }
    }

    /// The list for the kubelet, or None where no list is to be sent.
    pub fn devices(&self) -> Option<Vec<Device>> {
        let Self::Ids(Ids { capacity, healthy, in_use, numa_node }) = self else {
            return (*self == Self::Nothing).then(Vec::new);
        };
        let unused = (0..).map(|number| format!("{ID_PREFIX}{number}")).filter(|id| !in_use.contains(id));
        let ids = in_use.iter().cloned().chain(unused).take(in_use.len().max(*capacity));
        let health = |position| if position < in_use.len().max(*healthy) { "Healthy" } else { "Unhealthy" };
        let topology = numa_node.map(|node| TopologyInfo { nodes: vec![NumaNode { id: node.into() }] });
        let device =
            |(position, id)| Device { id, health: health(position).into(), topology: topology.clone() };
        Some(ids.enumerate().map(device).collect())
    }
}

/// How much of a resource the pods with whole cards name for the sake of a quota. With that much more on
/// offer, the kubelet admits those pods although their cards are withdrawn.
fn charged_to_whole_cards(resource: &str, view: &NodeView) -> usize {
    if resource == VGPU_COUNT {
        return 0;
    }
    let whole =
        view.placements().filter(|(_, placement)| placement.containers.iter().any(|placed| placed.whole));
    whole
        .flat_map(|(pod, _)| pod.spec.iter().flat_map(containers))
        .map(|(.., container)| count(container, resource) as usize)
        .sum()
}

/// The slots that pods name without a slice to go with them, as they can while the webhook is down.
/// As many more are offered, so that they keep nobody out.
fn idle_slots(view: &NodeView) -> usize {
    let mut idle = 0;
    for pod in view.pods.values() {
        let demand = demand_of(pod).ok().flatten();
        for (.., container) in pod.spec.iter().flat_map(containers) {
            let holds_slots = view
                .entries
                .iter()
                .any(|entry| entry.is_for(pod, &container.name) && entry.resource == SLICES);
            if !holds_slots {
                continue;
            }
            let need = demand.as_ref().and_then(|demand| demand.need_of(&container.name));
            let slices = need.filter(|need| need.want != Want::Whole).map_or(0, |need| need.cards);
            idle += count(container, SLICES).saturating_sub(slices.into()) as usize;
        }
    }
    idle.min(MOST_IDLE_SLOTS)
}

/// An autoscaler takes a GPU node for broken when it offers no `nvidia.com/gpu`.
fn must_show_a_card(view: &NodeView) -> bool {
    Cloud::marks_as_gpu_node(view.settings.node.labels()) && view.cards.iter().any(|card| !card.load.faulty)
}

/// The offer of a resource that counts whole cards or instances. A card with slices is withdrawn from it.
fn offer_of_whole_cards(resource: &str, view: &NodeView, in_use: BTreeSet<String>) -> Offer {
    let own = || view.cards.iter().filter(|card| whole_resource(card) == resource);
    let is_empty = |card: &Card| card.load.booked.slices == 0 && card.load.slots_free() > 0;
    let healthy = own().filter(|card| is_empty(card) || view.is_held_whole(card)).count();
    // Another plugin's pods are counted by their ids, since it may have given several ids for one card.
    let foreign = in_use.iter().filter(|id| !is_own(id)).count();
    let capacity = own().filter(|card| card.load.occupancy != Occupancy::OtherPlugin).count() + foreign;
    let least = usize::from(resource == GPUS && must_show_a_card(view));
    Offer::of(capacity, (healthy + foreign).max(least), in_use)
}

/// The offer of a resource that counts blocks, cores or slots. A card that is held whole is withdrawn from
/// it.
fn offer_of_slices(resource: &str, view: &NodeView, in_use: BTreeSet<String>) -> Offer {
    let ids_for = |bytes: u64, core: u32, slices: u32| match resource {
        BLOCKS => ((bytes >> 20) / BLOCK_MIB) as usize,
        CORES => core as usize,
        _ => slices as usize,
    };
    let capacity_of = |Card { load, .. }: &Card| {
        ids_for(load.overbook.unwrap_or_default().capacity(load.bookable).0, 100, load.max_slices)
    };
    let is_open = |card: &&Card| {
        matches!(card.load.occupancy, Occupancy::Open | Occupancy::Pods | Occupancy::Whole)
            && !view.is_held_whole(card)
    };
    let healthy_of = |card @ Card { load, .. }: &Card| {
        if load.faulty || load.most_slices() == 0 {
            // The card's pods keep their ids, which must not come out of those of the other cards.
            ids_for(load.booked.memory.0, load.booked.core, load.booked.slices)
        } else if [SLICES, VGPU_COUNT].contains(&resource) {
            load.most_slices().max(load.booked.slices) as usize
        } else {
            capacity_of(card)
        }
    };
    let healthy: usize = view.cards.iter().filter(is_open).map(healthy_of).sum();
    let capacity: usize = view.cards.iter().map(capacity_of).sum();
    let idle = if resource == SLICES { idle_slots(view) } else { 0 };
    Offer::of(capacity + idle, healthy + idle + charged_to_whole_cards(resource, view), in_use)
}

/// A card can go whole or in slices, and the kubelet counts the two apart. So a card that is used one way is
/// withdrawn from the other's count.
fn offer(resource: &str, view: &NodeView) -> Offer {
    if is_card_resource(resource) && view.has_other_plugin {
        return Offer::Yielded;
    }
    let own_entries = view.entries.iter().filter(|entry| entry.resource == resource);
    let in_use: BTreeSet<String> = own_entries.flat_map(|entry| entry.ids.iter().cloned()).collect();
    match view.state {
        State::Slices | State::Whole if is_whole_resource(resource) => {
            offer_of_whole_cards(resource, view, in_use)
        }
        State::Claims if resource == GPUS && must_show_a_card(view) => Offer::of(1, 1, in_use),
        State::Slices if resource != VGPU_COUNT || view.settings.speaks_volcano => {
            offer_of_slices(resource, view, in_use)
        }
        _ => Offer::of(0, 0, in_use.into_iter().filter(|id| is_own(id)).collect()),
    }
}

/// The NUMA node to give the resource's ids. An id may stand for any card, so all cards must be on that node.
fn numa_node_of(resource: &str, view: &NodeView) -> Option<u32> {
    // A container that has blocks or cores has a slot too, and the lists of those ids are long enough
    // already.
    if [BLOCKS, CORES].contains(&resource) {
        return None;
    }
    let mut nodes = view.cards.iter().map(|card| view.inventory.topology.numa_node(&card.uuid));
    let first = nodes.next()??;
    nodes.all(|node| node == Some(first)).then_some(first)
}

type Senders = BTreeMap<String, watch::Sender<Offer>>;

/// The current offer of each resource, and which of them the kubelet knows of.
#[derive(Default)]
pub struct Offers {
    /// Resources are added and never removed.
    senders: watch::Sender<Senders>,
    registered: Mutex<BTreeSet<String>>,
}

impl Offers {
    /// Waits for a resource that is not among those `served`.
    pub async fn next_resource(&self, served: &BTreeSet<String>) -> (String, watch::Receiver<Offer>) {
        let mut changes = self.senders.subscribe();
        loop {
            if let Some((resource, sender)) =
                changes.borrow_and_update().iter().find(|(name, _)| !served.contains(*name))
            {
                return (resource.clone(), sender.subscribe());
            }
            // The wait cannot fail, since `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    pub fn update(&self, view: &NodeView) {
        // Ids that pods hold stay on offer, even where their instances have gone.
        let held = view.entries.iter().filter(|entry| entry.ids.iter().any(|id| is_own(id)));
        let held = held.map(|entry| entry.resource.clone()).filter(|resource| is_whole_resource(resource));
        let all =
            RESOURCES.map(String::from).into_iter().chain(view.cards.iter().map(whole_resource)).chain(held);
        self.senders.send_if_modified(|senders| {
            let before = senders.len();
            for resource in all {
                senders.entry(resource).or_default();
            }
            senders.len() > before
        });
        for (resource, sender) in self.senders.borrow().iter() {
            let new = offer(resource, view).on_numa_node(numa_node_of(resource, view));
            if !matches!(new, Offer::Ids(_)) {
                self.registered.lock().remove(resource);
            }
            sender.send_if_modified(|current| {
                let has_changed = *current != new;
                *current = new;
                has_changed
            });
        }
    }

    /// Sends the resource's list again. The kubelet writes its checkpoint at each list that it gets.
    pub fn send_again(&self, resource: &str) {
        if let Some(sender) = self.senders.borrow().get(resource) {
            sender.send_if_modified(|offer| matches!(offer, Offer::Ids(_)));
        }
    }

    pub fn note_registration(&self, resource: &str) {
        self.registered.lock().insert(resource.into());
    }

    /// Whether the kubelet has been told of all that is on offer.
    pub fn are_registered(&self) -> bool {
        self.senders.borrow().iter().all(|(resource, offer)| {
            self.registered.lock().contains(resource) || !matches!(*offer.borrow(), Offer::Ids(_))
        })
    }

    /// Whether we offer this id for a card. We offer another plugin's ids for as long as its pods have them.
    pub fn has_card_id(&self, id: &str) -> bool {
        let senders = self.senders.borrow();
        let of_cards = senders.iter().filter(|(resource, _)| is_card_resource(resource));
        is_own(id)
            || of_cards
                .filter_map(|(_, offer)| offer.borrow().devices())
                .flatten()
                .any(|device| device.id == id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_allocation::{Bytes, CardLoad};
    use gpuslice_daemon::{Position, Topology};

    fn listed(capacity: usize, healthy: usize, in_use: &[&str]) -> String {
        let devices =
            Offer::of(capacity, healthy, in_use.iter().map(|id| id.to_string()).collect()).devices().unwrap();
        devices
            .iter()
            .map(|device| format!("{}{} ", device.id, if device.health == "Healthy" { "+" } else { "-" }))
            .collect()
    }

    /// What the kubelet is told of the first whole card, for cards on these NUMA nodes.
    fn numa_hint(nodes: [Option<u32>; 2]) -> Option<i64> {
        let uuids = ["GPU-0", "GPU-1"].map(String::from);
        let positions = nodes.map(|numa_node| Position { numa_node, ..Position::default() });
        let card = |uuid| Card { uuid, model: String::new(), load: CardLoad::empty(0, Bytes::mib(1024)) };
        let mut view =
            NodeView { state: State::Whole, cards: uuids.clone().map(card).into(), ..NodeView::default() };
        view.inventory.topology = Topology(uuids.into_iter().zip(positions).collect()).into();
        let offers = Offers::default();
        offers.update(&view);
        let devices = offers.senders.borrow()[GPUS].borrow().devices().unwrap();
        Some(devices[0].topology.as_ref()?.nodes[0].id)
    }

    #[test]
    fn ids_name_a_numa_node_only_where_every_card_is_on_it() {
        let machines = [[Some(1), Some(1)], [Some(0), Some(1)], [Some(1), None], [None, None]];
        assert_eq!(machines.map(numa_hint), [Some(1), None, None, None]);
    }

    #[test]
    fn only_free_ids_are_withdrawn() {
        assert_eq!(listed(3, 3, &["gs-2"]), "gs-0+ gs-1+ gs-2+ ");
        assert_eq!(listed(3, 2, &["gs-2"]), "gs-2+ gs-0+ gs-1- ");
        assert_eq!(listed(2, 2, &["GPU-a"]), "GPU-a+ gs-0+ ");
        assert_eq!(listed(0, 0, &["gs-7"]), "gs-7+ ");
        assert_eq!(listed(0, 0, &[]), "");
    }
}
