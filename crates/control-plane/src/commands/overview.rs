//! The whole cluster at a glance, as the scheduler sees it.

use crate::commands::installation::Installation;
use crate::scheduler::explanation::{Move, fewest_moves, why_it_waits};
use crate::scheduler::{cache::SchedulerCache, decisions::full_name, suitability::is_ready};
use crate::webhook::missed;
use anyhow::Result;
use gpuslice_allocation::{Bytes, Card, Occupancy, Placement, Role};
use gpuslice_kubernetes::names::{BLOCK_MIB, DRA_DRIVER};
use gpuslice_kubernetes::{
    Allowance, Charge, Demand, State, blocks_grown, booked_placement, watch::LIVE_PODS,
};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::{Serialize, Serializer};
use serde_json::json;
use std::collections::{BTreeMap, HashMap, HashSet};

const MOST_WAITING_SHOWN: usize = 20;

/// The sums over some cards.
#[derive(Debug, Default, Serialize)]
pub struct Totals {
    pub cards: u32,
    pub empty_cards: u32,
    pub slices: u32,
    #[serde(rename = "memory_bookable_bytes")]
    pub bookable: Bytes,
    #[serde(rename = "memory_booked_bytes")]
    pub booked: Bytes,
    /// The booked shares, in percent of one card.
    #[serde(rename = "core_booked_percent")]
    pub cores_booked: u32,
    /// The largest slice that a new pod could have.
    #[serde(rename = "largest_slice_bytes")]
    pub largest_slice: Bytes,
}

#[derive(Debug, Default, Serialize)]
pub struct Team {
    pub pods: u32,
    #[serde(rename = "memory_booked_bytes")]
    pub memory: Bytes,
    #[serde(rename = "core_booked_percent")]
    pub cores: u64,
    /// The least of the quotas that cover all of the team's pods.
    #[serde(rename = "memory_quota_bytes")]
    pub most_memory: Option<Bytes>,
    #[serde(rename = "core_quota_percent")]
    pub most_cores: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct WaitingPod {
    pub name: String,
    pub request: String,
    pub waited_seconds: u64,
    pub reason: String,
    /// The moves that would make room. The list is empty where none would help.
    #[serde(serialize_with = "serialize_moves")]
    pub moves: Vec<Move>,
}

#[derive(Debug, Default, Serialize)]
pub struct Overview {
    pub models: BTreeMap<String, Totals>,
    pub nodes: BTreeMap<String, Totals>,
    /// The cards of these nodes are in no total.
    pub nodes_down: Vec<String>,
    /// Each namespace is a team.
    pub teams: BTreeMap<String, Team>,
    /// The pods that have waited longest.
    pub waiting: Vec<WaitingPod>,
    pub waiting_count: usize,
    /// Why the claims could not be listed. The teams and the waiting pods are then without claims.
    pub claims_error: Option<String>,
}

fn serialize_moves<S: Serializer>(moves: &[Move], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(moves.iter().map(|one| json!({"pod": one.pod, "to_node": one.to_node})))
}

/// Our claims, by namespace and name.
#[derive(Default)]
struct Claims(HashMap<(Option<String>, String), ResourceClaim>);

/// The claims that the pod names, and those that were made for it from templates.
fn claim_names(pod: &Pod) -> impl Iterator<Item = &String> {
    let named = pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten());
    let made = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let named = named.filter_map(|claim| claim.resource_claim_name.as_ref());
    named.chain(made.filter_map(|claim| claim.resource_claim_name.as_ref()))
}

/// Whether the claim is for our driver. With an administrator's own class, only the allocation shows that.
fn is_ours(claim: &ResourceClaim) -> bool {
    let requests = claim.spec.devices.iter().flat_map(|devices| devices.requests.iter().flatten());
    let mut classes = requests.flat_map(|request| {
        let alternatives = request.first_available.iter().flatten().map(|one| &one.device_class_name);
        request.exactly.iter().map(|exact| &exact.device_class_name).chain(alternatives)
    });
    classes.any(|class| class.ends_with(DRA_DRIVER)) || Charge::of_claim(claim, Bytes(0)) != Charge::default()
}

impl Claims {
    fn ours_among(all: Vec<ResourceClaim>) -> Self {
        Self(
            all.into_iter()
                .filter(is_ours)
                .map(|claim| ((claim.namespace(), claim.name_any()), claim))
                .collect(),
        )
    }

    fn of(&self, pod: &Pod) -> Vec<&ResourceClaim> {
        claim_names(pod).filter_map(|name| self.0.get(&(pod.namespace(), name.clone()))).collect()
    }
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

impl Team {
    fn add_placement(&mut self, placement: &Placement) {
        for placed in placement.containers.iter().filter(|placed| placed.role != Role::Init) {
            for grant in &placed.cards {
                self.memory.0 += Bytes::mib(grant.mib.into()).0;
                self.cores +=
                    if placed.whole { 100 } else { placed.core.map_or(0, |core| core.percent().into()) };
            }
        }
    }

    fn add_charge(&mut self, Charge([blocks, cores]): Charge) {
        self.memory.0 += Bytes::mib(blocks.min(u32::MAX.into()) * BLOCK_MIB).0;
        self.cores += cores;
    }
}

fn teams(pods: &[Pod], claims: &Claims, cache: &SchedulerCache) -> BTreeMap<String, Team> {
    let mut teams = BTreeMap::<String, Team>::new();
    // Pods may share a claim.
    let mut counted = HashSet::new();
    for (pod, node) in bound(pods) {
        let placement = booked_placement(pod);
        let own_claims = claims.of(pod);
        if placement.is_none() && own_claims.is_empty() {
            continue;
        }
        let team = teams.entry(pod.namespace().unwrap_or_default()).or_default();
        team.pods += 1;
        team.add_charge(Charge([blocks_grown(&pod.metadata), 0]));
        if let Some(placement) = placement {
            team.add_placement(&placement);
        }
        let cards = cache.node(node).into_iter().flat_map(|node| &node.cards);
        let whole_card = cards.map(|card| card.load.bookable).max().unwrap_or_default();
        for claim in own_claims {
            let is_new = counted.insert(claim.uid());
            if is_new {
                team.add_charge(Charge::of_claim(claim, whole_card));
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

/// The pods that are bound, each with its node.
fn bound(pods: &[Pod]) -> impl Iterator<Item = (&Pod, &String)> {
    pods.iter().filter_map(|pod| Some((pod, node_of(pod)?)))
}

fn demand_of(pod: &Pod) -> Option<Demand> {
    Demand::of(&pod.metadata, pod.spec.as_ref()?).ok()?
}

fn schedulers_reason(pod: &Pod) -> Option<String> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == "PodScheduled")?.message.clone()
}

fn describe(
    pod: &Pod,
    claims: &Claims,
    is_missed: bool,
    cache: &SchedulerCache,
    by_uid: &HashMap<&str, &Pod>,
) -> WaitingPod {
    let needs = demand_of(pod).map(|demand| demand.needs).unwrap_or_default();
    let claims = claims.of(pod).into_iter().map(|claim| format!("the claim {}", claim.name_any()));
    let waited = pod.creation_timestamp().map(|time| Timestamp::now().as_second() - time.0.as_second());
    let (reason, moves) = match why_it_waits(pod, cache) {
        _ if is_missed => (missed::ADVICE.into(), None),
        Some(reason) => (reason, fewest_moves(pod, cache, by_uid)),
        None => (schedulers_reason(pod).unwrap_or("no scheduler has looked at it yet".into()), None),
    };
    WaitingPod {
        name: full_name(pod),
        request: Vec::from_iter(needs.iter().map(ToString::to_string).chain(claims)).join("; "),
        waited_seconds: waited.unwrap_or(0).max(0) as u64,
        reason,
        moves: moves.unwrap_or_default(),
    }
}

impl Overview {
    fn of(nodes: &[Node], pods: &[Pod], quotas: &[ResourceQuota], claims: &Claims, missed: &[&Pod]) -> Self {
        let mut cache = SchedulerCache::default();
        for node in nodes {
            cache.note_node(node);
        }
        cache.quotas.extend(quotas.iter().filter_map(|quota| quota.uid().zip(Allowance::of(quota))));
        for (pod, node) in bound(pods) {
            cache.note_bound_pod(pod, node);
        }
        let mut overview = Self { teams: teams(pods, claims, &cache), ..Self::default() };
        for node in nodes {
            overview.add_node(node, &cache);
        }
        let asks = |pod: &Pod| demand_of(pod).is_some() || !claims.of(pod).is_empty();
        let mut waiting = Vec::from_iter(pods.iter().filter(|pod| node_of(pod).is_none() && asks(pod)));
        waiting.sort_by_key(|pod| pod.creation_timestamp());
        let by_uid = pods.iter().filter_map(|pod| Some((pod.metadata.uid.as_deref()?, pod))).collect();
        let is_missed = |pod: &Pod| missed.iter().any(|one| one.metadata.uid == pod.metadata.uid);
        let longest = waiting.iter().take(MOST_WAITING_SHOWN);
        overview.waiting =
            longest.map(|pod| describe(pod, claims, is_missed(pod), &cache, &by_uid)).collect();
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

impl Installation {
    /// Older clusters have no claims, so they are listed only where a pod has one.
    async fn claims_of(&self, pods: &[Pod]) -> Result<Claims> {
        if pods.iter().flat_map(claim_names).next().is_none() {
            return Ok(Claims::default());
        }
        Ok(Claims::ours_among(self.list("").await?))
    }

    pub async fn overview(&self, nodes: &[Node]) -> Result<Overview> {
        let pods = self.list(LIVE_PODS).await?;
        let quotas = self.list("").await?;
        let claims = self.claims_of(&pods).await;
        let claims_error = claims.as_ref().err().map(ToString::to_string);
        // Without the right to see the neighbours, no pod is said to have been missed.
        let missed = self.missed_among(&pods).await.unwrap_or_default();
        let overview = Overview::of(nodes, &pods, &quotas, &claims.unwrap_or_default(), &missed);
        Ok(Overview { claims_error, ..overview })
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn cluster_overview(namespace: Option<&str>) -> Result<Overview> {
    let installation = Installation::find(namespace).await?;
    let nodes = installation.list("").await?;
    installation.overview(&nodes).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_kubernetes::names::GROWN;
    use gpuslice_mock_api::{Fault, MockApi};
    use serde_json::Value;

    /// A claim with `memory` is allocated.
    fn put_claim(api: &MockApi, name: &str, driver: &str, memory: Option<&str>) {
        let devices = json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": driver}}]});
        let consumed = json!({"memory": memory, "compute": "25"});
        let result = json!({"request": "gpu", "driver": driver, "pool": "node", "device": "gpu-0", "consumedCapacity": consumed});
        let status = memory.map(|_| json!({"allocation": {"devices": {"results": [result]}}}));
        let metadata = json!({"namespace": "team", "name": name, "uid": name});
        api.put(
            "resourceclaims",
            json!({"metadata": metadata, "spec": {"devices": devices}, "status": status}),
        );
    }

    fn claimant(name: &str, claim: &str, node: Option<&str>) -> Value {
        let claims = json!([{"name": "gpu", "resourceClaimName": claim}]);
        let spec = json!({"nodeName": node, "containers": [], "resourceClaims": claims});
        json!({"metadata": {"namespace": "team", "name": name, "uid": name}, "spec": spec})
    }

    async fn overview_of(api: &MockApi) -> Value {
        let installation =
            Installation { client: api.client(), namespace: "system".into(), pools: Default::default() };
        json!(installation.overview(&[]).await.unwrap())
    }

    #[tokio::test]
    async fn a_team_has_each_claim_of_ours_once_and_a_pod_that_waits_for_one_is_shown() {
        let api = MockApi::default();
        put_claim(&api, "shared", DRA_DRIVER, Some("4Gi"));
        put_claim(&api, "pending", DRA_DRIVER, None);
        put_claim(&api, "foreign", "example.com", Some("8Gi"));
        let mut grown = claimant("a", "shared", Some("node"));
        grown["metadata"]["annotations"] = json!({GROWN: "8"});
        api.put("pods", grown);
        api.put("pods", claimant("b", "shared", Some("node")));
        api.put("pods", claimant("c", "foreign", Some("node")));
        api.put("pods", claimant("d", "pending", None));
        let overview = overview_of(&api).await;
        let team = json!({
            "pods": 2, "memory_booked_bytes": 5u64 << 30, "core_booked_percent": 25,
            "memory_quota_bytes": null, "core_quota_percent": null,
        });
        assert_eq!(overview["teams"], json!({"team": team}));
        assert_eq!(overview["waiting_count"], 1);
        assert_eq!(overview["waiting"][0]["request"], "the claim pending");
    }

    #[tokio::test]
    async fn claims_that_cannot_be_listed_are_mentioned_only_where_a_pod_has_one() {
        let api = MockApi::default();
        api.inject("resourceclaims", Fault::Status(403), usize::MAX);
        assert_eq!(overview_of(&api).await["claims_error"], Value::Null);
        api.put("pods", claimant("a", "shared", Some("node")));
        assert!(overview_of(&api).await["claims_error"].to_string().contains("resourceclaims"));
    }
}
