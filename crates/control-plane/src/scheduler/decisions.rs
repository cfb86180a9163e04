//! The extender's answers. No I/O.

use crate::scheduler::cache::{NodeInfo, PodInfo, SchedulerCache};
use gpuslice_allocation::Placement;
use gpuslice_kubernetes::{Demand, Fit, Preferences, Shortage, State, fit, peak_request};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use std::{fmt, time::Instant};

const HIGHEST_SCORE: u32 = 10;
/// Nodes that are not the best stay this far behind, or the scheduler's own scores would often decide.
const LEAD: u32 = 2;
/// This is more MiB than any node strands, so a card is overbooked only where nothing else fits.
const COST_OF_OVERBOOKING: f64 = 1e9;
/// The cost of each kind of link that a pod loses. It is more than any node strands, but less than
/// overbooking.
const COST_OF_SLOWER_LINK: f64 = 1e8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Packing {
    /// The node where the pod leaves least that other pods cannot use
    #[default]
    LeastStranded,
    /// The fullest node
    Binpack,
    /// The emptiest node
    Spread,
}

/// A pod that is being scheduled.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub uid: String,
    /// The name as `NAMESPACE/NAME`.
    pub name: String,
    pub demand: Demand,
    pub priority: i32,
    pub may_preempt: bool,
    pub millicpu: u32,
    pub avoids_stranding: bool,
    pub preferences: Preferences<'static>,
}

#[derive(Debug)]
pub enum Refusal<'a> {
    NotEnabled,
    Paused,
    AgentDown,
    /// HAMi's plugin would fail a pod that HAMi's scheduler has not placed.
    ServedByHami,
    /// The pod itself is at fault, as the text says.
    BadRequest(&'a str),
    Short(Shortage<'a>),
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotEnabled => f.write_str("not in an enabled pool; see `gpuslice pool list`"),
            Self::Paused => f.write_str("its gpuslice-node pod is being replaced"),
            Self::AgentDown => f.write_str("its gpuslice-node pod is not ready, or does not answer"),
            Self::ServedByHami => f.write_str("HAMi serves it"),
            Self::BadRequest(problem) => f.write_str(problem),
            Self::Short(shortage) => shortage.fmt(f),
        }
    }
}

/// The nodes' names are borrowed from the request, since there may be thousands for each pod.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Question<'a> {
    pub pod: Pod,
    #[serde(borrow)]
    pub node_names: Option<Vec<&'a str>>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Filtered<'a> {
    pub node_names: Vec<&'a str>,
    #[serde(serialize_with = "as_map")]
    pub failed_nodes: Vec<(&'a str, Refusal<'a>)>,
    /// Preemption cannot help on these nodes.
    #[serde(serialize_with = "as_map")]
    pub failed_and_unresolvable_nodes: Vec<(&'a str, Refusal<'a>)>,
    pub error: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Score<'a> {
    pub host: &'a str,
    pub score: u32,
}

fn as_map<S: serde::Serializer>(refusals: &[(&str, Refusal)], serializer: S) -> Result<S::Ok, S::Error> {
    // The scheduler takes a reason for a format string.
    serializer
        .collect_map(refusals.iter().map(|(node, why)| (node, why.to_string().replace('%', " percent"))))
}

pub fn millicpu_of(pod: &Pod) -> u32 {
    pod.spec.as_ref().map_or(0, |spec| peak_request(spec, "cpu").try_into().unwrap_or(u32::MAX))
}

/// Scores the nodes by their merits, stretched over the whole scale. Otherwise one small pod would make no
/// difference. A node without a merit gets 0.
fn scaled<'a>(
    cache: &SchedulerCache,
    names: &[&'a str],
    merit: impl Fn(Option<&NodeInfo>) -> Option<f64>,
) -> Vec<Score<'a>> {
    let mut merits = vec![None; names.len()];
    for (position, node) in cache.look_up_all(names) {
        merits[position] = merit(node);
    }
    let mut least = f64::MAX;
    let mut most = f64::MIN;
    for &merit in merits.iter().flatten() {
        least = least.min(merit);
        most = most.max(merit);
    }
    let scale = |merit: f64| match merit < most {
        true => ((merit - least) / (most - least) * f64::from(HIGHEST_SCORE - LEAD)).round() as u32,
        false => HIGHEST_SCORE,
    };
    names.iter().zip(merits).map(|(host, merit)| Score { host, score: merit.map_or(0, scale) }).collect()
}

/// Scores the nodes for a pod that names our scheduler but asks for no card. The best node is the one where
/// the pod's CPUs strand least.
pub fn score_bystander<'a>(cache: &SchedulerCache, millicpu: u32, names: &[&'a str]) -> Vec<Score<'a>> {
    let forecast = cache.workload.forecast();
    let cost = |node: &NodeInfo| forecast.cost(&node.cards, &[], node.free_millicpu(), millicpu);
    scaled(cache, names, |node| Some(-node.map_or(0.0, cost)))
}

pub fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

impl Candidate {
    pub fn of(pod: &Pod, cache: &SchedulerCache, packing: Packing) -> Result<Option<Self>, String> {
        let Some(spec) = &pod.spec else { return Ok(None) };
        // A scheduler from before 1.26 does not know Kubernetes' scheduling gates.
        if spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty()) {
            return Err("the pod has scheduling gates".into());
        }
        let within_charge = cache.has_quota(pod.metadata.namespace.as_deref().unwrap_or_default());
        let Some(demand) = Demand::of(&pod.metadata, spec).map_err(|bad| bad.to_string())? else {
            return Ok(None);
        };
        Ok(Some(Self {
            uid: pod.metadata.uid.clone().unwrap_or_default(),
            avoids_stranding: packing == Packing::LeastStranded && demand.spread_nodes.is_none(),
            demand,
            millicpu: millicpu_of(pod),
            name: full_name(pod),
            priority: spec.priority.unwrap_or(0),
            may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
            preferences: Preferences { spread: packing == Packing::Spread, within_charge, suggested: None },
        }))
    }

    /// Fits the pod to the node. The fit is None where the pod goes to another plugin's cards, which the
    /// scheduler counts by itself.
    pub fn fit_on(&self, node: Option<&NodeInfo>) -> Result<Option<Fit>, Refusal<'_>> {
        self.fit_knowing(node, true)
    }

    /// Like `fit_on`. A caller that knows the pod to be booked nowhere saves a lookup on each node.
    fn fit_knowing(&self, node: Option<&NodeInfo>, may_be_booked: bool) -> Result<Option<Fit>, Refusal<'_>> {
        match (node, node.map_or(State::Waiting, NodeInfo::state)) {
            (_, State::Waiting) if !self.demand.has_slices() && self.demand.filters.is_empty() => Ok(None),
            (None, _) | (_, State::Waiting | State::Claims) => Err(Refusal::NotEnabled),
            (Some(node), _) if node.report.as_ref().is_some_and(|report| report.paused) => {
                Err(Refusal::Paused)
            }
            (Some(node), _) if node.lacks_agent() => Err(Refusal::AgentDown),
            (_, State::Whole) if self.demand.has_slices() => Err(Refusal::NotEnabled),
            // An earlier bind of this pod, whose outcome was never heard of, must not stand in the pod's way.
            (Some(node), _) if may_be_booked && node.pods.contains_key(&*self.uid) => {
                fit(&self.demand, &node.cards_with(|uid| uid != self.uid), self.preferences)
                    .map(Some)
                    .map_err(Refusal::Short)
            }
            (Some(node), _) => {
                fit(&self.demand, &node.cards, self.preferences).map(Some).map_err(Refusal::Short)
            }
        }
    }

    pub fn filter<'a>(&'a self, cache: &SchedulerCache, names: &[&'a str]) -> Filtered<'a> {
        let mut filtered = Filtered::default();
        let is_booked = cache.pod(&self.uid).is_some();
        for (position, node) in cache.look_up_all(names) {
            let name = names[position];
            match self.fit_knowing(node, is_booked) {
                Ok(None) if cache.has_hami() && cache.hami_nodes.contains(name) => {
                    filtered.failed_and_unresolvable_nodes.push((name, Refusal::ServedByHami))
                }
                Ok(_) => filtered.node_names.push(name),
                Err(Refusal::Short(shortage)) if shortage.is_temporary() => {
                    filtered.failed_nodes.push((name, Refusal::Short(shortage)))
                }
                Err(refusal) => filtered.failed_and_unresolvable_nodes.push((name, refusal)),
            }
        }
        filtered
    }

    pub fn score<'a>(&self, cache: &SchedulerCache, names: &[&'a str]) -> Vec<Score<'a>> {
        let is_booked = cache.pod(&self.uid).is_some();
        let forecast = cache.workload.forecast();
        scaled(cache, names, |node| {
            let node = node?;
            let fitted = self.fit_knowing(Some(node), is_booked).ok()??;
            let merit = if is_booked && node.pods.contains_key(&*self.uid) {
                // Other pods have been evicted from this node for this pod's sake.
                f64::INFINITY
            } else if fitted.overbooked.0 > 0 {
                -COST_OF_OVERBOOKING - (fitted.overbooked.0 >> 20) as f64
            } else if self.avoids_stranding {
                -forecast.cost(&node.cards, &fitted.loads, node.free_millicpu(), self.millicpu)
            } else {
                fitted.score
            };
            Some(merit - COST_OF_SLOWER_LINK * f64::from(fitted.link_shortfall))
        })
    }

    /// Fits the pod again and books it in one step, since binds run side by side.
    pub fn begin_bind(
        &self,
        cache: &mut SchedulerCache,
        node_name: &str,
        now: Instant,
    ) -> Result<Option<Placement>, String> {
        if cache.pod(&self.uid).is_some_and(|info| info.binding_since.is_none()) {
            return Err("the pod is bound already".into());
        }
        let node = cache.node(node_name);
        let fitted = self.fit_on(node).map_err(|refusal| format!("{node_name}: {refusal}"))?;
        let placement = fitted.zip(node).map(|(fitted, node)| fitted.placement(&self.demand, &node.cards));
        if let Some(placement) = placement.clone() {
            cache.add_pod(&self.uid, node_name, self.info(placement, now));
            cache.evictions.remove(&*self.uid);
        }
        Ok(placement)
    }

    pub fn info(&self, placement: Placement, now: Instant) -> PodInfo {
        let name = self.name.as_str().into();
        PodInfo {
            placement,
            name,
            priority: self.priority,
            millicpu: self.millicpu,
            is_leaving: false,
            binding_since: Some(now),
        }
    }

    /// Whether the node would take the pod, if it had its agent.
    pub fn has_room_on(&self, node: &NodeInfo) -> bool {
        fit(&self.demand, &node.cards_with(|uid| uid != self.uid), self.preferences).is_ok()
    }
}
