//! Contexts, and the memory that their limits take.

use crate::driver::{Device, Driver, Holding, PAGE, Table, device, driver, round_up};
use crate::engine;
use crate::ffi::{Error, Handle, Outcome, Ptr};
use gpuslice_sim::NoContext;
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

/// Measured.
const CREATION: Duration = Duration::from_millis(145);
/// Documented defaults. The stack's is part of what a context costs.
const DEFAULT_STACK: u64 = 1024;
const DEFAULT_HEAP: u64 = 8 << 20;
const STACK_LIMIT: u32 = 0;
const HEAP_LIMIT: u32 = 2;

pub struct Context {
    pub device: &'static Device,
    _base: Holding,
    stack_per_thread: u64,
    stack: Holding,
    heap_limit: u64,
    heap: Holding,
    /// Arrays live and die with their context.
    pub arrays: Table<Holding>,
}

impl Context {
    fn set_stack(&mut self, per_thread: u64) -> Outcome {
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
    live: BTreeMap<Handle, Context>,
    created: Table<()>,
    /// By ordinal. The handle outlasts a reset.
    primaries: BTreeMap<usize, Primary>,
}

struct Primary {
    handle: Handle,
    retained: u32,
}

thread_local! {
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Zero where there is none, as while the thread ends.
pub fn current() -> Handle {
    STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(0)
}

fn change_stack<T>(change: impl FnOnce(&mut Vec<Handle>) -> T) -> Outcome<T> {
    STACK.try_with(|stack| change(&mut stack.borrow_mut())).map_err(|_| Error::InvalidContext)
}

impl Contexts {
    pub fn get(&mut self, handle: Handle) -> Outcome<&mut Context> {
        self.live.get_mut(&handle).ok_or(Error::InvalidContext)
    }

    pub fn current(&mut self) -> Outcome<&mut Context> {
        self.get(current())
    }

    fn activate(&mut self, handle: Handle, device: &'static Device) -> Outcome {
        if self.live.contains_key(&handle) {
            return Ok(());
        }
        device.card(|card| card.memory[device.client].cgroups = device.cgroups);
        let (_base, stack, heap) = (device.hold(device.model.context)?, device.hold(0)?, device.hold(0)?);
        device.card(|card| card.open_context(device.client, device.mps_server)).map_err(
            |cause| match cause {
                NoContext::ComputeMode => Error::DeviceUnavailable,
                NoContext::MpsFault => Error::MpsServerNotReady,
            },
        )?;
        let (stack_per_thread, heap_limit, arrays) = (DEFAULT_STACK, DEFAULT_HEAP, Table::default());
        self.live
            .insert(handle, Context { device, _base, stack_per_thread, stack, heap_limit, heap, arrays });
        if !device.board.quirks().instant_contexts {
            std::thread::sleep(CREATION);
        }
        Ok(())
    }

    fn primary(&mut self, device: &Device) -> &mut Primary {
        self.primaries
            .entry(device.ordinal)
            .or_insert_with(|| Primary { handle: self.created.add(()), retained: 0 })
    }
}

impl Driver {
    /// Documented: pools and VMM handles belong to the device, and outlive a context.
    fn destroy_context(&mut self, handle: Handle) {
        self.contexts.live.remove(&handle);
        let own = self.streams.0.iter().filter(|(_, stream)| stream.context == handle);
        own.map(|(&stream, _)| stream)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|stream| self.abandon_capture(stream));
        self.streams.0.retain(|_, stream| stream.context != handle);
        self.events.0.retain(|_, event| event.context != handle);
        self.modules.forget_context(handle);
        self.free_blocks_of(handle);
    }
}

fn create(made: Ptr<Handle>, ordinal: i32) -> Outcome {
    let contexts = &mut driver()?.contexts;
    let handle = contexts.created.add(());
    contexts.activate(handle, device(ordinal)?)?;
    change_stack(|stack| stack.push(handle))?;
    made.set(handle)
}

pub fn retain_primary(ordinal: i32) -> Outcome<Handle> {
    let (device, contexts) = (device(ordinal)?, &mut driver()?.contexts);
    let handle = contexts.primary(device).handle;
    contexts.activate(handle, device)?;
    contexts.primary(device).retained += 1;
    Ok(handle)
}

pub fn release_primary(ordinal: i32) -> Outcome {
    let mut driver = driver()?;
    let primary = driver.contexts.primary(device(ordinal)?);
    primary.retained = primary.retained.checked_sub(1).ok_or(Error::InvalidContext)?;
    if let Primary { handle, retained: 0 } = *primary {
        driver.destroy_context(handle);
    }
    Ok(())
}

api! {
    fn cuCtxCreate_v2(made: Ptr<Handle>, _flags: u32, ordinal: i32) {
        create(made, ordinal)
    }
    fn cuCtxCreate_v3(made: Ptr<Handle>, _affinity: usize, _count: i32, _flags: u32, ordinal: i32) {
        create(made, ordinal)
    }
    fn cuCtxCreate_v4(made: Ptr<Handle>, _parameters: usize, _flags: u32, ordinal: i32) {
        create(made, ordinal)
    }
    fn cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach(context: Handle) {
        engine::synchronize_context(context)?;
        driver()?.destroy_context(context);
        change_stack(|stack| stack.pop_if(|top| *top == context)).map(drop)
    }
    fn cuDevicePrimaryCtxRetain(found: Ptr<Handle>, ordinal: i32) {
        found.set(retain_primary(ordinal)?)
    }
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        release_primary(ordinal)
    }
    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(ordinal: i32) {
        let mut driver = driver()?;
        let handle = driver.contexts.primary(device(ordinal)?).handle;
        driver.destroy_context(handle);
        Ok(())
    }
    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Ptr<u32>, active: Ptr<i32>) {
        let contexts = &mut driver()?.contexts;
        let handle = contexts.primary(device(ordinal)?).handle;
        flags.set(0)?;
        active.set(contexts.live.contains_key(&handle).into())
    }
    fn cuDevicePrimaryCtxSetFlags | cuDevicePrimaryCtxSetFlags_v2(ordinal: i32, _flags: u32) {
        device(ordinal).map(drop)
    }
    fn cuCtxGetCurrent(found: Ptr<Handle>) {
        crate::driver::devices()?;
        found.set(current())
    }
    fn cuCtxSetCurrent(context: Handle) {
        crate::driver::devices()?;
        change_stack(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        })
    }
    // Assumed, since numba relies on it after its `close`: pushing a primary context that has ended revives it.
    fn cuCtxPushCurrent | cuCtxPushCurrent_v2(context: Handle) {
        let contexts = &mut driver()?.contexts;
        if let Some((&ordinal, _)) = contexts.primaries.iter().find(|(_, primary)| primary.handle == context) {
            contexts.activate(context, device(ordinal as i32)?)?;
        }
        contexts.get(context)?;
        change_stack(|stack| stack.push(context))
    }
    fn cuCtxPopCurrent | cuCtxPopCurrent_v2(popped: Ptr<Handle>) {
        let context = change_stack(Vec::pop)?.ok_or(Error::InvalidContext)?;
        popped.offer(context)
    }
    fn cuCtxGetDevice(ordinal: Ptr<i32>) {
        ordinal.set(driver()?.contexts.current()?.device.ordinal as i32)
    }
    fn cuCtxGetDevice_v2(ordinal: Ptr<i32>, context: Handle) {
        ordinal.set(driver()?.contexts.get(if context == 0 { current() } else { context })?.device.ordinal as i32)
    }
    // Documented for a card on which streams have no priorities.
    fn cuCtxGetStreamPriorityRange(least: Ptr<i32>, greatest: Ptr<i32>) {
        driver()?.contexts.current()?;
        least.offer(0).and(greatest.offer(0))
    }
    // These change nothing that is simulated.
    fn cuCtxSetCacheConfig | cuProfilerStart | cuProfilerStop() {
        driver()?.contexts.current().map(drop)
    }
    fn cuCtxSynchronize() {
        engine::synchronize_context(current())
    }
    fn cuCtxSynchronize_v2(context: Handle) {
        engine::synchronize_context(if context == 0 { current() } else { context })
    }
    fn cuCtxSetLimit(limit: u32, value: u64) {
        let mut driver = driver()?;
        let context = driver.contexts.current()?;
        match limit {
            STACK_LIMIT => context.set_stack(value),
            HEAP_LIMIT if context.heap.bytes() == 0 => {
                context.heap_limit = value;
                Ok(())
            }
            HEAP_LIMIT => Err(Error::InvalidValue),
            _ => Err(Error::NotSupported),
        }
    }
    fn cuCtxGetLimit(value: Ptr<u64>, limit: u32) {
        let mut driver = driver()?;
        let context = driver.contexts.current()?;
        match limit {
            STACK_LIMIT => value.set(context.stack_per_thread),
            HEAP_LIMIT => value.set(context.heap_limit),
            _ => Err(Error::NotSupported),
        }
    }
}
