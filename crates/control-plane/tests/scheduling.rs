//! The extender's cache and answers, with no cluster.

use gpuslice_control_plane::cache::{PodInfo, SchedulerCache};
use gpuslice_control_plane::decisions::{Candidate, Packing, Score, score_bystander};
use gpuslice_control_plane::explanation::fewest_moves;
use gpuslice_control_plane::preemption::{Budget, hold_room, nodes_across_kinds, victims};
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
    Candidate::of(&pod, &SchedulerCache::default(), Packing::Binpack).unwrap().unwrap()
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
    assert!(pods.iter().all(|pod| pod.filter(&cache, &["a"]).node_names == ["a"]));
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
        assert_eq!(Vec::from_iter(next.score(&cache, &["a", "b"]).iter().map(|score| score.score)), expected);
    }
}

#[test]
fn only_whole_cards_may_go_to_a_node_that_is_not_ours() {
    let passes = |resource| !pod("p", resource, 1, 0).filter(&cluster(&[]), &["other"]).node_names.is_empty();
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
            |_, _| true,
            &spared.iter().map(|uid| uid.to_string()).collect(),
            now,
        );
        victims.map(|victims| victims.into_iter().map(|victim| victim.uid).collect::<String>())
    };
    assert_eq!([hold(&["x", "y"]), hold(&["x"]), hold(&[])], [None, Some("y".into()), Some("x".into())]);
    let fits = |cache: &SchedulerCache, pod: &Candidate| !pod.filter(cache, &["a"]).node_names.is_empty();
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
        victims(&pod("new", BLOCKS, blocks, priority), cache.node("a").unwrap(), &named, &[])
            .map(|uids| uids.join(" "))
    };
    assert_eq!(evicted(3, 9).unwrap(), "y v cpu-hog", "the scheduler's choice stands where it makes room");
    assert_eq!(evicted(6, 9).unwrap(), "z y cpu-hog");
    assert_eq!(evicted(8, 9).unwrap(), "x y cpu-hog");
    assert_eq!(evicted(8, 1), None);
}

#[test]
fn a_budget_is_broken_only_where_nothing_else_helps() {
    let cache = node_with(&[("x", 10, 0), ("y", 10, 1)]);
    let evicted = |protected: &[&str]| {
        let budget = Budget { allowed: 0, uids: protected.iter().map(|uid| uid.to_string()).collect() };
        victims(&pod("new", BLOCKS, 5, 9), cache.node("a").unwrap(), &["x".into()], &[budget])
            .unwrap()
            .concat()
    };
    assert_eq!([evicted(&[]), evicted(&["x"]), evicted(&["x", "y"])], ["x", "y", "x"]);
}

#[test]
fn a_whole_card_displaces_only_less_important_slices() {
    let cache = node_with(&[("x", 6, 1), ("y", 6, 5)]);
    let plans = |priority| nodes_across_kinds(&pod("new", GPUS, 1, priority), &cache);
    assert_eq!([plans(1), plans(2)], [vec![], vec!["a"]]);
}

fn winner(scores: Vec<Score>) -> String {
    scores.into_iter().filter(|one| one.score == 10).map(|one| one.host).collect()
}

#[test]
fn a_pod_goes_where_it_leaves_room_that_others_can_use() {
    let (mut cache, now) = (cluster(&["a", "b", "c"]), Instant::now());
    for (uid, node, blocks) in
        [("p", "a", 10), ("q", "a", 4), ("r", "b", 10), ("s", "b", 3), ("t", "c", 3), ("u", "c", 3)]
    {
        pod(uid, BLOCKS, blocks, 0).begin_bind(&mut cache, node, now).unwrap();
    }
    // It leaves two blocks on the fuller node, and no pod is so small.
    let mut next = pod("new", BLOCKS, 4, 0);
    for (avoids_stranding, expected) in [(false, "a"), (true, "b")] {
        next.avoids_stranding = avoids_stranding;
        assert_eq!(winner(next.score(&cache, &["a", "b"])), expected);
    }
}

#[test]
fn a_pod_without_cards_leaves_cpus_for_the_free_ones() {
    let mut cache = cluster(&["a", "b"]);
    Candidate { millicpu: 1000, ..pod("p", BLOCKS, 10, 0) }
        .begin_bind(&mut cache, "a", Instant::now())
        .unwrap();
    [("a", 2000), ("b", 5000)].into_iter().for_each(|(node, offered)| cache.set_millicpu(node, offered));
    assert_eq!(winner(score_bystander(&cache, 1000, &["a", "b"])), "b");
}

#[test]
fn a_pod_leaves_no_cpus_over_that_are_too_few_for_another() {
    let mut cache = cluster(&["a", "b", "c"]);
    for (node, offered) in [("a", 1500), ("b", 2000), ("c", 2000)] {
        cache.set_millicpu(node, offered);
        for uid in ["p", "q"].map(|uid| format!("{node}{uid}")) {
            let millicpu = if node == "c" { 1000 } else { 0 };
            Candidate { millicpu, ..pod(&uid, BLOCKS, 10, 0) }
                .begin_bind(&mut cache, node, Instant::now())
                .unwrap();
        }
    }
    assert_eq!(winner(score_bystander(&cache, 1000, &["a", "b"])), "b");
}

/// Each running pod is given by its name, card and blocks. There is one node, with three cards of ten blocks.
fn moves_for_a_whole_card(running: &[(&str, u32, u32)]) -> Option<Vec<String>> {
    let mut cache = SchedulerCache::default();
    let cards =
        [0, 1, 2].map(|card| json!({"uuid": card.to_string(), "bookableMib": 1280, "mostSlices": 20}));
    let report = json!({"state": "slices", "cards": cards}).to_string();
    cache.note_node(
        &serde_json::from_value(json!({"metadata": {"name": "a", "annotations": {NODE_REPORT: report}}}))
            .unwrap(),
    );
    let stored = |name: &str, limits, annotations| -> k8s_openapi::api::core::v1::Pod {
        let spec = json!({"containers": [{"name": "c", "resources": {"limits": limits}}]});
        serde_json::from_value(
            json!({"metadata": {"name": name, "uid": name, "annotations": annotations}, "spec": spec}),
        )
        .unwrap()
    };
    let pods = Vec::from_iter(running.iter().map(|(name, card, blocks)| {
        let placed = json!({"container": "c", "role": "main", "cards": [{"uuid": card.to_string(), "mib": blocks * 128}]});
        stored(name, json!({BLOCKS: blocks.to_string()}), json!({CARDS: json!({"version": 1, "containers": [placed]}).to_string()}))
    }));
    pods.iter().for_each(|pod| cache.note_bound_pod(pod, "a"));
    let by_uid = running.iter().map(|(name, ..)| *name).zip(&pods).collect();
    let moves = fewest_moves(&stored("whole", json!({GPUS: "1"}), json!({})), &cache, &by_uid)?;
    Some(moves.into_iter().map(|one| one.pod).collect())
}

#[test]
fn the_fewest_pods_are_named_that_have_somewhere_to_go() {
    assert_eq!(
        moves_for_a_whole_card(&[("a", 0, 1), ("b", 0, 1), ("c", 1, 8), ("d", 2, 9)]).unwrap(),
        ["/c"]
    );
    assert_eq!(
        moves_for_a_whole_card(&[("a", 0, 2), ("b", 0, 1), ("c", 1, 8), ("d", 2, 9)]).unwrap(),
        ["/a", "/b"]
    );
    assert_eq!(moves_for_a_whole_card(&[("a", 0, 6), ("c", 1, 8), ("d", 2, 9)]), None);
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn pods_that_have_gone_leave_no_trace_in_the_scores(pods in proptest::collection::vec((1..=10u32, 0..3usize, 0..2000u32), 0..12), stay in 0..12usize) {
        let (names, now) = (["a", "b", "c"], Instant::now());
        let scores = [&pods[..], &pods[..stay.min(pods.len())]].map(|arrived| {
            let mut cache = cluster(&names);
            names.iter().for_each(|name| cache.set_millicpu(name, 4000));
            for (uid, &(blocks, node, millicpu)) in arrived.iter().enumerate() {
                let _ = Candidate { millicpu, ..pod(&uid.to_string(), BLOCKS, blocks, 0) }.begin_bind(&mut cache, names[node], now);
            }
            (stay..arrived.len()).for_each(|uid| _ = cache.release(&uid.to_string()));
            let next = Candidate { avoids_stranding: true, millicpu: 500, ..pod("new", BLOCKS, 3, 0) };
            Vec::from_iter(next.score(&cache, &names).iter().map(|one| one.score))
        });
        assert_eq!(scores[0], scores[1]);
    }
}
