//! Measures the bare card, and shows the results beside those that the simulator was built from.

mod behaviour;
mod card_gate;
pub mod controls;
mod neighbour;

use crate::checks::used_on_card;
use crate::report::Report;
use anyhow::Result;
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, MIB, Outcome, sys};
use gpuslice_bench::process::Process;
use gpuslice_bench::shares::Meter;
use gpuslice_bench::stage::Stage;
use gpuslice_bench::workers::{Shape, launch_cost::median};
use gpuslice_daemon::{memory_of, running_processes};
use nvml_wrapper::{Device, Nvml};
use std::ffi::CStr;
use std::time::{Duration, Instant};

/// The fact, its value here, and its value on an H200 with driver 580.
type Fact = [String; 3];

const UNMEASURED: &str = "not measured";

fn fact(name: &str, here: impl ToString, on_h200: &str) -> Fact {
    [name.into(), here.to_string(), on_h200.into()]
}

fn micros_per_call<E>(
    count: u32,
    mut call: impl FnMut() -> Result<(), E>,
    between: impl Fn(),
) -> Result<String, E> {
    let mut batch = || {
        between();
        let began = Instant::now();
        for _ in 0..count {
            call()?;
        }
        Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(count))
    };
    let batches = (0..21).map(|_| batch()).collect::<Result<_, E>>()?;
    Ok(format!("{:.1}", median(batches)))
}

/// The MiB by which `change` raises the card's use.
fn growth<T>(card: &Device, change: impl FnOnce() -> Result<T>) -> Result<(i64, T)> {
    let before = memory_of(card)?.used as i64;
    let result = change()?;
    Ok(((memory_of(card)?.used as i64 - before) / MIB as i64, result))
}

fn memory(gpu: &Gpu, card: &Device) -> Result<Vec<Fact>> {
    let code = |outcome: Outcome<u64>| outcome.err().map_or(0, |failure| failure.code);
    let (small, blocks) =
        growth(card, || Ok((0..8).map(|_| gpu::allocate(MIB / 2)).collect::<Outcome<Vec<_>>>()?))?;
    let (small_freed, ()) =
        growth(card, || Ok(blocks.iter().try_for_each(|&block| cu!(cuMemFree_v2(block)))?))?;
    let (pooled, block) = growth(card, || Ok(cu!(block => cuMemAllocAsync(block, MIB, gpu.stream))?))?;
    let (_, total) = gpu::memory_info()?;
    let (odd, _) = growth(card, || Ok(gpu::allocate(MIB + 4096)?))?;
    let (pooled_freed, ()) = growth(card, || Ok(cu!(cuMemFreeAsync(block, gpu.stream))?))?;
    let (synchronized, ()) = growth(card, || Ok(gpu.synchronize()?))?;
    let too_much = code(gpu::allocate(1 << 42));
    let nothing = code(gpu::allocate(0));
    Ok(vec![
        fact("Total by `cuMemGetInfo`, MiB", total / MIB, "143155"),
        fact("Eight blocks of 512 KiB, then freed, MiB", format!("{small}, {small_freed}"), "4, -4"),
        fact("A block of 1 MiB + 4 KiB, MiB", odd, "2"),
        fact("The default pool's first step, MiB", pooled, "32"),
        fact("Its block freed, MiB", pooled_freed, "0"),
        fact("And synchronised, MiB", synchronized, "-32"),
        fact("Errors for too much and for nothing", format!("{too_much}, {nothing}"), "2, 1"),
    ])
}

fn look_up(name: &CStr, version: i32) -> String {
    let mut found = std::ptr::dangling_mut();
    let mut status = 9u32;
    let outcome = cu!(cuGetProcAddress_v2(name.as_ptr(), &mut found, version, 0, (&raw mut status).cast()));
    let pointer = if found.is_null() { "null" } else { "not null" };
    match outcome {
        Ok(()) => format!("{pointer}, status {status}"),
        Err(failure) if failure.code == gpu::ABSENT => failure.to_string(),
        Err(failure) => format!("error {}", failure.code),
    }
}

fn times(gpu: &Gpu, card: &Device) -> Result<Vec<Fact>> {
    let event = cu!(event => cuEventCreate(event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
    let burn = gpu::Burn::new(0, None);
    // The wait only empties the stream between batches. A broken context shows in the calls that are timed.
    let drain = || _ = gpu.synchronize();
    let launch = micros_per_call(400, || gpu::launch(gpu.burn, 1, gpu.stream, &mut burn.arguments()), drain)?;
    let record = micros_per_call(200, || cu!(cuEventRecord(event, gpu.stream)), drain)?;
    let query = micros_per_call(400, || cu!(cuEventQuery(event)), drain)?;
    let cuda_memory = micros_per_call(20, || gpu::memory_info().map(drop), drain)?;
    let nvml_memory = micros_per_call(5, || memory_of(card).map(drop), drain)?;
    let nvml_processes = micros_per_call(5, || running_processes(card).map(drop), drain)?;
    Ok(vec![
        fact("A launch, us", launch, "4.2"),
        fact("An event record, us", record, UNMEASURED),
        fact("An event query, us", query, "1.4"),
        fact("`cuMemGetInfo`, us", cuda_memory, "6.6"),
        fact("NVML's memory query, us", nvml_memory, "10"),
        fact("NVML's list of processes, us", nvml_processes, "46 to 89"),
    ])
}

pub fn measure_here() -> Result<Vec<Fact>> {
    let nvml = Nvml::init()?;
    let card = nvml.device_by_uuid(std::env::var("CUDA_VISIBLE_DEVICES")?)?;
    let whole = memory_of(&card)?;
    let (initialized, ()) = growth(&card, gpu::initialize)?;
    let began = Instant::now();
    let (context, _) = growth(&card, || Ok(cu!(context => cuDevicePrimaryCtxRetain(context, 0))?))?;
    let took = began.elapsed().as_millis();
    let listed = running_processes(&card)?.into_iter().find(|(pid, _)| *pid as u32 == std::process::id());
    let own = listed.map_or("not listed".into(), |(_, bytes)| (bytes >> 20).to_string());
    let gpu = Gpu::open()?;
    let mut facts = vec![
        fact(
            "Card and reserve by NVML, MiB",
            format!("{}, {}", whole.total >> 20, whole.reserved >> 20),
            "143771, 615",
        ),
        fact("`cuInit`, MiB", initialized, "0"),
        fact("A context, MiB", context, "523"),
        fact("NVML's figure for its process, MiB", own, "518"),
        fact("A context, ms", took, "145"),
        fact("Looking up a suffixed name", look_up(c"cuMemAlloc_v2", 12000), "null, status 1"),
        fact("Looking up too old a version", look_up(c"cuMemAllocAsync", 10000), "null, status 2"),
        fact("Looking up too new a version", look_up(c"cuInit", 99000), "error 1"),
    ];
    facts.extend(memory(&gpu, &card)?);
    facts.extend(times(&gpu, &card)?);
    facts.extend(card_gate::measure(&gpu)?);
    facts.push(fact("Its line in the simulator's family", behaviour::measure(&gpu)?, UNMEASURED));
    facts.push(fact(
        "Until a killed process's memory is free, ms",
        time_to_free()?.as_millis(),
        "75 or less",
    ));
    facts.extend(after_the_context(&gpu)?);
    Ok(facts)
}

/// Tries calls that programs rely on although NVIDIA does not document them. This resets the context.
fn after_the_context(gpu: &Gpu) -> Result<Vec<Fact>> {
    let code = |outcome: Outcome| outcome.err().map_or(0, |failure| failure.code);
    let empty_fill = code(cu!(cuMemsetD8_v2(0, 0, 0)));
    let block = gpu::allocate(MIB)?;
    cu!(cuCtxSetCurrent(std::ptr::null_mut()))?;
    let free = code(cu!(cuMemFree_v2(block)));
    cu!(cuDevicePrimaryCtxReset_v2(0))?;
    let push = code(cu!(cuCtxPushCurrent_v2(gpu.context)));
    let allocation = code(gpu::allocate(MIB).map(drop));
    Ok(vec![
        fact("Error for a fill of nothing at address 0", empty_fill, UNMEASURED),
        fact("Error for a free with no context current", free, UNMEASURED),
        fact(
            "Pushing a context after its reset, then allocating: errors",
            format!("{push}, {allocation}"),
            UNMEASURED,
        ),
    ])
}

fn time_to_free() -> Result<Duration> {
    let before = used_on_card()?;
    let mut holder = crate::checks::start_holder(64)?;
    let began = Instant::now();
    holder.child.kill()?;
    while used_on_card()? > before + 64 * MIB && began.elapsed() < Duration::from_secs(5) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(began.elapsed())
}

pub fn record(stage: &Stage, report: &mut Report) -> Result<()> {
    report.table(
        "The bare card",
        "With no shim. The simulator is built from the last column.",
        ["Fact", "Here", "H200, driver 580"],
    )?;
    let mut facts: Vec<Fact> =
        Process::start(&mut stage.own_bare(&["probe", "facts"]))?.answer(Duration::from_secs(60))?;
    let both =
        Meter::new(stage).measure(&[(Shape::Long, None), (Shape::Mid, None)], Duration::from_secs(3))?;
    facts.push(fact(
        "Two busy contexts, percent",
        format!("{:.1} + {:.1}", both[0], both[1]),
        "equal, 89 to 90 in all",
    ));
    // These run last, and in a process of their own, so that nothing else is lost if an undocumented call goes wrong.
    let tried = Process::start(&mut stage.own_bare(&["probe", "controls"]))?.answer(Duration::from_secs(30));
    facts.extend(
        tried.unwrap_or_else(|error| vec![fact("Experiments with the driver's controls", error, UNMEASURED)]),
    );
    facts.iter().try_for_each(|fact| report.row(fact.each_ref().map(String::as_str)))
}
