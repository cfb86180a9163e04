//! The machine's cards, through NVML.

use super::driver::NVML_FILE;
use super::probe::{Pending, Probe, in_words, is_in_mig_mode, memory_of, optional};
use super::topology::Named;
use super::topology_reader::TopologyReader;
use crate::error::Error;
use gpuslice_admin::api::remarks::{IN_MIG_MODE, NO_OWN_MEMORY};
use gpuslice_allocation::Bytes;
use nvml_wrapper::{Device, Nvml, error::NvmlError};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::{path::PathBuf, time::Duration};

/// Left unbooked for what is charged only after the driver has taken it.
pub const HEADROOM: Bytes = Bytes::mib(64);
/// A card without persistence mode takes seconds to wake.
const WAKING_PATIENCE: Duration = Duration::from_secs(10);
/// NVML wakes all cards as it starts.
const START_PATIENCE: Duration = Duration::from_secs(30);

pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub minor: u32,
    pub total: Bytes,
    pub bookable: Bytes,
    /// For a shim that cannot measure its context. It errs on the high side.
    pub context_estimate: Bytes,
}

#[derive(Clone, Copy)]
pub struct CardProcess {
    pub pid: i32,
    /// Zero where NVML has no figure.
    pub memory: Bytes,
}

pub struct Cards {
    /// By index.
    probes: Vec<Probe>,
    driver_version: String,
    list: Vec<Card>,
    /// The reason, by index.
    left_out: BTreeMap<u32, String>,
    pub topology: TopologyReader,
}

/// On a thread of its own, since a wedged driver never returns. Gives the number of cards and the version too.
fn start_nvml(library: PathBuf) -> Result<(Nvml, u32, String), NvmlError> {
    /// An attempt that hangs keeps it, so later ones start no further thread.
    static STARTING: Mutex<()> = Mutex::new(());
    drop(STARTING.try_lock_for(START_PATIENCE).ok_or(NvmlError::Timeout)?);
    let (reply, answer) = mpsc::channel();
    let start = move || {
        let _alone = STARTING.lock();
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
        let (count, version) = (nvml.device_count()?, nvml.sys_driver_version()?);
        Ok((nvml, count, version))
    };
    std::thread::Builder::new()
        .spawn(move || _ = reply.send(start()))
        .map_err(|_| NvmlError::InsufficientMemory)?;
    answer.recv_timeout(START_PATIENCE).unwrap_or(Err(NvmlError::Timeout))
}

/// Whether or not it can be used.
pub fn has_driver() -> bool {
    std::path::Path::new("/dev/nvidiactl").exists()
        || !matches!(start_nvml(NVML_FILE.into()), Err(NvmlError::LibloadingError(_)))
}

/// No CUDA context is smaller on a card of this name. The large figure is from an H200, which has the
/// same multiprocessors as that H100.
pub fn least_context(name: &str) -> Bytes {
    Bytes::mib(if name.contains("H200") || name.contains("H100 80GB HBM3") { 500 } else { 64 })
}

/// The UUIDs of the cards that this process can see, which a device cgroup numbers from 0.
pub fn visible_uuids(driver_folder: Option<&str>) -> Option<Vec<String>> {
    let (nvml, count, _) =
        start_nvml(PathBuf::from(driver_folder.unwrap_or_default()).join(NVML_FILE)).ok()?;
    (0..count).map(|index| nvml.device_by_index(index).ok()?.uuid().ok()).collect()
}

/// Where a card is named in a list that is written as `CUDA_VISIBLE_DEVICES` is.
pub fn place_in(list: &str, index: u32, uuid: &str) -> Option<usize> {
    let names =
        |entry: &str| entry.parse() == Ok(index) || entry.starts_with("GPU-") && uuid.starts_with(entry);
    list.split(',').map(str::trim).position(names)
}

/// The card, or why it cannot be sliced.
pub type Description = Result<Card, &'static str>;

fn describe(index: u32, device: &Device) -> Result<Description, NvmlError> {
    if is_in_mig_mode(device)? {
        return Ok(Err(IN_MIG_MODE));
    }
    let Some(memory) = optional(memory_of(device))? else { return Ok(Err(NO_OWN_MEMORY)) };
    let context_mib = match device.cuda_compute_capability()?.major {
        ..=7 => 384,
        8 => 512,
        _ => 640,
    };
    Ok(Ok(Card {
        index,
        uuid: device.uuid()?,
        name: device.name()?,
        minor: optional(device.minor_number())?.unwrap_or(index),
        total: Bytes(memory.total),
        bookable: Bytes(memory.total)
            .saturating_sub(Bytes(memory.reserved))
            .saturating_sub(HEADROOM)
            .whole_mib(),
        context_estimate: Bytes::mib(context_mib),
    }))
}

impl Cards {
    pub fn discover(nvml: PathBuf) -> Result<Self, Error> {
        let (nvml, count, driver_version) = start_nvml(nvml).map_err(|cause| match cause {
            NvmlError::Timeout => Error::DriverHangs(START_PATIENCE.as_secs()),
            NvmlError::LibloadingError(_) => Error::NoDriver(format!("{NVML_FILE} cannot be loaded")),
            cause => Error::NoDriver(cause.to_string()),
        })?;
        let (nvml, indices) = (Arc::new(nvml), 0..count);
        let probes = indices.clone().map(|index| Probe::start(&nvml, index)).collect::<Result<_, _>>();
        let no_thread = |cause| Error::NoDriver(format!("no thread for it: {cause}"));
        let mut cards = Self {
            probes: probes.map_err(no_thread)?,
            topology: TopologyReader::start(nvml).map_err(no_thread)?,
            driver_version,
            list: Vec::new(),
            left_out: indices.map(|index| (index, String::new())).collect(),
        };
        cards.take_in(cards.wake());
        let reasons = cards.left_out.iter().map(|(index, reason)| format!("; card {index}: {reason}"));
        let is_explained =
            !cards.left_out.is_empty() && cards.left_out.values().all(|reason| reason == NO_OWN_MEMORY);
        let advice = (!is_explained).then(|| "; check `nvidia-smi`".to_string());
        if cards.list.is_empty() {
            return Err(Error::NoCards(reasons.chain(advice).collect()));
        }
        cards.topology.await_first(WAKING_PATIENCE);
        Ok(cards)
    }

    /// Side by side, so that cards that hang are waited for once.
    fn wake(&self) -> Vec<(u32, Result<Description, NvmlError>)> {
        std::thread::scope(|scope| {
            let ask = |(index, probe): (u32, &Probe)| {
                (index, probe.line.ask(WAKING_PATIENCE, move |device| describe(index, device)))
            };
            let threads = Vec::from_iter((0..).zip(&self.probes).map(|card| scope.spawn(move || ask(card))));
            threads.into_iter().flat_map(|thread| thread.join()).collect()
        })
    }

    pub fn ask_left_out(&self) -> Vec<(u32, Pending<Description>)> {
        let ask = |&index: &u32| {
            (index, self.probes[index as usize].line.send(move |device| describe(index, device)))
        };
        self.left_out.keys().map(ask).collect()
    }

    /// Returns the indices of the cards that were left out, and no longer are.
    pub fn take_in(&mut self, answers: Vec<(u32, Result<Description, NvmlError>)>) -> Vec<u32> {
        let mut new = Vec::new();
        for (index, answer) in answers {
            match answer {
                Ok(Ok(card)) => {
                    self.left_out.remove(&index);
                    self.list.push(card);
                    new.push(index);
                }
                Ok(Err(reason)) => _ = self.left_out.insert(index, reason.into()),
                Err(cause) => _ = self.left_out.insert(index, in_words(&cause)),
            }
        }
        self.list.sort_by_key(|card| card.index);
        if !new.is_empty() {
            self.topology.read_again(self.list.iter().map(|card| card.uuid.clone()).collect());
        }
        new
    }

    pub fn log(&self) {
        for card in &self.list {
            tracing::info!("card {} is {}, with {} to book", card.index, card.name, card.bookable);
        }
        for (index, reason) in &self.left_out {
            tracing::warn!("card {index} is left alone: {reason}");
        }
    }

    /// By index.
    pub fn list(&self) -> &[Card] {
        &self.list
    }

    pub fn names(&self) -> Vec<Named<'_>> {
        self.list.iter().map(|card| (card.index, card.uuid.as_str())).collect()
    }

    pub fn left_out(&self) -> &BTreeMap<u32, String> {
        &self.left_out
    }

    pub fn driver_version(&self) -> &str {
        &self.driver_version
    }

    pub fn with_uuid(&self, uuid: &str) -> Option<&Card> {
        self.list.iter().find(|card| card.uuid == uuid)
    }

    /// By index or UUID. With no `names`, all.
    pub fn named(&self, names: &[String]) -> Result<Vec<&Card>, Error> {
        if let Some(unknown) = names.iter().find(|name| !self.list.iter().any(|card| card.is_named_in(name)))
        {
            return Err(Error::NoSuchCard(unknown.clone()));
        }
        Ok(self.list.iter().filter(|card| names.is_empty() || card.is_named_in(&names.join(","))).collect())
    }

    pub fn probe(&self, card: &Card) -> &Probe {
        &self.probes[card.index as usize]
    }
}

impl Card {
    pub fn is_named_in(&self, list: &str) -> bool {
        place_in(list, self.index, &self.uuid).is_some()
    }
}
