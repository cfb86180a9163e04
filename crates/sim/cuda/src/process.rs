//! `cuInit`: the process joins the board, and finds its devices.

use crate::device::Device;
use crate::ffi::{Error, Location, Outcome};
use crate::mps;
use gpuslice_sim::memory_limits::{self, Lineage};
use gpuslice_sim::{Board, visible_cards};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static DEVICES: OnceLock<Outcome<Vec<Device>>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, Relaxed);
}

/// Returns the release of NVIDIA's driver that is simulated. This works before `cuInit` too.
pub fn release() -> &'static gpuslice_sim::Driver {
    Board::beside_library().map_or(&gpuslice_sim::DRIVERS[0], Board::driver)
}

fn start(board: &'static Board) -> Outcome<Vec<Device>> {
    let mut cards = visible_cards(board);
    let mps = mps::connect()?;
    if let Some(mps) = &mps {
        cards.retain(|card| mps.cards.contains(card));
    }
    if cards.is_empty() {
        return Err(Error::NoDevice);
    }
    let client = board.join().ok_or(Error::NoDevice)?;
    // SAFETY: the handler only stores a flag, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
    let has_limits = board.driver().has_memory_limits() && !board.quirks().ignores_memory_limits;
    let cgroups = if has_limits { memory_limits::own_lineage() } else { Lineage::default() };
    let device = |(ordinal, index)| {
        let model = board.card(index, |card| card.model());
        let all = model.multiprocessors;
        let multiprocessors = mps.as_ref().map_or(all, |mps| mps.multiprocessors(all));
        let mps_server = mps.as_ref().map(|mps| mps.server);
        Device { board, index, ordinal, client, model, multiprocessors, mps_server, cgroups }
    };
    Ok(cards.into_iter().enumerate().map(device).collect())
}

pub fn initialize() -> Outcome {
    let board = Board::beside_library().ok_or(Error::NoDevice)?;
    if let Err(error) = DEVICES.get_or_init(|| start(board)) {
        return Err(*error);
    }
    devices().map(drop)
}

/// Documented: the child of a process that has initialised CUDA cannot use it.
pub fn devices() -> Outcome<&'static [Device]> {
    match DEVICES.get() {
        Some(Ok(devices)) if !FORKED.load(Relaxed) => Ok(devices),
        _ => Err(Error::NotInitialized),
    }
}

pub fn device(ordinal: i32) -> Outcome<&'static Device> {
    devices()?.get(ordinal as usize).ok_or(Error::InvalidDevice)
}

/// Returns None for a location on the host.
pub fn device_at(location: Location) -> Outcome<Option<&'static Device>> {
    if location.kind == Location::DEVICE { device(location.id).map(Some) } else { Ok(None) }
}
