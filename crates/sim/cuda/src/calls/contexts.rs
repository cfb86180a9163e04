//! Contexts and their limits.

use crate::driver::driver;
use crate::ffi::{Error, Handle, Outcome, Ptr};
use crate::operations::contexts::{release_primary, retain_primary};
use crate::operations::engine;
use crate::process::{device, devices};
use crate::state::contexts::{change_stack, current};

const STACK_LIMIT: u32 = 0;
const HEAP_LIMIT: u32 = 2;

fn create(made: Ptr<Handle>, ordinal: i32) -> Outcome {
    let contexts = &mut driver()?.contexts;
    let handle = contexts.created.add(());
    contexts.activate(handle, device(ordinal)?)?;
    change_stack(|stack| stack.push(handle))?;
    made.set(handle)
}

fn given_or_current(context: Handle) -> Handle {
    if context == 0 { current() } else { context }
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
        devices()?;
        found.set(current())
    }
    fn cuCtxSetCurrent(context: Handle) {
        devices()?;
        change_stack(|stack| {
            stack.pop();
            if context != 0 {
                stack.push(context);
            }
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
        ordinal.set(driver()?.contexts.get(given_or_current(context))?.device.ordinal as i32)
    }
    // Documented: a card on which streams have no priorities gives zero for both.
    fn cuCtxGetStreamPriorityRange(least: Ptr<i32>, greatest: Ptr<i32>) {
        driver()?.contexts.current()?;
        least.offer(0)?;
        greatest.offer(0)
    }
    // These change nothing that is simulated.
    fn cuCtxSetCacheConfig | cuProfilerStart | cuProfilerStop() {
        driver()?.contexts.current().map(drop)
    }
    fn cuCtxSynchronize() {
        engine::synchronize_context(current())
    }
    fn cuCtxSynchronize_v2(context: Handle) {
        engine::synchronize_context(given_or_current(context))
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
