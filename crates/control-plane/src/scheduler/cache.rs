//! Every node's cards, with the pods that are bound to them or about to be. No I/O.

use gpuslice_allocation::{Bytes, Card, Placement};
use gpuslice_kubernetes::{Allowance, Charge, Demand, Kind, NodeReport, State};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

/// Longer than the API server works on any request.
const LONGEST_BIND: Duration = Duration::from_secs(90);

pub struct PodInfo {
    pub placement: Placement,
    /// As `NAMESPACE/NAME`.
    pub name: Box<str>,
    pub priority: i32,
    /// It is being deleted.
    pub is_leaving: bool,
    /// None once the watch has shown the pod to be bound. Room that is held for it counts as a bind.
    pub binding_since: Option<Instant>,
}

#[derive(Default)]
pub struct NodeInfo {
    pub report: Option<NodeReport>,
    labels: BTreeMap<String, String>,
    /// By UID.
    pub pods: HashMap<Box<str>, PodInfo>,
    /// With the pods booked.
    pub cards: Vec<Card>,
}

impl NodeInfo {
    pub fn state(&self) -> State {
        self.report.as_ref().map_or(State::Waiting, |report| report.state)
    }

    pub fn cards_with(&self, counts: impl Fn(&str) -> bool) -> Vec<Card> {
        let mut cards = self.report.as_ref().map(NodeReport::cards).unwrap_or_default();
        self.pods.iter().filter(|(uid, _)| counts(uid)).for_each(|(_, info)| info.placement.book(&mut cards));
        cards
    }
}

#[derive(Default)]
pub struct SchedulerCache {
    nodes: HashMap<String, NodeInfo>,
    node_of: HashMap<Box<str>, Box<str>>,
    /// By the quota's UID.
    pub quotas: HashMap<String, Allowance>,
    /// With the namespace, by the pod's UID.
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

    pub fn node_names(&self) -> impl Iterator<Item = &String> {
        self.nodes.keys()
    }

    pub fn pod_count(&self) -> usize {
        self.node_of.len()
    }

    pub fn has_quota(&self, namespace: &str) -> bool {
        self.quotas.values().any(|quota| quota.namespace == namespace)
    }

    pub fn note_growth(&mut self, uid: &str, pod: &Pod) {
        match Charge::growth_of(pod) {
            Charge([0, 0]) => self.growth.remove(uid),
            growth => self.growth.insert(
                uid.into(),
                (pod.namespace().unwrap_or_default(), Kind::of(pod.spec.as_ref()), growth),
            ),
        };
    }

    pub fn growth_in(&self, namespace: &str, but_of: Option<&str>) -> Vec<(Kind, Charge)> {
        let counted =
            self.growth.iter().filter(|(uid, (own, ..))| own == namespace && Some(&***uid) != but_of);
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
        let node = self.nodes.entry(name.into()).or_default();
        node.labels = labels;
        if node.report != report {
            node.report = report;
            node.cards = node.cards_with(|_| true);
        }
        self.drop_if_blank(name);
    }

    fn drop_if_blank(&mut self, name: &str) {
        if self.nodes.get(name).is_some_and(|node| node.report.is_none() && node.pods.is_empty()) {
            self.nodes.remove(name);
        }
    }

    pub fn pod(&self, uid: &str) -> Option<&PodInfo> {
        self.nodes.get(&**self.node_of.get(uid)?)?.pods.get(uid)
    }

    /// A pod counts once, however often it is told of.
    pub fn add_pod(&mut self, uid: &str, node_name: &str, info: PodInfo) {
        let known = self.nodes.get_mut(node_name).and_then(|node| node.pods.get_mut(uid));
        if let Some(known) = known.filter(|known| known.placement == info.placement) {
            *known = info;
            return;
        }
        self.release(uid);
        let node = self.nodes.entry(node_name.into()).or_default();
        info.placement.book(&mut node.cards);
        node.pods.insert(uid.into(), info);
        self.node_of.insert(uid.into(), node_name.into());
    }

    /// Returns whether the pod was booked.
    pub fn release(&mut self, uid: &str) -> bool {
        self.growth.remove(uid);
        self.evictions.remove(uid);
        let Some(name) = self.node_of.remove(uid) else { return false };
        if let Some(node) = self.nodes.get_mut(&*name) {
            node.pods.remove(uid);
            node.cards = node.cards_with(|_| true);
        }
        self.drop_if_blank(&name);
        true
    }

    fn release_where(&mut self, is_gone: impl Fn(&str, &PodInfo) -> bool) {
        let all = self.nodes.values().flat_map(|node| &node.pods);
        let gone: Vec<Box<str>> =
            all.filter(|(uid, info)| is_gone(uid, info)).map(|(uid, _)| uid.clone()).collect();
        gone.iter().for_each(|uid| _ = self.release(uid));
    }

    /// For binds whose outcome was never heard of, and for room that its pod has not come for.
    pub fn give_up_binds(&mut self, now: Instant) {
        let waiting: Vec<Box<str>> =
            self.evictions.keys().filter(|uid| self.awaits_victims(uid)).cloned().collect();
        for uid in waiting {
            let info =
                self.node_of.get(&uid).and_then(|node| self.nodes.get_mut(&**node)?.pods.get_mut(&uid));
            info.into_iter().for_each(|info| info.binding_since = info.binding_since.and(Some(now)));
        }
        self.release_where(|_, info| info.binding_since.is_some_and(|since| now - since > LONGEST_BIND));
    }

    /// What the smallest and the largest card offer, of those that a pod with this selector could have a slice of.
    pub fn card_sizes(&self, demand: &Demand, selector: &BTreeMap<String, String>) -> Option<(Bytes, Bytes)> {
        let is_selected = |node: &&NodeInfo| {
            node.state() == State::Slices
                && selector.iter().all(|(name, value)| node.labels.get(name) == Some(value))
        };
        let cards = self.nodes.values().filter(is_selected).flat_map(|node| &node.cards);
        let sizes = cards
            .filter(|card| demand.filters.accept(&card.model, &card.uuid))
            .map(|card| card.load.bookable);
        sizes.clone().min().zip(sizes.max())
    }
}
