//! The handles of MIG instances.

use crate::handles::{board, card, index, open, real_card};
use crate::types::*;
use gpuslice_sim::{Instance, MOST_INSTANCES};

/// Documented: the list may have gaps.
pub fn at(parent: Device, position: u32) -> Outcome<Device> {
    if !real_card(parent, |card| card.condition.is_in_mig_mode)? {
        return Err(NOT_SUPPORTED);
    }
    if position as usize >= MOST_INSTANCES {
        return Err(INVALID_ARGUMENT);
    }
    let board = board()?;
    let parent = index(parent)?;
    let is_meant = |own: Instance| own.parent == parent && own.position == position as usize;
    let found = board
        .places()
        .into_iter()
        .find(|&place| board.card(place, |card| card.instance()).is_some_and(is_meant));
    open(found.ok_or(NOT_FOUND)?)
}

pub fn of(device: Device) -> Outcome<Instance> {
    card(device, |card| card.instance())?.ok_or(NOT_SUPPORTED)
}
