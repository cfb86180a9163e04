//! Contexts, the memory that their limits take, and each thread's stack of them.

use super::table::Table;
use crate::device::{Device, Holding, PAGE, round_up};
use crate::ffi::{Error, Handle, Outcome};
use gpuslice_sim::NoContext;
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

/// Measured: making a context takes this long.
const CREATION: Duration = Duration::from_millis(145);
/// Documented: these are the default limits. The default stack is part of what a context costs.
const DEFAULT_STACK: u64 = 1024;
const DEFAULT_HEAP: u64 = 8 << 20;

pub struct Context {
    pub device: &'static Device,
    _base: Holding,
    pub stack_per_thread: u64,
    stack: Holding,
    pub heap_limit: u64,
    pub heap: Holding,
    /// Arrays live and die with their context.
    pub arrays: Table<Holding>,
}

impl Context {
    pub fn set_stack(&mut self, per_thread: u64) -> Outcome {
        let extra =
            per_thread.saturating_sub(DEFAULT_STACK).saturating_mul(self.device.model.resident_threads());
        self.stack.resize(round_up(extra, PAGE)?)?;
        self.stack_per_thread = per_thread;
        Ok(())
    }

    /// Measured: a launch grows the stack of every resident thread for good, and brings in the heap.
    pub fn prepare_launch(&mut self, local_bytes: u64, uses_heap: bool) -> Outcome {
        self.set_stack(local_bytes.max(self.stack_per_thread))?;
        if uses_heap { self.heap.resize(round_up(self.heap_limit, PAGE)?) } else { Ok(()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.device.card(|card| card.memory[self.device.client].contexts -= 1);
    }
}

#[derive(Default)]
pub struct Contexts {
    pub live: BTreeMap<Handle, Context>,
    pub created: Table<()>,
    /// Each device's primary context, by the device's ordinal. Its handle outlasts a reset.
    pub primaries: BTreeMap<usize, Primary>,
}

pub struct Primary {
    pub handle: Handle,
    pub retained: u32,
}

thread_local! {
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Returns this thread's current context, or zero if there is none, as while the thread ends.
pub fn current() -> Handle {
    STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(0)
}

pub fn change_stack<T>(change: impl FnOnce(&mut Vec<Handle>) -> T) -> Outcome<T> {
    STACK.try_with(|stack| change(&mut stack.borrow_mut())).map_err(|_| Error::InvalidContext)
}

impl Contexts {
    pub fn get(&mut self, handle: Handle) -> Outcome<&mut Context> {
        self.live.get_mut(&handle).ok_or(Error::InvalidContext)
    }

    pub fn current(&mut self) -> Outcome<&mut Context> {
        self.get(current())
    }

    pub fn activate(&mut self, handle: Handle, device: &'static Device) -> Outcome {
        if self.live.contains_key(&handle) {
            return Ok(());
        }
        device.card(|card| card.memory[device.client].cgroups = device.cgroups);
        let _base = device.hold(device.model.context)?;
        let stack = device.hold(0)?;
        let heap = device.hold(0)?;
        let opened = device.card(|card| card.open_context(device.client, device.mps_server));
        opened.map_err(|cause| match cause {
            NoContext::ComputeMode => Error::DeviceUnavailable,
            NoContext::MpsFault => Error::MpsServerNotReady,
        })?;
        let context = Context {
            device,
            _base,
            stack_per_thread: DEFAULT_STACK,
            stack,
            heap_limit: DEFAULT_HEAP,
            heap,
            arrays: Table::default(),
        };
        self.live.insert(handle, context);
        if !device.board.quirks().instant_contexts {
            std::thread::sleep(CREATION);
        }
        Ok(())
    }

    pub fn primary(&mut self, device: &Device) -> &mut Primary {
        self.primaries
            .entry(device.ordinal)
            .or_insert_with(|| Primary { handle: self.created.add(()), retained: 0 })
    }
}

pub struct Green {
    pub ordinal: i32,
    pub primary: Handle,
}
