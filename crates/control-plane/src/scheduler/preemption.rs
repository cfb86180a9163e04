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

/// The pods that the next plan must spare. For each budget that these victims would break, that is all of its pods
/// but the victims that it allows. Sparing them one by one would take as many plans as a Deployment has replicas.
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

/// The fewest of the least important pods, among those that `may_go`. The scheduler's own choices
/// are spared last, since it has heeded disruption budgets.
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
        node.pods[uid]
            .placement
            .containers
            .iter()
            .flat_map(|placed| &placed.cards)
            .map(|grant| u64::from(grant.mib))
            .sum::<u64>()
    };
    victims.sort_by_key(|&(uid, priority)| {
        (node.pods[uid].is_leaving, Reverse(priority), named.iter().any(|name| name == uid), size(uid), uid)
    });
    victims.retain(|&(uid, _)| {
        let mut with_it = cards.clone();
        node.pods[uid].placement.book(&mut with_it);
        let is_spared = fit(&pod.demand, &with_it, pod.preferences).is_ok();
        if is_spared {
            cards = with_it;
        }
        !is_spared
    });
    Some(victims)
}

/// Pods that are leaving anyway cost nothing.
fn cost(node: &NodeInfo, victims: &[(&str, i32)]) -> (Option<i32>, usize) {
    let staying = || victims.iter().filter(|(uid, _)| !node.pods[*uid].is_leaving);
    (staying().map(|(_, priority)| *priority).max(), staying().count())
}

/// From one card, if that is enough.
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

/// The scheduler has `named` enough for the node's totals, but they may lie on different cards.
/// None where no eviction makes room. As in Kubernetes, a budget is broken only where nothing else helps.
pub fn victims(
    pod: &Candidate,
    node: &NodeInfo,
    named: &[String],
    budgets: &[Budget],
) -> Option<Vec<String>> {
    // It may have named them for their CPUs or their anti-affinity too, which other victims would not mend.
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
        match protected {
            Some(uid) => _ = spared.insert(uid),
            None => return Some(victims),
        }
    }
    plan(&HashSet::new())
}

/// The nodes where cards are used the other way than the pod's, whole or in slices, and evictions would make
/// room. The cheapest comes first.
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
        matches!(pod.fit_on(Some(node)), Err(Refusal::Short(_))).then_some(())?;
        Some((cost(node, &cheapest(pod, node, &[], &HashSet::new())?), name.to_string()))
    };
    let mut plans = Vec::from_iter(cache.node_names().filter_map(plan));
    plans.sort();
    plans.into_iter().map(|(_, name)| name).collect()
}

#[derive(Debug, PartialEq, Eq)]
pub struct Victim {
    pub uid: String,
    /// As `NAMESPACE/NAME`.
    pub name: String,
}

/// For a pod that the `nodes`' totals have room for, but none of their cards. The room is booked for it at once.
/// `suits` says whether a node takes the pod in all else, once these victims have gone. Returns those of the victims
/// that are not leaving yet.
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
