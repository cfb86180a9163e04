//! Gives running containers the size that their pod's annotation asks for.

use super::pods::{container_of, demand_of, is_done};
use super::view::NodeView;
use crate::cluster::{cache::ClusterCache, quotas::Quotas};
use anyhow::{Context, Result, anyhow};
use gpuslice_allocation::{Bytes, Card, CardGrant, Placed, Placement};
use gpuslice_daemon::NodeHandle;
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{allows_resizing, resizes};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const RETRY: Duration = Duration::from_secs(5);
/// Room that an eviction frees is meant for another pod, whose scheduler may take this long to bind it.
const HELD_FOR: Duration = Duration::from_secs(15);

/// The changes that the pod's containers need. Each is a container as it should be, with whether the pod's
/// annotation asks for that. Otherwise the container goes back to the size in its resources.
fn wanted(cards: &[Card], pod: &Pod, placement: &Placement) -> Vec<(Placed, bool)> {
    let Some(demand) = demand_of(pod).ok().flatten() else { return Vec::new() };
    let Ok(resizes) = resizes(&pod.metadata, &demand) else { return Vec::new() };
    let wanted = |placed: &Placed| {
        // The label that splits a total over cards can be changed, so the number of cards must still be the
        // same.
        let need = demand
            .need_of(&placed.container)
            .filter(|need| need.may_be_resized() && need.cards as usize == placed.cards.len())?;
        let resize = resizes.get(&placed.container).copied();
        let grant = |CardGrant { uuid, .. }: &CardGrant| {
            let bookable = cards.iter().find(|card| card.uuid == *uuid)?.load.bookable;
            let mib = resize.and_then(|resize| resize.mib).unwrap_or(need.want.size().mib_on(bookable));
            Some(CardGrant { uuid: uuid.clone(), mib: u32::try_from(mib).unwrap_or(u32::MAX) })
        };
        let core = resize.and_then(|resize| resize.core).unwrap_or(need.want.core());
        let new =
            Placed { cards: placed.cards.iter().map(grant).collect::<Option<_>>()?, core, ..placed.clone() };
        (new != *placed && !is_done(pod, need)).then_some((new, resize.is_some()))
    };
    placement.containers.iter().filter_map(wanted).collect()
}

fn is_evicted(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "DisruptionTarget" && condition.status == "True")
}

fn grows(old: &Placed, new: &Placed) -> bool {
    let percent = |placed: &Placed| placed.core.map_or(0, u32::from);
    percent(new) > percent(old) || new.cards.iter().zip(&old.cards).any(|(new, old)| new.mib > old.mib)
}

/// Returns false where the container has not started yet.
async fn resize(
    cluster: &ClusterCache,
    node: &NodeHandle,
    pod: &Pod,
    old: &Placed,
    new: &Placed,
    is_requested: bool,
    cards: &[Card],
) -> Result<bool> {
    if is_requested {
        let namespace = cluster.namespace(&pod.namespace().unwrap_or_default()).await;
        allows_resizing(&namespace.context("cannot read the namespace, which must allow resizing")?)
            .map_err(|bad| anyhow!(bad.problem))?;
        let drops_share = old.core.is_some() && new.core.is_none();
        if grows(old, new) || drops_share {
            Quotas(cluster.client()).check_resize(pod, new, cards).await?;
        }
    }
    Ok(node.resize_container(container_of(pod, &new.container), new.clone()).await?)
}

fn tell(cluster: &ClusterCache, pod: &Pod, reason: &'static str, message: String, is_warning: bool) {
    tracing::info!(pod = pod.name_any(), reason, "{message}");
    let about = events::about(pod);
    tokio::spawn(events::record(cluster.client(), Report { about, is_warning, reason, message }));
}

#[derive(Default)]
pub struct Resizer {
    /// Each change that is still wanted, and when it was last refused, by the container's key.
    refusals: BTreeMap<String, (Placed, Instant)>,
    /// When a pod that was being evicted was last seen.
    evicted_at: Option<Instant>,
}

impl Resizer {
    /// Returns whether any container has changed. A refused change is tried again for as long as it is
    /// wanted.
    pub async fn resize_all(&mut self, view: &NodeView, cluster: &ClusterCache, node: &NodeHandle) -> bool {
        if view.placements().any(|(pod, _)| is_evicted(pod)) {
            self.evicted_at = Some(Instant::now());
        }
        let is_room_held = self.evicted_at.is_some_and(|at| at.elapsed() < HELD_FOR);
        let mut earlier = std::mem::take(&mut self.refusals);
        let mut has_resized = false;
        for (pod, placement) in view.placements().collect::<Vec<_>>() {
            for (new, is_requested) in wanted(&view.cards, pod, placement) {
                let name = &new.container;
                let key = container_of(pod, name).key();
                let refusal = earlier.remove(&key).filter(|(refused, _)| *refused == new);
                let Some(old) = placement.of_container(name) else { continue };
                let was_just_refused = refusal.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY);
                if was_just_refused || (is_room_held && grows(old, &new)) {
                    if let Some(refusal) = refusal {
                        self.refusals.insert(key, refusal);
                    }
                    continue;
                }
                let share = new.core.map_or("no share".into(), |core| format!("{core} of the time"));
                let size = format!("{} and {share}", Bytes::mib(new.cards[0].mib.into()));
                match resize(cluster, node, pod, old, &new, is_requested, &view.cards).await {
                    Ok(false) => {}
                    Ok(true) => {
                        has_resized = true;
                        tell(cluster, pod, "GPUResized", format!("container {name} now has {size}"), false);
                    }
                    Err(cause) => {
                        // A refusal's numbers move with the program's use, so only the first refusal is told.
                        if refusal.is_none() {
                            let message = format!("container {name} cannot have {size} yet: {cause:#}");
                            tell(cluster, pod, "GPUResizeRefused", message, true);
                        }
                        self.refusals.insert(key, (new, Instant::now()));
                    }
                }
            }
        }
        has_resized
    }
}
