//! Gives running containers the size that their pod's annotation asks for.

use crate::agent::{Agent, Ledger};
use crate::bookings::{Books, demand_of};
use crate::containers::{container_of, is_done, slices_of};
use anyhow::{Context, Result, anyhow, ensure};
use gpuslice_allocation::Bytes;
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{CardGrant, Placed, allows_resizing, resizes};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const RETRY: Duration = Duration::from_secs(5);
/// Room that an eviction frees is meant for another pod, whose scheduler may take this long to bind it.
const HELD_FOR: Duration = Duration::from_secs(15);

/// Each change that is still wanted, and when it was last refused, by the container's key.
pub type Refusals = BTreeMap<String, (Placed, Instant)>;

/// The containers that are not as they should be, as they should be, and whether the annotation names each.
fn wanted(books: &Books, uid: &str, pod: &Pod) -> Vec<(Placed, bool)> {
    let Some(demand) = demand_of(pod).ok().flatten() else { return Vec::new() };
    let Ok(resizes) = resizes(&pod.metadata, &demand) else { return Vec::new() };
    let wanted = |placed: &Placed| {
        // The label that splits a total can be changed too, and must not multiply it.
        let need = demand
            .need_of(&placed.container)
            .filter(|need| need.may_be_resized() && need.cards as usize == placed.cards.len())?;
        let resize = resizes.get(&placed.container).copied();
        let grant = |CardGrant { uuid, .. }: &CardGrant| {
            let bookable = books.cards.iter().find(|card| card.uuid == *uuid)?.book.bookable;
            let mib = resize.and_then(|resize| resize.mib).unwrap_or(need.want.size().mib_on(bookable));
            Some(CardGrant { uuid: uuid.clone(), mib: u32::try_from(mib).unwrap_or(u32::MAX) })
        };
        let core = resize.and_then(|resize| resize.core).unwrap_or(need.want.core());
        let new =
            Placed { cards: placed.cards.iter().map(grant).collect::<Option<_>>()?, core, ..placed.clone() };
        (new != *placed && !is_done(pod, placed)).then_some((new, resize.is_some()))
    };
    books.placements[uid].containers.iter().filter_map(wanted).collect()
}

fn is_evicted(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "DisruptionTarget" && condition.status == "True")
}

fn grows(old: &Placed, new: &Placed) -> bool {
    let percent = |placed: &Placed| placed.core.map_or(0, u32::from);
    percent(new) > percent(old) || new.cards.iter().zip(&old.cards).any(|(new, old)| new.mib > old.mib)
}

impl Agent {
    /// False where the container has not started yet.
    async fn resize(
        &self,
        books: &Books,
        pod: &Pod,
        old: &Placed,
        new: &Placed,
        is_requested: bool,
    ) -> Result<bool> {
        if is_requested {
            let namespace = self.namespace_named(&pod.namespace().unwrap_or_default()).await;
            allows_resizing(&namespace.context("cannot read the namespace, which must allow resizing")?)
                .map_err(|bad| anyhow!(bad.problem))?;
            if grows(old, new) {
                self.check_growth(pod).await?;
            }
        }
        let mut own = books.cards.iter().filter(|card| new.cards.iter().any(|grant| grant.uuid == card.uuid));
        ensure!(
            !new.is_exclusive() || own.all(|card| card.book.slices == 1),
            "all of a card's time takes the card, and it has other slices"
        );
        Ok(self.door.resize(container_of(pod, &new.container), slices_of(new), new.core).await?)
    }

    /// What is refused is tried again for as long as it is wanted.
    pub async fn resize_all(&self, ledger: &mut Ledger) -> Result<()> {
        if ledger.books.placements.keys().any(|uid| is_evicted(&ledger.pods[uid])) {
            ledger.evicted_at = Some(Instant::now());
        }
        let is_room_held = ledger.evicted_at.is_some_and(|at| at.elapsed() < HELD_FOR);
        let of_pod = |uid: &String| {
            let (uid, pod) = (uid.clone(), ledger.pods[uid].clone());
            wanted(&ledger.books, &uid, &pod)
                .into_iter()
                .map(move |change| (uid.clone(), pod.clone(), change))
        };
        let changes: Vec<_> = ledger.books.placements.keys().flat_map(of_pod).collect();
        let mut earlier = std::mem::take(&mut ledger.resize_refusals);
        for (uid, pod, (new, is_requested)) in changes {
            let key = container_of(&pod, &new.container).key();
            let refusal = earlier.remove(&key).filter(|(refused, ..)| *refused == new);
            let Some(old) = ledger
                .books
                .placements
                .get(&uid)
                .and_then(|placement| placement.of_container(&new.container))
            else {
                continue;
            };
            if refusal.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY)
                || (is_room_held && grows(old, &new))
            {
                ledger.resize_refusals.extend(refusal.map(|refusal| (key, refusal)));
                continue;
            }
            let share = new.core.map_or("no share".into(), |core| format!("{core} of the time"));
            let size = format!("{} and {share}", Bytes::mib(new.cards[0].mib.into()));
            let (reason, message, is_warning) =
                match self.resize(&ledger.books, &pod, old, &new, is_requested).await {
                    Ok(false) => continue,
                    Ok(true) => {
                        let all = ledger
                            .books
                            .placements
                            .get_mut(&uid)
                            .into_iter()
                            .flat_map(|placement| &mut placement.containers);
                        all.filter(|placed| placed.container == new.container)
                            .for_each(|placed| *placed = new.clone());
                        self.reconcile(ledger).await?;
                        ("GPUResized", format!("container {} now has {size}", new.container), false)
                    }
                    Err(cause) => {
                        let message =
                            format!("container {} cannot have {size} yet: {cause:#}", new.container);
                        ledger.resize_refusals.insert(key, (new, Instant::now()));
                        // Its numbers move with the program's use, so only the first is told.
                        if refusal.is_some() {
                            continue;
                        }
                        ("GPUResizeRefused", message, true)
                    }
                };
            tracing::info!(pod = pod.name_any(), reason, "{message}");
            let about = events::pod(pod.namespace().unwrap_or_default(), pod.name_any(), uid);
            let report =
                Report { about, is_warning, reason, message, identity: uuid::Uuid::new_v4().as_u64_pair().1 };
            tokio::spawn(events::record(self.world.client.clone(), report));
        }
        Ok(())
    }
}
