//! The thread that makes room on cards with suspendable slices. `gpuslice_allocation::swapping` decides.
//!
//! All that it must know is in the tenants' files, so a new daemon goes on where the last one was killed.

use super::tracker::{Report, Tracker};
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

/// How often it looks while somebody waits or moves, and otherwise. The second is how exactly idle times are known.
const BUSY_LOOK: Duration = Duration::from_millis(10);
const IDLE_LOOK: Duration = Duration::from_millis(200);
const NVML_PATIENCE: Duration = Duration::from_millis(250);
/// Memory may outlast its process, or its checkpoint, by a second.
const SETTLING: Nanos = 1500 * MILLIS;
const MOST_STEPS: usize = 64;
const HOST_RESERVE: u64 = 1 << 30;

type Receipt = oneshot::Sender<()>;

pub enum Command {
    /// A tenant has news.
    Look,
    /// For a card that has its first suspendable slice: its index, what it offers, and the way to ask about it.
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
    /// By folder.
    tenants: BTreeMap<PathBuf, Report>,
    /// By card.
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

    /// Tells it of all slices at once: from a part of them it would give out room that is taken.
    pub fn follow(&mut self, mut slices: BTreeMap<u32, Vec<(Arc<Folder>, usize)>>, cards: &Cards) {
        for card in cards.list().iter().filter(|card| slices.contains_key(&card.index)) {
            let concerns_it = |(folder, slice): &(Arc<Folder>, usize)| {
                folder.limits.orders.residency.get() != Residency::Resident
                    || folder.limits.slices[*slice].ceiling().is_some()
            };
            if !self.known_cards.contains(&card.index)
                && slices[&card.index].iter().any(concerns_it)
                && let Ok(line) = cards.probe(card).second_line()
            {
                self.known_cards.insert(card.index);
                let _ = self.commands.send(Command::Card(card.index, card.bookable, line));
            }
        }
        slices.retain(|card, _| self.known_cards.contains(card));
        let _ = self.commands.send(Command::Slices(slices));
    }

    pub fn leave(&self, folder: &Path) {
        let _ = self.commands.send(Command::Leave(folder.into()));
    }

    pub fn hurry(&self, folder: &Path) {
        let _ = self.commands.send(Command::Hurry(folder.into()));
    }

    /// The answer is dropped once the report shows the order.
    pub fn order(&self, command: impl FnOnce(Receipt) -> Command) -> oneshot::Receiver<()> {
        let (receipt, answer) = oneshot::channel();
        let _ = self.commands.send(command(receipt));
        answer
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
    /// None before the first move.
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

    /// The ledgers are read before NVML, so an allocation in between counts twice and not never.
    fn look(&mut self, host_free: u64) -> Situation {
        let (now, bookable, pace) = (now(), self.bookable.0, self.pace.unwrap_or(1.0));
        let situation = Situation {
            now,
            bookable,
            free: bookable,
            host_free,
            is_restoring: false,
            is_settled: false,
            pace,
        };
        for (bytes, took) in self.trackers.iter_mut().filter_map(|tracker| tracker.look(&situation)) {
            // A tenant that drags out its move must not earn everyone endless turns.
            let pace = (took as f64 / expected_move(bytes) as f64).min(4.0);
            self.pace = Some(self.pace.map_or(pace, |earlier| earlier.midpoint(pace)));
        }
        let used =
            self.is_busy().then(|| self.nvml.ask(NVML_PATIENCE, |device| Ok(memory_of(device)?.used)).ok());
        let is_quiet =
            |tracker: &Tracker| !tracker.is_moving() && now - tracker.changed_at.min(now) > SETTLING;
        Situation {
            free: used.flatten().map_or(bookable, |used| bookable.saturating_sub(used)),
            // Where NVML does not answer, nobody is brought back.
            is_restoring: used == Some(None) || self.trackers.iter().any(Tracker::is_restoring),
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
            match next_step(&Vec::from_iter(self.trackers.iter().map(|tracker| tracker.member)), &situation) {
                _ if !is_needed => return,
                Step::Raise { member, ceiling } => {
                    self.trackers[member].member.note_raise(&situation);
                    self.trackers[member].set_ceiling(Some(ceiling));
                }
                Step::Trim => self.trackers.iter().for_each(Tracker::trim),
                Step::Evict(member) => self.trackers[member].evict(copying),
                Step::Restore(member) => self.trackers[member].order_in(),
                Step::Wait { hopeless } => {
                    let all = self.trackers.iter_mut().enumerate();
                    return all.for_each(|(at, tracker)| {
                        tracker.note_prospect(hopeless.contains(&at), situation.now)
                    });
                }
            }
        }
    }

    fn immovable(&self, host_free: u64) -> Bytes {
        let held = |is_stuck: bool| {
            let members =
                self.trackers.iter().map(|tracker| tracker.member).filter(|member| member.is_suspendable);
            members
                .filter(|member| (member.mobility == Mobility::Never) == is_stuck)
                .map(|member| member.on_card)
                .sum::<u64>()
        };
        Bytes(held(true) + held(false).saturating_sub(host_free))
    }
}

struct Thread {
    arbiter: ArbiterThread,
    free_host_memory: FreeHostMemory,
    findings: Arc<Mutex<Findings>>,
    cards: BTreeMap<u32, OverbookedCard>,
    /// As the arbiter was last told.
    suspended: BTreeSet<PathBuf>,
}

impl Thread {
    fn run(mut self, inbox: mpsc::Receiver<Command>) {
        loop {
            let trackers = || self.cards.values().flat_map(|card| &card.trackers);
            let pause = if self.cards.values().any(OverbookedCard::is_busy) { BUSY_LOOK } else { IDLE_LOOK };
            let first = match inbox.recv_timeout(if trackers().any(Tracker::may_be_away) {
                pause
            } else {
                Duration::MAX
            }) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let _awaited = Vec::from_iter(
                first.into_iter().chain(inbox.try_iter()).filter_map(|command| self.apply(command)),
            );
            if !self.cards.is_empty() {
                self.step();
            }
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

    /// Returns what somebody waits on until the next step has ended.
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
                    let tracker = |(folder, slice): (Arc<Folder>, usize)| {
                        let old = known.extract_if(.., |old| Arc::ptr_eq(&old.folder, &folder)).next();
                        old.unwrap_or_else(|| Tracker::new(folder, slice))
                    };
                    card.trackers = slices.remove(index).into_iter().flatten().map(tracker).collect();
                }
            }
            Command::Leave(folder) => {
                for card in self.cards.values_mut() {
                    if card.trackers.extract_if(.., |tracker| tracker.folder.path == folder).count() > 0 {
                        card.changed_at = now();
                    }
                }
                self.suspended.remove(&folder);
            }
            Command::Hurry(folder) => self.tracker(&folder)?.hurry(),
            Command::Suspend(folder, taken) => {
                self.step();
                let (host_free, copying) = (self.host_free(), self.copying_out());
                match self.tracker(&folder)? {
                    tracker if tracker.is_moving() && !tracker.is_restoring() => {}
                    tracker if tracker.member.on_card + copying > host_free => tracker.refuse_for_host(),
                    tracker if tracker.is_suspended() => {}
                    tracker => tracker.order_out(copying),
                }
                return Some(taken);
            }
            Command::Resume(folder, taken) => {
                return self.tracker(&folder).map(Tracker::call_back).and(Some(taken));
            }
        }
        None
    }

    fn step(&mut self) {
        let (host_free, mut copying, mut findings) =
            (self.host_free(), self.copying_out(), Findings::default());
        for (&index, card) in &mut self.cards {
            let elsewhere = copying - card.copying_out();
            card.make_room(host_free, elsewhere);
            copying = elsewhere + card.copying_out();
            findings.immovable.insert(index, card.immovable(host_free));
            for tracker in &mut card.trackers {
                let path = tracker.folder.path.clone();
                findings.tenants.extend(tracker.report().map(|report| (path.clone(), report)));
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
