//! How many ids of each resource the kubelet is offered. They only count, and choose no card. No I/O.

use crate::api::Device;
use crate::bookings::Books;
use crate::checkpoint::Entry;
use gpuslice_kubernetes::{State, names::*};
use std::collections::BTreeSet;

pub const RESOURCES: [&str; 5] = [BLOCKS, CORES, SLICES, GPUS, VGPU_COUNT];
const ID_PREFIX: &str = "gs-";

pub fn is_own(id: &str) -> bool {
    id.starts_with(ID_PREFIX)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Offer {
    #[default]
    Nothing,
    /// Another plugin has the resource. Both a word and a hang-up from us would disturb it.
    Yielded,
    Ids(Ids),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ids {
    capacity: usize,
    healthy: usize,
    /// These stay healthy, or a kubelet that restarts would end their pods.
    in_use: BTreeSet<String>,
}

impl Offer {
    fn of(capacity: usize, healthy: usize, mut in_use: BTreeSet<String>) -> Self {
        let is_among_all = |id: &String| {
            id.strip_prefix(ID_PREFIX)
                .and_then(|number| number.parse().ok())
                .is_some_and(|number: usize| number < capacity)
        };
        // Then the list is the same whichever are in use, and need not be sent again for each pod.
        if healthy >= capacity && in_use.iter().all(is_among_all) {
            in_use.clear();
        }
        if capacity == 0 && in_use.is_empty() {
            Self::Nothing
        } else {
            Self::Ids(Ids { capacity, healthy: healthy.min(capacity), in_use })
        }
    }

    /// None where nothing is to be sent.
    pub fn devices(&self) -> Option<Vec<Device>> {
        let Self::Ids(Ids { capacity, healthy, in_use }) = self else {
            return (*self == Self::Nothing).then(Vec::new);
        };
        let unused = (0..).map(|number| format!("{ID_PREFIX}{number}")).filter(|id| !in_use.contains(id));
        let ids = in_use.iter().cloned().chain(unused).take(in_use.len().max(*capacity));
        let health = |position| if position < in_use.len().max(*healthy) { "Healthy" } else { "Unhealthy" };
        Some(ids.enumerate().map(|(position, id)| Device { id, health: health(position).into() }).collect())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Terms {
    pub state: State,
    pub has_rival: bool,
    pub most_slices: u32,
    pub speaks_volcano: bool,
    /// An autoscaler takes the node for broken when it offers no `nvidia.com/gpu`.
    pub must_show_a_card: bool,
}

/// Whole cards and slices are two counters for the same hardware, so each withdraws from the other.
/// `entries` are those of live pods.
pub fn offer(
    resource: &str,
    Terms { state, has_rival, most_slices, speaks_volcano, must_show_a_card }: Terms,
    books: &Books,
    entries: &[Entry],
) -> Offer {
    let own_entries = || entries.iter().filter(|entry| entry.resource == resource);
    let in_use: BTreeSet<String> = own_entries().flat_map(|entry| entry.ids.iter().cloned()).collect();
    let foreign = in_use.iter().filter(|id| !is_own(id)).count();
    let held_whole = || books.cards.iter().filter(|card| books.held_whole.contains(&card.uuid));
    match (resource, state) {
        (GPUS | VGPU_COUNT, _) if has_rival => Offer::Yielded,
        (GPUS, State::Slices | State::Whole) => {
            let empty = books.cards.iter().filter(|card| card.book.slices == 0 && card.book.slots_free() > 0);
            // Another plugin may have given several ids for one card.
            let capacity = books.cards.len() - books.held_by_rival.len() + foreign;
            let least = usize::from(must_show_a_card && books.cards.iter().any(|card| !card.book.faulty));
            Offer::of(capacity, (empty.count() + held_whole().count() + foreign).max(least), in_use)
        }
        (_, State::Slices) if resource != VGPU_COUNT || speaks_volcano => {
            let per_card = |card: &gpuslice_kubernetes::Card| match resource {
                BLOCKS => ((card.book.bookable.0 >> 20) / BLOCK_MIB) as usize,
                CORES => 100,
                _ => most_slices as usize,
            };
            let is_claimed = |uuid: &String| {
                books.inventory.cards.iter().any(|card| card.uuid == *uuid && card.claimed.slices > 0)
            };
            let is_open = |uuid: &String| {
                !books.held_whole.contains(uuid) && !books.held_by_rival.contains(uuid) && !is_claimed(uuid)
            };
            // A faulty card's pods keep their ids, which must not come out of the other cards'.
            let in_service = |card: &gpuslice_kubernetes::Card| match resource {
                _ if !card.book.faulty => per_card(card),
                BLOCKS => ((card.book.booked.0 >> 20) / BLOCK_MIB) as usize,
                CORES => card.book.core_booked as usize,
                _ => card.book.slices as usize,
            };
            let open: usize = books.cards.iter().filter(|card| is_open(&card.uuid)).map(in_service).sum();
            let charged = books.charged_to_whole.get(resource).copied().unwrap_or(0);
            Offer::of(books.cards.iter().map(per_card).sum(), open + charged, in_use)
        }
        _ => Offer::of(0, 0, in_use.into_iter().filter(|id| is_own(id)).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(capacity: usize, healthy: usize, in_use: &[&str]) -> String {
        let devices =
            Offer::of(capacity, healthy, in_use.iter().map(|id| id.to_string()).collect()).devices().unwrap();
        devices
            .iter()
            .map(|device| format!("{}{} ", device.id, if device.health == "Healthy" { "+" } else { "-" }))
            .collect()
    }

    #[test]
    fn only_free_ids_are_withdrawn() {
        assert_eq!(listed(3, 3, &["gs-2"]), "gs-0+ gs-1+ gs-2+ ");
        assert_eq!(listed(3, 2, &["gs-2"]), "gs-2+ gs-0+ gs-1- ");
        assert_eq!(listed(2, 2, &["GPU-a"]), "GPU-a+ gs-0+ ");
        assert_eq!(listed(0, 0, &["gs-7"]), "gs-7+ ");
        assert_eq!(listed(0, 0, &[]), "");
    }
}
