//! The whole cluster at a glance, as the scheduler sees it.

use crate::commands::installation::Installation;
use crate::scheduler::explanation::{Move, fewest_moves, why_it_waits};
use crate::scheduler::{cache::SchedulerCache, decisions::full_name, suitability::is_ready};
use crate::webhook::missed::{self, is_suspect, was_missed};
use anyhow::Result;
use gpuslice_allocation::{Bytes, Card, Occupancy, Role};
use gpuslice_kubernetes::{
    Allowance, Demand, State, blocks_grown, booked_placement, names::BLOCK_MIB, watch::LIVE_PODS,
};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use std::collections::{BTreeMap, HashMap};

const MOST_WAITING_SHOWN: usize = 20;

/// Of some cards.
#[derive(Debug, Default)]
pub struct Totals {
    pub cards: u32,
    pub empty_cards: u32,
    pub slices: u32,
    pub bookable: Bytes,
    pub booked: Bytes,
    /// In percent of one card.
    pub cores_booked: u32,
    /// That a new pod could have.
    pub largest_slice: Bytes,
}

#[derive(Debug, Default)]
pub struct Team {
    pub pods: u32,
    pub memory: Bytes,
    pub cores: u32,
    /// The least of the quotas that cover all of its pods.
    pub most_memory: Option<Bytes>,
    pub most_cores: Option<u64>,
}

#[derive(Debug)]
pub struct WaitingPod {
    pub name: String,
    pub request: String,
    pub waited_seconds: u64,
    pub reason: String,
    /// Empty where none would help.
    pub moves: Vec<Move>,
}

#[derive(Debug, Default)]
pub struct Overview {
    pub models: BTreeMap<String, Totals>,
    pub nodes: BTreeMap<String, Totals>,
    /// Their cards are in no total.
    pub nodes_down: Vec<String>,
    /// By namespace.
    pub teams: BTreeMap<String, Team>,
    /// Those that have waited longest.
    pub waiting: Vec<WaitingPod>,
    pub waiting_count: usize,
}

impl Totals {
    fn add(&mut self, Card { load, .. }: &Card, takes_slices: bool) {
        let is_open = load.slots_free() > 0 && load.is_open_to(Occupancy::Pods);
        let is_whole = load.occupancy.is_exclusive();
        self.cards += 1;
        self.empty_cards += u32::from(is_open && load.booked.slices == 0);
        self.slices += load.booked.slices;
        self.bookable.0 += load.bookable.0;
        self.booked.0 += if is_whole { load.bookable.0 } else { load.booked.memory.0 };
        self.cores_booked += if is_whole { 100 } else { load.booked.core };
        if is_open && takes_slices {
            self.largest_slice = self.largest_slice.max(load.free());
        }
    }
}

fn teams(pods: &[Pod], cache: &SchedulerCache) -> BTreeMap<String, Team> {
    let mut teams = BTreeMap::<String, Team>::new();
    for pod in pods.iter().filter(|pod| node_of(pod).is_some()) {
        let Some(placement) = booked_placement(pod) else { continue };
        let team = teams.entry(pod.namespace().unwrap_or_default()).or_default();
        team.pods += 1;
        team.memory.0 += Bytes::mib(blocks_grown(&pod.metadata).min(u32::MAX.into()) * BLOCK_MIB).0;
        for placed in placement.containers.iter().filter(|placed| placed.role != Role::Init) {
            for grant in &placed.cards {
                team.memory.0 += Bytes::mib(grant.mib.into()).0;
                team.cores += if placed.whole { 100 } else { placed.core.map_or(0, u32::from) };
            }
        }
    }
    for quota in cache.quotas.values().filter(|quota| !quota.has_scopes()) {
        let team = teams.entry(quota.namespace.clone()).or_default();
        team.most_memory = team.most_memory.into_iter().chain(quota.most_memory()).min();
        team.most_cores = team.most_cores.into_iter().chain(quota.most_cores()).min();
    }
    teams
}

fn node_of(pod: &Pod) -> Option<&String> {
    pod.spec.as_ref()?.node_name.as_ref()
}

fn demand_of(pod: &Pod) -> Option<Demand> {
    Demand::of(&pod.metadata, pod.spec.as_ref()?).ok()?
}

fn schedulers_reason(pod: &Pod) -> Option<String> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == "PodScheduled")?.message.clone()
}

fn describe(pod: &Pod, is_missed: bool, cache: &SchedulerCache, by_uid: &HashMap<&str, &Pod>) -> WaitingPod {
    let needs = demand_of(pod).map(|demand| demand.needs).unwrap_or_default();
    let waited = pod.creation_timestamp().map(|time| Timestamp::now().as_second() - time.0.as_second());
    let (reason, moves) = match why_it_waits(pod, cache) {
        _ if is_missed => (missed::ADVICE.into(), None),
        Some(reason) => (reason, fewest_moves(pod, cache, by_uid)),
        None => (schedulers_reason(pod).unwrap_or("no scheduler has looked at it yet".into()), None),
    };
    WaitingPod {
        name: full_name(pod),
        request: Vec::from_iter(needs.iter().map(ToString::to_string)).join("; "),
        waited_seconds: waited.unwrap_or(0).max(0) as u64,
        reason,
        moves: moves.unwrap_or_default(),
    }
}

impl Overview {
    fn of(nodes: &[Node], pods: &[Pod], quotas: &[ResourceQuota], is_missed: impl Fn(&Pod) -> bool) -> Self {
        let mut cache = SchedulerCache::default();
        nodes.iter().for_each(|node| cache.note_node(node));
        cache.quotas.extend(quotas.iter().filter_map(|quota| quota.uid().zip(Allowance::of(quota))));
        for (pod, node) in pods.iter().filter_map(|pod| Some((pod, node_of(pod)?))) {
            cache.note_bound_pod(pod, node);
        }
        let mut overview = Self { teams: teams(pods, &cache), ..Self::default() };
        nodes.iter().for_each(|node| overview.add_node(node, &cache));
        let mut waiting =
            Vec::from_iter(pods.iter().filter(|pod| node_of(pod).is_none() && demand_of(pod).is_some()));
        waiting.sort_by_key(|pod| pod.creation_timestamp());
        let by_uid = pods.iter().filter_map(|pod| Some((pod.metadata.uid.as_deref()?, pod))).collect();
        let longest = waiting.iter().take(MOST_WAITING_SHOWN);
        overview.waiting = longest.map(|pod| describe(pod, is_missed(pod), &cache, &by_uid)).collect();
        overview.waiting_count = waiting.len();
        overview
    }

    fn add_node(&mut self, node: &Node, cache: &SchedulerCache) {
        let Some(info) = cache.node(&node.name_any()).filter(|info| info.report.is_some()) else { return };
        if !is_ready(node) {
            return self.nodes_down.push(node.name_any());
        }
        let is_cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        let takes_slices = info.state() == State::Slices && !is_cordoned;
        for card in &info.cards {
            self.models.entry(card.model.clone()).or_default().add(card, takes_slices);
            self.nodes.entry(node.name_any()).or_default().add(card, takes_slices);
        }
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn cluster_overview(namespace: Option<&str>) -> Result<Overview> {
    let installation = Installation::find(namespace).await?;
    let nodes = installation.list("").await?;
    let pods = installation.list(LIVE_PODS).await?;
    let quotas = installation.list("").await?;
    // Without the right to see the neighbours, no pod is said to have been missed.
    let neighbours = if pods.iter().any(is_suspect) { installation.neighbours().await.ok() } else { None };
    let pools = installation.read_pools().unwrap_or_default();
    let is_missed = |pod: &Pod| neighbours.is_some_and(|neighbours| was_missed(pod, neighbours, &pools));
    Ok(Overview::of(&nodes, &pods, &quotas, is_missed))
}
