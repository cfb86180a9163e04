//! Every node's cards, with the pods that are bound to them or about to be. No I/O.

use crate::scheduler::agents::{Agent, Reach};
use crate::scheduler::anti_affinity::AntiAffinities;
use crate::scheduler::budgets::Budgets;
use crate::scheduler::fragmentation::Workload;
use crate::scheduler::node_map::NodeMap;
use gpuslice_allocation::{Bytes, Card, Placement};
use gpuslice_kubernetes::{Allowance, Charge, Demand, Kind, Need, NodeReport, State};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use smallvec::SmallVec;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// How long the agent gets to offer a freed card in the other way, whole or in slices.
const CHANGEOVER: Duration = Duration::from_secs(2);
/// This is longer than the API server works on any request.
const LONGEST_BIND: Duration = Duration::from_secs(90);

pub struct PodInfo {
    pub placement: Placement,
    /// The name as `NAMESPACE/NAME`.
    pub name: Box<str>,
    pub priority: i32,
    pub millicpu: u32,
    /// Whether the pod is being deleted.
    pub is_leaving: bool,
    /// When the pod's bind began, or room was last held for it. None once the watch has shown it to be
    /// bound.
    pub binding_since: Option<Instant>,
}

#[derive(Default)]
pub struct NodeInfo {
    pub report: Option<NodeReport>,
    labels: BTreeMap<String, String>,
    /// The pods that have cards, by UID.
    pub pods: HashMap<Box<str>, PodInfo>,
    /// The cards with the pods booked. Up to eight are stored inline, for the reason that `NodeMap` gives.
    pub cards: SmallVec<[Card; 8]>,
    /// The CPU that the node offers.
    millicpu: i64,
    /// The CPU that the node's pods ask for, with or without cards.
    millicpu_used: i64,
    agent_address: Option<SocketAddr>,
    agent_reach: Reach,
    pub agent_down_since: Option<Instant>,
    /// When a pod with whole cards last left.
    whole_card_freed_at: Option<Instant>,
    /// When a pod with slices last left.
    slice_freed_at: Option<Instant>,
}

impl NodeInfo {
    pub fn state(&self) -> State {
        self.report.as_ref().map_or(State::Waiting, |report| report.state)
    }

    pub fn lacks_agent(&self) -> bool {
        self.agent_down_since.is_some() || self.agent_reach.is_silent()
    }

    /// How long a bind must still wait after a pod of the other kind has left. A card that is used whole is
    /// withdrawn from the count of slices, and the reverse. The kubelet fails a pod that comes before the
    /// agent has offered the card again.
    pub fn changeover_left(&self, wants_slices: bool, now: Instant) -> Option<Duration> {
        let other_kind_freed_at = if wants_slices { self.whole_card_freed_at } else { self.slice_freed_at };
        CHANGEOVER.checked_sub(now.duration_since(other_kind_freed_at?))
    }

    pub fn free_millicpu(&self) -> i64 {
        self.millicpu - self.millicpu_used
    }

    /// The node's cards, with only those pods booked whose UID `counts` accepts.
    pub fn cards_with(&self, counts: impl Fn(&str) -> bool) -> Vec<Card> {
        let mut cards = self.report.as_ref().map(NodeReport::cards).unwrap_or_default();
        for (uid, info) in &self.pods {
            if counts(uid) {
                info.placement.book(&mut cards);
            }
        }
        cards
    }
}

#[derive(Default)]
pub struct SchedulerCache {
    nodes: NodeMap<NodeInfo>,
    /// The node of each pod with cards, by UID.
    node_of: HashMap<Box<str>, Box<str>>,
    /// The node and the CPU of each pod without cards, by UID.
    bystanders: HashMap<Box<str>, (Box<str>, u32)>,
    /// The node of each agent's pod, by UID.
    agents: HashMap<String, String>,
    pub workload: Workload,
    pub(crate) anti_affinities: AntiAffinities,
    pub(crate) budgets: Budgets,
    /// The nodes by name, trimmed to what the scheduler's own filters read.
    pub(crate) node_objects: HashMap<String, Node>,
    /// The quotas that limit blocks or cores, by UID.
    pub quotas: HashMap<String, Allowance>,
    /// Each pod's charge beyond its resources, with its namespace, by the pod's UID.
    growth: HashMap<Box<str>, (String, Kind, Charge)>,
    /// The victims that each pod waits for, all by UID.
    pub evictions: HashMap<Box<str>, Vec<String>>,
    /// The names of the configurations that hold HAMi's webhook, and of the nodes that it has registered.
    pub hami_webhooks: HashSet<String>,
    pub hami_nodes: HashSet<String>,
}

impl SchedulerCache {
    pub fn node(&self, name: &str) -> Option<&NodeInfo> {
        self.nodes.get(name)
    }

    /// Each name's position with its node, in whatever order is quickest.
    pub fn look_up_all<'a>(
        &'a self,
        names: &[&str],
    ) -> impl Iterator<Item = (usize, Option<&'a NodeInfo>)> + use<'a> {
        self.nodes.look_up_all(names)
    }

    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().filter(|(_, node)| node.report.is_some()).map(|(name, _)| name)
    }

    pub fn pod_count(&self) -> usize {
        self.node_of.len()
    }

    /// The lowest priority among the pods that have cards.
    pub fn lowest_priority(&self) -> Option<i32> {
        self.nodes.iter().flat_map(|(_, node)| node.pods.values()).map(|info| info.priority).min()
    }

    pub fn has_quota(&self, namespace: &str) -> bool {
        self.quotas.values().any(|quota| quota.namespace == namespace)
    }

    /// The fewest cores that any quota leaves for a pod of this kind. None where no quota on cores covers it.
    pub fn cores_left(&self, namespace: &str, kind: &Kind) -> Option<u64> {
        let covering =
            self.quotas.values().filter(|quota| quota.namespace == namespace && quota.covers(kind));
        covering.filter_map(Allowance::cores_left).min()
    }

    pub fn set_agent(&mut self, node_name: &str, agent: Agent, now: Instant) {
        let node = self.nodes.get_or_default(node_name);
        if node.agent_address != agent.address {
            node.agent_reach = Reach::Untried;
        }
        node.agent_address = agent.address;
        if agent.is_ready {
            node.agent_down_since = None;
        } else {
            node.agent_down_since.get_or_insert(now);
        }
        self.agents.insert(agent.uid, node_name.into());
    }

    /// The address and reach of the node's agent. None for a node that is in no pool.
    pub fn agent_of(&self, node_name: &str) -> Option<(SocketAddr, Reach)> {
        let node = self.nodes.get(node_name).filter(|node| node.report.is_some())?;
        Some((node.agent_address?, node.agent_reach))
    }

    /// The nodes whose agents have not been tried yet, or have fallen silent.
    pub fn agents_in_doubt(&self) -> Vec<String> {
        let is_in_doubt = |name: &&str| {
            self.agent_of(name).is_some_and(|(_, reach)| reach == Reach::Untried || reach.is_silent())
        };
        self.node_names().filter(is_in_doubt).map(String::from).collect()
    }

    /// An attempt at an address that the agent has left counts for nothing.
    pub fn note_attempt(
        &mut self,
        node_name: &str,
        address: SocketAddr,
        has_answered: bool,
        now: Instant,
    ) -> Reach {
        let Some(node) = self.nodes.get_mut(node_name).filter(|node| node.agent_address == Some(address))
        else {
            return Reach::Untried;
        };
        node.agent_reach = node.agent_reach.after_attempt(has_answered, now);
        node.agent_reach
    }

    pub fn forget_agent(&mut self, uid: &str, now: Instant) {
        let Some(name) = self.agents.remove(uid) else { return };
        // The agent's successor may be on the node already.
        if self.agents.values().any(|other| *other == name) {
            return;
        }
        if let Some(node) = self.nodes.get_mut(&name) {
            node.agent_address = None;
            node.agent_down_since.get_or_insert(now);
        }
        self.drop_if_blank(&name);
    }

    /// Notes when the pod's cards were freed. This must come before `release`, which forgets the pod.
    pub fn note_departure(&mut self, uid: &str, now: Instant) {
        let Some(node) = self.node_of.get(uid).and_then(|name| self.nodes.get_mut(name)) else { return };
        for placed in node.pods.get(uid).iter().flat_map(|info| &info.placement.containers) {
            if placed.whole {
                node.whole_card_freed_at = Some(now);
            } else {
                node.slice_freed_at = Some(now);
            }
        }
    }

    pub fn set_millicpu(&mut self, name: &str, offered: u64) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.millicpu = offered.min(u32::MAX.into()) as i64;
        }
    }

    /// Adds a pod without cards, which only takes CPU from the pods that have cards.
    pub fn add_bystander(&mut self, uid: &str, node_name: &str, millicpu: u32) {
        self.release(uid);
        if millicpu > 0 {
            self.nodes.get_or_default(node_name).millicpu_used += i64::from(millicpu);
            self.bystanders.insert(uid.into(), (node_name.into(), millicpu));
        }
    }

    pub fn note_growth(&mut self, uid: &str, pod: &Pod) {
        let growth = Charge::growth_of(pod);
        if growth == Charge::default() {
            self.growth.remove(uid);
        } else {
            let namespace = pod.namespace().unwrap_or_default();
            self.growth.insert(uid.into(), (namespace, Kind::of(pod.spec.as_ref()), growth));
        }
    }

    /// The growth of each of the namespace's pods, except the one with `except_uid`.
    pub fn growth_in(&self, namespace: &str, except_uid: Option<&str>) -> Vec<(Kind, Charge)> {
        let counted =
            self.growth.iter().filter(|(uid, (own, ..))| own == namespace && Some(&***uid) != except_uid);
        counted.map(|(_, (_, kind, growth))| (kind.clone(), *growth)).collect()
    }

    pub fn check_quotas(
        &self,
        namespace: &str,
        asked: (&Kind, Charge),
        grown: &[(Kind, Charge)],
    ) -> Result<(), String> {
        let mut quotas = self.quotas.values().filter(|quota| quota.namespace == namespace);
        quotas.try_for_each(|quota| quota.check(asked, quota.used, grown))
    }

    pub fn has_hami(&self) -> bool {
        !self.hami_webhooks.is_empty()
    }

    /// Whether room is held for the pod, and some of its victims are still there.
    pub fn awaits_victims(&self, uid: &str) -> bool {
        self.evictions.get(uid).into_iter().flatten().any(|victim| self.node_of.contains_key(&**victim))
    }

    /// A node's pods outlast its report, since they may still run.
    pub fn set_node(&mut self, name: &str, report: Option<NodeReport>, labels: BTreeMap<String, String>) {
        let node = self.nodes.get_or_default(name);
        node.labels = labels;
        if node.report != report {
            node.report = report;
            node.cards = node.cards_with(|_| true).into_iter().collect();
        }
        self.drop_if_blank(name);
    }

    fn drop_if_blank(&mut self, name: &str) {
        let is_blank = |node: &NodeInfo| {
            node.report.is_none()
                && node.pods.is_empty()
                && node.millicpu_used == 0
                && node.agent_address.is_none()
        };
        if self.nodes.get(name).is_some_and(is_blank) {
            self.nodes.remove(name);
        }
    }

    pub fn pod(&self, uid: &str) -> Option<&PodInfo> {
        self.nodes.get(self.node_of.get(uid)?)?.pods.get(uid)
    }

    /// Books the pod on the node. A pod counts once, however often it is added.
    pub fn add_pod(&mut self, uid: &str, node_name: &str, info: PodInfo) {
        let known = self.nodes.get_mut(node_name).and_then(|node| node.pods.get_mut(uid));
        if let Some(known) = known
            && known.placement == info.placement
            && known.millicpu == info.millicpu
        {
            *known = info;
            return;
        }
        self.release(uid);
        let node = self.nodes.get_or_default(node_name);
        info.placement.book(&mut node.cards);
        node.millicpu_used += i64::from(info.millicpu);
        self.workload.count(&info.placement, info.millicpu, 1);
        node.pods.insert(uid.into(), info);
        self.node_of.insert(uid.into(), node_name.into());
    }

    /// Returns whether the pod was booked.
    pub fn release(&mut self, uid: &str) -> bool {
        self.growth.remove(uid);
        self.evictions.remove(uid);
        if let Some((name, millicpu)) = self.bystanders.remove(uid) {
            if let Some(node) = self.nodes.get_mut(&name) {
                node.millicpu_used -= i64::from(millicpu);
            }
            self.drop_if_blank(&name);
        }
        let Some(name) = self.node_of.remove(uid) else { return false };
        if let Some(node) = self.nodes.get_mut(&name)
            && let Some(info) = node.pods.remove(uid)
        {
            node.millicpu_used -= i64::from(info.millicpu);
            self.workload.count(&info.placement, info.millicpu, -1);
            node.cards = node.cards_with(|_| true).into_iter().collect();
        }
        self.drop_if_blank(&name);
        true
    }

    fn release_where(&mut self, is_gone: impl Fn(&str, &PodInfo) -> bool) {
        let all = self.nodes.iter().flat_map(|(_, node)| &node.pods);
        let gone: Vec<Box<str>> =
            all.filter(|(uid, info)| is_gone(uid, info)).map(|(uid, _)| uid.clone()).collect();
        for uid in gone {
            self.release(&uid);
        }
    }

    /// Releases the binds whose outcome was never heard of, and the room that its pod has not come for.
    pub fn give_up_binds(&mut self, now: Instant) {
        // A pod's time does not run out while its victims are still there.
        let waiting: Vec<Box<str>> =
            self.evictions.keys().filter(|uid| self.awaits_victims(uid)).cloned().collect();
        for uid in waiting {
            let info = self.node_of.get(&uid).and_then(|node| self.nodes.get_mut(node)?.pods.get_mut(&uid));
            if let Some(since) = info.and_then(|info| info.binding_since.as_mut()) {
                *since = now;
            }
        }
        self.release_where(|_, info| info.binding_since.is_some_and(|since| now - since > LONGEST_BIND));
    }

    /// The bookable memory of the smallest and the largest card that could give a slice to a pod with this
    /// node selector.
    pub fn card_sizes(
        &self,
        demand: &Demand,
        need: &Need,
        selector: &BTreeMap<String, String>,
    ) -> Option<(Bytes, Bytes)> {
        let is_selected = |node: &&NodeInfo| {
            node.state() == State::Slices
                && selector.iter().all(|(name, value)| node.labels.get(name) == Some(value))
        };
        let cards = self.nodes.iter().map(|(_, node)| node).filter(is_selected).flat_map(|node| &node.cards);
        let sizes = cards
            .filter(|card| demand.filters.accept(&card.model, &card.uuid))
            .filter(|card| need.hardware.includes(card))
            .map(|card| card.load.bookable);
        sizes.clone().min().zip(sizes.max())
    }
}
