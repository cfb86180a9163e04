//! Replays the pod lists of Alibaba's GPU trace, as Weng et al. do in "Beware of Fragmentation" (ATC 2023): pods
//! come in random order and never leave, until they have asked for 130% of the GPUs.
//!
//! `packing FOLDER [SEEDS [LIST...]]`, where the folder is `data/csv` of hkust-adsl/kubernetes-scheduler-simulator.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gpuslice_control_plane::cache::SchedulerCache;
use gpuslice_control_plane::decisions::{Candidate, Packing, Score, score_bystander};
use gpuslice_kubernetes::{CardReport, NodeReport, State, names::*};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use std::{path::Path, time::Instant};

/// The trace asks in thousandths of a card, so a card gets as many blocks.
const WHOLE: u32 = 1000;
const ARRIVED_PERCENT: u32 = 130;

#[derive(Clone, Deserialize)]
struct Node {
    cpu_milli: u32,
    memory_mib: u32,
    gpu: usize,
    model: String,
    /// The free thousandths of each card.
    #[serde(skip)]
    free: Vec<u32>,
}

#[derive(Deserialize)]
struct Pod {
    cpu_milli: u32,
    memory_mib: u32,
    num_gpu: usize,
    gpu_milli: u32,
    #[serde(default)]
    gpu_spec: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Method {
    Random,
    BestFit,
    Ours,
    /// Pods without cards go to the node with most room, as by Kubernetes' own scheduler.
    OursForGpuPods,
}

impl Pod {
    fn thousandths(&self) -> u32 {
        self.num_gpu as u32 * self.gpu_milli
    }

    fn manifest(&self, uid: usize) -> serde_json::Value {
        let (resource, amount) =
            if self.gpu_milli == WHOLE { (GPUS, self.num_gpu as u32) } else { (BLOCKS, self.gpu_milli) };
        let resources = json!({"limits": {resource: amount.to_string()}, "requests": {"cpu": format!("{}m", self.cpu_milli)}});
        let annotations = if self.gpu_spec.is_empty() {
            json!({})
        } else {
            json!({MODELS: self.gpu_spec.replace('|', ",")})
        };
        json!({"metadata": {"uid": uid.to_string(), "annotations": annotations}, "spec": {"containers": [{"name": "main", "resources": resources}]}})
    }
}

impl Node {
    /// The scheduler's own filter.
    fn has_room(&self, pod: &Pod) -> bool {
        self.cpu_milli >= pod.cpu_milli && self.memory_mib >= pod.memory_mib
    }

    fn cards_for(&self, pod: &Pod) -> impl Iterator<Item = usize> {
        let is_wanted = pod.gpu_spec.is_empty() || pod.gpu_spec.split('|').any(|model| model == self.model);
        (0..self.gpu).filter(move |&card| is_wanted && self.free[card] >= pod.gpu_milli)
    }

    /// The score as the paper has it, relative to the largest node of the trace.
    fn best_fit_score(&self, pod: &Pod) -> u32 {
        let cpu = f64::from(self.cpu_milli - pod.cpu_milli) / 128_000.0;
        let gpu = f64::from(self.free.iter().sum::<u32>() - pod.thousandths()) / 8000.0;
        (100.0 * (1.0 - cpu.midpoint(gpu))) as u32
    }

    /// Books the pod. This also checks the extender's choice, by other means than the extender's.
    fn take(&mut self, pod: &Pod, cards: &[usize]) {
        assert!(
            cards.len() == pod.num_gpu
                && cards.iter().all(|card| self.cards_for(pod).any(|own| own == *card))
        );
        self.cpu_milli -= pod.cpu_milli;
        self.memory_mib -= pod.memory_mib;
        for &card in cards {
            self.free[card] -= pod.gpu_milli;
        }
    }
}

/// Ties are drawn, as by the scheduler.
fn best(scores: impl Iterator<Item = (usize, u32)>, rng: &mut Rng) -> Option<usize> {
    scores.max_by_key(|(_, score)| (*score, rng.u32(..))).map(|(node, _)| node)
}

fn cache_of(nodes: &[Node]) -> SchedulerCache {
    let mut cache = SchedulerCache::default();
    for (number, node) in nodes.iter().enumerate() {
        let card = |card| CardReport {
            uuid: format!("{number}-{card}"),
            model: node.model.clone(),
            bookable_mib: (u64::from(WHOLE) * BLOCK_MIB) as _,
            most_slices: 20,
            ..Default::default()
        };
        let report = NodeReport {
            state: State::Slices,
            cards: (0..node.gpu).map(card).collect(),
            ..Default::default()
        };
        cache.set_node(&number.to_string(), Some(report), Default::default());
        cache.set_millicpu(&number.to_string(), node.cpu_milli.into());
    }
    cache
}

struct Cluster<'a> {
    empty: &'a [Node],
    nodes: Vec<Node>,
    names: Vec<String>,
    cache: SchedulerCache,
    rng: Rng,
}

impl Cluster<'_> {
    fn by_baseline(&mut self, pod: &Pod, method: Method) -> Option<(usize, Vec<usize>)> {
        let fits =
            |(_, node): &(usize, &Node)| node.has_room(pod) && node.cards_for(pod).count() >= pod.num_gpu;
        let score = |node: &Node| if method == Method::BestFit { node.best_fit_score(pod) } else { 0 };
        let scores = self.nodes.iter().enumerate().filter(fits).map(|(number, node)| (number, score(node)));
        let number = best(scores, &mut self.rng)?;
        let mut cards = Vec::from_iter(self.nodes[number].cards_for(pod));
        match method {
            Method::BestFit => cards.sort_by_key(|&card| self.nodes[number].free[card]),
            _ => self.rng.shuffle(&mut cards),
        }
        Some((number, cards[..pod.num_gpu].into()))
    }

    fn by_extender(&mut self, uid: usize, pod: &Pod, method: Method) -> Option<(usize, Vec<usize>)> {
        let roomy = self.nodes.iter().enumerate().filter(|(_, node)| node.has_room(pod));
        let names = Vec::from_iter(roomy.clone().map(|(number, _)| self.names[number].as_str()));
        let numbered = |scores: Vec<Score>| {
            Vec::from_iter(scores.iter().map(|one| (one.host.parse().unwrap(), one.score))).into_iter()
        };
        if pod.num_gpu == 0 {
            let least_allocated = |(number, node): (usize, &Node)| {
                let cpu = node.cpu_milli - pod.cpu_milli;
                let memory = node.memory_mib - pod.memory_mib;
                (
                    number,
                    cpu * 50 / self.empty[number].cpu_milli + memory * 50 / self.empty[number].memory_mib,
                )
            };
            let number = match method {
                Method::Ours => {
                    best(numbered(score_bystander(&self.cache, pod.cpu_milli, &names)), &mut self.rng)
                }
                _ => best(roomy.map(least_allocated), &mut self.rng),
            }?;
            self.cache.add_bystander(&uid.to_string(), &number.to_string(), pod.cpu_milli);
            return Some((number, Vec::new()));
        }
        let manifest = serde_json::from_value(pod.manifest(uid)).unwrap();
        let candidate = Candidate::of(&manifest, &self.cache, Packing::default()).unwrap().unwrap();
        let passed = candidate.filter(&self.cache, &names).node_names;
        let number = best(numbered(candidate.score(&self.cache, &passed)), &mut self.rng)?;
        let placement =
            candidate.begin_bind(&mut self.cache, &number.to_string(), Instant::now()).unwrap().unwrap();
        let cards = placement.containers[0]
            .cards
            .iter()
            .map(|grant| grant.uuid.split_once('-').unwrap().1.parse().unwrap());
        Some((number, cards.collect()))
    }
}

fn arrivals<'a>(pods: &'a [Pod], asked: u32, rng: &mut Rng) -> Vec<&'a Pod> {
    let mut all = Vec::from_iter(pods);
    rng.shuffle(&mut all);
    let copies = std::iter::repeat_with(|| &pods[rng.usize(..pods.len())]);
    let mut arrived = Vec::new();
    let mut total = 0;
    for pod in all.into_iter().chain(copies) {
        total += pod.thousandths();
        if total > asked {
            break;
        }
        arrived.push(pod);
    }
    arrived
}

/// Returns the percentage of the GPUs that is allocated in the end.
fn replay(nodes: &[Node], pods: &[Pod], method: Method, seed: u64) -> f64 {
    let names = (0..nodes.len()).map(|number| number.to_string()).collect();
    let mut cluster = Cluster {
        empty: nodes,
        nodes: nodes.into(),
        names,
        cache: cache_of(nodes),
        rng: Rng::with_seed(seed),
    };
    let capacity: u32 = nodes.iter().flat_map(|node| &node.free).sum();
    let mut allocated = 0;
    for (uid, pod) in
        arrivals(pods, capacity / 100 * ARRIVED_PERCENT, &mut cluster.rng).into_iter().enumerate()
    {
        let place = match method {
            Method::Random | Method::BestFit => cluster.by_baseline(pod, method),
            _ => cluster.by_extender(uid, pod, method),
        };
        if let Some((number, cards)) = place {
            cluster.nodes[number].take(pod, &cards);
            allocated += pod.thousandths();
        }
    }
    f64::from(allocated) * 100.0 / f64::from(capacity)
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|mut reader| reader.deserialize().collect());
    rows.with_context(|| format!("cannot read {path:?}"))
}

fn main() -> Result<()> {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let Some(folder) = words.next() else {
        println!(
            "skipped: give the trace's folder, and if you like a number of seeds and the pod lists' names"
        );
        return Ok(());
    };
    let seeds: u64 = words.next().map_or(Ok(10), |seeds| seeds.parse()).context("the number of seeds")?;
    let mut nodes: Vec<Node> = read(&Path::new(&folder).join("openb_node_list_gpu_node.csv"))?;
    for node in &mut nodes {
        node.free = vec![WHOLE; node.gpu];
    }
    for list in [words.next().unwrap_or("default".into())].into_iter().chain(words) {
        let pods: Vec<Pod> = read(&Path::new(&folder).join(format!("openb_pod_list_{list}.csv")))?;
        ensure!(pods.iter().any(|pod| pod.thousandths() > 0), "no pod of {list} asks for a GPU");
        let means = [Method::Random, Method::BestFit, Method::Ours, Method::OursForGpuPods].map(|method| {
            let sum: f64 = (0..seeds).map(|seed| replay(&nodes, &pods, method, seed)).sum();
            format!("{method:?} {:.2}", sum / seeds as f64)
        });
        println!("{list}: {}", means.join(", "));
    }
    Ok(())
}
