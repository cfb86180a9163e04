//! Repeats kube-scheduler's checks of nodes, for pods that it has rejected without calling the extender. No I/O.

use gpuslice_kubernetes::{containers, peak_request, thousandths};
use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, Pod, PodSpec, Taint};
use kube::ResourceExt;

fn holds(
    NodeSelectorRequirement { operator, values, .. }: &NodeSelectorRequirement,
    value: Option<&String>,
) -> bool {
    let values = values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let order = number(value).zip(number(values.first())).map(|(own, bound)| own.cmp(&bound));
    match &**operator {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order.is_some_and(|order| order.is_gt()),
        _ => order.is_some_and(|order| order.is_lt()),
    }
}

fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        term.match_expressions.iter().flatten().all(|rule| holds(rule, node.labels().get(&rule.key)))
            && term.match_fields.iter().flatten().all(|rule| holds(rule, node.metadata.name.as_ref()))
    })
}

fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    let is_any_or =
        |given: &Option<String>, own: &str| given.as_deref().is_none_or(|given| ["", own].contains(&given));
    taint.effect == "PreferNoSchedule"
        || spec.tolerations.iter().flatten().any(|toleration| {
            is_any_or(&toleration.key, &taint.key)
                && is_any_or(&toleration.effect, &taint.effect)
                && (toleration.operator.as_deref() == Some("Exists")
                    || toleration.value.as_deref().unwrap_or("") == taint.value.as_deref().unwrap_or(""))
        })
}

/// False where the pod's place depends on other pods, or on claims. Nobody is evicted on a guess.
pub fn can_be_judged(spec: &PodSpec) -> bool {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let required = [
        affinity.pod_affinity.and_then(|rules| rules.required_during_scheduling_ignored_during_execution),
        affinity
            .pod_anti_affinity
            .and_then(|rules| rules.required_during_scheduling_ignored_during_execution),
    ];
    let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let mut spread_rules = spec.topology_spread_constraints.iter().flatten();
    required.iter().flatten().all(Vec::is_empty)
        && spread_rules.all(|rule| rule.when_unsatisfiable != "DoNotSchedule")
        && ports.all(|port| port.host_port.is_none())
        && spec.volumes.iter().flatten().all(|volume| volume.ephemeral.is_none())
        && spec.resource_claims.iter().all(Vec::is_empty)
}

/// Whether the pod's selector, affinity and tolerations allow the node. `of_volumes` are the node selectors
/// of the pod's persistent volumes.
pub fn admits(node: &Node, spec: &PodSpec, of_volumes: &[NodeSelector]) -> bool {
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        affinity.and_then(|rules| rules.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_selector.iter().flatten().all(|(name, value)| node.labels().get(name) == Some(value))
        && required.into_iter().chain(of_volumes).all(|selector| selects(selector, node))
        && node.spec.iter().flat_map(|own| own.taints.iter().flatten()).all(|taint| tolerates(spec, taint))
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The amount of `resource` that the node offers, in thousandths.
pub fn allocatable(node: &Node, resource: &str) -> u64 {
    let offered = node.status.as_ref().and_then(|status| status.allocatable.as_ref()?.get(resource));
    offered.and_then(|amount| thousandths(&amount.0)).unwrap_or(0)
}

/// Whether the node has room for the pod beside those `staying`, in all resources but the `ignored` ones.
pub fn has_room(node: &Node, spec: &PodSpec, staying: &[&Pod], ignored: &[&str]) -> bool {
    let levels = containers(spec).map(|(.., container)| &container.resources).chain([&spec.resources]);
    let lists = levels.filter_map(|resources| resources.as_ref()?.requests.as_ref()).chain(&spec.overhead);
    let names = lists.flat_map(|requests| requests.keys());
    names.filter(|name| !ignored.contains(&name.as_str())).all(|name| {
        let all = staying.iter().filter_map(|pod| pod.spec.as_ref()).chain([spec]);
        let requested: u128 = all.map(|spec| u128::from(peak_request(spec, name))).sum();
        requested <= allocatable(node, name).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, from_value, json};

    fn spec(mut fields: Value, cpu: &str) -> PodSpec {
        fields["containers"] = json!([{"name": "main", "resources": {"requests": {"cpu": cpu}}}]);
        from_value(fields).unwrap()
    }

    #[test]
    fn nobody_is_displaced_from_a_node_that_the_pod_could_not_have() {
        let node: Node = from_value(json!({
            "metadata": {"labels": {"zone": "a"}},
            "spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]},
            "status": {"allocatable": {"cpu": "2"}},
        }))
        .unwrap();
        let tolerations = json!([{"key": "gpu", "operator": "Exists"}]);
        let elsewhere = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "NotIn", "values": ["a"]}]}]});
        let pods = [
            json!({"tolerations": tolerations, "nodeSelector": {"zone": "a"}}),
            json!({}),
            json!({"tolerations": tolerations, "nodeSelector": {"zone": "b"}}),
            json!({"tolerations": tolerations, "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": elsewhere}}}),
        ];
        assert_eq!(pods.map(|fields| admits(&node, &spec(fields, "1"), &[])), [true, false, false, false]);
        let staying = Pod { spec: Some(spec(json!({}), "1500m")), ..Pod::default() };
        assert_eq!(
            ["500m", "0.6"].map(|cpu| has_room(&node, &spec(json!({}), cpu), &[&staying], &[])),
            [true, false]
        );
        for fields in [json!({"overhead": {"cpu": "0.5"}}), json!({"resources": {"requests": {"cpu": "1"}}})]
        {
            assert!(!has_room(&node, &spec(fields, "100m"), &[&staying], &[]));
        }
    }
}
