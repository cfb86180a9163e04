//! MIG instances as cards.

use crate::support::*;
use std::collections::BTreeMap;

const MIXED: &str = "t4,h100+3g.40gb+1g.10gb+2g.20gb,t4+exclusive";

/// The model of each tenant's card, from its last word, by the tenant's name.
fn placed(node: &Node) -> BTreeMap<String, String> {
    let status = node.status();
    let cards = status["cards"].as_array().unwrap();
    let place = |tenant: &serde_json::Value| {
        let card = cards.iter().find(|card| card["index"] == tenant["slices"][0]["card"]).unwrap();
        let kind = match card["name"].as_str().unwrap().split_once("MIG ") {
            Some((_, profile)) => profile.split(' ').next().unwrap(),
            None => card["compute_mode"].as_str().unwrap(),
        };
        (tenant["name"].as_str().unwrap().into(), kind.into())
    };
    status["tenants"].as_array().unwrap().iter().map(place).collect()
}

fn profiles(node: &Node) -> usize {
    node.status()["cards"].as_array().unwrap().iter().filter(|card| !card["parent"].is_null()).count()
}

#[test]
fn each_card_of_a_mixed_machine_serves_what_it_can_also_after_a_restart() {
    let mut node = Node::with(MIXED);
    let jobs = [
        ("small", "--isolated --memory 2Gi"),
        ("next", "--isolated --memory 2Gi"),
        ("first", "--memory 10Gi"),
        ("second", "--memory 10Gi"),
        ("third", "--memory 19Gi"),
        ("fourth", "--memory 19Gi"),
    ];
    let _running = jobs.map(|(name, options)| node.holder(&format!("--name {name} {options}"), 1024));
    let before = placed(&node);
    assert_eq!(
        ["small", "next", "third", "fourth"].map(|name| &*before[name]),
        ["1g.10gb", "2g.20gb", "3g.40gb", "3g.40gb"]
    );
    assert_eq!(["first", "second"].map(|name| &*before[name]), ["default", "exclusive"]);
    for _ in 0..2 {
        node.run("--isolated --memory 1Gi").arg("true").refuses();
        node.run("--memory 5Gi").arg("true").refuses();
        node.start(&format!("--simulate {MIXED}"));
        assert_eq!(placed(&node), before);
    }
}

#[test]
fn a_slice_of_an_instance_is_held_to_its_quota_and_its_share() {
    let node = Node::with("h100+3g.40gb");
    assert_eq!(node.own("--memory 2Gi", "probe hold 4096").background().line(), "false");
    let _holder = node.holder("--name holder --memory 2Gi", 1024);
    let used = || node.tenants().last().unwrap()["slices"][0]["memory_used_bytes"].as_u64().unwrap();
    eventually("its memory shows", || used() > 1024 * MIB);
    let mut worker = node.own("--memory 2Gi --core 20", "worker load mid").background();
    assert!(share(&mut worker) < 25.0);
}

#[test]
fn what_no_instance_can_serve_is_refused_with_the_reason() {
    let node = Node::with("h100+3g.40gb+3g.40gb");
    assert!(node.run("--cards 2 --memory 1Gi").arg("true").refuses().contains("cannot use MIG instances"));
    assert!(
        node.run("--isolated --memory 50Gi")
            .arg("true")
            .refuses()
            .contains("more than a MIG instance offers")
    );
    assert!(Node::with("t4").run("--isolated").arg("true").refuses().contains("nvidia-smi mig"));
}

#[test]
fn a_released_card_can_be_divided_and_its_instances_are_taken_in_without_a_restart() {
    let node = Node::with("h100,t4");
    let mut job = node.own("--memory 40Gi", "probe hold 100").background();
    assert_eq!(job.line(), "true");
    let mut neighbour = node.idler("--card 1 --memory 2Gi");
    node.gpuslice("sim mig 0 3g.40gb").refuses();
    node.gpuslice("drain 0 --release --stop --reason division").succeeds();
    job.ended();
    node.gpuslice("sim mig 0 3g.40gb,1g.10gb").succeeds();
    node.gpuslice("undrain 0").succeeds();
    eventually("its instances are offered", || profiles(&node) == 2);
    assert!(neighbour.is_running() && node.tenants().len() == 1);
    node.gpuslice("sim mig 0 1g.10gb,1g.10gb,1g.10gb").succeeds();
    eventually("the new ones are offered", || profiles(&node) == 3);
    node.holder("--isolated --memory 2Gi", 1024);
}

#[test]
fn waiting_jobs_keep_their_places_while_a_card_is_divided_anew() {
    let node = Node::with("t4,h100+3g.40gb");
    let mut full = [node.idler("--card 0 --memory 100%"), node.idler("--name old --isolated --memory 1Gi")];
    let queue =
        || Vec::from_iter(node.status()["waiting"].as_array().unwrap().iter().map(|job| job["name"].clone()));
    let mut waiting = Vec::new();
    for options in ["a --card 0 --memory 1Gi", "b --card 0 --memory 1Gi", "large --isolated --memory 30Gi"] {
        waiting.push(node.own(&format!("--wait --name {options}"), "probe hold 100").background());
        eventually("it waits", || queue().len() == waiting.len());
    }
    node.gpuslice("promote b").succeeds();
    node.gpuslice("drain 1 --release --stop").succeeds();
    full[1].ended();
    node.gpuslice("sim mig 1 1g.10gb,4g.40gb").succeeds();
    assert_eq!(queue(), ["b", "a", "large"]);
    node.gpuslice("undrain 1").succeeds();
    assert_eq!(waiting[2].line(), "true");
    assert_eq!(placed(&node)["large"], "4g.40gb");
    assert_eq!(queue(), ["b", "a"]);
}

#[test]
fn an_isolated_job_keeps_its_instance_and_a_slice_that_has_lost_its_own_says_so() {
    let node = Node::configured("simulate = \"h100+3g.40gb\"");
    let isolated = node.idler("--name own --isolated --memory 1Gi");
    assert!(node.gpuslice("resize own --memory 1Gi").refuses().contains("is isolated"));
    assert!(
        node.run("--isolated --memory 1Gi").arg("true").refuses().contains("no MIG instance that is large")
    );
    drop(isolated);
    eventually("it is made", || node.gpuslice("create lasting --memory 2Gi").finish().status.success());
    node.gpuslice("sim mig 0 1g.10gb").succeeds();
    eventually("it is shown", || node.gpuslice("status").succeeds().contains("has been divided anew"));
    assert!(node.run("--in lasting").arg("true").refuses().contains("divided anew"));
}
