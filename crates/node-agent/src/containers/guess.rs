//! Which container an Allocate call is for. No I/O.

use crate::reconcile::{pods::demand_of, view::NodeView};
use gpuslice_kubernetes::{Want, containers, count, is_whole_resource};
use k8s_openapi::api::core::v1::Pod;
use std::collections::BTreeSet;

/// Allocate names no pod. Each admitted pod could be asking for its first container that has no entry yet.
pub fn guess(view: &NodeView, resource: &str, ids: usize, admitted: &[&Pod]) -> Guess {
    let entries = &view.entries;
    let guess_for = |pod: &&Pod| {
        let uid = pod.metadata.uid.as_ref()?;
        let has_entry = |name: &String| {
            entries
                .iter()
                .any(|entry| (&entry.pod, &entry.container, &*entry.resource) == (uid, name, resource))
        };
        let asking =
            containers(pod.spec.as_ref()?).map(|(.., container)| (container, count(container, resource)));
        let (container, asked) =
            asking.into_iter().find(|(container, asked)| *asked > 0 && !has_entry(&container.name))?;
        let need = demand_of(pod)
            .ok()
            .flatten()
            .and_then(|demand| demand.needs.into_iter().find(|need| need.container == container.name));
        let placed = view.placed(uid, &container.name);
        (asked == ids as u64).then(|| match (need, placed) {
            (Some(need), _) if need.want == Want::Whole && !is_whole_resource(resource) => Guess::OnlyCharged,
            (_, Some(placed)) => Guess::Cards(placed.cards.iter().map(|grant| grant.uuid.clone()).collect()),
            _ => Guess::Unknown,
        })
    };
    let guesses: BTreeSet<Guess> = admitted.iter().filter_map(guess_for).collect();
    guesses.first().filter(|_| guesses.len() == 1).cloned().unwrap_or(Guess::Unknown)
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guess {
    Unknown,
    Cards(Vec<String>),
    /// The container has whole cards, and names this resource only for a quota.
    OnlyCharged,
}
