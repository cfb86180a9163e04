//! The checkpoint calls, on the calling process only.
//!
//! *Reported* marks what users of NVIDIA's cuda-checkpoint have seen. The copy takes no real memory of the host.

use crate::device::Device;
use crate::driver::{Driver, driver, driver_past_lock};
use crate::ffi::{Error, Handle, Outcome, Ptr, require};
use crate::process::devices;
use crate::process_state::{State, enter, state};
use gpuslice_sim::{CheckpointFault, Nanos, ProcessMemory, now};
use std::{thread, time::Duration};

/// Reported: 3 GB/s out, 3 to 8 GB/s in, and 0.2 s more for each.
const BYTES_OUT_PER_NANOSECOND: u64 = 3;
const BYTES_IN_PER_NANOSECOND: u64 = 5;
const OVERHEAD: Nanos = 200_000_000;

fn expect(pid: i32, wanted: State) -> Outcome<&'static [Device]> {
    require(pid as u32 == std::process::id())?;
    let devices = devices()?;
    if state() == wanted { Ok(devices) } else { Err(Error::IllegalState) }
}

/// Changes the process's memory on each device, and adds up the bytes that `change` returns.
fn on_each(devices: &[Device], change: impl Fn(&mut ProcessMemory) -> u64) -> u64 {
    let mut bytes = 0;
    for device in devices {
        bytes += device.card(|card| change(&mut card.memory[device.client]));
    }
    bytes
}

fn copy(devices: &[Device], bytes: u64, bytes_per_nanosecond: u64) {
    let speedup = devices[0].board.quirks().checkpoint_speedup.max(1);
    thread::sleep(Duration::from_nanos((OVERHEAD + bytes / bytes_per_nanosecond) / u64::from(speedup)));
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}

/// Reported: managed memory and `cuIpcGetMemHandle` make a checkpoint fail, and multicast hangs it.
fn check(driver: &Driver, fault: CheckpointFault) -> Outcome {
    if driver.obstacles.has_multicast || fault == CheckpointFault::Hangs {
        hang();
    }
    let fails =
        driver.obstacles.has_ipc_handle || driver.blocks.has_managed() || fault == CheckpointFault::Fails;
    if fails { Err(Error::NotSupported) } else { Ok(()) }
}

/// Reported: with too little free memory, a restore fails with error 2. Each retry then gives 304, and the unlock 401.
/// An imported handle makes a restore fail for good too.
fn restore(devices: &'static [Device]) -> Outcome {
    let fits = |device: &Device| device.card(|card| card.memory[device.client].on_host <= card.free());
    if !devices.iter().all(fits) {
        return Err(Error::OutOfMemory);
    }
    let bytes = on_each(devices, |memory| memory.begin_restore());
    copy(devices, bytes, BYTES_IN_PER_NANOSECOND);
    // Assumed: others can take the memory until the last moment.
    for device in devices {
        let is_back = device.card(|card| card.move_back(device.client));
        if !is_back {
            return Err(Error::OutOfMemory);
        }
    }
    let driver = driver_past_lock()?;
    if devices[0].board.quirks().checkpoint_fault == CheckpointFault::LosesData {
        driver.regions.wipe_cards();
    }
    if driver.vmm.has_imports { Err(Error::OperatingSystem) } else { Ok(()) }
}

api! {
    fn cuMulticastCreate(made: Ptr<Handle>, _properties: usize) {
        driver()?.obstacles.has_multicast = true;
        made.set(1)
    }
    // Documented: the lock waits for the work on the card, and gives up after the time limit.
    fn cuCheckpointProcessLock(pid: i32, arguments: Ptr<u32>) {
        expect(pid, State::Running)?;
        // A null pointer means no time limit, as zero does.
        let millis = arguments.get().unwrap_or(0);
        let deadline = (millis > 0).then(|| now() + u64::from(millis) * 1_000_000);
        enter(State::Locked);
        while !driver_past_lock()?.has_finished() {
            if deadline.is_some_and(|deadline| now() > deadline) {
                enter(State::Running);
                return Err(Error::NotReady);
            }
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }
    fn cuCheckpointProcessCheckpoint(pid: i32, _arguments: usize) {
        let devices = expect(pid, State::Locked)?;
        check(&*driver_past_lock()?, devices[0].board.quirks().checkpoint_fault)?;
        let bytes = on_each(devices, |memory| memory.begin_checkpoint());
        // Reported: the copy is the process's own anonymous memory. So a host without room kills it.
        if devices[0].board.host_free().is_none() {
            // SAFETY: the call takes only a number.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        copy(devices, bytes, BYTES_OUT_PER_NANOSECOND);
        on_each(devices, |memory| memory.end_checkpoint(now()));
        enter(State::Checkpointed);
        Ok(())
    }
    fn cuCheckpointProcessRestore(pid: i32, _arguments: usize) {
        if state() == State::Failed {
            return Err(Error::OperatingSystem);
        }
        let outcome = restore(expect(pid, State::Checkpointed)?);
        enter(if outcome.is_ok() { State::Locked } else { State::Failed });
        outcome
    }
    fn cuCheckpointProcessUnlock(pid: i32, _arguments: usize) {
        expect(pid, State::Locked)?;
        enter(State::Running);
        Ok(())
    }
    fn cuCheckpointProcessGetState(pid: i32, found: Ptr<u32>) {
        require(pid as u32 == std::process::id())?;
        found.set(state() as u32)
    }
}
