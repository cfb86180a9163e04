//! The machine's cards, through NVML. Each MIG instance counts as a card.

pub use super::description::{Description, DriverCard, HEADROOM, place_in};
use super::description::{Machine, describe};
use super::driver::{DriverSite, NVML_FILE};
use super::health::Sign;
use super::library::{Address, Library, START_PATIENCE, start_nvml};
use super::probe::{Pending, Probe};
use super::reading::in_words;
use super::topology::Named;
use super::topology_reader::TopologyReader;
use crate::error::Error;
use gpuslice_admin::api::remarks::{IN_MIG_MODE, NO_OWN_MEMORY, RELEASED};
use gpuslice_allocation::Bytes;
use nvml_wrapper::error::NvmlError;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::{path::PathBuf, time::Duration};

/// A card without persistence mode takes seconds to wake.
const WAKING_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct CardProcess {
    pub pid: i32,
    /// The memory is zero where NVML has no figure.
    pub memory: Bytes,
}

pub struct Cards {
    library: Arc<Library>,
    machine: Machine,
    /// The probes of all real cards and of the instances in `list`, by index.
    probes: BTreeMap<u32, Probe>,
    driver_version: String,
    list: Vec<DriverCard>,
    /// For each real card that offers nothing, its index and the reason.
    left_out: BTreeMap<u32, String>,
    pub topology: TopologyReader,
}

/// How the list of cards has changed.
#[derive(Default)]
pub struct Changes {
    pub come: Vec<DriverCard>,
    pub gone: Vec<DriverCard>,
}

/// Tells whether the machine has NVIDIA's driver, even one that cannot be used.
pub fn has_driver() -> bool {
    std::path::Path::new("/dev/nvidiactl").exists()
        || !matches!(start_nvml(NVML_FILE.into()), Err(NvmlError::LibloadingError(_)))
}

/// The least memory that a CUDA context takes on a card of this name. The large figure is from an H200, which has the
/// same multiprocessors as the H100 80GB HBM3.
pub fn least_context(name: &str) -> Bytes {
    let is_large = (name.contains("H200") || name.contains("H100 80GB HBM3")) && !name.contains(" MIG ");
    Bytes::mib(if is_large { 500 } else { 64 })
}

/// The UUIDs of the cards that this process can see, which a device cgroup numbers from 0.
pub fn visible_uuids(driver_folder: Option<&str>) -> Option<Vec<String>> {
    let path = PathBuf::from(driver_folder.unwrap_or_default()).join(NVML_FILE);
    let (nvml, count, _) = start_nvml(path).ok()?;
    (0..count).map(|index| nvml.device_by_index(index).ok()?.uuid().ok()).collect()
}

impl Cards {
    /// Starts NVML and finds the cards. The real cards that are `released` are not opened.
    pub fn discover(driver: &DriverSite, released: BTreeSet<u32>) -> Result<Self, Error> {
        let (nvml, count, driver_version) = start_nvml(driver.nvml.clone()).map_err(|cause| match cause {
            NvmlError::Timeout => Error::DriverHangs(START_PATIENCE.as_secs()),
            NvmlError::LibloadingError(_) => Error::NoDriver(format!("{NVML_FILE} cannot be loaded")),
            cause => Error::NoDriver(cause.to_string()),
        })?;
        let library = Arc::new(Library::new(driver.nvml.clone(), nvml, released));
        let no_thread = |cause| Error::NoDriver(format!("no thread for it: {cause}"));
        let mut probes = BTreeMap::new();
        for card in 0..count {
            let probe = Probe::start(&library, Address { card, instance: None }).map_err(no_thread)?;
            probes.insert(card, probe);
        }
        let mut cards = Self {
            probes,
            machine: Machine { real_cards: count, mig_minors: driver.mig_minors() },
            driver_version,
            list: Vec::new(),
            left_out: (0..count).map(|index| (index, RELEASED.into())).collect(),
            topology: TopologyReader::start(library.clone()).map_err(no_thread)?,
            library,
        };
        cards.take_in(cards.wake());
        if !cards.list.is_empty() {
            cards.topology.await_first(WAKING_PATIENCE);
        } else if cards.library.released().is_empty() {
            return Err(cards.why_none());
        }
        Ok(cards)
    }

    fn why_none(&self) -> Error {
        let reasons = self.left_out.iter().map(|(index, reason)| format!("; card {index}: {reason}"));
        let is_explained =
            !self.left_out.is_empty() && self.left_out.values().all(|reason| reason == NO_OWN_MEMORY);
        let advice = (!is_explained).then(|| "; check `nvidia-smi`".to_string());
        Error::NoCards(reasons.chain(advice).collect())
    }

    /// Asks all cards for their descriptions at the same time, so that cards that hang are waited for only once.
    fn wake(&self) -> Vec<(u32, Result<Description, NvmlError>)> {
        let ask = |(&index, probe): (&u32, &Probe)| {
            let machine = self.machine.clone();
            (index, probe.line.ask(WAKING_PATIENCE, move |device| describe(index, device, &machine)))
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(self.probes.iter().map(|card| scope.spawn(move || ask(card))));
            threads.into_iter().flat_map(|thread| thread.join()).collect()
        })
    }

    /// Asks about the real cards that are left out or in MIG mode, whose offers can change.
    pub fn ask_changeable(&self) -> Vec<(u32, Pending<Description>)> {
        let is_plain = |index: u32| {
            let is_listed = self.list.iter().any(|card| card.index == index);
            is_listed && self.probes[&index].reading().0.sign != Sign::Unfit(IN_MIG_MODE.into())
        };
        let ask = |index: u32| {
            let machine = self.machine.clone();
            (index, self.probes[&index].line.send(move |device| describe(index, device, &machine)))
        };
        (0..self.machine.real_cards).filter(|&index| !is_plain(index)).map(ask).collect()
    }

    /// Updates the list from real cards' answers.
    /// A card that has offered something, and now does not answer, stays as it is.
    pub fn take_in(&mut self, answers: Vec<(u32, Result<Description, NvmlError>)>) -> Changes {
        let released = self.library.released();
        let mut changes = Changes::default();
        for (real, answer) in answers.into_iter().filter(|(real, _)| !released.contains(real)) {
            match answer {
                Ok(description) => self.replace(real, description, &mut changes),
                Err(cause) => {
                    if let Some(reason) = self.left_out.get_mut(&real) {
                        *reason = in_words(&cause);
                    }
                }
            }
        }
        if !changes.come.is_empty() {
            let whole = self.list.iter().filter(|card| card.parent().is_none());
            self.topology.read_again(whole.map(|card| (card.index, card.uuid.clone())).collect());
        }
        changes
    }

    fn replace(&mut self, real: u32, description: Description, changes: &mut Changes) {
        match description {
            Ok(_) => self.left_out.remove(&real),
            Err(reason) => self.left_out.insert(real, reason.into()),
        };
        let offered = description.unwrap_or_default();
        let has_gone = |old: &mut DriverCard| {
            old.address.card == real && offered.iter().all(|new| new.address != old.address)
        };
        for old in self.list.extract_if(.., has_gone) {
            if old.parent().is_some() {
                self.probes.remove(&old.index);
            }
            changes.gone.push(old);
        }
        for new in offered {
            if self.with_uuid(&new.uuid).is_some() {
                continue;
            }
            match self.prepare_probe(&new) {
                Ok(()) => {
                    changes.come.push(new.clone());
                    self.list.push(new);
                }
                Err(cause) => tracing::warn!("no thread for card {} yet: {cause}", new.index),
            }
        }
        self.list.sort_by_key(|card| card.index);
    }

    fn prepare_probe(&mut self, new: &DriverCard) -> std::io::Result<()> {
        if new.parent().is_some() {
            self.probes.insert(new.index, Probe::start(&self.library, new.address.clone())?);
        } else if matches!(self.probes[&new.index].reading().0.sign, Sign::Unfit(_)) {
            self.probes[&new.index].forget_reading();
        }
        Ok(())
    }

    /// Lets go of exactly these real cards.
    /// Any that was released before and is not now comes back with the next thorough survey.
    pub fn release(&mut self, real_cards: BTreeSet<u32>) -> Changes {
        let mut changes = Changes::default();
        for &real in real_cards.range(..self.machine.real_cards) {
            self.replace(real, Err(RELEASED), &mut changes);
        }
        self.library.release(real_cards);
        changes
    }

    pub fn library(&self) -> &Arc<Library> {
        &self.library
    }

    pub fn real_count(&self) -> u32 {
        self.machine.real_cards
    }

    /// Tells whether every real card is listed, and whole.
    pub fn are_all_plain(&self) -> bool {
        self.left_out.is_empty() && self.list.iter().all(|card| card.parent().is_none())
    }

    /// Rewrites a list of cards: each real card in MIG mode is replaced by up to `most` of its instances.
    pub fn with_instances(&self, list: &str, most: usize) -> String {
        let spell_out = |entry: &str| {
            let instances = self.list.iter().filter(|card| card.is_part_of(entry)).take(most);
            let uuids = Vec::from_iter(instances.map(|card| card.uuid.as_str()));
            if uuids.is_empty() { entry.into() } else { uuids.join(",") }
        };
        Vec::from_iter(list.split(',').map(spell_out)).join(",")
    }

    pub fn log(&self) {
        for card in &self.list {
            tracing::info!("card {} is {}, with {} to book", card.index, card.name, card.bookable);
        }
        for (index, reason) in &self.left_out {
            tracing::warn!("card {index} is left alone: {reason}");
        }
    }

    /// The cards are sorted by index.
    pub fn list(&self) -> &[DriverCard] {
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

    pub fn with_uuid(&self, uuid: &str) -> Option<&DriverCard> {
        self.list.iter().find(|card| card.uuid == uuid)
    }

    /// Finds cards by index or UUID. With no `names`, it returns all.
    pub fn named(&self, names: &[String]) -> Result<Vec<&DriverCard>, Error> {
        let is_known = |name: &str| self.list.iter().any(|card| card.is_named_in(name));
        if let Some(unknown) = names.iter().find(|name| !is_known(name)) {
            return Err(Error::NoSuchCard(unknown.clone()));
        }
        Ok(self.list.iter().filter(|card| names.is_empty() || card.is_named_in(&names.join(","))).collect())
    }

    pub fn probe(&self, card: &DriverCard) -> &Probe {
        &self.probes[&card.index]
    }
}
