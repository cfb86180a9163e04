//! Moves work from streams to the card, and applies its effects once the card has served it.

use crate::device::Device;
use crate::driver::{Driver, driver, driver_past_lock};
use crate::ffi::{Error, Handle, Outcome};
use crate::state::graphs::Node;
use crate::state::regions::Regions;
use crate::state::work::{Effect, Effects, Fence, Op};
use gpuslice_sim::{Nanos, now};
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

/// Assumed: a launch blocks while this many are pending.
const QUEUE_DEPTH: usize = 1024;
/// A real driver spins through a whole wait; this one only through the end, to spare the cores.
const SPIN: Nanos = 120_000;
const POLL: Nanos = 200_000;
const EFFECT_PERIOD: Nanos = 1_000_000;

fn insert(effects: &mut Effects, position: Nanos, effect: Effect) {
    let place = effects.partition_point(|(other, _)| *other <= position);
    effects.insert(place, (position, effect));
}

fn served(device: &Device) -> Nanos {
    device.card(|card| card.timeline.served(device.client))
}

impl Driver {
    /// Adds to a stream, or to the graph that it is being captured into.
    pub fn enqueue(&mut self, stream: Handle, node: Node) -> Outcome {
        let is_captured = self.capture(stream, || node.clone())?;
        if is_captured {
            return Ok(());
        }
        match node {
            Node::Op(op) => self.push(stream, op)?,
            Node::Allocate { .. } | Node::Free(_) => return node.change_memory(&mut self.pools),
        }
        self.issue(stream)?;
        let has_chores = self.pending_effects() > 0 || !self.streams.get(stream)?.held.is_empty();
        if has_chores && (self.engine.parked || self.engine.thread.is_none()) {
            self.engine.parked = false;
            self.engine.thread.get_or_insert_with(spawn).unpark();
        }
        Ok(())
    }

    /// Puts `op` into a stream, behind what the card's treatment of timed events makes it wait for.
    fn push(&mut self, handle: Handle, op: Op) -> Outcome {
        match &op {
            Op::Work(..) => self.await_holding_event(handle)?,
            Op::Signal(event) if event.timed => return self.push_timed_event(handle, event),
            _ => {}
        }
        self.streams.get(handle)?.held.push_back(op);
        Ok(())
    }

    fn await_holding_event(&mut self, handle: Handle) -> Outcome {
        let stream = self.streams.get(handle)?;
        let event = self.engine.holding_events.get(&(stream.context, stream.queue));
        if let Some(event) = event.filter(|event| event.reached_at.get().is_none()) {
            stream.held.push_back(Op::Await(event.clone()));
        }
        Ok(())
    }

    fn push_timed_event(&mut self, handle: Handle, event: &Arc<Fence>) -> Outcome {
        let stream = self.streams.get(handle)?;
        let queue = (stream.context, stream.queue);
        let behaviour = stream.device.card(|card| card.timeline.behaviour);
        if behaviour.event_holds_queue != 0 {
            let sharers = self.streams.0.values().filter(|other| (other.context, other.queue) == queue);
            let last_tail = sharers.map(|other| other.tail).max().unwrap_or(0);
            self.streams.get(handle)?.tail = last_tail;
            self.await_holding_event(handle)?;
            self.engine.holding_events.insert(queue, event.clone());
        }
        let stream = self.streams.get(handle)?;
        let is_empty = stream.held.is_empty() && served(stream.device) >= stream.tail;
        if is_empty && behaviour.idle_event_waits == 0 {
            event.position.get_or_init(|| stream.tail);
            event.reached_at.get_or_init(now);
            return Ok(());
        }
        if is_empty && behaviour.idle_event > 0 {
            stream.held.push_back(Op::Until(now() + behaviour.idle_event));
        }
        stream.held.push_back(Op::Signal(event.clone()));
        Ok(())
    }

    /// Gives the card as much of a stream as waits for nothing.
    fn issue(&mut self, handle: Handle) -> Outcome {
        let stream = self.streams.get(handle)?;
        let device = stream.device;
        let (_, effects) = self.engine.effects.entry(device.ordinal).or_insert((device, VecDeque::new()));
        while let Some(op) = stream.held.front() {
            match op {
                Op::Work(time, effect) => {
                    (_, stream.tail) =
                        device.card(|card| card.timeline.submit_kernel(device.client, stream.tail, *time));
                    insert(effects, stream.tail, effect.clone());
                }
                Op::Signal(fence) => {
                    if fence.timed {
                        stream.tail =
                            device.card(|card| card.timeline.submit_stamp(device.client, stream.tail));
                        insert(effects, stream.tail, Effect::Stamp(fence.clone()));
                    }
                    fence.position.get_or_init(|| stream.tail);
                }
                Op::Await(fence) => match fence.position.get() {
                    Some(&position) if fence.device.ordinal == device.ordinal => {
                        stream.tail = stream.tail.max(position)
                    }
                    Some(&position) if served(fence.device) >= position => {}
                    _ => break,
                },
                Op::AwaitValue { address, at_least } => {
                    if served(device) < stream.tail
                        || self.regions.read(*address).is_ok_and(|value: u32| value < *at_least)
                    {
                        break;
                    }
                }
                Op::Until(time) if now() >= *time => {}
                Op::Until(_) | Op::Call(..) => break,
            }
            stream.held.pop_front();
        }
        Ok(())
    }

    fn pending_effects(&self) -> usize {
        self.engine.effects.values().map(|(_, effects)| effects.len()).sum()
    }

    fn held_streams(&self) -> Vec<Handle> {
        self.streams
            .0
            .iter()
            .filter(|(_, stream)| !stream.held.is_empty())
            .map(|(&handle, _)| handle)
            .collect()
    }

    pub fn is_idle(&self) -> bool {
        self.pending_effects() == 0 && self.held_streams().is_empty()
    }

    pub fn has_finished(&mut self) -> bool {
        self.catch_up();
        self.is_idle()
    }

    /// Applies the effects that are due, and issues the work that no longer waits. Returns the least time until
    /// the next effect.
    fn catch_up(&mut self) -> Option<Nanos> {
        for (device, effects) in self.engine.effects.values_mut().filter(|(_, effects)| !effects.is_empty()) {
            let served = served(device);
            while let Some((position, effect)) = effects.pop_front_if(|(position, _)| *position <= served) {
                // As on a card, work on memory that has been freed is the program's own fault.
                let _ = apply(&self.regions, effect, position);
            }
        }
        for stream in self.held_streams() {
            // `issue` fails only for a stream that does not exist.
            let _ = self.issue(stream);
        }
        let fronts =
            self.engine.effects.values().filter_map(|(device, effects)| Some((device, effects.front()?.0)));
        fronts.map(|(device, position)| position.saturating_sub(served(device))).min()
    }

    /// The least time until a fence is reached, if its stream has got that far.
    pub fn remaining(&mut self, fence: &Fence) -> Option<Nanos> {
        // The fence is read before catching up, so that one that reads as reached has all its effects applied.
        let remaining = fence.position.get().map(|position| position.saturating_sub(served(fence.device)));
        self.catch_up();
        remaining
    }

    /// A fence behind everything in the stream so far.
    pub fn fence(&mut self, stream: Handle) -> Outcome<Arc<Fence>> {
        let stream = self.resolve(stream)?;
        self.refuse_if_captured(stream)?;
        let fence = Fence::on(self.streams.get(stream)?.device, false);
        self.enqueue(stream, Node::Op(Op::Signal(fence.clone())))?;
        Ok(fence)
    }

    /// Measured: a freed block's memory goes back at the next synchronisation.
    fn release_freed_memory(&mut self) {
        self.pools.table.0.retain(|_, pool| !pool.destroyed || pool.used > 0);
        self.pools.table.0.values_mut().for_each(|pool| pool.trim(pool.threshold));
        if self.is_idle() {
            for address in self.pools.retired.drain(..) {
                // The region is missing only if the program has freed it by another call.
                let _ = self.regions.remove(address);
            }
        }
    }

    /// Finds a host function whose stream has reached it. Returns the stream, the function and its argument.
    fn due_call(&mut self) -> Option<(Handle, extern "C" fn(usize), usize)> {
        self.streams.0.iter().find_map(|(&handle, stream)| match stream.held.front()? {
            &Op::Call(function, data) if served(stream.device) >= stream.tail => {
                Some((handle, function, data))
            }
            _ => None,
        })
    }
}

fn apply(regions: &Regions, effect: Effect, position: Nanos) -> Outcome {
    match effect {
        Effect::None => Ok(()),
        Effect::Count { total, mirror, rounds } => {
            let sum = regions.read::<u64>(total)?.wrapping_add(rounds);
            regions.write(total, sum).and(regions.write(mirror, sum))
        }
        Effect::Fill { address, bytes, pattern } => regions.fill(address, bytes, pattern),
        Effect::Copy { to, from, bytes, pageable } => {
            for (address, _) in [to, from].into_iter().zip(pageable).filter(|(_, pageable)| !pageable) {
                regions.containing(address, bytes)?;
            }
            // SAFETY: each side is a live region, or the memory of a caller who is still waiting.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes as usize) };
            Ok(())
        }
        Effect::Stamp(fence) => {
            let time = fence.device.card(|card| card.timeline.reached_at(fence.device.client, position));
            fence.reached_at.set(time.unwrap_or_else(now)).map_err(|_| Error::IllegalState)
        }
    }
}

/// Starts the engine's thread. As a real driver's threads, it takes none of the program's signals.
fn spawn() -> Thread {
    // SAFETY: the masks are initialised before use.
    unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        // Reported: the names of the driver's threads begin so.
        let thread =
            thread::Builder::new().name("cuda-engine".into()).spawn(run).expect("a thread").thread().clone();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

/// The thread that does what a card does behind a program's back.
fn run() -> Outcome {
    loop {
        let mut state = driver_past_lock()?;
        let call = state.due_call();
        let next_effect = state.catch_up().map(|wait| wait.max(EFFECT_PERIOD));
        let pause = if state.held_streams().is_empty() { next_effect } else { Some(POLL) };
        state.engine.parked = pause != Some(POLL) && pause != Some(EFFECT_PERIOD);
        drop(state);
        if let Some((stream, function, data)) = call {
            function(data);
            // The stream may have gone with its context meanwhile.
            if let Ok(stream) = driver_past_lock()?.streams.get(stream) {
                stream.held.pop_front();
            }
        } else if let Some(pause) = pause {
            thread::park_timeout(Duration::from_nanos(pause));
        } else {
            thread::park();
        }
    }
}

pub fn submit(stream: Handle, op: Op) -> Outcome {
    let mut driver = driver()?;
    let stream = driver.resolve(stream)?;
    driver.enqueue(stream, Node::Op(op))
}

pub fn wait_for_queue_space() -> Outcome {
    while driver()?.pending_effects() >= QUEUE_DEPTH {
        let Some(wait) = driver()?.catch_up() else { break };
        thread::sleep(Duration::from_nanos(wait));
    }
    Ok(())
}

pub fn wait_for(fences: &[Arc<Fence>]) -> Outcome {
    for fence in fences {
        loop {
            let remaining = driver()?.remaining(fence);
            match remaining {
                Some(0) => break,
                Some(..=SPIN) => thread::yield_now(),
                longer => thread::sleep(Duration::from_nanos(longer.map_or(POLL, |wait| wait - SPIN))),
            }
        }
    }
    driver()?.release_freed_memory();
    Ok(())
}

pub fn synchronize_stream(stream: Handle) -> Outcome {
    let fence = driver()?.fence(stream)?;
    wait_for(&[fence])
}

pub fn synchronize_context(context: Handle) -> Outcome {
    let mut state = driver()?;
    state.refuse_during_capture()?;
    let device = state.contexts.get(context)?.device;
    // A fence at the end of the process's whole queue also covers streams that have been destroyed.
    let whole_queue = Fence::on(device, false);
    whole_queue.position.get_or_init(|| device.card(|card| card.timeline.submit(device.client, 0)));
    let mut fences = vec![whole_queue];
    for stream in
        state.streams.0.values_mut().filter(|stream| stream.context == context && !stream.held.is_empty())
    {
        let fence = Fence::on(device, false);
        stream.held.push_back(Op::Signal(fence.clone()));
        fences.push(fence);
    }
    drop(state);
    wait_for(&fences)
}
