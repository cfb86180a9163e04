//! Which cards a CUDA program finds.

use crate::board::Board;
use crate::namespaces::{may_open, may_open_capability};

fn is_reachable(board: &Board, place: usize) -> bool {
    match board.card(place, |card| card.instance()) {
        Some(instance) => may_open(instance.parent) && instance.minors().into_iter().all(may_open_capability),
        None => may_open(place) && !board.card(place, |card| card.condition.is_in_mig_mode),
    }
}

/// Returns the cards' places on the board. Documented: `CUDA_VISIBLE_DEVICES` takes indices and UUID prefixes,
/// up to the first bad entry. A program that finds a MIG instance finds no whole card.
pub fn visible_cards(board: &Board) -> Vec<usize> {
    let reachable = Vec::from_iter(board.places().into_iter().filter(|&place| is_reachable(board, place)));
    let named = |entry: &str| match entry.parse::<usize>() {
        Ok(number) => reachable.get(number).copied(),
        Err(_) if entry.starts_with("GPU-") || entry.starts_with("MIG-") => reachable
            .iter()
            .copied()
            .find(|&place| board.card(place, |card| card.uuid_text()).starts_with(entry)),
        Err(_) => None,
    };
    let mut visible = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list.split(',').map_while(|entry| named(entry.trim())).collect(),
        Err(_) => reachable.clone(),
    };
    let is_instance = |place: &usize| *place >= board.card_count();
    if visible.iter().any(is_instance) {
        visible.retain(is_instance);
    }
    visible
}
