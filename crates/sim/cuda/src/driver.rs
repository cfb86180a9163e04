//! The state of the driver in one process, behind one mutex.

use crate::ffi::Outcome;
use crate::process::devices;
use crate::state::blocks::Blocks;
use crate::state::contexts::{Contexts, Green};
use crate::state::graphs::{Capture, Graph};
use crate::state::modules::{Link, Modules};
use crate::state::pools::Pools;
use crate::state::regions::Regions;
use crate::state::streams::{Event, Stream};
use crate::state::table::Table;
use crate::state::vmm::Vmm;
use crate::state::work::Engine;
use crate::{mps, process_state};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Driver {
    pub contexts: Contexts,
    pub regions: Regions,
    pub blocks: Blocks,
    pub pools: Pools,
    pub vmm: Vmm,
    pub modules: Modules,
    pub links: Table<Link>,
    pub textures: Table<()>,
    pub greens: Table<Green>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub captures: Table<Capture>,
    pub graphs: Table<Graph>,
    pub engine: Engine,
    pub obstacles: Obstacles,
}

/// Things that the process has made, and that a checkpoint cannot carry.
#[derive(Default)]
pub struct Obstacles {
    pub has_ipc_handle: bool,
    pub has_multicast: bool,
}

/// Locks the driver's state. A call that was under way when the process was locked for a checkpoint waits here.
pub fn driver() -> Outcome<MutexGuard<'static, Driver>> {
    process_state::wait_while_locked();
    for device in devices()?.iter().filter(|device| device.mps_server.is_some()) {
        device.card(|card| mps::check_client(card, device.client))?;
    }
    driver_past_lock()
}

/// As `driver`, but also in a process that is locked for a checkpoint, or that MPS has cut off.
pub fn driver_past_lock() -> Outcome<MutexGuard<'static, Driver>> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    // This fails before `cuInit`, and in a forked child, which may have caught the mutex held.
    devices()?;
    Ok(DRIVER.lock().unwrap_or_else(PoisonError::into_inner))
}
