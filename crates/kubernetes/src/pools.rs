//! Node pools, as the chart lists them and `gpuslice pool` changes them. Both live in one ConfigMap.

use crate::report::State;
use gpuslice_allocation::{Factor, SLICES_PER_CARD};
use gpuslice_timeshare::{Policy, Rules};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Selector, SelectorExt};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

type Labels = BTreeMap<String, String>;

const CHART_KEY: &str = "pools.json";
const CHANGE_PREFIX: &str = "pool.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Cloud {
    Gke,
    Cce,
    Eks,
    Aks,
    Oke,
    Karpenter,
}

impl Cloud {
    const POOL_LABELS: [(Self, &str); 6] = [
        (Self::Gke, "cloud.google.com/gke-nodepool"),
        (Self::Cce, "cce.cloud.com/cce-nodepool"),
        (Self::Eks, "eks.amazonaws.com/nodegroup"),
        (Self::Aks, "kubernetes.azure.com/agentpool"),
        (Self::Oke, "oke.oraclecloud.com/pool.name"),
        (Self::Karpenter, "karpenter.sh/nodepool"),
    ];

    /// Whether the node has a cloud's label for GPU nodes. The cluster autoscaler takes such a node for
    /// unready until it offers `nvidia.com/gpu`.
    pub fn marks_as_gpu_node(labels: &Labels) -> bool {
        let marks = [
            "cloud.google.com/gke-accelerator",
            "k8s.amazonaws.com/accelerator",
            "kubernetes.azure.com/accelerator",
            "accelerator",
        ];
        marks.iter().any(|name| labels.contains_key(*name))
    }

    /// A node's cloud, and its pool there.
    pub fn of(labels: &Labels) -> Option<(Self, &str)> {
        Self::POOL_LABELS.iter().find_map(|(cloud, label)| Some((*cloud, labels.get(*label)?.as_str())))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadPool(pub String);

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A pool without a selector has the nodes of the cloud's pool of the same name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Pool {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub node_selector: Labels,
    #[serde(skip_serializing_if = "is_default")]
    pub match_expressions: Vec<LabelSelectorRequirement>,
    pub virtualization: bool,
    /// Whether the pool's slices go to claims, in place of resources.
    #[serde(skip_serializing_if = "is_default")]
    pub dra: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub policy: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub slices_per_card: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub driver_version: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub overbook: Option<Factor>,
}

impl Pool {
    fn selector(&self) -> Result<Selector, BadPool> {
        let selector = LabelSelector {
            match_labels: Some(self.node_selector.clone()),
            match_expressions: Some(self.match_expressions.clone()),
        };
        selector.try_into().map_err(|cause| self.fault(format!("matchExpressions: {cause}")))
    }

    fn fault(&self, problem: impl std::fmt::Display) -> BadPool {
        BadPool(format!("pool {:?}: {problem}", self.name))
    }

    pub fn has(&self, labels: &Labels) -> bool {
        if self.node_selector.is_empty() && self.match_expressions.is_empty() {
            return Cloud::of(labels).is_some_and(|(_, pool)| pool == self.name);
        }
        self.selector().is_ok_and(|selector| selector.matches(labels))
    }

    /// A text that changes with each setting that a node acts on.
    pub fn fingerprint(&self) -> String {
        let Self { virtualization, dra, policy, slices_per_card, driver_version, overbook, .. } = self;
        serde_json::json!([virtualization, dra, policy, slices_per_card, driver_version, overbook])
            .to_string()
    }

    /// The state that the pool's nodes are to be in.
    pub fn state(&self) -> State {
        match (self.virtualization, self.dra) {
            (false, _) => State::Whole,
            (true, false) => State::Slices,
            (true, true) => State::Claims,
        }
    }

    pub fn rules(&self) -> Result<Rules, BadPool> {
        let policy = self
            .policy
            .as_deref()
            .map(|text| text.parse().and_then(Policy::as_default))
            .transpose()
            .map_err(|cause| self.fault(format!("policy: {cause}")))?;
        match self.slices_per_card.unwrap_or(SLICES_PER_CARD) {
            most_slices @ 1..=SLICES_PER_CARD => {
                Ok(Rules { policy: policy.unwrap_or_default(), most_slices })
            }
            _ => Err(self.fault(format!("slicesPerCard: give 1 to {SLICES_PER_CARD}"))),
        }
    }

    fn check(&self) -> Result<(), BadPool> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=63).contains(&self.name.len()) || !self.name.chars().all(is_plain) {
            return Err(self.fault("name: give up to 63 letters, digits, '-', '_' or '.'"));
        }
        let mut version_parts = self.driver_version.iter().flat_map(|version| version.split('.'));
        if !version_parts.all(|part| part.parse::<u32>().is_ok()) {
            return Err(self.fault("driverVersion: give numbers such as 570 or 570.86.15"));
        }
        self.selector()?;
        self.rules()?;
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Chart {
    pools: Vec<Pool>,
    volcano: bool,
    driver_version: Option<String>,
}

/// A change that a command has made to a pool. It lapses when the chart's entry for the pool changes, since
/// that is then the later choice.
#[derive(Serialize, Deserialize)]
struct Change {
    /// The chart's entry at the time of the command.
    chart: Option<Pool>,
    pool: Pool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pools {
    /// A node belongs to the first pool that selects it.
    pub list: Vec<Pool>,
    default_driver: Option<String>,
    in_chart: Vec<Pool>,
    /// Nodes speak Volcano's vGPU protocol too.
    pub volcano: bool,
    /// The chart is being uninstalled.
    pub is_leaving: bool,
}

impl Pools {
    pub const LEAVING_KEY: &str = "uninstalling";

    /// Reads the pools from the ConfigMap's data.
    pub fn read(data: &BTreeMap<String, String>) -> Result<Self, BadPool> {
        let unreadable = |key: &str, cause| BadPool(format!("{key}: {cause}"));
        let chart = data
            .get(CHART_KEY)
            .ok_or_else(|| BadPool(format!("{CHART_KEY} is missing; run `helm upgrade`")))?;
        let chart: Chart = serde_json::from_str(chart).map_err(|cause| unreadable(CHART_KEY, cause))?;
        let mut list = chart.pools.clone();
        for (key, text) in data.iter().filter(|(key, _)| key.starts_with(CHANGE_PREFIX)) {
            let change: Change = serde_json::from_str(text).map_err(|cause| unreadable(key, cause))?;
            match list.iter_mut().find(|pool| pool.name == change.pool.name) {
                Some(pool) if change.chart.as_ref() == Some(pool) => *pool = change.pool,
                None if change.chart.is_none() => list.push(change.pool),
                _ => {}
            }
        }
        for (position, pool) in list.iter().enumerate() {
            pool.check()?;
            if list[..position].iter().any(|earlier| earlier.name == pool.name) {
                return Err(pool.fault("it is listed twice; rename one"));
            }
        }
        let default_driver = chart.driver_version.filter(|version| !version.is_empty());
        Ok(Self {
            list,
            default_driver,
            volcano: chart.volcano,
            in_chart: chart.pools,
            is_leaving: data.contains_key(Self::LEAVING_KEY),
        })
    }

    /// The keys of the changes that have lapsed, each with its pool's name. If such a change stayed in the
    /// ConfigMap, it would apply again when the chart's old entry came back.
    pub fn lapsed<'a>(&self, data: &'a BTreeMap<String, String>) -> Vec<(&'a String, String)> {
        let lapsed = |(key, text): (&'a String, &String)| {
            let Change { chart, pool } = serde_json::from_str(text).ok()?;
            let in_chart_now = self.in_chart.iter().find(|own| own.name == pool.name);
            (chart.as_ref() != in_chart_now).then_some((key, pool.name))
        };
        data.iter().filter(|(key, _)| key.starts_with(CHANGE_PREFIX)).filter_map(lapsed).collect()
    }

    /// Whether a command has made the pool differ from the chart's values.
    pub fn overrides_chart(&self, pool: &Pool) -> bool {
        self.in_chart.iter().any(|own| own.name == pool.name && own != pool)
    }

    /// The ConfigMap's entry that puts `pool` in force.
    pub fn entry_for(&self, pool: Pool) -> Result<(String, String), BadPool> {
        pool.check()?;
        let key = format!("{CHANGE_PREFIX}{}", pool.name);
        let chart = self.in_chart.iter().find(|old| old.name == pool.name).cloned();
        Ok((key, serde_json::to_string(&Change { chart, pool }).expect("it is plain data")))
    }

    /// The ConfigMap's entry whose removal removes the pool.
    pub fn key_to_remove(&self, name: &str) -> Result<String, BadPool> {
        match self.in_chart.iter().find(|pool| pool.name == name) {
            Some(pool) => Err(pool.fault("it is in the chart's values; remove it there")),
            None if self.list.iter().all(|pool| pool.name != name) => {
                Err(BadPool(format!("gpuslice has no pool {name:?}; see `gpuslice pool list`")))
            }
            None => Ok(format!("{CHANGE_PREFIX}{name}")),
        }
    }

    pub fn of_node(&self, labels: &Labels) -> Option<&Pool> {
        self.list.iter().find(|pool| pool.has(labels))
    }

    pub fn driver_of<'a>(&'a self, pool: &'a Pool) -> Option<&'a str> {
        pool.driver_version.as_deref().or(self.default_driver.as_deref())
    }

    pub fn any_offers(&self, state: State) -> bool {
        !self.is_leaving && self.list.iter().any(|pool| pool.state() == state)
    }
}
