//! Why a pod waits, and which pods would have to move for it. No I/O.

use crate::scheduler::cache::{NodeInfo, SchedulerCache};
use crate::scheduler::decisions::{Candidate, Packing, Refusal};
use crate::scheduler::{preemption::victims_among, suitability};
use gpuslice_allocation::{Card, Placement};
use gpuslice_kubernetes::fit;
use k8s_openapi::api::core::v1::Pod;
use std::cmp::Reverse;
use std::collections::HashMap;

const MOST_NODES_SHOWN: usize = 3;
const MOST_PLANS_TRIED: usize = 50;

#[derive(Debug, PartialEq, Eq)]
pub struct Move {
    /// The pod's name as `NAMESPACE/NAME`.
    pub pod: String,
    pub to_node: String,
}

/// The pools' nodes that the pod's selector, affinity and tolerations allow, in the order of their names.
fn allowed_nodes<'a>(pod: &Pod, cache: &'a SchedulerCache) -> Vec<&'a str> {
    let admits = |name: &&str| {
        let pair = cache.node_objects.get(*name).zip(pod.spec.as_ref());
        pair.is_some_and(|(node, spec)| suitability::admits(node, spec, &[]))
    };
    let mut names = Vec::from_iter(cache.node_names().filter(admits));
    names.sort_unstable();
    names
}

fn candidate_of(pod: &Pod, cache: &SchedulerCache) -> Option<Candidate> {
    Candidate::of(pod, cache, Packing::default()).ok()?
}

/// Says why no node takes the pod. Returns None where a node would take it.
pub fn why_it_waits(pod: &Pod, cache: &SchedulerCache) -> Option<String> {
    let candidate = candidate_of(pod, cache)?;
    let nodes = allowed_nodes(pod, cache);
    if nodes.is_empty() {
        let has_pools = cache.node_names().next().is_some();
        let reason =
            "its node selector, affinity and tolerations allow no node of a pool; see `gpuslice pool list`";
        return (has_pools && candidate.demand.has_slices()).then(|| reason.into());
    }
    let mut filtered = candidate.filter(cache, &nodes);
    if !filtered.node_names.is_empty() {
        return None;
    }
    filtered.failed_nodes.sort_by_key(|(node, _)| *node);
    filtered.failed_and_unresolvable_nodes.sort_by_key(|(node, _)| *node);
    let refusals = filtered.failed_nodes.iter().chain(&filtered.failed_and_unresolvable_nodes);
    let mut lines =
        Vec::from_iter(refusals.take(MOST_NODES_SHOWN).map(|(node, why)| format!("{node}: {why}")));
    if nodes.len() > MOST_NODES_SHOWN {
        lines.push(format!("{} more nodes do not fit either", nodes.len() - MOST_NODES_SHOWN));
    }
    Some(lines.join(". "))
}

/// Sets of pods, by UID, without which the node would have room: one for each card, and one for its emptiest cards.
fn ways_to_make_room<'a>(waiting: &Candidate, node: &'a NodeInfo) -> Vec<Vec<&'a str>> {
    let mut emptiest = Vec::from_iter(node.cards.iter().filter(|card| !card.load.faulty));
    emptiest.sort_by_key(|card| card.load.booked.slices);
    let of_one = emptiest.chunks(1);
    let of_several = (2..=emptiest.len()).map(|count| &emptiest[..count]);
    let clear = |cards: &[&Card]| {
        let victims = victims_among(waiting, node, &[], |_, placement| {
            cards.iter().any(|card| placement.uses(&card.uuid))
        })?;
        Some(Vec::from_iter(victims.into_iter().map(|(uid, _)| uid)))
    };
    of_one.filter_map(clear).chain(of_several.filter_map(clear).take(1)).collect()
}

/// The cards as they would be after some moves.
struct Rehearsal<'a> {
    cache: &'a SchedulerCache,
    changed: HashMap<&'a str, Vec<Card>>,
}

impl<'a> Rehearsal<'a> {
    fn placement_on(&self, pod: &Candidate, name: &str) -> Option<Placement> {
        let node = self.cache.node(name)?;
        if !matches!(pod.fit_on(Some(node)), Ok(Some(_)) | Err(Refusal::Short(_))) {
            return None;
        }
        let cards = self.changed.get(name).map_or(&node.cards[..], Vec::as_slice);
        Some(fit(&pod.demand, cards, pod.preferences).ok()?.placement(&pod.demand, cards))
    }

    /// Books the pod on the first of the nodes that it fits, and returns that node.
    fn place(&mut self, pod: &Candidate, names: &[&'a str]) -> Option<&'a str> {
        let (name, placement) = names.iter().find_map(|&name| Some((name, self.placement_on(pod, name)?)))?;
        let node = self.cache.node(name)?;
        placement.book(self.changed.entry(name).or_insert_with(|| node.cards.to_vec()));
        Some(name)
    }
}

/// Gives the `waiting` pod the room of those `leaving` the node, and finds each of them another place.
/// Returns None where one of them finds none.
fn rehearse(
    waiting: &Candidate,
    node: &str,
    leaving: &[&str],
    cache: &SchedulerCache,
    pods: &HashMap<&str, &Pod>,
) -> Option<Vec<Move>> {
    let emptied = cache.node(node)?.cards_with(|uid| !leaving.contains(&uid));
    let mut rehearsal = Rehearsal { cache, changed: [(node, emptied)].into() };
    rehearsal.place(waiting, &[node])?;
    let mut movers = leaving
        .iter()
        .map(|uid| Some((*pods.get(uid)?, candidate_of(pods.get(uid)?, cache)?)))
        .collect::<Option<Vec<_>>>()?;
    movers.sort_by_key(|(_, mover)| {
        Reverse(mover.demand.needs.iter().map(|need| need.charged_blocks).sum::<u64>())
    });
    let mut moves = Vec::new();
    for (pod, mover) in movers {
        let to_node = rehearsal.place(&mover, &allowed_nodes(pod, cache))?;
        moves.push(Move { pod: mover.name, to_node: to_node.into() });
    }
    Some(moves)
}

/// The fewest pods that would leave room for `pod` if they were started again elsewhere. `pods` has all of
/// the cluster's pods, by UID.
pub fn fewest_moves(pod: &Pod, cache: &SchedulerCache, pods: &HashMap<&str, &Pod>) -> Option<Vec<Move>> {
    // With the highest priority, the pod may move any other.
    let waiting = Candidate { priority: i32::MAX, ..candidate_of(pod, cache)? };
    let mut plans = Vec::new();
    for name in allowed_nodes(pod, cache) {
        let node = cache.node(name)?;
        if matches!(waiting.fit_on(Some(node)), Err(Refusal::Short(shortage)) if shortage.is_temporary()) {
            plans.extend(ways_to_make_room(&waiting, node).into_iter().map(|leaving| (name, leaving)));
        }
    }
    plans.sort_by_key(|(_, leaving)| leaving.len());
    plans
        .iter()
        .take(MOST_PLANS_TRIED)
        .find_map(|(node, leaving)| rehearse(&waiting, node, leaving, cache, pods))
}
