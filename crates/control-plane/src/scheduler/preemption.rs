//! Which pods must go for a more important one to fit. No I/O.

pub use crate::scheduler::budgets::Budget;
use crate::scheduler::cache::{NodeInfo, PodInfo, SchedulerCache};
use crate::scheduler::decisions::{Candidate, Refusal};
use gpuslice_allocation::{Card, Placement};
use gpuslice_kubernetes::fit;
use std::{cmp::Reverse, collections::HashSet, time::Instant};

/// The victims that go beyond a budget.
pub fn violations<'a>(victims: &'a [String], budgets: &'a [Budget]) -> impl Iterator<Item = &'a String> {
    budgets
        .iter()
        .flat_map(|budget| victims.iter().filter(|uid| budget.uids.contains(*uid)).skip(budget.allowed))
}

/// The pods that the next plan must spare. Where these victims would break a budget, all of the budget's pods
/// are spared, except as many victims as it allows. Sparing them one by one would take as many plans as a
/// Deployment has replicas.
pub fn protected_from(victims: &[String], budgets: &[Budget]) -> HashSet<String> {
    let of_budget = |budget: &Budget| {
        let covered = Vec::from_iter(victims.iter().filter(|uid| budget.uids.contains(*uid)));
        let is_protected = |uid: &&String| {
            budget.allowed == 0
                || (covered.len() > budget.allowed && !covered[..budget.allowed].contains(uid))
        };
        Vec::from_iter(budget.uids.iter().filter(is_protected).cloned())
    };
    budgets.iter().flat_map(of_budget).collect()
}

/// The fewest of the least important pods that make room for `pod`, among those that `may_go`. Each comes as
/// its UID and priority. The pods that the scheduler has `named` are spared last, since it has heeded
/// disruption budgets.
pub(crate) fn victims_among<'a>(
    pod: &Candidate,
    node: &'a NodeInfo,
    named: &[String],
    may_go: impl Fn(&str, &Placement) -> bool,
) -> Option<Vec<(&'a str, i32)>> {
    let is_lower = |info: &PodInfo| info.priority < pod.priority && info.binding_since.is_none();
    let lower = node.pods.iter().filter(|(uid, info)| is_lower(info) && may_go(uid, &info.placement));
    let mut victims: Vec<(&str, i32)> = lower.map(|(uid, info)| (&**uid, info.priority)).collect();
    let mut cards = node.cards_with(|uid| uid != pod.uid && victims.iter().all(|(victim, _)| *victim != uid));
    fit(&pod.demand, &cards, pod.preferences).ok()?;
    let size = |uid: &str| {
        let grants = node.pods[uid].placement.containers.iter().flat_map(|placed| &placed.cards);
        grants.map(|grant| u64::from(grant.mib)).sum::<u64>()
    };
    // So far all lower pods are victims. In this order, each is put back on the cards if `pod` still fits
    // then.
    victims.sort_by_key(|&(uid, priority)| {
        (node.pods[uid].is_leaving, Reverse(priority), named.iter().any(|name| name == uid), size(uid), uid)
    });
    victims.retain(|&(uid, _)| {
        let mut with_victim = cards.clone();
        node.pods[uid].placement.book(&mut with_victim);
        let is_spared = fit(&pod.demand, &with_victim, pod.preferences).is_ok();
        if is_spared {
            cards = with_victim;
        }
        !is_spared
    });
    Some(victims)
}

/// The highest priority among the victims, and their number. Pods that are leaving anyway cost nothing.
fn cost(node: &NodeInfo, victims: &[(&str, i32)]) -> (Option<i32>, usize) {
    let staying = || victims.iter().filter(|(uid, _)| !node.pods[*uid].is_leaving);
    (staying().map(|(_, priority)| *priority).max(), staying().count())
}

/// The victims that cost least. They come from a single card, if that makes enough room.
fn cheapest<'a>(
    pod: &Candidate,
    node: &'a NodeInfo,
    named: &[String],
    spared: &HashSet<String>,
) -> Option<Vec<(&'a str, i32)>> {
    let may_go = |uid: &str| !spared.contains(uid);
    let on_card = |card: &Card| {
        victims_among(pod, node, named, |uid, placement| may_go(uid) && placement.uses(&card.uuid))
    };
    let on_one = node.cards.iter().filter_map(on_card).min_by_key(|victims| cost(node, victims));
    on_one.or_else(|| victims_among(pod, node, named, |uid, _| may_go(uid)))
}

/// The UIDs of the pods to evict for `pod`, or None where no eviction makes room. The scheduler has `named`
/// enough for the node's totals, but those may lie on different cards. As in Kubernetes, a budget is broken
/// only where nothing else helps.
pub fn victims(
    pod: &Candidate,
    node: &NodeInfo,
    named: &[String],
    budgets: &[Budget],
) -> Option<Vec<String>> {
    // The scheduler's choice stands if it will do. It may also be about CPUs or anti-affinity, which other
    // victims would not mend.
    let without_named = node.cards_with(|uid| uid != pod.uid && named.iter().all(|name| name != uid));
    if fit(&pod.demand, &without_named, pod.preferences).is_ok()
        && violations(named, budgets).next().is_none()
    {
        return Some(named.to_vec());
    }
    let plan = |spared: &HashSet<String>| {
        let chosen = cheapest(pod, node, named, spared)?;
        // With room on the cards, the shortage is of something else, which the scheduler knows best.
        let kept = named.iter().filter(|uid| chosen.is_empty() || !node.pods.contains_key(uid.as_str()));
        Some(Vec::from_iter(chosen.iter().map(|(uid, _)| uid.to_string()).chain(kept.cloned())))
    };
    let mut spared = HashSet::new();
    while let Some(victims) = plan(&spared) {
        let protected = violations(&victims, budgets)
            .find(|uid| node.pods.contains_key(uid.as_str()) && !spared.contains(*uid))
            .cloned();
        let Some(uid) = protected else { return Some(victims) };
        spared.insert(uid);
    }
    plan(&HashSet::new())
}

/// The nodes where evictions would make room, and where lower pods use cards in the other way than `pod`
/// does, whole or in slices. The cheapest node comes first.
pub fn nodes_across_kinds(pod: &Candidate, cache: &SchedulerCache) -> Vec<String> {
    if !pod.may_preempt || cache.pod(&pod.uid).is_some() {
        return Vec::new();
    }
    let is_other_kind = |info: &PodInfo| {
        info.priority < pod.priority
            && info.placement.containers.iter().any(|placed| placed.whole == pod.demand.has_slices())
    };
    let plan = |name: &str| {
        let node = cache.node(name).filter(|node| node.pods.values().any(is_other_kind))?;
        if !matches!(pod.fit_on(Some(node)), Err(Refusal::Short(_))) {
            return None;
        }
        let victims = cheapest(pod, node, &[], &HashSet::new())?;
        Some((cost(node, &victims), name.to_string()))
    };
    let mut plans = Vec::from_iter(cache.node_names().filter_map(plan));
    plans.sort();
    plans.into_iter().map(|(_, name)| name).collect()
}

#[derive(Debug, PartialEq, Eq)]
pub struct Victim {
    pub uid: String,
    /// The name as `NAMESPACE/NAME`.
    pub name: String,
}

/// Chooses victims for a pod that fits the totals of the `nodes` but none of their cards, and books the pod
/// in their room at once. `suits` says whether a node takes the pod in all else, once the given victims have
/// gone. Returns the victims that are not leaving yet.
pub fn hold_room(
    pod: &Candidate,
    cache: &mut SchedulerCache,
    nodes: &[String],
    suits: impl Fn(&str, &[String]) -> bool,
    spared: &HashSet<String>,
    now: Instant,
) -> Option<Vec<Victim>> {
    let plans = nodes.iter().filter_map(|name| {
        let node = cache.node(name)?;
        let victims = cheapest(pod, node, &[], spared).filter(|victims| !victims.is_empty())?;
        let uids = Vec::from_iter(victims.iter().map(|(uid, _)| uid.to_string()));
        suits(name, &uids).then(|| (cost(node, &victims), name, node, uids))
    });
    let (_, name, node, uids) = plans.min_by_key(|(cost, ..)| *cost)?;
    let cards = node.cards_with(|uid| uid != pod.uid && uids.iter().all(|victim| victim != uid));
    let placement = fit(&pod.demand, &cards, pod.preferences).ok()?.placement(&pod.demand, &cards);
    let staying = uids.iter().map(|uid| (uid, &node.pods[&**uid])).filter(|(_, info)| !info.is_leaving);
    let staying =
        staying.map(|(uid, info)| Victim { uid: uid.clone(), name: info.name.to_string() }).collect();
    cache.add_pod(&pod.uid, name, pod.info(placement, now));
    cache.evictions.insert(pod.uid.as_str().into(), uids);
    Some(staying)
}
