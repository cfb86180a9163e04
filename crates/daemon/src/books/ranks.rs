//! Decides under `gpuslice auto` which processes are one job, and which cards that job needs.
//!
//! Ranks wait for each other, so they must start together. The jobs of a sweep must not.

use crate::gpu::cards::place_in;
use crate::os::launches::{Launch, Started};
use crate::os::processes::ProcessId;
use gpuslice_allocation::Card;
use std::collections::BTreeSet;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cards {
    Any(usize),
    /// The cards with these indices.
    These(BTreeSet<u32>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Job {
    /// The launcher of the job's ranks, or the job's only process.
    pub leader: ProcessId,
    pub cards: Cards,
    /// The processes whose end the job must not wait for.
    pub peers: Vec<ProcessId>,
}

/// The cards of a `CUDA_VISIBLE_DEVICES`, in its order. As in the driver, a negative number ends the list.
pub fn named_in<'a>(list: &str, offers: &'a [Card]) -> Vec<&'a Card> {
    let entries = list.split(',').take_while(|entry| !entry.trim().starts_with('-'));
    let list = Vec::from_iter(entries).join(",");
    let placed = offers.iter().filter_map(|card| Some((place_in(&list, card.load.index, &card.uuid)?, card)));
    let mut placed = Vec::from_iter(placed);
    placed.sort_by_key(|(place, _)| *place);
    placed.into_iter().map(|(_, card)| card).collect()
}

/// `visible` is the process's `CUDA_VISIBLE_DEVICES` at its `cuInit`, which it may have set by itself.
pub fn job_of(own: &Started, visible: Option<&str>, launch: Option<&Launch>, offers: &[Card]) -> Job {
    let indices = |list: &str| BTreeSet::from_iter(named_in(list, offers).iter().map(|card| card.load.index));
    let peers = launch.map_or(&[][..], |launch| &launch.peers);
    let launcher = launch.map_or(own.id, |launch| launch.launcher);
    let together = |cards| Job { leader: launcher, cards, peers: peers.iter().map(|peer| peer.id).collect() };
    let alone = |cards| Job { leader: own.id, cards, peers: Vec::new() };
    let Some(named) = visible.map(indices) else {
        return match own.rank {
            Some((_, count)) => together(Cards::Any(count.min(offers.len()))),
            None => alone(Cards::Any(1)),
        };
    };
    // These are the cards that each peer named when it was started.
    let named_by_peers = Vec::from_iter(peers.iter().filter_map(|peer| peer.visible.as_deref().map(indices)));
    let mut named_by_any: BTreeSet<u32> = named_by_peers.iter().flatten().chain(&named).copied().collect();
    let has_chosen_itself = own.visible.as_deref() != visible;
    if let Some((rank, count)) = own.rank {
        // A rank that picks the card with its own number shows that the other ranks will do the same.
        if has_chosen_itself && named == BTreeSet::from([rank as u32]) {
            let all_cards = offers.iter().map(|card| card.load.index);
            named_by_any.extend(all_cards.filter(|&index| (index as usize) < count));
        }
        return together(Cards::These(named_by_any));
    }
    let has_one_each =
        named_by_peers.iter().all(|cards| cards.len() == 1) && named_by_any.len() == peers.len();
    match named.len() {
        // The others' cards are not known yet.
        1 if has_chosen_itself => Job { leader: own.id, ..together(Cards::These(named)) },
        1 if has_one_each => together(Cards::These(named_by_any)),
        // Some share a card, as the jobs of a sweep do.
        1 => alone(Cards::These(named)),
        // Each names all of the job's cards.
        _ if named_by_peers.iter().all(|cards| *cards == named) => together(Cards::These(named)),
        _ => alone(Cards::These(named)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_allocation::{Bytes, CardLoad};

    const LAUNCHER: i32 = 100;

    fn offers() -> Vec<Card> {
        let card = |index| Card {
            uuid: String::new(),
            model: String::new(),
            load: CardLoad::empty(index, Bytes(0)),
        };
        (0..8).map(card).collect()
    }

    fn launch(lists: &[Option<&str>], change: impl Fn(&mut Started)) -> Launch {
        let child = |(pid, list): (i32, &Option<&str>)| {
            let (id, visible) = (ProcessId { pid, started: 0 }, list.map(String::from));
            let mut child =
                Started { id, label: "train".into(), process_group: LAUNCHER, visible, rank: None };
            change(&mut child);
            child
        };
        let peers = (0..).zip(lists).map(child).collect();
        Launch { launcher: ProcessId { pid: LAUNCHER, started: 0 }, peers }
    }

    /// Of the second child: its job's leader and cards, and how many peers it has.
    fn job(launch: &Launch, visible: Option<&str>) -> (i32, Cards, usize) {
        let job = job_of(&launch.peers[1], visible, Some(launch), &offers());
        (job.leader.pid, job.cards, job.peers.len())
    }

    fn these(indices: &[u32]) -> Cards {
        Cards::These(indices.iter().copied().collect())
    }

    #[test]
    fn ranks_are_one_job_however_they_name_their_cards() {
        let (plain, ranked) =
            (|_: &mut Started| {}, |child: &mut Started| child.rank = Some((child.id.pid as usize, 3)));
        let all = (LAUNCHER, these(&[4, 5, 6]), 3);
        assert_eq!(job(&launch(&[Some("4,5,6"); 3], plain), Some("4,5,6")), all);
        assert_eq!(job(&launch(&[Some("4"), Some("5"), Some("6")], plain), Some("5")), all);
        assert_eq!(job(&launch(&[None; 3], ranked), None), (LAUNCHER, Cards::Any(3), 3));
        assert_eq!(job(&launch(&[None; 3], ranked), Some("1")), (LAUNCHER, these(&[0, 1, 2]), 3));
        assert_eq!(job(&launch(&[None; 3], plain), Some("1")), (1, these(&[1]), 3));
    }

    #[test]
    fn the_jobs_of_a_sweep_stay_apart() {
        assert_eq!(job(&launch(&[None; 3], |_| {}), None), (1, Cards::Any(1), 0));
        assert_eq!(job(&launch(&[Some("4"), Some("5"), Some("4")], |_| {}), Some("5")), (1, these(&[5]), 0));
    }

    #[test]
    fn a_negative_number_ends_a_list() {
        assert_eq!(
            Vec::from_iter(named_in("3, 1,-1,2", &offers()).iter().map(|card| card.load.index)),
            [3, 1]
        );
    }
}
