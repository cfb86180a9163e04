//! How a card treats events, waits and switches, on which the meter and the simulator rest.

use super::{Fact, UNMEASURED, fact};
use anyhow::Result;
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, Outcome, sys};
use gpuslice_bench::process::Running;
use gpuslice_bench::workers::launch_cost::median;
use gpuslice_daemon::now;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

const SPAN: Duration = Duration::from_secs(1);
const SAMPLES: usize = 101;
/// The launcher takes a probe that is slower to have waited for a neighbour.
const PROMPT_MICROS: f64 = 30.0;

fn timed_event() -> Outcome<sys::CUevent> {
    cu!(event => cuEventCreate(event, 0))
}

/// What a pair of events shows for `work`, in microseconds.
fn between_events(gpu: &Gpu, work: impl Fn() -> Outcome, before: impl Fn() -> Outcome) -> Result<f64> {
    let (start, end) = (timed_event()?, timed_event()?);
    let sample = |_| {
        before()?;
        cu!(cuEventRecord(start, gpu.stream)).and_then(|()| work())?;
        cu!(cuEventRecord(end, gpu.stream)).and_then(|()| gpu.synchronize())?;
        gpu::millis_between(start, end).map(|millis| f64::from(millis) * 1e3)
    };
    Ok(median((0..SAMPLES).map(sample).collect::<Outcome<_>>()?))
}

fn event_pairs(gpu: &Gpu) -> Result<Vec<Fact>> {
    let (nothing, kernel, queue) = (|| Ok(()), || gpu.burn(1, 20, None), || gpu.burn(1, 1000, None));
    let each = between_events(gpu, || gpu.burn(100, 20, None), queue)? / 100.0;
    let show = |work: &dyn Fn() -> Outcome, less: f64| -> Result<String> {
        Ok(format!(
            "{:.1}, {:.1}",
            between_events(gpu, work, nothing)? - less,
            between_events(gpu, work, queue)? - less
        ))
    };
    Ok(vec![
        fact(
            "A pair of events with nothing between, on an idle stream and behind work, us",
            show(&nothing, 0.0)?,
            UNMEASURED,
        ),
        fact("What a pair adds to a kernel, in the same two places, us", show(&kernel, each)?, UNMEASURED),
    ])
}

/// The percentage of events on a side stream that are reached at once, while this process keeps the card full.
fn prompt_probes(gpu: &Gpu) -> Result<f64> {
    let (side, event, mut waits) = (gpu::new_stream()?, timed_event()?, Vec::new());
    gpu.burn(40, 20_000, None)?;
    for number in 0..2 * SAMPLES as u64 {
        sleep(Duration::from_micros(200 + number * 977 % 3000));
        if cu!(cuStreamQuery(gpu.stream)).is_ok() {
            break;
        }
        cu!(cuEventRecord(event, side))?;
        let began = Instant::now();
        while cu!(cuEventQuery(event)).is_err() && began.elapsed() < SPAN {}
        waits.push(began.elapsed().as_secs_f64() * 1e6);
    }
    gpu.synchronize()?;
    Ok(waits.iter().filter(|&&wait| wait < PROMPT_MICROS).count() as f64 * 100.0 / waits.len().max(1) as f64)
}

/// Another process that keeps the card full.
pub struct Neighbour {
    running: Running,
    alone: f64,
}

impl Neighbour {
    pub fn start() -> Result<Self> {
        let mut running =
            Running::start(Command::new(std::env::current_exe()?).args(["worker", "load", "mid"]))?;
        running.wait_until_ready()?;
        let since = now();
        sleep(SPAN);
        Ok(Self { alone: running.rate(since)?, running })
    }

    /// The part of its speed that it keeps while `step` is repeated, and the steps in a second.
    pub fn beside(&mut self, mut step: impl FnMut() -> Outcome) -> Result<(f64, f64)> {
        let (since, began, mut steps) = (now(), Instant::now(), 0.0);
        while began.elapsed() < SPAN {
            step()?;
            steps += 1.0;
        }
        Ok((self.running.rate(since)? / self.alone, steps / began.elapsed().as_secs_f64()))
    }
}

/// A word in host memory that the card can read.
fn mapped_word() -> Outcome<(&'static AtomicU32, sys::CUdeviceptr)> {
    let host = cu!(host => cuMemHostAlloc(host, 4, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
    // SAFETY: the block is aligned, four bytes long and never freed.
    let word = unsafe { AtomicU32::from_ptr(host.cast()) };
    word.store(0, SeqCst);
    Ok((word, cu!(address => cuMemHostGetDevicePointer_v2(address, host, 0))?))
}

/// A gate on the card itself: work waits in its stream until a word in host memory has reached a value.
fn gate_opening(gpu: &Gpu) -> Result<f64> {
    let (word, address) = mapped_word()?;
    let open = |ticket| {
        cu!(cuStreamWaitValue32_v2(gpu.stream, address, ticket, 0)).and_then(|()| gpu.burn(1, 0, None))?;
        sleep(Duration::from_millis(1));
        let began = Instant::now();
        word.store(ticket, SeqCst);
        gpu.synchronize().map(|()| began.elapsed().as_secs_f64() * 1e6)
    };
    Ok(median((1..=SAMPLES as u32).map(open).collect::<Outcome<_>>()?))
}

fn beside_waiting(gpu: &Gpu, neighbour: &mut Neighbour) -> Result<f64> {
    let (word, address) = mapped_word()?;
    cu!(cuStreamWaitValue32_v2(gpu.stream, address, 1, 0)).and_then(|()| gpu.burn(1, 0, None))?;
    let kept = neighbour.beside(|| {
        sleep(SPAN);
        Ok(())
    });
    word.store(1, SeqCst);
    gpu.synchronize()?;
    Ok(kept?.0)
}

pub fn measure(gpu: &Gpu) -> Result<Vec<Fact>> {
    let (pairs, opening, prompt_alone) =
        (event_pairs(gpu)?, gpu::if_present(gate_opening(gpu))?, prompt_probes(gpu)?);
    let mut neighbour = Neighbour::start()?;
    let (kept, visits) = neighbour.beside(|| {
        gpu.burn(1, 0, None).and_then(|()| gpu.synchronize()).map(|()| sleep(Duration::from_micros(500)))
    })?;
    let waiting = gpu::if_present(beside_waiting(gpu, &mut neighbour))?;
    let others = vec![
        fact(
            "What a busy context loses when another runs an empty kernel: two switches, us",
            format!("{:.0}", (1.0 - kept) * 1e6 / visits),
            UNMEASURED,
        ),
        fact(
            "Events on a side stream that are reached at once, alone and beside a busy context, percent; the meter needs about 100 and 45",
            format!("{prompt_alone:.0}, {:.0}", prompt_probes(gpu)?),
            UNMEASURED,
        ),
        fact(
            "Experiment, a gate on the card: until work behind it has run, us",
            opening.map_or(UNMEASURED.into(), |opening| format!("{opening:.0}")),
            UNMEASURED,
        ),
        fact(
            "Experiment, a gate on the card: a neighbour's speed while a context waits there, percent",
            waiting.map_or(UNMEASURED.into(), |waiting| format!("{:.1}", waiting * 100.0)),
            UNMEASURED,
        ),
    ];
    Ok([pairs, others].concat())
}
