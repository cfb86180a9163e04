use gpuslice_kubernetes::{Pool, Pools};
use serde_json::{Value, json};
use std::collections::BTreeMap;

fn map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

fn chart(pools: Value) -> BTreeMap<String, String> {
    map(&[("pools.json", &json!({"pools": pools, "driverVersion": "570"}).to_string())])
}

#[test]
fn a_node_is_in_the_first_pool_that_has_it() {
    let any_gpu = json!([{"key": "gpu", "operator": "Exists"}]);
    let pools = json!([{"name": "a"}, {"name": "b", "nodeSelector": {"gpu": "t4"}, "driverVersion": "535"}, {"name": "c", "matchExpressions": any_gpu}]);
    let pools = Pools::read(&chart(pools)).unwrap();
    let of = |labels: &[(&str, &str)]| {
        pools.of_node(&map(labels)).map(|pool| (pool.name.as_str(), pools.driver_of(pool).unwrap()))
    };
    for label in [
        "cloud.google.com/gke-nodepool",
        "cce.cloud.com/cce-nodepool",
        "eks.amazonaws.com/nodegroup",
        "kubernetes.azure.com/agentpool",
        "oke.oraclecloud.com/pool.name",
    ] {
        assert_eq!((of(&[(label, "a"), ("gpu", "t4")]), of(&[(label, "b")])), (Some(("a", "570")), None));
    }
    assert_eq!((of(&[("gpu", "t4")]), of(&[("gpu", "l4")])), (Some(("b", "535")), Some(("c", "570"))));
}

#[test]
fn a_command_holds_until_the_charts_entry_changes() {
    let before = chart(json!([{"name": "a"}]));
    let enabled = Pool { name: "a".into(), virtualization: true, ..Default::default() };
    let entry = Pools::read(&before).unwrap().entry_for(enabled).unwrap();
    let is_enabled = |mut data: BTreeMap<_, _>| {
        data.extend([entry.clone()]);
        Pools::read(&data).unwrap().any_offers(gpuslice_kubernetes::State::Slices)
    };
    assert!(is_enabled(before) && is_enabled(chart(json!([{"name": "z"}, {"name": "a"}]))));
    assert!(!is_enabled(chart(json!([{"name": "a", "policy": "elastic"}]))) && !is_enabled(chart(json!([]))));
}

#[test]
fn a_bad_setting_is_named() {
    for (pools, named) in [
        (json!([{"name": "a", "policy": "fair"}]), "policy: no such"),
        (json!([{"name": "a", "slicesPerCard": 21}]), "1 to 20"),
        (json!([{"name": "a", "virtualisation": true}]), "virtualisation"),
        (json!([{"name": "a", "driverVersion": "new"}]), "driverVersion"),
        (json!([{"name": "a", "matchExpressions": [{"key": "k", "operator": "Is"}]}]), "matchExpressions"),
        (json!([{"name": "a"}, {"name": "a"}]), "twice"),
        (json!([{}]), "name:"),
    ] {
        let problem = Pools::read(&chart(pools)).unwrap_err().0;
        assert!(problem.contains(named), "{problem}");
    }
}
