//! A card's timing, as a line of the simulator's family.

use super::neighbour::Neighbour;
use anyhow::{Result, bail};
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Burn, Gpu, Outcome, argument, sys};
use gpuslice_bench::workers::launch_cost::median;
use gpuslice_sim::{Behaviour, Nanos};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

const SAMPLES: usize = 101;
/// This is more streams than a context has hardware queues.
const MANY_STREAMS: usize = 40;

/// A word in host memory that the card can read.
pub fn mapped_word() -> Outcome<(&'static AtomicU32, sys::CUdeviceptr)> {
    let host = cu!(host => cuMemHostAlloc(host, 4, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
    // SAFETY: the block is aligned, four bytes long and never freed.
    let word = unsafe { AtomicU32::from_ptr(host.cast()) };
    word.store(0, SeqCst);
    Ok((word, cu!(address => cuMemHostGetDevicePointer_v2(address, host, 0))?))
}

fn record_event(stream: sys::CUstream) -> Outcome<sys::CUevent> {
    let event = cu!(event => cuEventCreate(event, 0))?;
    cu!(cuEventRecord(event, stream))?;
    Ok(event)
}

fn nanos_between(start: sys::CUevent, end: sys::CUevent) -> Outcome<f64> {
    gpu::millis_between(start, end).map(|millis| f64::from(millis) * 1e6)
}

fn median_of(mut sample: impl FnMut(u64) -> Outcome<f64>) -> Outcome<f64> {
    Ok(median((0..SAMPLES as u64).map(&mut sample).collect::<Outcome<_>>()?))
}

/// Returns the nanoseconds that a pair of events shows for `work`, behind a kernel of `ahead` microseconds
/// if there is one.
fn between_events(gpu: &Gpu, ahead: Option<u32>, work: impl Fn() -> Outcome) -> Outcome<f64> {
    let start = cu!(event => cuEventCreate(event, 0))?;
    let end = cu!(event => cuEventCreate(event, 0))?;
    median_of(|_| {
        if let Some(micros) = ahead {
            gpu.burn(1, micros, None)?;
        }
        cu!(cuEventRecord(start, gpu.stream))?;
        work()?;
        cu!(cuEventRecord(end, gpu.stream))?;
        gpu.synchronize()?;
        nanos_between(start, end)
    })
}

/// Returns the nanoseconds from the call that records an event on an empty stream until the host sees it reached.
fn idle_event(gpu: &Gpu, flags: sys::CUevent_flags) -> Outcome<f64> {
    let event = cu!(event => cuEventCreate(event, flags as u32))?;
    median_of(|number| {
        sleep(Duration::from_micros(200 + number * 977 % 3000));
        let began = Instant::now();
        cu!(cuEventRecord(event, gpu.stream))?;
        while cu!(cuEventQuery(event)).is_err() && began.elapsed() < Duration::from_secs(1) {}
        Ok(began.elapsed().as_nanos() as f64)
    })
}

/// Returns for how long this context is on the card at a time, and for how long off it. Another must be busy meanwhile.
fn on_and_off(gpu: &Gpu) -> Result<(f64, f64)> {
    let step = |_| {
        gpu.burn(1, 100, None)?;
        record_event(gpu.stream)
    };
    // The first kernel keeps the card busy while the others are queued.
    gpu.burn(1, 20_000, None)?;
    let events = (0..400).map(step).collect::<Outcome<Vec<_>>>()?;
    gpu.synchronize()?;
    let spans = events.windows(2).map(|pair| nanos_between(pair[0], pair[1])).collect::<Outcome<Vec<_>>>()?;
    let usual = median(spans.clone());
    let breaks: Vec<usize> = (0..spans.len()).filter(|&number| spans[number] > 2.0 * usual).collect();
    let [first, .., last] = breaks[..] else { bail!("it was not switched out") };
    let on = (last - first) as f64 * usual / (breaks.len() - 1) as f64;
    Ok((on, median(breaks.iter().map(|&number| spans[number] - usual).collect())))
}

fn runs_side_by_side(gpu: &Gpu) -> Outcome<bool> {
    let other = gpu::new_stream()?;
    let burn = Burn::new(20_000, None);
    let one_block_on = |stream| gpu::launch(gpu.burn, 1, stream, &mut burn.arguments());
    let start = record_event(gpu.stream)?;
    one_block_on(gpu.stream)?;
    one_block_on(other)?;
    let ends = [record_event(gpu.stream)?, record_event(other)?];
    cu!(cuCtxSynchronize())?;
    Ok(nanos_between(start, ends[1])? < 1.5 * nanos_between(start, ends[0])?)
}

/// Says whether some stream's kernel waits for a timed event that lies behind a waiting kernel of another.
fn event_holds_queue(gpu: &Gpu) -> Outcome<bool> {
    let (flag, address) = mapped_word()?;
    let await_flag = gpu.kernel(c"await_flag")?;
    let streams = (0..MANY_STREAMS).map(|_| gpu::new_stream()).collect::<Outcome<Vec<_>>>()?;
    gpu::launch(await_flag, 1, gpu.stream, &mut [argument(&address)])?;
    record_event(gpu.stream)?;
    let launched = streams.iter().try_for_each(|&stream| gpu.burn_on(stream, 1, 0, None));
    sleep(Duration::from_millis(100));
    let is_held = streams.iter().any(|&stream| cu!(cuStreamQuery(stream)).is_err());
    flag.store(1, SeqCst);
    launched.and(cu!(cuCtxSynchronize()))?;
    streams.into_iter().try_for_each(|stream| cu!(cuStreamDestroy_v2(stream)))?;
    Ok(is_held)
}

/// Measures every parameter but `spread`, which describes programs and not the card.
pub fn measure(gpu: &Gpu) -> Result<Behaviour> {
    use sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
    let kernel = || gpu.burn(1, 50, None);
    let event = between_events(gpu, Some(1000), || Ok(()))?;
    let start = between_events(gpu, None, kernel)? - between_events(gpu, Some(1000), kernel)?;
    let idle_alone = idle_event(gpu, CU_EVENT_DEFAULT)?;
    let idle = idle_alone - idle_event(gpu, CU_EVENT_DISABLE_TIMING)? - event;
    let side_by_side = runs_side_by_side(gpu)?;
    let holds_queue = event_holds_queue(gpu)?;

    let mut neighbour = Neighbour::start()?;
    let (on, off) = on_and_off(gpu)?;
    let preemption = (off - on) / 2.0;
    let idle_waits = idle_event(gpu, CU_EVENT_DEFAULT)? > idle_alone + on / 10.0;
    let (kept, visits) = neighbour.beside(|| {
        gpu.burn(1, 0, None)?;
        gpu.synchronize()?;
        sleep(Duration::from_micros(500));
        Ok(())
    })?;
    // Each of our visits to the card costs the neighbour a preemption and a switch back.
    let visit = (1.0 - kept) * 1e9 / visits;

    let rounded = |nanos: f64, to: Nanos| (nanos.max(0.0) / to as f64).round() as Nanos * to;
    Ok(Behaviour {
        event: rounded(event, 100).max(100),
        time_slice: rounded(on, 10_000),
        switch: rounded(visit - preemption, 1000),
        preemption: rounded(preemption, 1000),
        start: rounded(start, 100),
        idle_event: rounded(idle, 1000),
        idle_event_waits: idle_waits.into(),
        event_holds_queue: holds_queue.into(),
        side_by_side: side_by_side.into(),
        ..Behaviour::USUAL
    })
}
