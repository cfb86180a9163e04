//! Measures the extender's time for one pod: filter and score over every node, with the JSON both ways.

use gpuslice_control_plane::cache::SchedulerCache;
use gpuslice_control_plane::decisions::{Candidate, Packing, Question};
use gpuslice_kubernetes::{CardReport, NodeReport, State, names::*};
use serde_json::{Value, json};
use std::{hint::black_box, time::Instant};

const CARDS_PER_NODE: usize = 8;
const SLICES_PER_NODE: usize = 100;
const PODS: usize = 1000;

fn pod(number: usize, blocks: usize) -> Value {
    let limits = json!({BLOCKS: blocks.to_string(), CORES: "5"});
    json!({"metadata": {"uid": format!("{number:036}")}, "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}})
}

fn cluster(names: &[String]) -> SchedulerCache {
    let mut cache = SchedulerCache::default();
    for (node, name) in names.iter().enumerate() {
        let card = |number| CardReport {
            uuid: format!("GPU-{:036}", node * CARDS_PER_NODE + number),
            model: "NVIDIA H100 80GB HBM3".into(),
            bookable_mib: 80_880,
            most_slices: 20,
            ..Default::default()
        };
        let report = NodeReport {
            state: State::Slices,
            cards: (0..CARDS_PER_NODE).map(card).collect(),
            ..Default::default()
        };
        cache.set_node(name, Some(report), Default::default());
        for number in node * SLICES_PER_NODE..(node + 1) * SLICES_PER_NODE {
            let pod = serde_json::from_value(pod(number, 8 + (number * 7 + node) % 64)).unwrap();
            let candidate =
                Candidate::of(&pod, &cache, [Packing::Spread, Packing::Binpack][node % 2]).unwrap().unwrap();
            candidate.begin_bind(&mut cache, name, Instant::now()).unwrap();
        }
    }
    cache
}

fn read<'a>(cache: &SchedulerCache, body: &'a str) -> (Candidate, Vec<&'a str>) {
    let Question { pod, node_names } = serde_json::from_slice(body.as_bytes()).unwrap();
    (Candidate::of(&pod, cache, Packing::default()).unwrap().unwrap(), node_names.unwrap())
}

fn schedule(cache: &SchedulerCache, body: &str) {
    let (candidate, names) = read(cache, body);
    black_box(serde_json::to_vec(&candidate.filter(cache, &names)).unwrap());
    let (candidate, names) = read(cache, body);
    black_box(serde_json::to_vec(&candidate.score(cache, &names)).unwrap());
}

fn main() {
    let mut first = None;
    for nodes in [1000, 10_000] {
        let mut names: Vec<String> = (0..nodes).map(|node| format!("gpu-node-{node:05}")).collect();
        let cache = cluster(&names);
        // The scheduler has an order of its own.
        fastrand::Rng::with_seed(1).shuffle(&mut names);
        let time = |number: usize| {
            // The larger ones fit on half of the nodes.
            let body =
                json!({"Pod": pod(usize::MAX - number, 1 + number % 400), "NodeNames": names}).to_string();
            let began = Instant::now();
            schedule(&cache, &body);
            began.elapsed().as_secs_f64() * 1e3
        };
        let mut millis: Vec<f64> = (0..PODS).map(time).collect();
        millis.sort_by(f64::total_cmp);
        let p50 = millis[PODS / 2];
        let p99 = millis[PODS * 99 / 100];
        let first_p50 = *first.get_or_insert(p50);
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let peak: f64 = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok())
            .unwrap();
        println!(
            "{nodes} nodes, {} slices: p50 {p50:.2} ms ({:.1}x), p99 {p99:.2} ms, {:.0} MiB at most",
            nodes * SLICES_PER_NODE,
            p50 / first_p50,
            peak / 1024.0
        );
    }
}
