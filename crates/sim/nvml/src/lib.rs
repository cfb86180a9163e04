//! A stand-in for `libnvidia-ml.so.1`.
#![allow(unsafe_code, non_snake_case)]

mod events;
mod handles;
mod instances;
mod memory_limits;
mod processes;
mod topology;
mod types;

use gpuslice_sim::{Board, MOST_INSTANCES, Nanos, SimulatedCard, costing, now};
use handles::{board, card, index, initialize, open, real_card, shut_down};
use memory_limits::{LimitsAnswer, LimitsOrder};
use processes::{List, processes};
use std::ffi::{CStr, c_char};
use std::time::{Duration, SystemTime};
use types::*;

/// Measured: the queries for memory and for utilization take their caller this long.
const MEMORY_COST: Nanos = 10_000;
const UTILIZATION_COST: Duration = Duration::from_micros(1500);
const RECOVERY_ACTION: u32 = 230;

/// Documented: there are no such figures in MIG mode.
fn utilization<T>(device: Device, read: impl FnOnce(&mut SimulatedCard) -> T) -> Outcome<T> {
    let is_in_mig_mode = |card: &SimulatedCard| card.instance().is_some() || card.condition.is_in_mig_mode;
    card(device, |card| if is_in_mig_mode(card) { Err(NOT_SUPPORTED) } else { Ok(read(card)) })?
}

fn find(matches: impl Fn(&SimulatedCard) -> bool) -> Outcome<Device> {
    let board = board()?;
    let index = board.places().into_iter().find(|&index| board.card(index, |card| matches(card)));
    let index = index.ok_or(NOT_FOUND)?;
    // Documented: a lost card gives no handle.
    if board.card(index, |card| card.condition.is_lost) { Err(GPU_IS_LOST) } else { open(index) }
}

fn memory<T>(device: Device, read: impl FnOnce(&SimulatedCard) -> T) -> Outcome<T> {
    let read = |card: &mut SimulatedCard| {
        if card.condition.shares_host_memory { Err(NOT_SUPPORTED) } else { Ok(read(card)) }
    };
    costing(MEMORY_COST, || card(device, read))?
}

fn bus_id(card: &SimulatedCard) -> String {
    format!("00000000:{:02X}:00.0", card.pci_bus())
}

/// Documented: since driver 570, NVML is part of a checkpoint. Assumed: none of its calls works meanwhile.
fn admit(call: &str) -> Outcome {
    let Some(board) = Board::beside_library() else { return Ok(()) };
    let quirks = board.quirks();
    while board.is_caller_locked() {
        if quirks.nvml_fails_while_locked {
            return Err(UNKNOWN);
        }
        std::thread::park_timeout(Duration::from_millis(20));
    }
    quirks.error_of(call).map_or(Ok(()), Err)
}

fn refuse(call: &str) -> Outcome {
    gpuslice_sim::notices::note_unmodelled(call);
    Err(NOT_SUPPORTED)
}

fn unix_micros(time: Nanos) -> u64 {
    let unix_now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    // The time is cut to the millisecond, so that a sample has the same time whenever it is read.
    (unix_now - now().saturating_sub(time) / 1000) / 1000 * 1000
}

macro_rules! api {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(api!(@each [$($name)+] ($($arguments)*) $body);)*
    };
    (@each [$($name:ident)+] $arguments:tt $body:block) => { $(api!(@one $name $arguments $body);)+ };
    (@one $name:ident ($($argument:ident: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> Code {
            fn body($($argument: $type),*) -> Outcome $body
            if let Err(code) = admit(stringify!($name)) {
                return code;
            }
            body($($argument),*).err().unwrap_or(0)
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/unmodelled.rs"));

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: Code) -> *const c_char {
    let text: &CStr = match code {
        0 => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        TIMEOUT => c"Timeout",
        GPU_IS_LOST => c"GPU is lost",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

api! {
    fn nvmlInit | nvmlInit_v2() {
        initialize()
    }
    fn nvmlInitWithFlags(_flags: u32) {
        initialize()
    }
    fn nvmlShutdown() {
        shut_down()
    }
    fn nvmlSystemGetDriverVersion(text: Out<c_char>, room: u32) {
        text.set_text(room, board()?.driver().version)
    }
    fn nvmlSystemGetNVMLVersion(text: Out<c_char>, room: u32) {
        let driver = board()?.driver();
        text.set_text(room, &format!("{}.{}", driver.cuda / 1000, driver.version))
    }
    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) {
        version.set(board()?.driver().cuda)
    }
    fn nvmlDeviceGetCount_v2(count: Out<u32>) {
        count.set(board()?.card_count() as u32)
    }
    // As NVIDIA's does, this version counts the cards that it can get a handle for, and finds that call
    // through the loader.
    fn nvmlDeviceGetCount(count: Out<u32>) {
        let by_index = std::hint::black_box(nvmlDeviceGetHandleByIndex_v2 as extern "C" fn(u32, Out<Device>) -> Code);
        let cards = board()?.card_count() as u32;
        for number in 0..cards {
            if by_index(number, Out::to(&mut 0)) != 0 {
                return Err(UNKNOWN);
            }
        }
        count.set(cards)
    }
    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(number: u32, device: Out<Device>) {
        if number as usize >= board()?.card_count() {
            return Err(INVALID_ARGUMENT);
        }
        device.set(open(number as usize)?)
    }
    fn nvmlDeviceGetHandleByUUID(uuid: Out<c_char>, device: Out<Device>) {
        let uuid = uuid.text()?;
        device.set(find(|card| card.uuid_text() == uuid)?)
    }
    fn nvmlDeviceGetHandleByPciBusId | nvmlDeviceGetHandleByPciBusId_v2(id: Out<c_char>, device: Out<Device>) {
        let id = id.text()?.to_uppercase();
        device.set(find(|card| id.len() >= 7 && bus_id(card).ends_with(&id))?)
    }
    fn nvmlDeviceGetIndex(device: Device, number: Out<u32>) {
        let index = index(device)?;
        let instance = board()?.card(index, |card| card.instance());
        number.set(instance.map_or(index, |own| own.position) as u32)
    }
    fn nvmlDeviceGetMinorNumber(device: Device, number: Out<u32>) {
        let index = index(device)?;
        if index >= board()?.card_count() {
            return Err(INVALID_ARGUMENT);
        }
        number.set(index as u32)
    }
    fn nvmlDeviceGetName(device: Device, text: Out<c_char>, room: u32) {
        text.set_text(room, card(device, |card| card.model().name)?)
    }
    fn nvmlDeviceGetUUID(device: Device, text: Out<c_char>, room: u32) {
        text.set_text(room, &card(device, |card| card.uuid_text())?)
    }
    fn nvmlDeviceGetPciInfo | nvmlDeviceGetPciInfo_v2(device: Device, info: Out<ShortPciInfo>) {
        info.set(card(device, |card| PciInfo::new(card.pci_bus(), &bus_id(card)).short)?)
    }
    fn nvmlDeviceGetPciInfo_v3(device: Device, info: Out<PciInfo>) {
        info.set(card(device, |card| PciInfo::new(card.pci_bus(), &bus_id(card)))?)
    }
    fn nvmlDeviceGetTopologyCommonAncestor(device: Device, peer: Device, level: Out<u32>) {
        level.set(topology::common_ancestor(device, peer)?)
    }
    fn nvmlDeviceGetP2PStatus(device: Device, peer: Device, capability: u32, status: Out<u32>) {
        status.set(topology::p2p_status(device, peer, capability)?)
    }
    fn nvmlDeviceGetMemoryAffinity(device: Device, words: u32, nodes: Out<std::ffi::c_ulong>, scope: u32) {
        topology::memory_affinity(device, words, nodes, scope)
    }
    fn nvmlDeviceGetCudaComputeCapability(device: Device, major: Out<u32>, minor: Out<u32>) {
        let capability = real_card(device, |card| card.model().capability)?;
        major.set(capability.0).and(minor.set(capability.1))
    }
    fn nvmlDeviceGetMigMode(device: Device, current: Out<u32>, pending: Out<u32>) {
        let (model, condition) = real_card(device, |card| (card.model(), card.condition))?;
        if !model.has_mig() {
            return Err(NOT_SUPPORTED);
        }
        let mode = condition.is_in_mig_mode.into();
        current.set(mode).and(pending.set(mode))
    }
    fn nvmlDeviceGetMaxMigDeviceCount(device: Device, count: Out<u32>) {
        let is_in_mig_mode = real_card(device, |card| card.condition.is_in_mig_mode)?;
        count.set(if is_in_mig_mode { MOST_INSTANCES as u32 } else { 0 })
    }
    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Device, position: u32, found: Out<Device>) {
        found.set(instances::at(device, position)?)
    }
    fn nvmlDeviceIsMigDeviceHandle(device: Device, answer: Out<u32>) {
        answer.set(card(device, |card| card.instance().is_some().into())?)
    }
    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Device, parent: Out<Device>) {
        parent.set(open(instances::of(device)?.parent)?)
    }
    fn nvmlDeviceGetGpuInstanceId(device: Device, id: Out<u32>) {
        id.set(instances::of(device)?.id() as u32)
    }
    fn nvmlDeviceGetComputeInstanceId(device: Device, id: Out<u32>) {
        instances::of(device)?;
        id.set(0)
    }
    fn nvmlDeviceGetComputeMode(device: Device, mode: Out<u32>) {
        mode.set(card(device, |card| card.compute_mode as u32)?)
    }
    fn nvmlDeviceSetMemoryLimits_v1(device: Device, limits: Out<LimitsOrder>) {
        memory_limits::set(device, limits.get()?)
    }
    fn nvmlDeviceGetMemoryLimits_v1(device: Device, limits: Out<LimitsAnswer>) {
        limits.set(memory_limits::get(device, limits.get()?)?)
    }
    // Measured: the first version counts the driver's reserve as used.
    fn nvmlDeviceGetMemoryInfo(device: Device, info: Out<Memory>) {
        let (model, free) = memory(device, |card| (card.model(), card.free()))?;
        // Assumed: a driver without the second version leaves the reserve out.
        let total = if board()?.driver().cuda < 11060 { model.usable() } else { model.total };
        info.set(Memory { total, free, used: total - free })
    }
    fn nvmlDeviceGetMemoryInfo_v2(device: Device, info: Out<MemoryV2>) {
        let (model, free, used) = memory(device, |card| (card.model(), card.free(), card.used()))?;
        info.set(MemoryV2 { version: info.get()?.version, total: model.total, reserved: model.reserved, free, used })
    }
    fn nvmlDeviceGetComputeRunningProcesses(device: Device, count: Out<u32>, list: Out<ShortProcessInfo>) {
        let short = |process: ProcessInfo| ShortProcessInfo { pid: process.pid, used: process.used };
        list.set_list(count, &Vec::from_iter(processes(device, List::Compute)?.into_iter().map(short)))
    }
    fn nvmlDeviceGetComputeRunningProcesses_v2(device: Device, count: Out<u32>, list: Out<ProcessInfo>) {
        list.set_list(count, &processes(device, List::Compute)?)
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Device, count: Out<u32>, list: Out<ProcessInfo>) {
        processes::give_v3(device, List::Compute, count, list)
    }
    fn nvmlDeviceGetMPSComputeRunningProcesses_v2(device: Device, count: Out<u32>, list: Out<ProcessInfo>) {
        list.set_list(count, &processes(device, List::Mps)?)
    }
    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Device, count: Out<u32>, list: Out<ProcessInfo>) {
        processes::give_v3(device, List::Mps, count, list)
    }
    fn nvmlDeviceGetGraphicsRunningProcesses | nvmlDeviceGetGraphicsRunningProcesses_v2
        | nvmlDeviceGetGraphicsRunningProcesses_v3(device: Device, count: Out<u32>, list: Out<ProcessInfo>) {
        index(device)?;
        list.set_list(count, &[])
    }
    fn nvmlDeviceGetUtilizationRates(device: Device, rates: Out<[u32; 2]>) {
        rates.set([utilization(device, |card| card.utilization(now()).1)?, 0])
    }
    // Measured: "not found" between samples, and of two busy processes one gets 99% and the other no entry.
    fn nvmlDeviceGetProcessUtilization(device: Device, list: Out<Sample>, count: Out<u32>, since_micros: u64) {
        std::thread::sleep(UTILIZATION_COST);
        let (sampled_at, percent, busy) = utilization(device, |card| {
            let (sampled_at, percent) = card.utilization(now());
            let micros = unix_micros(sampled_at);
            let busy = (0..card.memory.len()).find(|&client| card.timeline.backlog(client) > 0);
            (micros, percent.min(99), busy)
        })?;
        let client = busy.filter(|_| sampled_at > since_micros).ok_or(NOT_FOUND)?;
        let pid = board()?.pid(client).ok_or(NOT_FOUND)?;
        list.set_list(count, &[Sample { pid, micros: sampled_at, percents: [percent, 0, 0, 0] }])
    }
    // Assumed: the temperature and the power rise with the load.
    fn nvmlDeviceGetTemperature(device: Device, _sensor: u32, degrees: Out<u32>) {
        let (_, percent) = real_card(device, |card| card.utilization(now()))?;
        degrees.set(35 + percent * 2 / 5)
    }
    fn nvmlDeviceGetPowerUsage(device: Device, milliwatts: Out<u32>) {
        let power = real_card(device, |card| {
            let (_, percent) = card.utilization(now());
            card.model().multiprocessors * (400 + 13 * percent)
        })?;
        milliwatts.set(power)
    }
    fn nvmlDeviceGetFieldValues(device: Device, count: u32, fields: Out<FieldValue>) {
        let (needs_reset, is_geforce) = real_card(device, |card| (card.condition.needs_reset, card.model().is_geforce()))?;
        if is_geforce {
            return Err(NOT_SUPPORTED);
        }
        for position in 0..count as usize {
            let field = fields.at(position);
            let asked = field.get()?;
            let value = (asked.id == RECOVERY_ACTION).then_some(needs_reset.into());
            field.set(asked.with(value))?;
        }
        Ok(())
    }
    fn nvmlEventSetCreate(set: Out<usize>) {
        board()?;
        set.set(events::create())
    }
    fn nvmlDeviceRegisterEvents(device: Device, kinds: u64, set: usize) {
        events::register(set, device, kinds)
    }
    fn nvmlEventSetWait_v2(set: usize, event: Out<Event>, millis: u32) {
        event.set(events::wait(set, Duration::from_millis(millis.into()))?)
    }
    fn nvmlEventSetFree(set: usize) {
        events::free(set)
    }
}
