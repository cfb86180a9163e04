//! The running pods whose required anti-affinity keeps others out of their node, zone or the like. No I/O.

use k8s_openapi::api::core::v1::{Node, Pod, PodAffinityTerm};
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use std::collections::HashMap;

struct Rules {
    namespace: Option<String>,
    node: String,
    terms: Vec<PodAffinityTerm>,
}

/// The rules of each running pod, by the pod's UID.
#[derive(Default)]
pub struct AntiAffinities(HashMap<String, Rules>);

/// The nodes with this label are closed to a pod for as long as the pod with this UID runs.
pub struct Exclusion {
    uid: String,
    label: String,
    value: String,
}

impl Rules {
    /// Whether the term keeps `pod` away. A term that selects namespaces by label is taken to include the
    /// pod's.
    fn repels(&self, term: &PodAffinityTerm, pod: &Pod) -> bool {
        let is_in_reach = match term.namespaces.as_deref().unwrap_or_default() {
            _ if term.namespace_selector.is_some() => true,
            [] => self.namespace == pod.namespace(),
            named => pod.namespace().is_some_and(|own| named.contains(&own)),
        };
        let selector = term.label_selector.clone().and_then(|selector| Selector::try_from(selector).ok());
        is_in_reach && selector.is_some_and(|selector| selector.matches(pod.labels()))
    }
}

impl AntiAffinities {
    pub fn note(&mut self, pod: &Pod, node: &str) {
        let rules = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.pod_anti_affinity.as_ref());
        if let Some(terms) =
            rules.and_then(|rules| rules.required_during_scheduling_ignored_during_execution.clone())
        {
            self.0.insert(
                pod.uid().unwrap_or_default(),
                Rules { namespace: pod.namespace(), node: node.into(), terms },
            );
        }
    }

    pub fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    /// The parts of the cluster that running pods close to `pod`. `nodes` are by name.
    pub fn exclusions(&self, pod: &Pod, nodes: &HashMap<String, Node>) -> Vec<Exclusion> {
        let mut exclusions = Vec::new();
        for (uid, rules) in &self.0 {
            for term in rules.terms.iter().filter(|term| rules.repels(term, pod)) {
                let label = &term.topology_key;
                if let Some(value) = nodes.get(&rules.node).and_then(|node| node.labels().get(label)) {
                    exclusions.push(Exclusion {
                        uid: uid.clone(),
                        label: label.clone(),
                        value: value.clone(),
                    });
                }
            }
        }
        exclusions
    }
}

impl Exclusion {
    /// Whether the node is still closed once the `victims` have gone.
    pub fn closes(&self, node: &Node, victims: &[String]) -> bool {
        node.labels().get(&self.label) == Some(&self.value) && !victims.contains(&self.uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, from_value, json};

    #[test]
    fn a_rule_closes_its_own_zone_to_the_pods_that_it_names() {
        let pod: Pod =
            from_value(json!({"metadata": {"namespace": "a", "labels": {"app": "train"}}})).unwrap();
        let node = |zone| from_value::<Node>(json!({"metadata": {"labels": {"zone": zone}}})).unwrap();
        let is_closed = |(namespace, app, zone, mut term): (&str, &str, &'static str, Value)| {
            term["topologyKey"] = json!("zone");
            term["labelSelector"] = json!({"matchLabels": {"app": app}});
            let rules =
                json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
            let running =
                json!({"metadata": {"namespace": namespace}, "spec": {"containers": [], "affinity": rules}});
            let mut all = AntiAffinities::default();
            all.note(&from_value(running).unwrap(), "its-own");
            let exclusions = all.exclusions(&pod, &[("its-own".into(), node(zone))].into());
            exclusions.iter().any(|exclusion| exclusion.closes(&node("east"), &[]))
        };
        let cases = [
            ("a", "train", "east", json!({})),
            ("a", "train", "west", json!({})),
            ("a", "serve", "east", json!({})),
            ("b", "train", "east", json!({})),
            ("b", "train", "east", json!({"namespaces": ["a"]})),
            ("b", "train", "east", json!({"namespaceSelector": {}})),
        ];
        assert_eq!(cases.map(is_closed), [true, false, false, false, true, true]);
    }
}
