use crate::support::*;
use serde_json::Value;

fn policies(node: &Node) -> Vec<Value> {
    node.status()["cards"].as_array().unwrap().iter().map(|card| card["policy"].clone()).collect()
}

#[track_caller]
fn await_granted(node: &Node, expected: [f64; 3]) {
    let granted = || {
        node.tenants()
            .iter()
            .map(|tenant| tenant["slices"][0]["core_granted_percent"].clone())
            .collect::<Vec<_>>()
    };
    eventually(&format!("{expected:?} are granted"), || granted() == expected);
}

#[test]
fn each_policy_takes_hold_under_running_tenants() {
    let node = Node::with("h100");
    let _tenants = [
        node.holder("--memory 1Gi --core 5", 1),
        node.holder("--memory 1Gi --core 5", 1),
        node.idler("--memory 1Gi --core 10"),
    ];
    for (typed, name, granted) in [
        ("0", "native", [100.0; 3]),
        ("Fixed", "fixed", [5.0, 5.0, 10.0]),
        ("2", "average", [5.0; 3]),
        // The third has not opened the card.
        ("preemptive", "preemptive", [50.0, 50.0, 33.3]),
        ("4", "weighted", [25.0, 25.0, 50.0]),
        ("hybrid", "hybrid", [5.0, 5.0, 10.0]),
        ("ELASTIC", "elastic", [25.0, 25.0, 50.0]),
    ] {
        node.gpuslice(&format!("policy {typed}")).succeeds();
        await_granted(&node, granted);
        assert_eq!(policies(&node), [name]);
        assert!(node.gpuslice("status").succeeds().contains(name));
        assert_eq!(node.tenants()[0]["slices"][0]["core_used_percent"].is_null(), name == "native");
    }
}

#[test]
fn a_running_tenant_is_let_go_and_held_again() {
    let node = Node::with("h100");
    let mut worker = node.own("--memory 1Gi --core 2", "worker load mid").background();
    assert_held(&mut worker, 2.0, "at first");
    for policy in ["native", "weighted"] {
        node.gpuslice(&format!("policy {policy}")).succeeds();
        eventually("it passes its share", || share(&mut worker) > 10.0);
        node.gpuslice("policy fixed").succeeds();
        share(&mut worker);
        assert_held(&mut worker, 2.0, policy);
    }
}

#[test]
fn a_cards_policy_outlasts_the_daemon_until_the_default_changes() {
    let mut node = Node::with("t4,t4,t4");
    let uuid = node.status()["cards"][2]["uuid"].as_str().unwrap().to_owned();
    node.gpuslice("policy elastic --card 1").succeeds();
    node.gpuslice(&format!("policy 1 --card {uuid}")).succeeds();
    node.start("--simulate t4,t4,t4");
    assert_eq!(policies(&node), ["hybrid", "elastic", "fixed"]);
    node.start("--simulate t4,t4,t4 --policy 4");
    assert_eq!(policies(&node), ["weighted"; 3]);
    std::fs::write(node.path("policies.json"), "{").unwrap();
    node.start("--simulate t4,t4,t4");
    assert_eq!(policies(&node), ["hybrid"; 3]);
}

#[test]
fn a_bad_policy_or_card_changes_nothing() {
    let node = Node::with("t4,t4");
    assert!(node.gpuslice("policy fair").refuses().contains("weighted (4)"));
    assert!(node.gpuslice("policy 8").refuses().contains("no such policy"));
    assert!(node.gpuslice("policy elastic --card 0,2").refuses().contains("no card \"2\""));
    assert_eq!(policies(&node), ["hybrid"; 2]);
    assert_eq!(node.gpuslice("policy").succeeds().lines().count(), 9);
}

#[test]
fn high_priority_is_no_way_past_the_share() {
    let node = Node::with("h100");
    let mut neighbour = node.own("--memory 1Gi --core 50", "worker load long").background();
    let mut urgent = node.own("--memory 1Gi --core 10 --priority high", "worker load mid").background();
    assert_held(&mut urgent, 10.0, "the high slice");
    assert_held(&mut neighbour, 50.0, "its neighbour");
}
