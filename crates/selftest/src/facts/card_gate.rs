//! Experiments with a gate on the card itself, which gpuslice does not use.

use super::behaviour::mapped_word;
use super::neighbour::{Neighbour, SPAN};
use super::{Fact, UNMEASURED, fact};
use anyhow::Result;
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, Outcome};
use gpuslice_bench::workers::launch_cost::median;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

const SAMPLES: u32 = 101;

/// Holds work in its stream until a word in host memory has reached a value. Returns the microseconds from
/// that word's change to the work's end.
fn gate_opening(gpu: &Gpu) -> Result<f64> {
    let (word, address) = mapped_word()?;
    let open = |ticket| {
        cu!(cuStreamWaitValue32_v2(gpu.stream, address, ticket, 0))?;
        gpu.burn(1, 0, None)?;
        sleep(Duration::from_millis(1));
        let began = Instant::now();
        word.store(ticket, SeqCst);
        gpu.synchronize()?;
        Outcome::Ok(began.elapsed().as_secs_f64() * 1e6)
    };
    Ok(median((1..=SAMPLES).map(open).collect::<Outcome<_>>()?))
}

/// Returns the part of its speed that the neighbour keeps while our work waits on the card.
fn beside_waiting(gpu: &Gpu, neighbour: &mut Neighbour) -> Result<f64> {
    let (word, address) = mapped_word()?;
    cu!(cuStreamWaitValue32_v2(gpu.stream, address, 1, 0))?;
    gpu.burn(1, 0, None)?;
    let kept = neighbour.beside(|| {
        sleep(SPAN);
        Ok(())
    });
    word.store(1, SeqCst);
    gpu.synchronize()?;
    Ok(kept?.0)
}

pub fn measure(gpu: &Gpu) -> Result<Vec<Fact>> {
    let opening = gpu::if_present(gate_opening(gpu))?;
    let waiting = gpu::if_present(beside_waiting(gpu, &mut Neighbour::start()?))?;
    Ok(vec![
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
    ])
}
