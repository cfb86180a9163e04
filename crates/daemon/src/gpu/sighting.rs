//! What NVML shows on one card at one moment. It is read on the card's own thread.

use super::probe::memory_of;
use crate::os::{nvml::running_processes, processes::process_of};
use gpuslice_allocation::Bytes;
use nvml_wrapper::Device;

#[derive(Default)]
pub struct Sighting {
    /// What programs hold, the driver's reserve left out.
    pub used: Bytes,
    /// Each with its bytes. Older drivers list a process under the thread that opened the driver.
    pub listed: Option<Vec<(i32, u64)>>,
    pub samples: Option<Samples>,
}

#[derive(Default)]
pub struct Samples {
    /// NVML's own time for the newest of them.
    pub newest: u64,
    /// Each pid with its percentage of the card's time.
    pub busy: Vec<(i32, u32)>,
}

fn samples(device: &Device, since: u64) -> Samples {
    let all = device.process_utilization_stats(since).unwrap_or_default();
    Samples {
        newest: all.iter().map(|sample| sample.timestamp).fold(since, u64::max),
        busy: all
            .iter()
            .filter_map(|sample| Some((process_of(sample.pid as i32)?, sample.sm_util)))
            .collect(),
    }
}

impl Sighting {
    /// Samples are dear, so they are read only if a time is given.
    pub fn of(device: &Device, samples_since: Option<u64>) -> Self {
        Self {
            listed: running_processes(device).ok(),
            used: Bytes(memory_of(device).map_or(0, |memory| memory.used)),
            samples: samples_since.map(|since| samples(device, since)),
        }
    }
}
