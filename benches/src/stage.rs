//! A daemon of our own in a temporary folder, and workers on one of its cards.

use crate::workers::Progress;
use anyhow::{Context, Result, bail, ensure};
use gpuslice_node::{self as node, Client, Home, api};
use nix::sys::{prctl, signal::Signal};
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs::File, path::PathBuf, thread};

const POLL: Duration = Duration::from_millis(10);
const LONGEST_SETTLING: Duration = Duration::from_secs(10);
const LONGEST_START: Duration = Duration::from_secs(60);

/// A child process that ends with this value, or with this thread.
pub struct Process {
    pub child: Child,
    errors: File,
}

impl Process {
    #[allow(unsafe_code)]
    pub fn start(command: &mut Command) -> Result<Self> {
        let errors = tempfile::tempfile()?;
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn();
        Ok(Self {
            child: child.with_context(|| format!("cannot start {:?}", command.get_program()))?,
            errors,
        })
    }

    /// What it has written to stderr.
    pub fn errors(&mut self) -> String {
        let mut text = String::new();
        let _ = self.errors.rewind().and_then(|()| self.errors.read_to_string(&mut text));
        text.trim().into()
    }

    fn failure(&mut self, what: impl std::fmt::Display) -> anyhow::Error {
        let errors = self.errors();
        anyhow::anyhow!(
            "{what}: {}",
            errors.lines().last().unwrap_or("no message").trim_start_matches("gpuslice: ")
        )
    }

    fn ensure_running(&mut self) -> Result<()> {
        self.child
            .try_wait()?
            .map_or(Ok(()), |status| Err(self.failure(format!("a process ended early ({status})"))))
    }

    /// Waits for it to succeed, and returns its stdout.
    pub fn finish(&mut self, limit: Duration) -> Result<String> {
        let (stdout, began) = (self.child.stdout.take().context("stdout is taken")?, Instant::now());
        let reader = thread::spawn(move || std::io::read_to_string(stdout));
        loop {
            match self.child.try_wait()? {
                Some(status) if status.success() => {
                    return Ok(reader.join().expect("reading does not panic")?);
                }
                Some(status) => return Err(self.failure(status)),
                None if began.elapsed() > limit => {
                    return Err(self.failure(format!("no end after {limit:?}")));
                }
                None => thread::sleep(POLL),
            }
        }
    }

    /// The JSON on its last line.
    pub fn answer<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        Ok(serde_json::from_str(self.finish(limit)?.lines().last().unwrap_or_default())?)
    }

    /// The JSON on its first line. The process goes on.
    pub fn first_line<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        BufReader::new(self.child.stdout.as_mut().context("stdout is taken")?).read_line(&mut line)?;
        serde_json::from_str(&line).map_err(|_| self.failure("no answer"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// A worker that reports its progress.
pub struct Running {
    pub process: Process,
    reports: Arc<Mutex<Vec<Progress>>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let (mut process, reports) = (Process::start(command)?, Arc::<Mutex<Vec<Progress>>>::default());
        let (lines, sink) = (
            BufReader::new(process.child.stdout.take().context("stdout is taken")?).lines(),
            reports.clone(),
        );
        thread::spawn(move || {
            for progress in lines.map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok()) {
                sink.lock().expect("no holder panics").push(progress);
            }
        });
        Ok(Self { process, reports })
    }

    pub fn reports(&self) -> Vec<Progress> {
        self.reports.lock().expect("no holder panics").clone()
    }

    pub fn wait_until_ready(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.reports().is_empty() {
            self.process.ensure_running()?;
            ensure!(began.elapsed() < LONGEST_START, "a worker did not start within {LONGEST_START:?}");
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Work per second between its first and last reports from `since` on.
    pub fn rate(&mut self, since: u64) -> Result<f64> {
        self.process.ensure_running()?;
        let mut reports = self.reports();
        reports.retain(|progress| progress.at >= since);
        let [first, .., last] = reports[..] else { return Ok(0.0) };
        Ok((last.work - first.work) as f64 * 1e9 / (last.at - first.at) as f64)
    }
}

pub struct Stage {
    pub daemon: Process,
    home: tempfile::TempDir,
    program: PathBuf,
    pub status: api::StatusResponse,
    /// The one with the most free memory.
    pub card: api::Card,
}

fn free_memory(card: &api::Card) -> u64 {
    card.memory_bookable_bytes.saturating_sub(card.memory_foreign_bytes)
}

impl Stage {
    /// On the machine's cards, unless there is no driver or a card to simulate is named.
    pub fn new(simulate: Option<&str>) -> Result<Self> {
        let simulate = simulate.or_else(|| (!node::has_driver()).then_some("h100"));
        let (home, program) =
            (tempfile::Builder::new().prefix("gpuslice-").tempdir()?, std::env::current_exe()?);
        let mut command = Command::new(&program);
        node::leave_slice(command.env(Home::VARIABLE, home.path()).arg("daemon"));
        let mut daemon =
            Process::start(command.args(simulate.iter().flat_map(|cards| ["--simulate", cards])))?;
        let status = loop {
            daemon.ensure_running()?;
            match Client::connect(&Home::at(home.path())?) {
                Err(node::Error::NoDaemon(_)) => {}
                client => break client?.status()?,
            }
        };
        let Some(card) = status.cards.iter().rev().max_by_key(|card| free_memory(card)).cloned() else {
            bail!("there is no card")
        };
        Ok(Self { daemon, home, program, status, card })
    }

    pub fn free_mib(&self) -> usize {
        (free_memory(&self.card) >> 20) as usize
    }

    pub fn hardware(&self) -> String {
        if self.status.simulated {
            self.card.name.clone()
        } else {
            format!("{}, driver {}", self.card.name, self.status.driver_version)
        }
    }

    fn client(&self) -> Result<Client> {
        Ok(Client::connect(&Home::at(self.home.path())?)?)
    }

    /// Waits until the card is as it was at the start: memory outlasts the process that held it.
    pub fn settle(&self) -> Result<()> {
        let (client, began) = (self.client()?, Instant::now());
        let is_clear = |card: &api::Card| {
            card.uuid != self.card.uuid
                || (card.slices == 0 && card.memory_foreign_bytes <= self.card.memory_foreign_bytes)
        };
        while !client.status()?.cards.iter().all(is_clear) {
            ensure!(
                began.elapsed() < LONGEST_SETTLING,
                "other programs use the card; run this on an idle one"
            );
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// A command on the card, with no shim.
    pub fn bare(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        node::leave_slice(&mut command);
        command.env(Home::VARIABLE, self.home.path()).env("CUDA_VISIBLE_DEVICES", &self.card.uuid);
        self.status.simulator.iter().for_each(|simulator| node::enter_simulator(&mut command, simulator));
        command
    }

    /// `gpuslice run`, up to the command.
    pub fn slice(&self, mib: usize, core: Option<u32>) -> Command {
        let mut command = self.bare(&self.program);
        command
            .args(["run", &format!("--memory={mib}Mi")])
            .args(core.map(|core| format!("--core={core}")))
            .arg("--");
        command
    }

    /// One of this binary's hidden commands, on the bare card.
    pub fn own_bare(&self, words: &[&str]) -> Command {
        let mut command = self.bare(&self.program);
        command.args(words);
        command
    }

    /// One of this binary's hidden commands, in a slice.
    pub fn own_in_slice(&self, mib: usize, core: Option<u32>, words: &[&str]) -> Command {
        let mut command = self.slice(mib, core);
        command.arg(&self.program).args(words);
        command
    }
}
