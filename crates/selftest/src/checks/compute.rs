//! The gate, and what it must not disturb.

use super::slice::{checks, is_in_slice, promised};
use anyhow::{Context, Result, ensure};
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Burn, Gpu, MIB, Outcome, Tally, argument, sys};
use gpuslice_bench::workers::launch_cost::{Launch, past_shim};
use nix::libc;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

checks![
    every_launch_path_passes_the_gate,
    every_lookup_leads_to_the_gate,
    a_deep_binding_leads_to_the_gate,
    a_capture_is_not_disturbed,
    allocating_does_not_disturb_a_capture,
    a_host_function_may_need_the_launchers_lock,
    a_kernel_may_wait_for_one_not_yet_launched,
    a_kernel_may_wait_for_one_on_any_of_forty_streams,
    a_stream_may_wait_for_a_value,
    streams_and_threads_come_and_go,
    a_green_contexts_stream_passes_the_gate,
    the_driver_gives_the_sizes_of_arguments,
    events_on_two_streams_share_a_clock,
    exit_with_work_in_flight,
];

const LEGACY: sys::CUstream = null_mut();
const PER_THREAD: sys::CUstream = std::ptr::without_provenance_mut(2);

/// Returns how many launches the shim has gated in this process.
fn gated() -> Result<u64> {
    if !is_in_slice() {
        return Ok(0);
    }
    let program = libloading::os::unix::Library::this();
    // SAFETY: this is the type of the shim's export.
    let gated_launches = unsafe { program.get::<extern "C" fn() -> u64>(b"gpuslice_gated_launches") }?;
    Ok(gated_launches())
}

fn expect_gated(name: &str, count: u64, work: impl FnOnce() -> Outcome) -> Result<()> {
    let before = gated()?;
    work()?;
    promised!(
        gated()? - before == count,
        "{name}: {} launches passed the gate, not {count}",
        gated()? - before
    );
    Ok(cu!(cuCtxSynchronize())?)
}

fn expect_done(tally: Tally, count: u32, micros: u32) -> Result<()> {
    cu!(cuCtxSynchronize())?;
    let done = tally.seen.load(SeqCst);
    let due = u64::from(count * Burn::rounds(micros));
    ensure!(done == due, "{done} rounds were done, not {due}");
    Ok(())
}

#[allow(non_snake_case)]
fn every_launch_path_passes_the_gate(gpu: &Gpu) -> Result<()> {
    let burn = Burn::new(5, None);
    let stream = gpu.stream;
    let block = gpu::allocate(2 * MIB)?;
    let other = block + MIB as u64;
    let mut arguments = burn.arguments();
    let arguments = arguments.as_mut_ptr();
    let [gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ] = [1; 6];
    let configuration = sys::CUlaunchConfig {
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes: 0,
        hStream: stream,
        attrs: null_mut(),
        numAttrs: 0,
    };
    let host = cu!(host => cuMemHostAlloc(host, MIB, 0))? as sys::CUdeviceptr;
    let mut graph = null_mut();
    expect_gated("into a capture", 0, || {
        graph = gpu.capture(|| gpu.burn(3, 5, None))?;
        Ok(())
    })?;
    expect_gated("graph", 1, || cu!(cuGraphLaunch(graph, stream)))?;
    for stream in [stream, LEGACY, PER_THREAD] {
        expect_gated("plain", 1, || gpu.burn_on(stream, 1, 5, None))?;
    }
    let extended = || cu!(cuLaunchKernelEx(&configuration, gpu.burn, arguments, null_mut()));
    gpu::if_present(expect_gated("extended", 1, extended))?;
    expect_gated("cooperative", 1, || {
        cu!(cuLaunchCooperativeKernel(gpu.burn, 1, 1, 1, 32, 1, 1, 0, stream, arguments))
    })?;
    expect_gated("fills", 2, || {
        cu!(cuMemsetD8_v2(block, 1, MIB))?;
        cu!(cuMemsetD32Async(other, 2, 64, stream))
    })?;
    expect_gated("copy on the card", 1, || cu!(cuMemcpyDtoDAsync_v2(other, block, MIB, stream)))?;
    expect_gated("unified copy on the card", 1, || cu!(cuMemcpyAsync(other, block, MIB, stream)))?;
    expect_gated("copy to the host", 0, || cu!(cuMemcpyAsync(host, other, MIB, stream)))?;
    ensure!(gpu::read::<u32>(other + 1024)? == 0x0101_0101, "the fill and the copy went wrong");
    Ok(())
}

fn every_lookup_leads_to_the_gate(gpu: &Gpu) -> Result<()> {
    type LookUp = unsafe extern "C" fn(*const c_char, *mut Option<Launch>, i32, u64, *mut u32) -> i32;
    let newest = cu!(version => cuDriverGetVersion(version))?;
    // Each pair is a CUDA version, and the flags that choose the default stream.
    let mut asks = vec![(11030, 0), (11030, 2), (12000, 1), (12000, 2)];
    asks.retain(|&(version, _)| version <= newest);
    let burn = Burn::new(5, None);
    // SAFETY: the types are the driver's; the first form of the lookup ignores the last argument.
    unsafe {
        let by_name = |name: &CStr| sys::culib().get::<Launch>(name.to_bytes()).map(|symbol| *symbol);
        let mut launches = vec![by_name(c"cuLaunchKernel")?, by_name(c"cuLaunchKernel_ptsz")?];
        for &(version, flags) in &asks {
            // The exported lookup first finds its own form for that version, which then finds the launch.
            let exported = sys::culib().get::<LookUp>(b"cuGetProcAddress")?;
            let mut form = None;
            exported(c"cuGetProcAddress".as_ptr(), &mut form, version, 0, null_mut());
            let form = form.context("the lookup does not find itself")?;
            let look_up = std::mem::transmute::<Launch, LookUp>(form);
            let mut found = None;
            look_up(c"cuLaunchKernel".as_ptr(), &mut found, version, flags, null_mut());
            if let Some(launch) = found {
                launches.push(launch);
            }
        }
        ensure!(launches.len() == 2 + asks.len(), "a lookup found nothing");
        for (number, launch) in launches.into_iter().enumerate() {
            let call = || {
                launch(gpu.burn, 1, 1, 1, 32, 1, 1, 0, null_mut(), burn.arguments().as_mut_ptr(), null_mut())
            };
            expect_gated(&format!("lookup {number}"), 1, || gpu::outcome("cuLaunchKernel", call()))?;
        }
    }
    Ok(())
}

/// After any `dlopen` with `RTLD_DEEPBIND`, even the C library's own `dlsym` must give the hook.
fn a_deep_binding_leads_to_the_gate(gpu: &Gpu) -> Result<()> {
    let burn = Burn::new(5, None);
    // SAFETY: the C library is loaded already, and `Launch` is the driver's type.
    unsafe {
        let _libc =
            libloading::os::unix::Library::open(Some("libc.so.6"), libc::RTLD_LAZY | libc::RTLD_DEEPBIND)?;
        let launch = past_shim::<Launch>(c"cuLaunchKernel")?;
        let call =
            || launch(gpu.burn, 1, 1, 1, 32, 1, 1, 0, null_mut(), burn.arguments().as_mut_ptr(), null_mut());
        expect_gated("bound deeply", 1, || gpu::outcome("cuLaunchKernel", call()))
    }
}

/// The shim asks for a pool's size at each allocation, which a capture in another thread forbids.
fn allocating_does_not_disturb_a_capture(gpu: &Gpu) -> Result<()> {
    let allocate = || {
        cu!(cuCtxSetCurrent(gpu.context))?;
        cu!(made => cuMemAllocAsync(made, 64 * MIB, PER_THREAD)).map(drop)
    };
    allocate()?;
    gpu.capture(|| thread::scope(|scope| scope.spawn(allocate).join().expect("it does not panic")))?;
    Ok(())
}

/// In global mode, a query from any thread would break the capture, unless that thread opts out.
fn a_capture_is_not_disturbed(gpu: &Gpu) -> Result<()> {
    let tally = gpu.tally()?;
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let neighbour = scope.spawn(|| {
            cu!(cuCtxSetCurrent(gpu.context))?;
            let stream = gpu::new_stream()?;
            while !done.load(SeqCst) {
                gpu.burn_on(stream, 10, 100, None)?;
            }
            Outcome::Ok(())
        });
        let captured = (0..20).try_for_each(|_| {
            gpu.burn(3, 100, Some(tally))?;
            let graph = gpu.capture(|| {
                thread::sleep(std::time::Duration::from_millis(5));
                gpu.burn(7, 100, Some(tally))
            })?;
            cu!(cuGraphLaunch(graph, gpu.stream))
        });
        done.store(true, SeqCst);
        captured.and(neighbour.join().expect("it does not panic"))
    })?;
    expect_done(tally, 200, 100)
}

fn a_host_function_may_need_the_launchers_lock(gpu: &Gpu) -> Result<()> {
    static LOCK: Mutex<()> = Mutex::new(());
    unsafe extern "C" fn take_lock(_: *mut c_void) {
        // Only the wait matters, so the guard goes, poisoned or not.
        drop(LOCK.lock());
    }
    let tally = gpu.tally()?;
    for _ in 0..10 {
        let held = LOCK.lock();
        gpu.burn(10, 200, Some(tally))?;
        cu!(cuLaunchHostFunc(gpu.stream, Some(take_lock), null_mut()))?;
        gpu.burn(50, 200, Some(tally))?;
        drop(held);
        gpu.synchronize()?;
    }
    expect_done(tally, 600, 200)
}

fn new_flag() -> Outcome<sys::CUdeviceptr> {
    let flag = gpu::allocate(4)?;
    cu!(cuMemsetD32_v2(flag, 0, 1))?;
    cu!(cuCtxSynchronize())?;
    Ok(flag)
}

/// Puts work behind `wait`, and only then, long after the gate has closed, sets the flag.
fn released_late(gpu: &Gpu, wait: impl FnOnce(sys::CUdeviceptr) -> Outcome) -> Result<()> {
    let tally = gpu.tally()?;
    let other = gpu::new_stream()?;
    let set_flag = gpu.kernel(c"set_flag")?;
    let set = |flag| gpu::launch(set_flag, 1, other, &mut [argument(&flag)]);
    // A kernel's first launch loads it, which waits for the card.
    set(new_flag()?)?;
    gpu.burn(1, 100, Some(tally))?;
    let flag = new_flag()?;
    wait(flag)?;
    gpu.burn(3, 100, Some(tally))?;
    thread::sleep(std::time::Duration::from_millis(200));
    set(flag)?;
    expect_done(tally, 4, 100)
}

fn a_kernel_may_wait_for_one_not_yet_launched(gpu: &Gpu) -> Result<()> {
    let await_flag = gpu.kernel(c"await_flag")?;
    released_late(gpu, |flag| gpu::launch(await_flag, 1, gpu.stream, &mut [argument(&flag)]))
}

/// So many streams share hardware queues, in which a timed event of the shim's would hold up the later kernel.
fn a_kernel_may_wait_for_one_on_any_of_forty_streams(gpu: &Gpu) -> Result<()> {
    let await_flag = gpu.kernel(c"await_flag")?;
    let set_flag = gpu.kernel(c"set_flag")?;
    let streams = (0..40).map(|_| gpu::new_stream()).collect::<Outcome<Vec<_>>>()?;
    // A kernel's first launch loads it, which waits for the card.
    gpu::launch(set_flag, 1, gpu.stream, &mut [argument(&new_flag()?)])?;
    for stream in streams {
        let flag = new_flag()?;
        gpu::launch(await_flag, 1, gpu.stream, &mut [argument(&flag)])?;
        gpu::launch(set_flag, 1, stream, &mut [argument(&flag)])?;
        gpu.synchronize()?;
    }
    Ok(())
}

fn a_stream_may_wait_for_a_value(gpu: &Gpu) -> Result<()> {
    released_late(gpu, |flag| cu!(cuStreamWaitValue32_v2(gpu.stream, flag, 1, 0)))
}

fn streams_and_threads_come_and_go(gpu: &Gpu) -> Result<()> {
    let tallies = (0..8).map(|_| gpu.tally()).collect::<Outcome<Vec<_>>>()?;
    let churn = |tally| {
        cu!(cuCtxSetCurrent(gpu.context))?;
        for _ in 0..25 {
            let stream = gpu::new_stream()?;
            gpu.burn_on(stream, 3, 20, None)?;
            cu!(cuStreamDestroy_v2(stream))?;
            gpu.burn_on(PER_THREAD, 2, 20, Some(tally))?;
        }
        Outcome::Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = tallies.iter().map(|&tally| scope.spawn(move || churn(tally))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    tallies.into_iter().try_for_each(|tally| expect_done(tally, 50, 20))
}

/// The shim marks a green context's stream with events of the primary context.
fn a_green_contexts_stream_passes_the_gate(gpu: &Gpu) -> Result<()> {
    let mut processors = std::mem::MaybeUninit::zeroed();
    cu!(cuDeviceGetDevResource(0, processors.as_mut_ptr(), sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM))?;
    let resources = cu!(made => cuDevResourceGenerateDesc(made, processors.as_mut_ptr(), 1))?;
    let green = cu!(made => cuGreenCtxCreate(made, resources, 0, 1))?;
    let stream = cu!(made => cuGreenCtxStreamCreate(made, green, 1, 0))?;
    expect_gated("green", 20, || gpu.burn_on(stream, 20, 100, None))?;
    let event = cu!(event => cuEventCreate(event, 0))?;
    cu!(cuEventRecord(event, stream))?;
    cu!(cuStreamSynchronize(stream))?;
    cu!(cuStreamDestroy_v2(stream))?;
    cu!(cuGreenCtxDestroy(green))?;
    expect_gated("after it", 1, || gpu.burn(1, 100, None))
}

fn the_driver_gives_the_sizes_of_arguments(gpu: &Gpu) -> Result<()> {
    // This call's error shows a driver that is too old. Below, an error only ends the list.
    cu!(size => cuFuncGetParamInfo(gpu.burn, 0, &mut 0, size))?;
    let size = |index| cu!(size => cuFuncGetParamInfo(gpu.burn, index, &mut 0, size)).ok();
    let sizes: Vec<usize> = (0..9).map_while(size).collect();
    ensure!(sizes == [4, 8, 8], "they are {sizes:?}");
    Ok(())
}

/// The meter reads events in any order, and from a thread of its own.
fn events_on_two_streams_share_a_clock(gpu: &Gpu) -> Result<()> {
    let first = cu!(event => cuEventCreate(event, 0))?;
    let second = cu!(event => cuEventCreate(event, 0))?;
    cu!(cuEventRecord(first, gpu::new_stream()?))?;
    cu!(cuEventSynchronize(first))?;
    gpu.burn(1, 2000, None)?;
    cu!(cuEventRecord(second, gpu.stream))?;
    gpu.synchronize()?;
    let forth = gpu::millis_between(first, second)?;
    let back = gpu::millis_between(second, first)?;
    ensure!(forth > 0.0 && (forth + back).abs() < 0.002, "{forth} ms one way, and {back} ms the other");
    Ok(())
}

/// Passes if the process then ends cleanly, from a thread other than the first.
fn exit_with_work_in_flight(gpu: &Gpu) -> Result<()> {
    gpu.burn(2, 20_000, None)?;
    thread::spawn(|| std::process::exit(0)).join().expect("it does not panic")
}
