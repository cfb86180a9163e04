//! Links between cards, from a node's report to the extender's choice and the node's own.

use gpuslice_allocation::{Bytes, Card, CardLoad, Link, Links, Placement};
use gpuslice_control_plane::cache::SchedulerCache;
use gpuslice_control_plane::decisions::{Candidate, Packing};
use gpuslice_kubernetes::{CardReport, LinkTable, NodeReport, Preferences, State, fit, names::*};
use serde_json::{Value, json};
use std::time::Instant;

/// The daemon has left out cards 0 and 3, so indices are not positions.
const PAIRS: [[u32; 2]; 2] = [[1, 4], [2, 5]];

/// Each has ten blocks, and its index as its UUID.
fn paired_cards() -> Vec<Card> {
    let card = |index: u32| {
        let pair = PAIRS.iter().find(|pair| pair.contains(&index)).unwrap();
        let links = Links::from_iter(
            pair.iter().filter(|other| **other != index).map(|&other| (other, Link::NvLink)),
        );
        let load = CardLoad { links, ..CardLoad::empty(index, Bytes::mib(1280)) };
        Card { uuid: index.to_string(), model: String::new(), load }
    };
    [1, 2, 4, 5].map(card).into()
}

fn annotation_for(cards: Vec<Card>) -> String {
    let links = LinkTable::of(&cards);
    let cards = cards.into_iter().map(CardReport::from).collect();
    serde_json::to_string(&NodeReport { state: State::Slices, links, cards, ..Default::default() }).unwrap()
}

/// Each node comes with the indices of its cards that are full.
fn cluster(nodes: &[(&str, &[u32])]) -> SchedulerCache {
    let mut cache = SchedulerCache::default();
    for (name, full) in nodes {
        let mut cards = paired_cards();
        for card in cards.iter_mut().filter(|card| full.contains(&card.load.index)) {
            card.load.foreign = card.load.bookable;
        }
        cache.set_node(name, serde_json::from_str(&annotation_for(cards)).unwrap(), Default::default());
    }
    cache
}

fn container(name: &str, resource: &str, amount: u32) -> Value {
    json!({"name": name, "resources": {"limits": {resource: amount.to_string()}}})
}

fn pod_with(spec: Value, packing: Packing) -> Candidate {
    let pod = serde_json::from_value(json!({"metadata": {"uid": "p"}, "spec": spec})).unwrap();
    Candidate::of(&pod, &SchedulerCache::default(), packing).unwrap().unwrap()
}

fn pod(resource: &str, amount: u32, packing: Packing) -> Candidate {
    pod_with(json!({"containers": [container("c", resource, amount)]}), packing)
}

fn uuids(placement: &Placement, container: &str) -> String {
    placement.of_container(container).unwrap().cards.iter().map(|grant| grant.uuid.as_str()).collect()
}

fn bind(pod: &Candidate, full: &[u32]) -> Placement {
    pod.begin_bind(&mut cluster(&[("a", full)]), "a", Instant::now()).unwrap().unwrap()
}

#[test]
fn a_pod_of_two_cards_gets_a_pair_and_a_slice_leaves_one_alone() {
    for packing in [Packing::LeastStranded, Packing::Binpack, Packing::Spread] {
        assert_eq!(uuids(&bind(&pod(GPUS, 2, packing), &[]), "c"), "14");
        assert_eq!(uuids(&bind(&pod(GPUS, 2, packing), &[4]), "c"), "25");
        assert_eq!(uuids(&bind(&pod(BLOCKS, 1, packing), &[2]), "c"), "5");
    }
}

#[test]
fn a_node_with_a_free_pair_goes_before_a_fuller_one_without() {
    let cache = cluster(&[("split", &[1, 2]), ("paired", &[1])]);
    for packing in [Packing::LeastStranded, Packing::Binpack] {
        let scores = pod(GPUS, 2, packing).score(&cache, &["split", "paired"]);
        assert_eq!([scores[0].score, scores[1].score], [0, 10]);
    }
}

#[test]
fn the_node_keeps_the_schedulers_cards_and_else_chooses_a_pair_itself() {
    let (pod, cards) = (pod(GPUS, 2, Packing::Binpack), paired_cards());
    let on_node = |suggested| {
        let fitted = fit(&pod.demand, &cards, Preferences { suggested, ..Default::default() }).unwrap();
        uuids(&fitted.placement(&pod.demand, &cards), "c")
    };
    let split = bind(&pod, &[1, 2]);
    assert_eq!([on_node(Some(&split)), on_node(None)], ["45", "14"]);
}

#[test]
fn an_init_container_takes_its_pods_card_before_a_better_link() {
    let spec =
        json!({"initContainers": [container("init", GPUS, 2)], "containers": [container("c", GPUS, 1)]});
    let placement = bind(&pod_with(spec, Packing::Binpack), &[2]);
    assert_eq!([uuids(&placement, "c"), uuids(&placement, "init")], ["5", "15"]);
}

#[test]
fn the_annotation_has_links_only_where_they_make_a_difference() {
    let mut cards = paired_cards();
    assert!(annotation_for(cards.clone()).contains(r#""links":["..V.","...V","V...",".V.."]"#));
    cards.iter_mut().for_each(|card| card.load.links = Links::default());
    assert!(!annotation_for(cards).contains("links"));
}
