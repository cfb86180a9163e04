//! The extender's answers. No I/O.

use crate::scheduler::cache::{NodeInfo, PodInfo, SchedulerCache};
use gpuslice_allocation::Placement;
use gpuslice_kubernetes::{Demand, Fit, Preferences, Shortage, State, fit};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::{fmt, time::Instant};

const HIGHEST_SCORE: f64 = 10.0;

/// A pod that is being scheduled.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub uid: String,
    /// As `NAMESPACE/NAME`.
    pub name: String,
    pub demand: Demand,
    pub priority: i32,
    pub may_preempt: bool,
    pub preferences: Preferences<'static>,
}

pub enum Refusal<'a> {
    NotEnabled,
    Paused,
    Short(Shortage<'a>),
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotEnabled => f.write_str("not in an enabled pool; see `gpuslice pool list`"),
            Self::Paused => f.write_str("its gpuslice-node pod is being replaced"),
            Self::Short(shortage) => shortage.fmt(f),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Question {
    pub pod: Pod,
    pub node_names: Option<Vec<String>>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Filtered {
    pub node_names: Vec<String>,
    pub failed_nodes: BTreeMap<String, String>,
    /// Preemption cannot help on these.
    pub failed_and_unresolvable_nodes: BTreeMap<String, String>,
    pub error: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Score {
    pub host: String,
    pub score: u32,
}

pub fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

impl Candidate {
    pub fn of(pod: &Pod, cache: &SchedulerCache, spread: bool) -> Result<Option<Self>, String> {
        let Some(spec) = &pod.spec else { return Ok(None) };
        let within_charge = cache.has_quota(pod.metadata.namespace.as_deref().unwrap_or_default());
        Ok(Demand::of(&pod.metadata, spec).map_err(|bad| bad.to_string())?.map(|demand| Self {
            uid: pod.metadata.uid.clone().unwrap_or_default(),
            demand,
            name: full_name(pod),
            priority: spec.priority.unwrap_or(0),
            may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
            preferences: Preferences { spread, within_charge, suggested: None },
        }))
    }

    /// None where the pod goes to another plugin's cards, which the scheduler counts by itself.
    pub fn fit_on(&self, node: Option<&NodeInfo>) -> Result<Option<Fit>, Refusal<'_>> {
        self.fit_knowing(node, true)
    }

    /// A pod that cannot be booked yet is not looked for on each node.
    fn fit_knowing(&self, node: Option<&NodeInfo>, may_be_booked: bool) -> Result<Option<Fit>, Refusal<'_>> {
        match (node, node.map_or(State::Waiting, NodeInfo::state)) {
            (_, State::Waiting) if !self.demand.has_slices() && self.demand.filters.is_empty() => Ok(None),
            (None, _) | (_, State::Waiting | State::Claims) => Err(Refusal::NotEnabled),
            (Some(node), _) if node.report.as_ref().is_some_and(|report| report.paused) => {
                Err(Refusal::Paused)
            }
            (_, State::Whole) if self.demand.has_slices() => Err(Refusal::NotEnabled),
            // A bind of this pod that was never heard of must not stand in its way.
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

    pub fn filter(&self, cache: &SchedulerCache, names: impl IntoIterator<Item = String>) -> Filtered {
        let (mut filtered, is_booked) = (Filtered::default(), cache.pod(&self.uid).is_some());
        for name in names {
            match self.fit_knowing(cache.node(&name), is_booked) {
                // Its plugin would fail a pod that its scheduler has not placed.
                Ok(None) if cache.has_hami() && cache.hami_nodes.contains(&name) => {
                    _ = filtered.failed_and_unresolvable_nodes.insert(name, "HAMi serves it".into())
                }
                Ok(_) => filtered.node_names.push(name),
                Err(Refusal::Short(shortage)) if shortage.may_pass() => {
                    _ = filtered.failed_nodes.insert(name, shortage.to_string())
                }
                Err(refusal) => _ = filtered.failed_and_unresolvable_nodes.insert(name, refusal.to_string()),
            }
        }
        filtered
    }

    pub fn score(&self, cache: &SchedulerCache, names: Vec<String>) -> Vec<Score> {
        let is_booked = cache.pod(&self.uid).is_some();
        let score = |name: &String| {
            self.fit_knowing(cache.node(name), is_booked).ok().flatten().map_or(0.0, |fitted| fitted.score)
        };
        let scores: Vec<f64> = names.iter().map(score).collect();
        // Stretched over the whole scale, or one small pod would make no difference.
        let (least, most) =
            scores.iter().fold((f64::MAX, 0f64), |(least, most), &score| (least.min(score), most.max(score)));
        let scaled = |score: f64| {
            if most > least { ((score - least) / (most - least) * HIGHEST_SCORE).round() as u32 } else { 0 }
        };
        names.into_iter().zip(scores).map(|(host, score)| Score { host, score: scaled(score) }).collect()
    }

    /// Checks again and books in one step, since binds run side by side.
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
        PodInfo { placement, name, priority: self.priority, is_leaving: false, binding_since: Some(now) }
    }

    /// Why no node takes the pod, unless one would.
    pub fn explain(&self, cache: &SchedulerCache) -> Option<String> {
        const MOST_SHOWN: usize = 3;
        let filtered = self.filter(cache, cache.node_names().cloned());
        let refusals = filtered.failed_nodes.iter().chain(&filtered.failed_and_unresolvable_nodes);
        let mut lines: Vec<String> = refusals.map(|(node, reason)| format!("{node}: {reason}")).collect();
        let more = lines.len().saturating_sub(MOST_SHOWN);
        lines.truncate(MOST_SHOWN);
        lines.extend((more > 0).then(|| format!("{more} more nodes do not fit either")));
        (filtered.node_names.is_empty() && !lines.is_empty()).then(|| lines.join(". "))
    }
}
