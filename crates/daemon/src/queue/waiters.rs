//! The waiting jobs, each with a file for the next daemon and a FIFO on which its process sleeps.
//!
//! So a waiting job holds no connection, and costs the daemon no descriptor.

use crate::error::{Error, OnPath};
use crate::os::processes::ProcessId;
use crate::state::files::{read_stored, set_mode};
use crate::tenants::record::Record;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_admin::Home;
use gpuslice_allocation::Candidate;
use nix::{libc, sys::stat::Mode, unistd::mkfifo};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

const FOLDER: &str = "queue";
pub const MOST_PER_USER: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub struct Waiter {
    version: u32,
    /// A secret, which keeps other users from its FIFO.
    pub id: String,
    /// Without slices.
    pub record: Record,
    pub candidate: Candidate,
    /// The cards as the job names them, which gives them their order.
    pub named_cards: Option<String>,
}

impl Waiter {
    pub fn new(record: Record, candidate: Candidate, named_cards: Option<String>) -> Self {
        Self {
            version: FORMAT_VERSION,
            id: uuid::Uuid::new_v4().simple().to_string(),
            record,
            candidate,
            named_cards,
        }
    }
}

pub struct Queue {
    home: Home,
    /// By user, each one's oldest first. None is empty.
    by_user: BTreeMap<u32, VecDeque<Waiter>>,
}

impl Queue {
    /// `is_served` tells those that the last daemon admitted, but did not live to wake.
    pub fn load(home: Home, boot_id: &str, is_served: impl Fn(&Record) -> bool) -> Result<Self, Error> {
        let (folder, mut own, mut found) =
            (home.subfolder(FOLDER)?, Self { home, by_user: BTreeMap::new() }, Vec::new());
        let paths = fs::read_dir(&folder).on("list", &folder)?.flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension().is_some()).collect::<Vec<_>>() {
            match read_stored::<Waiter>(&path)?
                .filter(|waiter| waiter.record.boot_id == boot_id && !is_served(&waiter.record))
            {
                Some(waiter) => found.push(waiter),
                None => own.wake(&path.file_stem().unwrap_or_default().to_string_lossy()),
            }
        }
        found.sort_by_key(|waiter| (waiter.candidate.queued_at, waiter.record.first_process.pid));
        found.into_iter().for_each(|waiter| own.push(waiter));
        Ok(own)
    }

    fn fifo(&self, id: &str) -> PathBuf {
        self.home.path().join(FOLDER).join(id)
    }

    pub fn is_empty(&self) -> bool {
        self.by_user.is_empty()
    }

    pub fn users(&self) -> impl Iterator<Item = (u32, &VecDeque<Waiter>)> {
        self.by_user.iter().map(|(uid, waiters)| (*uid, waiters))
    }

    pub fn of_user(&self, uid: u32) -> impl DoubleEndedIterator<Item = &Waiter> {
        self.by_user.get(&uid).into_iter().flatten()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.by_user.values().flatten()
    }

    /// Only in memory, until it is stored.
    pub fn push(&mut self, waiter: Waiter) {
        self.by_user.entry(waiter.record.uid).or_default().push_back(waiter);
    }

    /// Returns its FIFO. A power cut ends the job too, so nothing is synced.
    pub fn store(&self, waiter: &Waiter) -> Result<PathBuf, Error> {
        let fifo = self.fifo(&waiter.id);
        if !fifo.exists() {
            self.home.subfolder(FOLDER)?;
            let file = fifo.with_extension("json");
            fs::write(&file, serde_json::to_vec(waiter).on("write", &file)?).on("write", &file)?;
            mkfifo(&fifo, Mode::empty()).on("create", &fifo)?;
            set_mode(&fifo, 0o666)?;
        }
        Ok(fifo)
    }

    /// The byte is written after the name has gone, so a process either reads it or cannot open the FIFO.
    fn wake(&self, id: &str) {
        let fifo = self.fifo(id);
        let opened = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo);
        let _ = (
            fs::remove_file(fifo.with_extension("json")),
            fs::remove_file(fifo),
            opened.and_then(|mut fifo| fifo.write(b"!")),
        );
    }

    /// Wakes its process, which then asks again.
    pub fn remove(&mut self, uid: u32, id: &str) -> Option<Waiter> {
        let waiters = self.by_user.get_mut(&uid)?;
        let waiter = waiters.remove(waiters.iter().position(|waiter| waiter.id == id)?)?;
        self.by_user.retain(|_, waiters| !waiters.is_empty());
        self.wake(id);
        Some(waiter)
    }

    pub fn remove_where(&mut self, mut is_meant: impl FnMut(usize, &Waiter) -> bool) -> Vec<Waiter> {
        let mut removed = Vec::new();
        for waiters in self.by_user.values_mut() {
            let positions: Vec<usize> =
                (0..waiters.len()).filter(|&position| is_meant(position, &waiters[position])).collect();
            removed.extend(positions.into_iter().rev().filter_map(|position| waiters.remove(position)));
        }
        self.by_user.retain(|_, waiters| !waiters.is_empty());
        removed.iter().for_each(|waiter| self.wake(&waiter.id));
        removed
    }

    /// Drops jobs whose process has ended. The exact look is dear, so it is for each user's first `exactly`.
    pub fn drop_ended(&mut self, exactly: usize, all_others: bool) {
        let has_ended = |position, process: ProcessId| {
            if position < exactly { process.has_ended() } else { all_others && !process.may_be_running() }
        };
        self.remove_where(|position, waiter| {
            waiter.record.first_process != ProcessId::NONE && has_ended(position, waiter.record.first_process)
        });
    }
}
