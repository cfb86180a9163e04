//! The extender's cache and answers, with no cluster.

use gpuslice_control_plane::cache::{PodInfo, SchedulerCache};
use gpuslice_control_plane::decisions::Candidate;
use gpuslice_control_plane::preemption::{hold_room, victims};
use gpuslice_kubernetes::{CardReport, NodeReport, State, names::*};
use serde_json::json;
use std::time::{Duration, Instant};

/// Each node has two cards of ten blocks.
fn cluster(nodes: &[&str]) -> SchedulerCache {
    let mut cache = SchedulerCache::default();
    for name in nodes {
        let card = |number| CardReport {
            uuid: format!("{name}{number}"),
            bookable_mib: 1280,
            most_slices: 20,
            ..Default::default()
        };
        let report = NodeReport { state: State::Slices, cards: vec![card(0), card(1)], ..Default::default() };
        cache.set_node(name, Some(report), Default::default());
    }
    cache
}

fn pod(uid: &str, resource: &str, amount: u32, priority: i32) -> Candidate {
    let spec = json!({"priority": priority, "containers": [{"name": "c", "resources": {"limits": {resource: amount.to_string()}}}]});
    let pod = serde_json::from_value(json!({"metadata": {"uid": uid}, "spec": spec})).unwrap();
    Candidate::of(&pod, &SchedulerCache::default(), false).unwrap().unwrap()
}

/// Each pod is given by its UID, blocks and priority.
fn node_with(pods: &[(&str, u32, i32)]) -> SchedulerCache {
    let (mut cache, now) = (cluster(&["a"]), Instant::now());
    for &(uid, blocks, priority) in pods {
        let pod = pod(uid, BLOCKS, blocks, priority);
        let placement = pod.begin_bind(&mut cache, "a", now).unwrap().unwrap();
        cache.add_pod(uid, "a", PodInfo { binding_since: None, ..pod.info(placement, now) });
    }
    cache
}

fn booked(cache: &SchedulerCache, node: &str) -> Vec<u64> {
    cache.node(node).unwrap().cards.iter().map(|card| card.load.booked.memory.0 >> 27).collect()
}

#[test]
fn binds_in_flight_hold_their_room_and_a_pod_counts_once() {
    let (mut cache, now) = (cluster(&["a", "b"]), Instant::now());
    let pods = ["p", "q", "r"].map(|uid| pod(uid, BLOCKS, 6, 0));
    assert!(pods.iter().all(|pod| pod.filter(&cache, ["a".into()]).node_names == ["a"]));
    let bound = pods.each_ref().map(|pod| pod.begin_bind(&mut cache, "a", now));
    assert!(bound[2].as_ref().is_err_and(|reason| reason.contains("512 MiB")));

    // The first bind was lost, and the pod goes elsewhere. The watch tells of the second, twice.
    pods[0].begin_bind(&mut cache, "b", now).unwrap();
    for _ in 0..2 {
        cache.add_pod(
            "q",
            "a",
            PodInfo { binding_since: None, ..pods[1].info(bound[1].clone().unwrap().unwrap(), now) },
        );
    }
    assert_eq!((booked(&cache, "a"), booked(&cache, "b")), (vec![0, 6], vec![6, 0]));
    cache.give_up_binds(now + Duration::from_secs(100));
    assert_eq!((booked(&cache, "a"), booked(&cache, "b")), (vec![0, 6], vec![0, 0]));
}

#[test]
fn binpack_prefers_the_used_node_and_spread_the_empty_one() {
    let mut cache = cluster(&["a", "b"]);
    pod("p", BLOCKS, 1, 0).begin_bind(&mut cache, "b", Instant::now()).unwrap();
    let mut next = pod("q", BLOCKS, 1, 0);
    for (spread, expected) in [(false, [0, 10]), (true, [10, 0])] {
        next.preferences.spread = spread;
        assert_eq!(
            Vec::from_iter(next.score(&cache, vec!["a".into(), "b".into()]).iter().map(|score| score.score)),
            expected
        );
    }
}

#[test]
fn only_whole_cards_may_go_to_a_node_that_is_not_ours() {
    let passes =
        |resource| !pod("p", resource, 1, 0).filter(&cluster(&[]), ["other".into()]).node_names.is_empty();
    assert_eq!([GPUS, BLOCKS].map(passes), [true, false]);
}

#[test]
fn room_is_held_for_a_pod_until_its_victims_have_gone() {
    let (mut cache, now) = (node_with(&[("x", 6, 0), ("y", 6, 1), ("z", 1, 0)]), Instant::now());
    let (new, nodes) = (pod("new", BLOCKS, 7, 9), ["a".to_string()]);
    let mut hold = |spared: &[&str]| {
        let victims = hold_room(
            &new,
            &mut cache,
            &nodes,
            &Vec::from_iter(spared.iter().map(|uid| uid.to_string())),
            now,
        );
        victims.map(|victims| victims.into_iter().map(|victim| victim.uid).collect::<String>())
    };
    assert_eq!([hold(&["x", "y"]), hold(&["x"]), hold(&[])], [None, Some("y".into()), Some("x".into())]);
    let fits =
        |cache: &SchedulerCache, pod: &Candidate| !pod.filter(cache, nodes.clone()).node_names.is_empty();
    cache.give_up_binds(now + Duration::from_secs(100));
    cache.release("x");
    assert_eq!([&pod("sneak", BLOCKS, 6, 0), &new].map(|pod| fits(&cache, pod)), [false, true]);
    cache.give_up_binds(now + Duration::from_secs(200));
    assert!(fits(&cache, &pod("sneak", BLOCKS, 6, 0)));
}

#[test]
fn victims_are_few_unimportant_and_on_one_card() {
    let cache = node_with(&[("x", 4, 1), ("y", 4, 0), ("z", 2, 0), ("u", 6, 5), ("v", 4, 0)]);
    let named = ["y", "v", "cpu-hog"].map(String::from);
    let evicted = |blocks, priority| {
        victims(&pod("new", BLOCKS, blocks, priority), cache.node("a").unwrap(), &named)
            .map(|uids| uids.join(" "))
    };
    assert_eq!(evicted(3, 9).unwrap(), "y cpu-hog");
    assert_eq!(evicted(6, 9).unwrap(), "z y cpu-hog");
    assert_eq!(evicted(8, 9).unwrap(), "x y cpu-hog");
    assert_eq!(evicted(8, 1), None);
}
