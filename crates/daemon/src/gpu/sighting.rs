//! A sighting is what NVML shows on one card at one moment. It is read on the card's own thread.

use super::reading::memory_of;
use crate::os::nvml::{mps_clients, running_processes};
use crate::os::processes::{is_mps_server, process_of};
use gpuslice_allocation::Bytes;
use nvml_wrapper::{Device, enum_wrappers::device::ComputeMode};

#[derive(Default)]
pub struct Sighting {
    /// The memory that programs hold, without the driver's reserve.
    pub used: Bytes,
    /// Each process's id and bytes. Older drivers list a process under the thread that opened the driver.
    pub listed: Option<Vec<(i32, u64)>>,
    /// The MPS servers' ids and bytes. `listed` leaves them out.
    pub mps_servers: Vec<(i32, u64)>,
    /// The ids in `listed` that are clients of MPS.
    pub mps_clients: Vec<i32>,
    pub compute_mode: Option<ComputeMode>,
    pub samples: Option<Samples>,
}

#[derive(Default)]
pub struct Samples {
    /// NVML's own time for the newest sample.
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
    /// Samples take NVML long, so they are read only if `samples_since` is given.
    pub fn of(device: &Device, samples_since: Option<u64>) -> Self {
        let mut listed = running_processes(device).ok();
        let clients = mps_clients(device).unwrap_or_default();
        let mut mps_servers = Vec::new();
        if let Some(listed) = &mut listed {
            // Drivers differ in whether a client is in both lists.
            listed.retain(|(pid, _)| clients.iter().all(|(client, _)| client != pid));
            mps_servers = listed.extract_if(.., |(pid, _)| is_mps_server(*pid)).collect();
            listed.extend(&clients);
        }
        Self {
            listed,
            mps_servers,
            mps_clients: clients.iter().map(|(pid, _)| *pid).collect(),
            compute_mode: device.compute_mode().ok(),
            used: Bytes(memory_of(device).map_or(0, |memory| memory.used)),
            samples: samples_since.map(|since| samples(device, since)),
        }
    }
}
