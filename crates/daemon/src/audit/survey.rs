//! One look at all ledgers, and then at all cards. NVML can be slow or hang, so the node does not wait for it.

use super::identify::ProcessLists;
use super::memory::Ledger;
use crate::gpu::cards::{CardProcess, Cards, Description};
use crate::gpu::probe::Pending;
use crate::gpu::sharing::{Mode, Mps};
use crate::gpu::sighting::{Samples, Sighting};
use crate::os::processes::process_of;
use crate::tenants::{registry::Tenants, tenant::Tenant};
use gpuslice_allocation::Bytes;
use nvml_wrapper::error::NvmlError;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A card that hangs is waited for this long, once.
const PATIENCE: Duration = Duration::from_secs(1);

/// The key is the tenant's folder.
type Ledgers = BTreeMap<PathBuf, Ledger>;

/// A survey that has been begun. Each question is paired with its card's index.
pub struct Questions {
    ledgers: Ledgers,
    cards: Vec<(u32, Pending<Sighting>)>,
    descriptions: Vec<(u32, Pending<Description>)>,
}

pub struct Answers {
    ledgers: Ledgers,
    cards: Vec<(u32, Sighting)>,
    pub descriptions: Vec<(u32, Result<Description, NvmlError>)>,
}

#[derive(Default)]
pub struct Survey {
    ledgers: Ledgers,
    pub processes: ProcessLists,
    used: BTreeMap<u32, Bytes>,
    /// `modes` and `mps` have only the cards that have answered.
    pub modes: BTreeMap<u32, Mode>,
    pub mps: BTreeMap<u32, Mps>,
}

impl Questions {
    /// Reads the ledgers, and sends each card its question. `samples_since` says for a card whether its samples are
    /// wanted. With `thoroughly`, it also asks whether cards or MIG instances have come or gone.
    pub fn put(
        cards: &Cards,
        tenants: &Tenants,
        thoroughly: bool,
        samples_since: impl Fn(u32) -> Option<u64>,
    ) -> Self {
        // These questions go first, since a card's line drops a question while it has another.
        let descriptions = if thoroughly { cards.ask_changeable() } else { Vec::new() };
        let ledgers = tenants.iter().map(|tenant| (tenant.path().into(), Ledger::read(tenant))).collect();
        let mut sent = Vec::new();
        for card in cards.list() {
            let since = samples_since(card.index);
            let pending = cards.probe(card).line.send(move |device| Ok(Sighting::of(device, since)));
            sent.push((card.index, pending));
        }
        Self { ledgers, cards: sent, descriptions }
    }

    pub async fn answers(self) -> Answers {
        let deadline = Instant::now() + PATIENCE;
        let mut answers = Answers { ledgers: self.ledgers, cards: Vec::new(), descriptions: Vec::new() };
        for (index, pending) in self.cards {
            // A card that does not answer gets an empty sighting. Its health is watched elsewhere.
            let sighting = pending.answer_by(deadline).await.unwrap_or_default();
            answers.cards.push((index, sighting));
        }
        for (index, pending) in self.descriptions {
            let description = pending.answer_by(deadline).await;
            answers.descriptions.push((index, description));
        }
        answers
    }
}

impl Answers {
    pub fn take_samples(&mut self) -> impl Iterator<Item = (u32, Samples)> {
        self.cards.iter_mut().filter_map(|(index, sighting)| Some((*index, sighting.samples.take()?)))
    }

    pub fn into_survey(self, tenants: &Tenants) -> Survey {
        // NVML may list a process by the thread that opened the driver.
        // Once that has ended, only a ledger knows its process.
        let describe = |(id, bytes)| CardProcess {
            pid: process_of(id).or_else(|| tenants.by_opener(id)).unwrap_or(id),
            memory: Bytes(bytes),
        };
        let mut survey = Survey { ledgers: self.ledgers, ..Survey::default() };
        for (index, Sighting { used, listed, mps_servers, mps_clients, compute_mode, .. }) in self.cards {
            survey.used.insert(index, used);
            if let Some(mode) = compute_mode {
                survey.modes.insert(index, mode.into());
            }
            let Some(listed) = listed else { continue };
            survey.processes.insert(index, listed.into_iter().map(describe).collect());
            let servers = mps_servers.into_iter().map(describe).collect();
            let clients = mps_clients.into_iter().map(|id| describe((id, 0)).pid).collect();
            survey.mps.insert(index, Mps { servers, clients });
        }
        survey
    }
}

impl Survey {
    /// Returns the ledger as it was just before NVML was asked, or None for a tenant that has come since.
    pub fn ledger_of(&self, tenant: &Tenant) -> Option<&Ledger> {
        self.ledgers.get(tenant.path())
    }

    pub fn processes_on(&self, card: u32) -> &[CardProcess] {
        self.processes.get(&card).map_or(&[], Vec::as_slice)
    }

    pub fn used_on(&self, card: u32) -> Bytes {
        self.used.get(&card).copied().unwrap_or_default()
    }
}
