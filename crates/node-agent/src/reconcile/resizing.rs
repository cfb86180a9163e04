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

/// The containers that are not as they should be, as they should be, and whether the annotation names each.
fn wanted(cards: &[Card], pod: &Pod, placement: &Placement) -> Vec<(Placed, bool)> {
    let Some(demand) = demand_of(pod).ok().flatten() else { return Vec::new() };
    let Ok(resizes) = resizes(&pod.metadata, &demand) else { return Vec::new() };
    let wanted = |placed: &Placed| {
        // The label that splits a total can be changed too, and must not multiply it.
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

/// False where the container has not started yet.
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
        if grows(old, new) || (old.core.is_some() && new.core.is_none()) {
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
    /// Returns whether any container has changed. What is refused is tried again for as long as it is wanted.
    pub async fn resize_all(&mut self, view: &NodeView, cluster: &ClusterCache, node: &NodeHandle) -> bool {
        if view.placements().any(|(pod, _)| is_evicted(pod)) {
            self.evicted_at = Some(Instant::now());
        }
        let is_room_held = self.evicted_at.is_some_and(|at| at.elapsed() < HELD_FOR);
        let (mut earlier, mut has_resized) = (std::mem::take(&mut self.refusals), false);
        for (pod, placement) in view.placements().collect::<Vec<_>>() {
            for (new, is_requested) in wanted(&view.cards, pod, placement) {
                let (name, key) = (&new.container, container_of(pod, &new.container).key());
                let refusal = earlier.remove(&key).filter(|(refused, _)| *refused == new);
                let Some(old) = placement.of_container(name) else { continue };
                if refusal.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY)
                    || (is_room_held && grows(old, &new))
                {
                    self.refusals.extend(refusal.map(|refusal| (key, refusal)));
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
                        // The refusal's numbers move with the program's use, so only the first is told.
                        if refusal.is_none() {
                            tell(
                                cluster,
                                pod,
                                "GPUResizeRefused",
                                format!("container {name} cannot have {size} yet: {cause:#}"),
                                true,
                            );
                        }
                        self.refusals.insert(key, (new, Instant::now()));
                    }
                }
            }
        }
        has_resized
    }
}
