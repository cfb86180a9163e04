//! The state of the driver in one process.

use crate::ffi::{Error, Handle, Location, Outcome};
use crate::{blocks, capture, contexts, engine, graphs, modules, mps, pools, regions, streams, vmm};
use gpuslice_sim::memory_limits::{self, Lineage};
use gpuslice_sim::{Board, Client, Model, SimulatedCard, visible_cards};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub const PAGE: u64 = 2 << 20;

/// A card as this process numbers it.
pub struct Device {
    pub board: &'static Board,
    pub index: usize,
    pub ordinal: usize,
    pub client: Client,
    pub model: &'static Model,
    /// Those that this process may use.
    pub multiprocessors: u32,
    pub mps_server: Option<Client>,
    pub cgroups: Lineage,
}

impl Device {
    pub fn card<T>(&self, action: impl FnOnce(&mut SimulatedCard) -> T) -> T {
        self.board.card(self.index, action)
    }

    pub fn hold(&'static self, bytes: u64) -> Outcome<Holding> {
        let mut holding = Holding { device: self, bytes: 0 };
        holding.resize(bytes)?;
        Ok(holding)
    }
}

/// Memory of a card, given back when dropped.
pub struct Holding {
    pub device: &'static Device,
    bytes: u64,
}

impl Holding {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn resize(&mut self, bytes: u64) -> Outcome {
        let client = self.device.client;
        if bytes < self.bytes {
            self.device.card(|card| card.give_back(client, self.bytes - bytes));
        } else if bytes > self.bytes && !self.device.card(|card| card.take(client, bytes - self.bytes)) {
            return Err(Error::OutOfMemory);
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}

pub fn round_up(bytes: u64, unit: u64) -> Outcome<u64> {
    bytes.checked_next_multiple_of(unit).ok_or(Error::OutOfMemory)
}

/// Objects behind handles. A stale handle gives an error, since none is ever used twice.
pub struct Table<T>(pub BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Outcome<&mut T> {
        self.0.get_mut(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn remove(&mut self, handle: Handle) -> Outcome<T> {
        self.0.remove(&handle).ok_or(Error::InvalidHandle)
    }
}

#[derive(Default)]
pub struct Driver {
    pub contexts: contexts::Contexts,
    pub regions: regions::Regions,
    pub blocks: blocks::Blocks,
    pub pools: pools::Pools,
    pub vmm: vmm::Vmm,
    pub modules: modules::Modules,
    pub links: Table<crate::linking::Link>,
    pub textures: Table<()>,
    pub greens: Table<crate::green::Green>,
    pub streams: Table<streams::Stream>,
    pub events: Table<streams::Event>,
    pub captures: Table<capture::Capture>,
    pub graphs: Table<graphs::Graph>,
    pub engine: engine::Engine,
    pub entanglements: crate::checkpoint::Entanglements,
}

struct Process {
    devices: Vec<Device>,
    driver: Mutex<Driver>,
}

static PROCESS: OnceLock<Outcome<Process>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, Relaxed);
}

/// Which driver this is. It can be asked before `cuInit`.
pub fn release() -> &'static gpuslice_sim::Driver {
    Board::beside_library().map_or(&gpuslice_sim::DRIVERS[0], Board::driver)
}

fn start(board: &'static Board) -> Outcome<Process> {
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
    Ok(Process { devices: cards.into_iter().enumerate().map(device).collect(), driver: Mutex::default() })
}

pub fn initialize() -> Outcome {
    let board = Board::beside_library().ok_or(Error::NoDevice)?;
    PROCESS.get_or_init(|| start(board)).as_ref().map_err(|error| *error)?;
    process().map(drop)
}

/// Documented: the child of a process that has initialised CUDA cannot use it.
fn process() -> Outcome<&'static Process> {
    PROCESS
        .get()
        .and_then(|started| started.as_ref().ok())
        .filter(|_| !FORKED.load(Relaxed))
        .ok_or(Error::NotInitialized)
}

/// A call that was under way when the process was locked gets no further.
pub fn driver() -> Outcome<MutexGuard<'static, Driver>> {
    crate::checkpoint::wait_while_locked();
    for device in process()?.devices.iter().filter(|device| device.mps_server.is_some()) {
        device.card(|card| mps::check_client(card, device.client))?;
    }
    driver_past_lock()
}

pub fn driver_past_lock() -> Outcome<MutexGuard<'static, Driver>> {
    Ok(process()?.driver.lock().unwrap_or_else(PoisonError::into_inner))
}

pub fn devices() -> Outcome<&'static [Device]> {
    Ok(&process()?.devices)
}

pub fn device(ordinal: i32) -> Outcome<&'static Device> {
    devices()?.get(ordinal as usize).ok_or(Error::InvalidDevice)
}

/// None for the host.
pub fn device_at(location: Location) -> Outcome<Option<&'static Device>> {
    (location.kind == 1).then(|| device(location.id)).transpose()
}
