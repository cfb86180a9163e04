//! Chooses cards for the pods that have none yet. The daemon's table then admits or refuses each. No I/O.

use super::offers::is_own;
use super::pods::demand_of;
use crate::cluster::{cache::Pods, volcano};
use crate::kubelet::checkpoint::Entry;
use gpuslice_allocation::{Allocation, AllocationTable, Arrival, Owner, Placement};
use gpuslice_daemon::{CardInfo, Inventory};
use gpuslice_kubernetes::{Preferences, State, fit, is_card_resource, placement_of};
use k8s_openapi::api::core::v1::Pod;
use std::collections::{BTreeMap, BTreeSet};

/// The pods to admit and to refuse, by UID.
#[derive(Default)]
pub struct Plan {
    /// The admissions, in the order in which the pods were placed.
    pub admissions: Vec<(String, Allocation, Arrival)>,
    pub refusals: BTreeMap<String, String>,
}

/// A pod's annotation only suggests cards, since anyone can write one.
fn suggestion_of(pod: &Pod) -> Option<Placement> {
    placement_of(&pod.metadata).or_else(|| volcano::assignment(pod))
}

/// The cards that another plugin's id may mean: NVIDIA's gives a UUID or an index, and Google's a device's name.
fn cards_meant<'a>(id: &str, cards: &'a [CardInfo]) -> Vec<&'a CardInfo> {
    let stem = id.split([':', '/']).next().unwrap_or(id);
    let is_meant = |card: &&CardInfo| {
        stem == card.uuid || stem == format!("nvidia{}", card.minor) || stem.parse() == Ok(card.index)
    };
    // A device's name means every MIG instance of that card.
    let meant = Vec::from_iter(cards.iter().filter(is_meant));
    if meant.is_empty() { cards.iter().collect() } else { meant }
}

/// The UUIDs of the cards that other plugins have given out, by pod.
fn of_other_plugins(entries: &[Entry], cards: &[CardInfo]) -> BTreeMap<String, BTreeSet<String>> {
    let mut by_pod = BTreeMap::<_, BTreeSet<_>>::new();
    for entry in entries
        .iter()
        .filter(|entry| is_card_resource(&entry.resource) && !entry.ids.iter().all(|id| is_own(id)))
    {
        let meant = entry.ids.iter().flat_map(|id| cards_meant(id, cards));
        by_pod.entry(entry.pod.clone()).or_default().extend(meant.map(|card| card.uuid.clone()));
    }
    by_pod
}

fn place(
    pod: &Pod,
    owner: &Owner,
    table: &AllocationTable,
    state: State,
    arrival: Arrival,
) -> Result<Option<Placement>, String> {
    let Some(demand) = demand_of(pod)? else { return Ok(None) };
    let is_offered = state == State::Slices || (state == State::Whole && !demand.has_slices());
    if arrival == Arrival::New && !is_offered {
        return Err("this node's pool does not offer that now; see `gpuslice pool list`".into());
    }
    let suggested = suggestion_of(pod);
    let mut cards = table.cards_without(owner);
    if arrival == Arrival::Running {
        for card in &mut cards {
            card.load = card.load.for_running();
        }
    }
    let preferences = Preferences { suggested: suggested.as_ref(), ..Preferences::default() };
    let fitted =
        fit(&demand, &cards, preferences).map_err(|shortage| format!("waiting for room: {shortage}"))?;
    Ok(Some(fitted.placement(&demand, &cards)))
}

/// Plans on a copy of the table. `entries` must be those of live pods.
pub fn plan(inventory: &Inventory, state: State, pods: &Pods, entries: &[Entry]) -> Plan {
    let mut table = inventory.table.clone();
    let mut plan = Plan::default();
    for (uid, cards) in of_other_plugins(entries, &inventory.cards) {
        let owner = Owner::Pod(uid.clone());
        let allocation = Allocation::OtherPlugin(cards);
        if table.get(&owner) != Some(&allocation) {
            table.restore(owner, allocation.clone());
            plan.admissions.push((uid, allocation, Arrival::Running));
        }
    }
    let arrival_of = |uid: &String, pod: &Pod| {
        let is_running = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"));
        if is_running && entries.iter().any(|entry| entry.pod == *uid) {
            Arrival::Running
        } else {
            Arrival::New
        }
    };
    let mut new: Vec<_> =
        pods.iter().filter(|(uid, _)| table.get(&Owner::Pod(uid.to_string())).is_none()).collect();
    // Running pods go first. Next come pods whose scheduler has chosen cards, since it counts on that choice.
    new.sort_by_cached_key(|(uid, pod)| {
        (
            arrival_of(uid, pod) == Arrival::New,
            suggestion_of(pod).is_none(),
            pod.metadata.creation_timestamp.clone(),
        )
    });
    for (uid, pod) in new {
        let owner = Owner::Pod(uid.clone());
        let arrival = arrival_of(uid, pod);
        match place(pod, &owner, &table, state, arrival) {
            Ok(Some(placement)) => {
                table.restore(owner, Allocation::Pod(placement.clone()));
                plan.admissions.push((uid.clone(), Allocation::Pod(placement), arrival));
            }
            Ok(None) => {}
            Err(reason) => {
                plan.refusals.insert(uid.clone(), reason);
            }
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_allocation::{Bytes, Card, CardLoad};
    use gpuslice_kubernetes::names::*;
    use serde_json::{Value, json};

    /// Two cards, with `foreign` MiB held on the second.
    fn inventory(foreign: u64) -> Inventory {
        let info = |index| CardInfo {
            index,
            uuid: format!("GPU-{index}"),
            name: "T4".into(),
            minor: 1 - index,
            device_nodes: Vec::new(),
            total: Bytes::mib(1400),
        };
        let card = |&CardInfo { index, ref uuid, .. }: &CardInfo| {
            let load = CardLoad {
                foreign: Bytes::mib(foreign * u64::from(index)),
                ..CardLoad::empty(index, Bytes::mib(1280))
            };
            Card { uuid: uuid.clone(), model: "T4".into(), load }
        };
        let mut inventory = Inventory { cards: (0..2).map(info).collect(), ..Inventory::default() };
        inventory.table.set_cards(inventory.cards.iter().map(card).collect());
        inventory
    }

    fn pod(uid: &str, limits: Value, card: Option<&str>) -> (String, std::sync::Arc<Pod>) {
        let placed = json!({"version": 1, "containers": [{"container": "main", "role": "main", "cards": [{"uuid": card, "mib": 99_999}]}]});
        let spec = json!({"containers": [{"name": "main", "resources": {"limits": limits}}]});
        let pod = json!({"metadata": {"uid": uid, "annotations": {CARDS: placed.to_string()}}, "spec": spec});
        (uid.into(), std::sync::Arc::new(serde_json::from_value(pod).unwrap()))
    }

    fn entry(pod: &str, id: &str) -> Entry {
        Entry {
            pod: pod.into(),
            container: "main".into(),
            resource: GPUS.into(),
            ids: [id.into()].into(),
            answer: None,
        }
    }

    /// Has the table admit the plan. Returns its refusals, and each pod's first card and memory.
    fn carry_out(
        inventory: &mut Inventory,
        state: State,
        pods: &Pods,
        entries: &[Entry],
    ) -> (BTreeMap<String, String>, Vec<String>) {
        let Plan { admissions, refusals } = plan(inventory, state, pods, entries);
        for (uid, allocation, arrival) in admissions {
            inventory.table.admit(Owner::Pod(uid), allocation, arrival).unwrap();
        }
        let grants =
            inventory.table.placements().map(|(uid, placement)| (uid, &placement.containers[0].cards[0]));
        (refusals, grants.map(|(uid, grant)| format!("{uid} {} {}", grant.uuid, grant.mib)).collect())
    }

    #[test]
    fn an_annotation_chooses_a_card_but_grants_nothing() {
        let six = || json!({BLOCKS: "6"});
        let mut pods = Pods::from([
            pod("a", six(), Some("GPU-1")),
            pod("b", six(), Some("GPU-1")),
            pod("c", six(), None),
        ]);
        let mut inventory = inventory(0);
        let (refusals, grants) = carry_out(&mut inventory, State::Slices, &pods, &[]);
        assert_eq!(grants, ["a GPU-1 768", "b GPU-0 768"]);
        assert!(refusals["c"].contains("has 512 MiB"));

        pods.remove("a");
        inventory.table.release(&Owner::Pod("a".into()));
        assert_eq!(carry_out(&mut inventory, State::Whole, &pods, &[]).1, ["b GPU-0 768"]);
        assert_eq!(carry_out(&mut inventory, State::Slices, &pods, &[]).1, ["b GPU-0 768", "c GPU-1 768"]);
    }

    #[test]
    fn a_running_pod_keeps_its_card_when_the_stored_placements_are_lost() {
        let (uid, pod) = pod("a", json!({GPUS: "1"}), Some("GPU-1"));
        let running =
            Pod { status: serde_json::from_value(json!({"phase": "Running"})).unwrap(), ..Pod::clone(&pod) };
        let pods = [(uid, running.into())].into();
        assert_eq!(
            carry_out(&mut inventory(900), State::Waiting, &pods, &[entry("a", "gs-0")]).1,
            ["a GPU-1 1280"]
        );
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
            let (_, grants) = carry_out(&mut inventory(0), State::Slices, &pods, &[entry("old", id)]);
            assert_eq!(grants, Vec::from_iter(left.map(|card| format!("new GPU-{card} 128"))), "{id}");
        }
    }
}
