//! The file that holds the cards, beside the stand-in libraries.

use crate::capacity::{Client, MAX_CARDS, SEATS};
use crate::card::SimulatedCard;
use crate::clock::{self, Nanos};
use crate::descriptors::Descriptors;
use crate::drivers::{DRIVERS, Driver, Simulated};
use crate::lock::Lock;
use crate::mig::Division;
use crate::sharing::MpsListing;
use crate::{dividing, namespaces, os};
use std::fs::{File, OpenOptions};
use std::path::{Path, PathBuf};
use std::{io, mem, sync::OnceLock};

pub const BOARD_FILE: &str = "board";

const REAP_PERIOD: Nanos = 10_000_000;
/// Measured: a killed process's memory is free within 75 ms, well after its locks have fallen.
/// The driver frees it as the process ends, so it is gone by the time that `wait` returns.
const MEMORY_LINGERS: Nanos = 60_000_000;

const HOST_MEMORY: u64 = 1 << 40;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    pid: u32,
    /// The thread that opened the driver.
    thread: u32,
    pid_namespace: u64,
    seen_alive_at: Nanos,
    /// The process is locked for a checkpoint, and not yet unlocked.
    is_locked: bool,
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CheckpointFault {
    #[default]
    None,
    Fails,
    Hangs,
    LosesData,
}

/// Departures from the measured card, for tests.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Quirks {
    /// NVML gives zero for every process's memory, as driver 560 did in a container.
    pub no_process_memory: bool,
    /// Added to NVML's pids, as when they are another namespace's.
    pub pid_offset: u32,
    pub instant_contexts: bool,
    /// Checkpoints and restores are so many times as fast as reported.
    pub checkpoint_speedup: u32,
    pub checkpoint_fault: CheckpointFault,
    /// NVML is part of a checkpoint. NVIDIA does not say whether its calls fail or block meanwhile.
    pub nvml_fails_while_locked: bool,
    /// The bytes that the simulated host has for checkpoints, in place of `HOST_MEMORY`.
    pub host_memory: u64,
    /// The NVML call that fails, by `call_number`, and its error.
    pub failure: (u64, u32),
    pub mps_listing: MpsListing,
    /// The driver takes a cgroup's memory limit, and does not enforce it.
    pub ignores_memory_limits: bool,
}

/// A hash of the call's name, since the board holds only numbers.
fn call_number(name: &str) -> u64 {
    name.bytes().fold(1, |number, byte| number.wrapping_mul(131).wrapping_add(byte.into()))
}

impl Quirks {
    pub fn failing(self, call: &str, error: u32) -> Self {
        Self { failure: (call_number(call), error), ..self }
    }

    pub fn error_of(&self, call: &str) -> Option<u32> {
        (self.failure.0 == call_number(call)).then_some(self.failure.1)
    }
}

#[repr(C)]
struct State {
    quirks: Quirks,
    driver: usize,
    /// The namespace in which the board was made. A process in any other counts as being in a container.
    pid_namespace: u64,
    descriptors: Descriptors,
    card_count: usize,
    /// From this place on, the board has never had a card or an instance.
    place_count: usize,
    instances_made: u8,
    failed_calls: u64,
    reaped_at: Nanos,
    processes: [Process; SEATS],
    cards: [SimulatedCard; MAX_CARDS],
}

#[repr(C)]
struct Shared {
    lock: Lock,
    state: State,
}

pub struct Board {
    shared: *mut Shared,
    path: PathBuf,
}

// SAFETY: the mapping is never unmapped, and is reached only under its lock.
unsafe impl Send for Board {}
// SAFETY: as for `Send`.
unsafe impl Sync for Board {}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}

/// Locks the byte of `file` that stands for the first free seat. That lock shows others that this process lives.
fn take_seat(processes: &[Process], file: &File) -> Option<Client> {
    for (client, process) in processes.iter().enumerate() {
        if process.pid == 0 && os::lock_for_life(file, client) {
            return Some(client);
        }
    }
    None
}

impl Board {
    /// Makes a board of up to `MAX_CARDS` cards at a path that nobody else uses yet.
    pub fn create(path: &Path, cards: &[Simulated], driver: &Driver) -> io::Result<Self> {
        // The file must not be sparse: a page that a full disk cannot supply later would kill the program.
        io::Write::write_all(&mut File::create_new(path)?, &vec![0; size_of::<Shared>()])?;
        let board = Self::open(path)?;
        board.locked(|state| {
            state.driver = DRIVERS.iter().position(|known| known == driver).unwrap_or(0);
            state.pid_namespace = namespaces::own();
            state.descriptors = Descriptors::unused_range();
            state.card_count = cards.len().min(MAX_CARDS);
            state.place_count = state.card_count;
            for (index, (card, simulated)) in state.cards.iter_mut().zip(cards).enumerate() {
                card.index = index;
                card.wiring = simulated.wiring;
                card.model = simulated.model.number();
                card.timeline.behaviour = simulated.behaviour;
                card.compute_mode = simulated.compute_mode;
            }
        });
        for (index, card) in cards.iter().enumerate() {
            if card.division.profiles().count() > 0 {
                board.divide(index, Some(card.division)).map_err(io::Error::other)?;
            }
        }
        Ok(board)
    }

    /// Gives the cards UUIDs that another machine's do not have. The hash is FNV-1a, since Rust's own may change
    /// between releases.
    pub fn name_machine(&self, name: &str) {
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let machine = name.bytes().fold(0xcbf2_9ce4_8422_2325, mix);
        self.locked(|state| state.cards.iter_mut().for_each(|card| card.machine = machine));
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let shared = os::map(&open(path)?, size_of::<Shared>())?.cast();
        Ok(Self { shared, path: std::path::absolute(path)? })
    }

    /// The board in the folder of the calling library.
    pub fn beside_library() -> Option<&'static Self> {
        static BOARD: OnceLock<Board> = OnceLock::new();
        if let Some(board) = BOARD.get() {
            return Some(board);
        }
        // The board is opened outside `get_or_init`. Finding its path takes the loader's lock, which a thread
        // that waits for `BOARD` may hold.
        let path = os::own_path()?.with_file_name(BOARD_FILE);
        let board = Self::open(&path).ok()?;
        Some(BOARD.get_or_init(|| board))
    }

    fn lock(&self) -> &Lock {
        // SAFETY: the mapping is never unmapped.
        unsafe { &(*self.shared).lock }
    }

    fn locked<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: the lock makes the reference exclusive, except against a holder that has lost it. The
        // state is plain numbers, and any of them is valid.
        self.lock().hold(|| action(unsafe { &mut (*self.shared).state }))
    }

    pub fn quirks(&self) -> Quirks {
        self.locked(|state| state.quirks)
    }

    pub fn set_quirks(&self, quirks: Quirks) {
        self.locked(|state| state.quirks = quirks);
    }

    pub fn driver(&self) -> &'static Driver {
        &DRIVERS[self.locked(|state| state.driver)]
    }

    pub fn descriptors(&self) -> Descriptors {
        self.locked(|state| state.descriptors)
    }

    pub fn is_in_container(&self) -> bool {
        self.locked(|state| state.pid_namespace) != namespaces::own()
    }

    pub fn card_count(&self) -> usize {
        self.locked(|state| state.card_count)
    }

    /// Returns the places of the real cards, and of the instances of cards that are in MIG mode.
    pub fn places(&self) -> Vec<usize> {
        self.locked(|state| {
            let is_shown = |card: &SimulatedCard| {
                card.instance().is_some_and(|own| state.cards[own.parent].condition.is_in_mig_mode)
            };
            let instances =
                (state.card_count..state.place_count).filter(|&place| is_shown(&state.cards[place]));
            (0..state.card_count).chain(instances).collect()
        })
    }

    /// Divides a card as `nvidia-smi mig` would. A `division` of None switches MIG off.
    pub fn divide(&self, index: usize, division: Option<Division>) -> Result<(), String> {
        self.refresh();
        self.locked(|state| {
            self.reap(state, clock::now());
            dividing::divide(&mut state.cards, state.card_count, index, division, &mut state.instances_made)?;
            let last = state.cards.iter().rposition(|card| card.instance().is_some());
            state.place_count = state.place_count.max(last.map_or(0, |last| last + 1));
            Ok(())
        })
    }

    /// `pid` is the process's number in the caller's namespace.
    pub fn client_with_pid(&self, pid: u32) -> Option<Client> {
        let processes = self.locked(|state| state.processes);
        processes.iter().position(|process| {
            process.pid != 0 && namespaces::translate(process.pid_namespace, process.pid) == Some(pid)
        })
    }

    pub fn note_failed_call(&self) {
        self.locked(|state| state.failed_calls += 1);
    }

    /// Counts the driver's calls that have failed, in all processes. A debugger would report each.
    pub fn failed_calls(&self) -> u64 {
        self.locked(|state| state.failed_calls)
    }

    pub fn set_locked(&self, client: Client, is_locked: bool) {
        self.locked(|state| state.processes[client].is_locked = is_locked);
    }

    pub fn is_caller_locked(&self) -> bool {
        let pid = std::process::id();
        let is_locked_caller = |process: &Process| {
            process.is_locked && process.pid == pid && process.pid_namespace == namespaces::own()
        };
        self.locked(|state| state.processes.iter().any(is_locked_caller))
    }

    /// Returns the bytes that the simulated host has left, or None if checkpoints take more than it has.
    pub fn host_free(&self) -> Option<u64> {
        self.locked(|state| {
            let all = state.cards[..state.place_count].iter().flat_map(|card| &card.memory);
            let total = if state.quirks.host_memory == 0 { HOST_MEMORY } else { state.quirks.host_memory };
            total.checked_sub(all.map(|process| process.on_host).sum())
        })
    }

    /// Runs `action` on a card as it is at this instant.
    pub fn card<T>(&self, index: usize, action: impl FnOnce(&mut SimulatedCard) -> T) -> T {
        self.locked(|state| {
            let now = clock::now();
            state.cards[index].timeline.advance(now);
            self.reap(state, now);
            action(&mut state.cards[index])
        })
    }

    /// Makes the next look at a card notice every process that has ended.
    pub fn refresh(&self) {
        self.locked(|state| state.reaped_at = 0);
    }

    /// Measured: NVML gives pids as the caller's namespace has them, and leaves out those that it lacks.
    pub fn pid(&self, client: Client) -> Option<u32> {
        let Process { pid, thread, pid_namespace, .. } = self.locked(|state| state.processes[client]);
        let process = namespaces::translate(pid_namespace, pid)?;
        match self.driver().lists_threads() && thread != pid {
            true => namespaces::translate_thread(pid_namespace, process, thread),
            false => Some(process),
        }
    }

    /// Makes the calling process a client of the driver, until it ends.
    pub fn join(&self) -> Option<Client> {
        let file = open(&self.path).ok()?;
        self.locked(|state| {
            let now = clock::now();
            // A predecessor may have ended since the last look.
            state.reaped_at = 0;
            self.reap(state, now);
            let client = take_seat(&state.processes, &file)?;
            state.processes[client] = Process {
                pid: std::process::id(),
                thread: os::thread_id(),
                pid_namespace: namespaces::own(),
                seen_alive_at: now,
                is_locked: false,
            };
            // Reported: a forked child keeps its parent's memory alive, through the descriptors that it inherits.
            mem::forget(file);
            Some(client)
        })
    }

    /// Drops the work of the processes that have ended, and frees their memory and seats.
    fn reap(&self, state: &mut State, now: Nanos) {
        if now.abs_diff(state.reaped_at) < REAP_PERIOD {
            return;
        }
        state.reaped_at = now;
        let Ok(file) = open(&self.path) else { return };
        for (client, process) in state.processes.iter_mut().enumerate() {
            if process.pid == 0 {
                continue;
            }
            // Only an ended process's seat can be locked. While we hold that lock, no newcomer takes the seat.
            if !os::lock(&file, client) {
                process.seen_alive_at = now;
                continue;
            }
            let cards = &mut state.cards[..state.place_count];
            cards.iter_mut().for_each(|card| card.abandon_work(client));
            let is_gone = process.pid_namespace == namespaces::own() && !os::exists(process.pid);
            if now.abs_diff(process.seen_alive_at) >= MEMORY_LINGERS || is_gone {
                cards.iter_mut().for_each(|card| card.vacate(client));
                process.pid = 0;
            }
            os::unlock(&file, client);
        }
        for card in &mut state.cards[..state.place_count] {
            card.drop_unused_exports(state.descriptors);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::MIB;

    #[test]
    fn two_mappings_share_one_set_of_mixed_cards() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(BOARD_FILE);
        let first =
            Board::create(&path, &["t4", "H100"].map(|key| key.parse().unwrap()), &DRIVERS[0]).unwrap();
        let second = Board::open(&path).unwrap();
        let clients = [first.join().unwrap(), second.join().unwrap()];
        assert_ne!(clients[0], clients[1]);
        assert!(first.card(0, |card| card.take(clients[0], 10_000 * MIB)));
        assert!(!second.card(0, |card| card.take(clients[1], 10_000 * MIB)));
        assert!(second.card(1, |card| card.take(clients[1], 10_000 * MIB)));
    }

    #[test]
    fn a_newcomer_finds_the_memory_of_a_process_that_has_just_ended() {
        let folder = tempfile::tempdir().unwrap();
        let board =
            Board::create(&folder.path().join(BOARD_FILE), &["t4".parse().unwrap()], &DRIVERS[0]).unwrap();
        let mut ended = std::process::Command::new("true").spawn().unwrap();
        ended.wait().unwrap();
        board.locked(|state| {
            state.reaped_at = clock::now();
            state.processes[1] = Process {
                pid: ended.id(),
                thread: 0,
                pid_namespace: namespaces::own(),
                seen_alive_at: state.reaped_at,
                is_locked: false,
            };
            assert!(state.cards[0].take(1, 10_000 * MIB));
        });
        let client = board.join().unwrap();
        assert!(board.card(0, |card| card.take(client, 10_000 * MIB)));
    }
}
