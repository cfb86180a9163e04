//! The machine's cards, through NVML.

use crate::error::Error;
use crate::health::Health;
use crate::libraries::NVML_FILE;
use crate::probe::{IN_MIG_MODE, NO_OWN_MEMORY, Probe, in_words, is_in_mig_mode, memory_of, optional};
use crate::{os, processes};
use gpuslice_allocation::Bytes;
use nvml_wrapper::{Device, Nvml, error::NvmlError};
use std::collections::BTreeMap;
use std::{path::PathBuf, sync::Arc, time::Duration};

/// Left unbooked for what is charged only after the driver has taken it.
const HEADROOM: Bytes = Bytes::mib(64);
/// The node's books wait this long, once, for a card that hangs.
const PATIENCE: Duration = Duration::from_secs(1);
/// A card without persistence mode takes seconds to wake.
const WAKING_PATIENCE: Duration = Duration::from_secs(10);

pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub minor: u32,
    pub total: Bytes,
    pub bookable: Bytes,
    /// For a shim that cannot measure its context. It errs on the high side.
    pub context_estimate: Bytes,
    pub health: Health,
    /// How often each has been raised.
    pub xids: BTreeMap<u64, u64>,
    /// The processes that no booking covered when the books were last made up.
    pub strangers: Vec<CardProcess>,
    /// As it was last logged.
    pub unwatched: Vec<String>,
}

pub struct CardProcess {
    pub pid: i32,
    /// Zero where NVML has no figure.
    pub memory: Bytes,
}

pub struct Cards {
    /// By index.
    probes: Vec<Probe>,
    pub driver_version: String,
    pub list: Vec<Card>,
    /// The reason, by index.
    pub left_out: BTreeMap<u32, String>,
}

/// Whether or not it can be used.
pub fn has_driver() -> bool {
    let loads =
        !matches!(Nvml::builder().lib_path(NVML_FILE.as_ref()).init(), Err(NvmlError::LibloadingError(_)));
    loads || std::path::Path::new("/dev/nvidiactl").exists()
}

/// Where a card is named in a list that is written as `CUDA_VISIBLE_DEVICES` is.
pub fn place_in(list: &str, index: u32, uuid: &str) -> Option<usize> {
    let names =
        |entry: &str| entry.parse() == Ok(index) || entry.starts_with("GPU-") && uuid.starts_with(entry);
    list.split(',').map(str::trim).position(names)
}

/// The card, or why it cannot be sliced.
fn describe(index: u32, device: &Device) -> Result<Result<Card, &'static str>, NvmlError> {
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
        health: Health::default(),
        xids: BTreeMap::new(),
        strangers: Vec::new(),
        unwatched: Vec::new(),
    }))
}

impl Cards {
    /// Without a `library`, the loader finds NVML.
    pub fn discover(library: Option<PathBuf>) -> Result<Self, Error> {
        let library = library.unwrap_or(NVML_FILE.into());
        let no_driver = |cause: NvmlError| {
            Error::NoDriver(match cause {
                NvmlError::LibloadingError(_) => format!("{NVML_FILE} cannot be loaded"),
                cause => cause.to_string(),
            })
        };
        let nvml = Arc::new(Nvml::builder().lib_path(library.as_os_str()).init().map_err(no_driver)?);
        let indices = 0..nvml.device_count().map_err(no_driver)?;
        let probes = indices.clone().map(|index| Probe::start(&nvml, index)).collect::<Result<_, _>>();
        let mut cards = Self {
            probes: probes.map_err(|cause| Error::NoDriver(format!("no thread for it: {cause}")))?,
            driver_version: nvml.sys_driver_version().map_err(no_driver)?,
            list: Vec::new(),
            left_out: indices.map(|index| (index, String::new())).collect(),
        };
        cards.take_in(WAKING_PATIENCE);
        let reasons = cards.left_out.iter().map(|(index, reason)| format!("; card {index}: {reason}"));
        let is_explained =
            !cards.left_out.is_empty() && cards.left_out.values().all(|reason| reason == NO_OWN_MEMORY);
        let advice = (!is_explained).then(|| "; check `nvidia-smi`".to_string());
        if cards.list.is_empty() { Err(Error::NoCards(reasons.chain(advice).collect())) } else { Ok(cards) }
    }

    /// Returns the indices of the cards that were left out, and now answer.
    pub fn look_again(&mut self) -> Vec<u32> {
        self.take_in(PATIENCE)
    }

    fn take_in(&mut self, patience: Duration) -> Vec<u32> {
        let mut new = Vec::new();
        // Side by side, so that cards that hang are waited for once.
        let (indices, probes) = (std::mem::take(&mut self.left_out).into_keys(), &self.probes);
        let answers: Vec<_> = std::thread::scope(|scope| {
            let ask = |index: u32| {
                scope.spawn(move || {
                    (index, probes[index as usize].ask(patience, move |device| describe(index, device)))
                })
            };
            Vec::from_iter(indices.map(ask)).into_iter().flat_map(|thread| thread.join()).collect()
        });
        for (index, answer) in answers {
            match answer {
                Ok(Ok(card)) => {
                    self.list.push(card);
                    new.push(index);
                }
                Ok(Err(reason)) => _ = self.left_out.insert(index, reason.into()),
                Err(cause) => _ = self.left_out.insert(index, in_words(&cause)),
            }
        }
        self.list.sort_by_key(|card| card.index);
        new
    }

    pub fn with_uuid(&self, uuid: &str) -> Option<&Card> {
        self.list.iter().find(|card| card.uuid == uuid)
    }

    pub fn probe(&self, card: &Card) -> &Probe {
        &self.probes[card.index as usize]
    }

    /// What programs hold of a card, the driver's reserve left out.
    pub fn used(&self, card: &Card) -> Option<Bytes> {
        self.probe(card).ask(PATIENCE, |device| Ok(Bytes(memory_of(device)?.used))).ok()
    }

    /// Older drivers list a process under the thread that opened the driver. Once that has ended, only
    /// `by_opener` can tell whose it was.
    pub fn processes(
        &self,
        card: &Card,
        mut by_opener: impl FnMut(i32) -> Option<i32>,
    ) -> Option<Vec<CardProcess>> {
        let listed = self.probe(card).ask(PATIENCE, os::running_processes).ok()?;
        let describe = |(id, bytes)| CardProcess {
            pid: processes::process_of(id).or_else(|| by_opener(id)).unwrap_or(id),
            memory: Bytes(bytes),
        };
        Some(listed.into_iter().map(describe).collect())
    }

    /// Pids with their part of the card's time, from the samples after `newest`, which moves on.
    pub fn busy_processes(&self, card: &Card, newest: &mut u64) -> Vec<(i32, u32)> {
        let since = *newest;
        let samples = self.probe(card).ask(PATIENCE, move |device| device.process_utilization_stats(since));
        let samples = samples.unwrap_or_default();
        *newest = samples.iter().map(|sample| sample.timestamp).fold(since, u64::max);
        samples
            .iter()
            .filter_map(|sample| Some((processes::process_of(sample.pid as i32)?, sample.sm_util)))
            .collect()
    }
}

impl Card {
    pub fn is_named_in(&self, list: &str) -> bool {
        place_in(list, self.index, &self.uuid).is_some()
    }

    pub fn uuid_bytes(&self) -> [u8; 16] {
        uuid::Uuid::parse_str(self.uuid.trim_start_matches("GPU-")).unwrap_or_default().into_bytes()
    }
}
