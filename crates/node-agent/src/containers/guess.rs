//! Guesses which container an Allocate call is for. No I/O.

use crate::reconcile::{pods::demand_of, view::NodeView};
use gpuslice_kubernetes::{Want, containers, count, is_whole_resource};
use k8s_openapi::api::core::v1::Pod;
use std::collections::BTreeSet;

/// Assumes that the kubelet's call is for this pod, and answers for its first container that asks for `resource`
/// and has not been given it yet.
/// None where the pod has no such container, or that container asks for another number of `ids`.
fn guess_for(pod: &Pod, view: &NodeView, resource: &str, ids: usize) -> Option<Guess> {
    let uid = pod.metadata.uid.as_ref()?;
    let has_entry =
        |name: &str| view.entries.iter().any(|entry| entry.is_for(pod, name) && entry.resource == resource);
    let container = containers(pod.spec.as_ref()?)
        .map(|(.., container)| container)
        .find(|container| count(container, resource) > 0 && !has_entry(&container.name))?;
    if count(container, resource) != ids as u64 {
        return None;
    }
    let demand = demand_of(pod).ok().flatten();
    let need = demand.as_ref().and_then(|demand| demand.need_of(&container.name));
    if need.is_some_and(|need| need.want == Want::Whole) && !is_whole_resource(resource) {
        return Some(Guess::OnlyCharged);
    }
    Some(match view.placed(uid, &container.name) {
        Some(placed) => Guess::Cards(placed.cards.iter().map(|grant| grant.uuid.clone()).collect()),
        None => Guess::Unknown,
    })
}

/// Allocate names no pod, so any of the `admitted` pods could be asking. A guess counts only if all of them
/// agree.
pub fn guess(view: &NodeView, resource: &str, ids: usize, admitted: &[&Pod]) -> Guess {
    let guesses: BTreeSet<Guess> =
        admitted.iter().filter_map(|pod| guess_for(pod, view, resource, ids)).collect();
    match guesses.first() {
        Some(only) if guesses.len() == 1 => only.clone(),
        _ => Guess::Unknown,
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guess {
    Unknown,
    Cards(Vec<String>),
    /// The container has whole cards, and names this resource only for a quota.
    OnlyCharged,
}
