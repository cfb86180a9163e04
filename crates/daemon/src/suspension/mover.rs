//! The thread that makes room on cards with suspendable slices. `gpuslice_allocation::swapping` decides.
//!
//! All that it must know is in the tenants' files, so a new daemon goes on where the last one was killed.

use super::tracker::{FinishedMove, Report, Tracker};
use crate::gpu::cards::Cards;
use crate::gpu::driver::FreeHostMemory;
use crate::gpu::probe::Line;
use crate::gpu::reading::memory_of;
use crate::os::sync::now;
use crate::tenants::{arbiter::ArbiterThread, folder::Folder};
use gpuslice_abi::{MILLIS, Nanos, Residency};
use gpuslice_allocation::Bytes;
use gpuslice_allocation::swapping::{Mobility, Situation, Step, expected_move, next_step};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::{io, time::Duration};
use tokio::sync::oneshot;

/// How often the mover looks while a tenant waits or moves.
const BUSY_LOOK: Duration = Duration::from_millis(10);
/// How often the mover looks otherwise. Idle times are known only as exactly as this.
const IDLE_LOOK: Duration = Duration::from_millis(200);
const NVML_PATIENCE: Duration = Duration::from_millis(250);
/// Memory may outlast its process, or its checkpoint, by a second.
const SETTLING: Nanos = 1500 * MILLIS;
const MOST_STEPS: usize = 64;
const HOST_RESERVE: u64 = 1 << 30;

/// Nothing is sent through a receipt. The mover drops it once the reports show the order.
type Receipt = oneshot::Sender<()>;

pub enum Command {
    /// A tenant has news.
    Look,
    /// A card has got its first suspendable slice. This gives its index, its bookable memory, and a line to NVML.
    Card(u32, Bytes, Line),
    /// All slices, each with its place in its tenant's files, by card.
    Slices(BTreeMap<u32, Vec<(Arc<Folder>, usize)>>),
    Leave(PathBuf),
    /// The tenant has been told to end.
    Hurry(PathBuf),
    Suspend(PathBuf, Receipt),
    Resume(PathBuf, Receipt),
}

#[derive(Default)]
struct Findings {
    /// Each tenant's report, by folder.
    tenants: BTreeMap<PathBuf, Report>,
    /// The suspendable memory that cannot move out now, by card.
    immovable: BTreeMap<u32, Bytes>,
}

pub struct Mover {
    commands: mpsc::Sender<Command>,
    findings: Arc<Mutex<Findings>>,
    known_cards: BTreeSet<u32>,
}

impl Mover {
    pub fn start(
        (commands, inbox): (mpsc::Sender<Command>, mpsc::Receiver<Command>),
        arbiter: ArbiterThread,
        free_host_memory: FreeHostMemory,
    ) -> io::Result<Self> {
        let findings = Arc::<Mutex<Findings>>::default();
        let thread = Thread {
            arbiter,
            free_host_memory,
            findings: findings.clone(),
            cards: BTreeMap::new(),
            suspended: BTreeSet::new(),
        };
        std::thread::Builder::new().name("mover".into()).spawn(move || thread.run(inbox))?;
        Ok(Self { commands, findings, known_cards: BTreeSet::new() })
    }

    /// Tells the mover of all slices at once. If it knew only some, it would give out room that is taken.
    pub fn follow(&mut self, mut slices: BTreeMap<u32, Vec<(Arc<Folder>, usize)>>, cards: &Cards) {
        for card in cards.list().iter().filter(|card| slices.contains_key(&card.index)) {
            let needs_mover = |(folder, slice): &(Arc<Folder>, usize)| {
                folder.limits.orders.residency.get() != Residency::Resident
                    || folder.limits.slices[*slice].ceiling().is_some()
            };
            if !self.known_cards.contains(&card.index)
                && slices[&card.index].iter().any(needs_mover)
                && let Ok(line) = cards.probe(card).second_line()
            {
                self.known_cards.insert(card.index);
                self.send(Command::Card(card.index, card.bookable, line));
            }
        }
        slices.retain(|card, _| self.known_cards.contains(card));
        self.send(Command::Slices(slices));
    }

    pub fn leave(&self, folder: &Path) {
        self.send(Command::Leave(folder.into()));
    }

    pub fn hurry(&self, folder: &Path) {
        self.send(Command::Hurry(folder.into()));
    }

    /// Sends an order. The returned receiver closes once the tenant's report shows the order.
    pub fn order(&self, command: impl FnOnce(Receipt) -> Command) -> oneshot::Receiver<()> {
        let (receipt, answer) = oneshot::channel();
        self.send(command(receipt));
        answer
    }

    fn send(&self, command: Command) {
        // Sending fails only once the thread has ended, with the daemon.
        let _ = self.commands.send(command);
    }

    pub fn report(&self, folder: &Path) -> Option<Report> {
        self.findings.lock().tenants.get(folder).cloned()
    }

    pub fn immovable(&self, card: u32) -> Bytes {
        self.findings.lock().immovable.get(&card).copied().unwrap_or_default()
    }
}

struct OverbookedCard {
    bookable: Bytes,
    nvml: Line,
    trackers: Vec<Tracker>,
    /// The time that moves have taken on this card, over `expected_move`. None before the first move.
    pace: Option<f64>,
    /// When a tenant last ended.
    changed_at: Nanos,
}

impl OverbookedCard {
    fn is_busy(&self) -> bool {
        self.trackers.iter().any(|tracker| tracker.member.is_waiting() || tracker.is_moving())
    }

    fn copying_out(&self) -> u64 {
        self.trackers.iter().map(Tracker::copying_out).sum()
    }

    /// Reads the ledgers, and then NVML. In that order, an allocation in between is counted twice and not missed.
    fn look(&mut self, host_free: u64) -> Situation {
        let now = now();
        let bookable = self.bookable.0;
        let pace = self.pace.unwrap_or(1.0);
        let situation = Situation {
            now,
            bookable,
            free: bookable,
            host_free,
            is_restoring: false,
            is_settled: false,
            pace,
        };
        for tracker in &mut self.trackers {
            let Some(FinishedMove { bytes, took }) = tracker.look(&situation) else { continue };
            // A tenant that drags out its move must not earn everyone endless stays on the card.
            let pace = (took as f64 / expected_move(bytes) as f64).min(4.0);
            self.pace = Some(self.pace.map_or(pace, |earlier| earlier.midpoint(pace)));
        }
        let mut free = bookable;
        let mut is_nvml_silent = false;
        if self.is_busy() {
            match self.nvml.ask(NVML_PATIENCE, |device| Ok(memory_of(device)?.used)) {
                Ok(used) => free = bookable.saturating_sub(used),
                Err(_) => is_nvml_silent = true,
            }
        }
        let is_quiet =
            |tracker: &Tracker| !tracker.is_moving() && now - tracker.changed_at.min(now) > SETTLING;
        Situation {
            free,
            // Where NVML does not answer, nobody is brought back.
            is_restoring: is_nvml_silent || self.trackers.iter().any(Tracker::is_restoring),
            is_settled: self.trackers.iter().all(is_quiet) && now - self.changed_at > SETTLING,
            ..situation
        }
    }

    /// `elsewhere` is what other cards are copying to the host.
    fn make_room(&mut self, host_free: u64, elsewhere: u64) {
        for _ in 0..MOST_STEPS {
            let copying = elsewhere + self.copying_out();
            let situation = self.look(host_free.saturating_sub(copying));
            let is_needed = self.trackers.iter().any(Tracker::may_be_away);
            for tracker in &self.trackers {
                tracker.set_ceiling(is_needed.then_some(tracker.member.ceiling));
            }
            if !is_needed {
                return;
            }
            let members = Vec::from_iter(self.trackers.iter().map(|tracker| tracker.member));
            match next_step(&members, &situation) {
                Step::Raise { member, ceiling } => {
                    self.trackers[member].member.note_raise(&situation);
                    self.trackers[member].set_ceiling(Some(ceiling));
                }
                Step::Trim => {
                    for tracker in &self.trackers {
                        tracker.trim();
                    }
                }
                Step::Evict(member) => self.trackers[member].evict(copying),
                Step::Restore(member) => self.trackers[member].order_in(),
                Step::Wait { hopeless } => {
                    for (position, tracker) in self.trackers.iter_mut().enumerate() {
                        tracker.note_prospect(hopeless.contains(&position), situation.now);
                    }
                    return;
                }
            }
        }
    }

    /// The suspendable memory that cannot leave the card: that of stuck tenants, and what the host has no room for.
    fn immovable(&self, host_free: u64) -> Bytes {
        let mut stuck = 0;
        let mut movable = 0;
        for Tracker { member, .. } in self.trackers.iter().filter(|tracker| tracker.member.is_suspendable) {
            if member.mobility == Mobility::Never {
                stuck += member.on_card;
            } else {
                movable += member.on_card;
            }
        }
        Bytes(stuck + movable.saturating_sub(host_free))
    }
}

struct Thread {
    arbiter: ArbiterThread,
    free_host_memory: FreeHostMemory,
    findings: Arc<Mutex<Findings>>,
    cards: BTreeMap<u32, OverbookedCard>,
    /// The folders of the suspended tenants, as the arbiter was last told.
    suspended: BTreeSet<PathBuf>,
}

impl Thread {
    fn run(mut self, inbox: mpsc::Receiver<Command>) {
        loop {
            let first = match inbox.recv_timeout(self.time_until_next_look()) {
                Ok(command) => Some(command),
                Err(mpsc::RecvTimeoutError::Timeout) => None,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };
            let mut receipts = Vec::new();
            for command in first.into_iter().chain(inbox.try_iter()) {
                if let Some(receipt) = self.apply(command) {
                    receipts.push(receipt);
                }
            }
            if !self.cards.is_empty() {
                self.step();
            }
            // The reports now show the orders, so those who gave them may go on.
            drop(receipts);
        }
    }

    fn time_until_next_look(&self) -> Duration {
        let mut trackers = self.cards.values().flat_map(|card| &card.trackers);
        if !trackers.any(Tracker::may_be_away) {
            Duration::MAX
        } else if self.cards.values().any(OverbookedCard::is_busy) {
            BUSY_LOOK
        } else {
            IDLE_LOOK
        }
    }

    fn host_free(&self) -> u64 {
        (self.free_host_memory)().unwrap_or(0).saturating_sub(HOST_RESERVE)
    }

    fn copying_out(&self) -> u64 {
        self.cards.values().map(OverbookedCard::copying_out).sum()
    }

    fn tracker(&mut self, folder: &Path) -> Option<&mut Tracker> {
        self.cards
            .values_mut()
            .flat_map(|card| &mut card.trackers)
            .find(|tracker| tracker.folder.path == folder)
    }

    /// Returns the command's receipt, which must be kept until the next step has ended.
    fn apply(&mut self, command: Command) -> Option<Receipt> {
        match command {
            Command::Look => {}
            Command::Card(index, bookable, nvml) => {
                self.cards.insert(
                    index,
                    OverbookedCard { bookable, nvml, trackers: Vec::new(), pace: None, changed_at: now() },
                );
            }
            Command::Slices(mut slices) => {
                for (index, card) in &mut self.cards {
                    let mut known = std::mem::take(&mut card.trackers);
                    for (folder, slice) in slices.remove(index).unwrap_or_default() {
                        let tracker = match known.iter().position(|old| Arc::ptr_eq(&old.folder, &folder)) {
                            Some(position) => known.remove(position),
                            None => Tracker::new(folder, slice),
                        };
                        card.trackers.push(tracker);
                    }
                }
            }
            Command::Leave(folder) => {
                for card in self.cards.values_mut() {
                    let count_before = card.trackers.len();
                    card.trackers.retain(|tracker| tracker.folder.path != folder);
                    if card.trackers.len() < count_before {
                        card.changed_at = now();
                    }
                }
                self.suspended.remove(&folder);
            }
            Command::Hurry(folder) => self.tracker(&folder)?.hurry(),
            Command::Suspend(folder, receipt) => {
                self.step();
                let host_free = self.host_free();
                let copying = self.copying_out();
                match self.tracker(&folder)? {
                    // The tenant is on its way out already.
                    tracker if tracker.is_moving() && !tracker.is_restoring() => {}
                    tracker if tracker.member.on_card + copying > host_free => tracker.refuse_for_host(),
                    tracker if tracker.is_suspended() => {}
                    tracker => tracker.order_out(copying),
                }
                return Some(receipt);
            }
            Command::Resume(folder, receipt) => {
                self.tracker(&folder)?.call_back();
                return Some(receipt);
            }
        }
        None
    }

    fn step(&mut self) {
        let host_free = self.host_free();
        let mut copying = self.copying_out();
        let mut findings = Findings::default();
        for (&index, card) in &mut self.cards {
            let elsewhere = copying - card.copying_out();
            card.make_room(host_free, elsewhere);
            copying = elsewhere + card.copying_out();
            findings.immovable.insert(index, card.immovable(host_free));
            for tracker in &mut card.trackers {
                let path = tracker.folder.path.clone();
                if let Some(report) = tracker.report() {
                    findings.tenants.insert(path.clone(), report);
                }
                let has_changed = if tracker.is_suspended() {
                    self.suspended.insert(path)
                } else {
                    self.suspended.remove(&path)
                };
                if has_changed {
                    self.arbiter.set_suspended(tracker.folder.clone(), tracker.is_suspended());
                }
            }
        }
        *self.findings.lock() = findings;
    }
}
