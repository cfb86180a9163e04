//! The node's last word on which pod has which cards. No I/O.

use crate::checkpoint::Entry;
use crate::offers::is_own;
use crate::volcano;
use crate::world::Pods;
use gpuslice_allocation::{Bytes, CardLoad, SLICES_PER_CARD};
use gpuslice_daemon::{CardFacts, Inventory};
use gpuslice_kubernetes::{
    Card, Demand, Dialect, Placement, Preferences, State, Want, containers, count, fit, names::*,
};
use k8s_openapi::api::core::v1::Pod;
use std::collections::{BTreeMap, BTreeSet};

/// By pod.
pub type Placements = BTreeMap<String, Placement>;

/// Pods and cards are given by UID and UUID.
#[derive(Debug, Default)]
pub struct Books {
    pub inventory: Inventory,
    pub placements: Placements,
    /// Why a pod has no placement yet.
    pub refusals: BTreeMap<String, String>,
    /// With everything booked.
    pub cards: Vec<Card>,
    pub held_whole: BTreeSet<String>,
    pub held_by_rival: BTreeSet<String>,
    /// By resource: what pods with whole cards name for the sake of a quota.
    pub charged_to_whole: BTreeMap<&'static str, usize>,
}

/// Only of containers that the kubelet will ask us about, and that can be given the shim.
pub fn demand_of(pod: &Pod) -> Result<Option<Demand>, String> {
    let Some(spec) = &pod.spec else { return Ok(None) };
    let Some(mut demand) = Demand::of(&pod.metadata, spec).map_err(|bad| bad.to_string())? else {
        return Ok(None);
    };
    if demand.needs.iter().any(|need| need.dialect == Dialect::Hami) {
        return Err("the webhook has not rewritten this pod's resources; create it again".into());
    }
    let is_asked_about = |name: &String| {
        containers(spec).any(|(.., container)| {
            container.name == *name
                && [BLOCKS, GPUS, VGPU_COUNT].iter().any(|resource| count(container, resource) > 0)
        })
    };
    demand.needs.retain(|need| is_asked_about(&need.container));
    Ok(Some(demand).filter(|demand| !demand.needs.is_empty()))
}

fn suggestion_of(pod: &Pod) -> Option<Placement> {
    Placement::of(&pod.metadata).or_else(|| volcano::assignment(pod))
}

/// The cards that another plugin's id may mean: NVIDIA's gives a UUID or an index, and Google's a device's name.
fn cards_meant<'a>(id: &str, cards: &'a [CardFacts]) -> Vec<&'a CardFacts> {
    let stem = id.split([':', '/']).next().unwrap_or(id);
    let is_meant = |card: &&CardFacts| {
        stem == card.uuid || stem == format!("nvidia{}", card.minor) || stem.parse() == Ok(card.book.index)
    };
    cards.iter().find(is_meant).map_or_else(|| cards.iter().collect(), |card| vec![card])
}

impl Books {
    /// Keeps the `earlier` placements of pods that live, and places the others. A pod's annotation
    /// only suggests cards, since anyone can write one. `entries` are those of live pods.
    pub fn draw_up(
        inventory: Inventory,
        earlier: Placements,
        state: State,
        pods: &Pods,
        entries: &[Entry],
    ) -> Self {
        let foreign = || {
            entries.iter().filter(|entry| {
                [GPUS, VGPU_COUNT].contains(&&*entry.resource) && !entry.ids.iter().all(|id| is_own(id))
            })
        };
        let is_ours = |uid: &String| pods.contains_key(uid) && foreign().all(|entry| entry.pod != *uid);
        let meant = foreign().flat_map(|entry| &entry.ids).flat_map(|id| cards_meant(id, &inventory.cards));
        let held_by_rival: BTreeSet<String> = meant.map(|card| card.uuid.clone()).collect();
        let card = |facts: &CardFacts| {
            let withheld =
                if held_by_rival.contains(&facts.uuid) { SLICES_PER_CARD } else { facts.book.withheld };
            Card {
                uuid: facts.uuid.clone(),
                model: facts.name.clone(),
                book: CardLoad { withheld, ..facts.book },
            }
        };
        let mut books = Self {
            cards: inventory.cards.iter().map(card).collect(),
            inventory,
            held_by_rival,
            ..Self::default()
        };
        for (uid, placement) in earlier.into_iter().filter(|(uid, _)| is_ours(uid)) {
            books.book(&pods[&uid], uid, placement);
        }
        let mut new: Vec<_> =
            pods.iter().filter(|(uid, _)| is_ours(uid) && !books.placements.contains_key(*uid)).collect();
        let has_run = |uid: &String, pod: &Pod| {
            pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"))
                && entries.iter().any(|entry| entry.pod == *uid)
        };
        // Schedulers have counted on their own choices, so those go first.
        new.sort_by_cached_key(|(uid, pod)| {
            (!has_run(uid, pod), suggestion_of(pod).is_none(), pod.metadata.creation_timestamp.clone())
        });
        for (uid, pod) in new {
            match books.place(pod, state, has_run(uid, pod)) {
                Ok(Some(placement)) => books.book(pod, uid.clone(), placement),
                Ok(None) => {}
                Err(reason) => _ = books.refusals.insert(uid.clone(), reason),
            }
        }
        books
    }

    /// A pod that `has_run` stays on its card, even if that has left service, and what it holds there is not foreign.
    fn place(&self, pod: &Pod, state: State, has_run: bool) -> Result<Option<Placement>, String> {
        let Some(demand) = demand_of(pod)? else { return Ok(None) };
        if !has_run && state != State::Slices && (state != State::Whole || demand.has_slices()) {
            return Err("this node's pool does not offer that now; see `gpuslice pool list`".into());
        }
        let suggested = suggestion_of(pod);
        let preferences = Preferences { suggested: suggested.as_ref(), ..Preferences::default() };
        let as_seen = |card: &Card| match has_run {
            true => Card { book: CardLoad { faulty: false, foreign: Bytes(0), ..card.book }, ..card.clone() },
            false => card.clone(),
        };
        let fitted = fit(&demand, &self.cards.iter().map(as_seen).collect::<Vec<_>>(), preferences)
            .map_err(|shortage| format!("waiting for room: {shortage}"))?;
        Ok(Some(fitted.placement(&demand, &self.cards)))
    }

    fn book(&mut self, pod: &Pod, uid: String, placement: Placement) {
        placement.book(&mut self.cards);
        for placed in placement.containers.iter().filter(|placed| placed.whole) {
            self.held_whole.extend(placed.cards.iter().map(|grant| grant.uuid.clone()));
        }
        // With all that the pod names on offer, the kubelet admits it although its cards are withdrawn.
        if placement.containers.iter().any(|placed| placed.whole) {
            for resource in [BLOCKS, CORES, SLICES] {
                let named =
                    pod.spec.iter().flat_map(containers).map(|(.., container)| count(container, resource));
                *self.charged_to_whole.entry(resource).or_default() += named.sum::<u64>() as usize;
            }
        }
        self.placements.insert(uid, placement);
    }

    /// What the pods alone have booked, for the daemon.
    pub fn reserved(&self) -> BTreeMap<String, CardLoad> {
        let blank = |card: &Card| {
            let withheld = if self.held_by_rival.contains(&card.uuid) { SLICES_PER_CARD } else { 0 };
            Card { book: CardLoad { withheld, ..CardLoad::default() }, ..card.clone() }
        };
        let mut cards: Vec<Card> = self.cards.iter().map(blank).collect();
        self.placements.values().for_each(|placement| placement.book(&mut cards));
        cards.into_iter().map(|card| (card.uuid, card.book)).collect()
    }

    /// Allocate names no pod. Each admitted pod could be asking for its first container that has no entry yet.
    pub fn guess(&self, resource: &str, ids: usize, admitted: &[&Pod], entries: &[Entry]) -> Guess {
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
            let placed =
                self.placements.get(uid).and_then(|placement| placement.of_container(&container.name));
            (asked == ids as u64).then(|| match (need, placed) {
                (Some(need), _) if need.want == Want::Whole && resource != GPUS => Guess::OnlyCharged,
                (_, Some(placed)) => {
                    Guess::Cards(placed.cards.iter().map(|grant| grant.uuid.clone()).collect())
                }
                _ => Guess::Unknown,
            })
        };
        let guesses: BTreeSet<Guess> = admitted.iter().filter_map(guess_for).collect();
        guesses.first().filter(|_| guesses.len() == 1).cloned().unwrap_or(Guess::Unknown)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guess {
    Unknown,
    Cards(Vec<String>),
    /// The container has whole cards, and names this resource only for a quota.
    OnlyCharged,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn inventory() -> Inventory {
        let card = |index| CardFacts {
            uuid: format!("GPU-{index}"),
            name: "T4".into(),
            minor: 1 - index,
            total: Bytes::mib(1400),
            book: CardLoad { index, bookable: Bytes::mib(1280), ..Default::default() },
            claimed: CardLoad::default(),
        };
        Inventory { cards: (0..2).map(card).collect(), ..Default::default() }
    }

    fn pod(uid: &str, limits: Value, card: Option<&str>) -> (String, std::sync::Arc<Pod>) {
        let placed = json!({"version": 1, "containers": [{"container": "main", "role": "main", "cards": [{"uuid": card, "mib": 99_999}]}]});
        let spec = json!({"containers": [{"name": "main", "resources": {"limits": limits}}]});
        let pod = json!({"metadata": {"uid": uid, "annotations": {CARDS: placed.to_string()}}, "spec": spec});
        (uid.into(), std::sync::Arc::new(serde_json::from_value(pod).unwrap()))
    }

    fn grants(books: &Books) -> Vec<String> {
        let grant = |(uid, placement): (&String, &Placement)| {
            let grant = &placement.containers[0].cards[0];
            format!("{uid} {} {}", grant.uuid, grant.mib)
        };
        books.placements.iter().map(grant).collect()
    }

    #[test]
    fn an_annotation_chooses_a_card_but_grants_nothing() {
        let pods = Pods::from([
            pod("a", json!({BLOCKS: "6"}), Some("GPU-1")),
            pod("b", json!({BLOCKS: "6"}), Some("GPU-1")),
            pod("c", json!({BLOCKS: "6"}), None),
        ]);
        let books = Books::draw_up(inventory(), Placements::new(), State::Slices, &pods, &[]);
        assert_eq!(grants(&books), ["a GPU-1 768", "b GPU-0 768"]);
        assert!(books.refusals["c"].contains("has 512 MiB"));
        let admitted: Vec<&Pod> = pods.values().map(|pod| &**pod).collect();
        assert_eq!(books.guess(BLOCKS, 6, &admitted[..1], &[]), Guess::Cards(vec!["GPU-1".into()]));
        assert_eq!(books.guess(BLOCKS, 6, &admitted[..2], &[]), Guess::Unknown);

        let later: Pods = pods.into_iter().skip(1).collect();
        let off = Books::draw_up(inventory(), books.placements.clone(), State::Whole, &later, &[]);
        assert_eq!(grants(&off), ["b GPU-0 768"]);
        assert_eq!(
            grants(&Books::draw_up(inventory(), books.placements, State::Slices, &later, &[])),
            ["b GPU-0 768", "c GPU-1 768"]
        );
    }

    #[test]
    fn a_running_pod_keeps_its_card_when_the_stored_placements_are_lost() {
        let (uid, pod) = pod("a", json!({GPUS: "1"}), Some("GPU-1"));
        let running =
            Pod { status: serde_json::from_value(json!({"phase": "Running"})).unwrap(), ..Pod::clone(&pod) };
        let entry = Entry {
            pod: uid.clone(),
            container: "main".into(),
            resource: GPUS.into(),
            ids: ["gs-0".into()].into(),
            promise: None,
        };
        let mut inventory = inventory();
        inventory.cards[1].book.foreign = Bytes::mib(900);
        let books = Books::draw_up(
            inventory,
            Placements::new(),
            State::Waiting,
            &[(uid, running.into())].into(),
            &[entry],
        );
        assert_eq!(grants(&books), ["a GPU-1 1280"]);
    }

    #[test]
    fn another_plugins_pod_keeps_its_card() {
        let pods = Pods::from([pod("old", json!({GPUS: "1"}), None), pod("new", json!({BLOCKS: "1"}), None)]);
        for (id, left) in [
            ("GPU-0", Some(1)),
            ("GPU-1::3", Some(0)),
            ("nvidia1", Some(1)),
            ("nvidia0/vgpu2", Some(0)),
            ("0", Some(1)),
            ("?", None),
        ] {
            let entry = Entry {
                pod: "old".into(),
                container: "main".into(),
                resource: GPUS.into(),
                ids: [id.into()].into(),
                promise: None,
            };
            let books = Books::draw_up(inventory(), Placements::new(), State::Slices, &pods, &[entry]);
            assert_eq!(
                grants(&books),
                Vec::from_iter(left.map(|card| format!("new GPU-{card} 128"))),
                "{id}"
            );
        }
    }
}
