//! The disruption budgets, and the pods that they may cover. No I/O.

use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use std::collections::{HashMap, HashSet};

/// A disruption budget: how many of these pods may go.
pub struct Budget {
    pub allowed: usize,
    pub uids: HashSet<String>,
}

struct Rule {
    namespace: String,
    selector: Selector,
    allowed: usize,
}

struct RunningPod {
    namespace: Box<str>,
    node: Box<str>,
    /// The labels are kept as JSON, which takes a fraction of a map's memory.
    labels: Box<str>,
}

/// The budgets' rules and the running pods, both by UID.
#[derive(Default)]
pub struct Budgets {
    rules: HashMap<String, Rule>,
    pods: HashMap<Box<str>, RunningPod>,
}

impl Rule {
    fn of(budget: &PodDisruptionBudget) -> Option<Self> {
        Some(Self {
            namespace: budget.namespace()?,
            selector: budget.spec.as_ref()?.selector.clone()?.try_into().ok()?,
            allowed: budget.status.as_ref().map_or(0, |status| status.disruptions_allowed.max(0) as usize),
        })
    }

    fn covers(&self, pod: &RunningPod) -> bool {
        *pod.namespace == self.namespace
            && serde_json::from_str(&pod.labels).is_ok_and(|labels| self.selector.matches(&labels))
    }
}

impl Budgets {
    pub fn note_budget(&mut self, budget: &PodDisruptionBudget) {
        let uid = budget.uid().unwrap_or_default();
        self.rules.remove(&uid);
        if let Some(rule) = Rule::of(budget) {
            self.rules.insert(uid, rule);
        }
    }

    /// A pod that is being deleted is forgotten, since its budgets have counted it already.
    pub fn note_pod(&mut self, pod: &Pod, node: &str) {
        let uid = pod.uid().unwrap_or_default();
        if pod.metadata.deletion_timestamp.is_some() {
            return self.forget(&uid);
        }
        let namespace = pod.namespace().unwrap_or_default().into();
        let labels = serde_json::json!(pod.labels()).to_string().into();
        self.pods.insert(uid.into(), RunningPod { namespace, node: node.into(), labels });
    }

    /// Takes a pod's UID or a budget's.
    pub fn forget(&mut self, uid: &str) {
        self.rules.remove(uid);
        self.pods.remove(uid);
    }

    /// The budgets that cover pods on these nodes, each with those pods.
    pub fn on_nodes(&self, nodes: &[String]) -> Vec<Budget> {
        if self.rules.is_empty() {
            return Vec::new();
        }
        let nodes = HashSet::<&str>::from_iter(nodes.iter().map(String::as_str));
        let pods = Vec::from_iter(self.pods.iter().filter(|(_, pod)| nodes.contains(&*pod.node)));
        let budget = |rule: &Rule| {
            let covered = pods.iter().filter(|(_, pod)| rule.covers(pod));
            Budget { allowed: rule.allowed, uids: covered.map(|(uid, _)| uid.to_string()).collect() }
        };
        self.rules.values().map(budget).filter(|budget| !budget.uids.is_empty()).collect()
    }
}
