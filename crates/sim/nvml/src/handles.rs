//! The library's start and end, and the cards that its handles stand for.

use crate::types::*;
use gpuslice_sim::{Board, SimulatedCard};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

pub const FIRST_HANDLE: usize = 0x1000;
pub const POLL: Duration = Duration::from_millis(250);

static USERS: AtomicU32 = AtomicU32::new(0);

pub fn initialize() -> Outcome {
    Board::beside_library().ok_or(DRIVER_NOT_LOADED)?;
    USERS.fetch_add(1, Relaxed);
    Ok(())
}

pub fn board() -> Outcome<&'static Board> {
    Board::beside_library().filter(|_| USERS.load(Relaxed) > 0).ok_or(UNINITIALIZED)
}

pub fn index(device: Device) -> Outcome<usize> {
    let board = board()?;
    let exists = |index: &usize| *index < board.card_count() || board.places().contains(index);
    device.checked_sub(FIRST_HANDLE).filter(exists).ok_or(INVALID_ARGUMENT)
}

/// Documented: NVML opens a card once it is asked for its handle.
pub fn open(index: usize) -> Outcome<Device> {
    let board = board()?;
    let real = board.card(index, |card| card.real_index());
    if !board.is_in_container() {
        board.card(real, |card| card.add_monitor(std::process::id()));
    }
    Ok(FIRST_HANDLE + index)
}

pub fn shut_down() -> Outcome {
    let board = board()?;
    let users =
        USERS.fetch_update(Relaxed, Relaxed, |users| users.checked_sub(1)).map_err(|_| UNINITIALIZED)?;
    if users == 1 {
        for index in 0..board.card_count() {
            board.card(index, |card| card.remove_monitor(std::process::id()));
        }
    }
    Ok(())
}

pub fn card<T>(device: Device, read: impl FnOnce(&mut SimulatedCard) -> T) -> Outcome<T> {
    let board = board()?;
    let index = index(device)?;
    let real = board.card(index, |card| card.real_index());
    loop {
        match board.card(real, |card| card.condition) {
            condition if condition.is_lost => return Err(GPU_IS_LOST),
            condition if condition.hangs => std::thread::sleep(POLL),
            _ => break,
        }
    }
    board.refresh();
    Ok(board.card(index, read))
}

/// As `card`, for a question that a MIG instance refuses.
pub fn real_card<T>(device: Device, read: impl FnOnce(&mut SimulatedCard) -> T) -> Outcome<T> {
    card(device, |card| if card.instance().is_some() { Err(INVALID_ARGUMENT) } else { Ok(read(card)) })?
}
