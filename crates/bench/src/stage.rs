//! A daemon of our own in a temporary folder, and commands on one of its cards.

use crate::deadline;
use crate::process::{POLL, Process};
use anyhow::{Result, bail, ensure};
use gpuslice_admin::{Client, Home, api, environment};
use gpuslice_timeshare::Policy;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{path::Path, path::PathBuf, thread};

const LONGEST_START: Duration = Duration::from_secs(60);
const LONGEST_SETTLING: Duration = Duration::from_secs(10);
/// Removes the folder once our end of its stdin closes, however we end. A dying daemon may still be writing there.
const JANITOR: &str = r#"read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;

pub struct Stage {
    pub daemon: Process,
    home: tempfile::TempDir,
    /// There is no janitor where there is no shell, as in the image, whose files end with its container.
    _janitor: Option<Child>,
    simulate: Option<String>,
    pub program: PathBuf,
    pub status: api::StatusResponse,
    /// Of the cards that the user allows, this is the one with the most free memory.
    pub card: api::Card,
}

/// The card has the parallel policy for as long as this lives.
pub struct Parallel<'a>(&'a Stage);

impl Drop for Parallel<'_> {
    /// Waits for the tenants to end first, since a card keeps the parallel policy while it has any.
    fn drop(&mut self) {
        // A destructor cannot fail. The next `settle` reports a card that stays in use, or a daemon that is gone.
        let _ = self.0.settle().and_then(|()| self.0.choose(Policy::default()));
    }
}

fn free_memory(card: &api::Card) -> u64 {
    card.memory_bookable_bytes.saturating_sub(card.memory_foreign_bytes)
}

fn start_janitor(folder: &Path) -> std::io::Result<Child> {
    let mut janitor = Command::new("sh");
    janitor.args(["-c", JANITOR, "sh"]).arg(folder).process_group(0);
    janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// Waits until the daemon answers.
fn first_status(daemon: &mut Process, home: &Path) -> Result<api::StatusResponse> {
    let began = Instant::now();
    loop {
        daemon.ensure_running()?;
        ensure!(!deadline::is_over(began, LONGEST_START), "the daemon did not start");
        match Client::connect(&Home::at(home)?) {
            Err(gpuslice_admin::Error::NoDaemon(_)) => {}
            client => return Ok(client?.status()?),
        }
    }
}

impl Stage {
    /// Starts a daemon on the machine's cards, unless there is no driver or a card to simulate is named.
    pub fn new(simulate: Option<&str>) -> Result<Self> {
        Self::with(simulate, &[])
    }

    /// Starts a second daemon on the same cards, which overbooks them. The inner error says why it cannot.
    pub fn overbooked(&self) -> Result<Result<Self, String>> {
        let own = Self::with(self.simulate.as_deref(), &["--overbook=5"])?;
        if let Some(reason) = &own.card.cannot_suspend {
            return Ok(Err(format!("the card cannot suspend: {reason}")));
        }
        Ok(Ok(own))
    }

    fn with(simulate: Option<&str>, options: &[&str]) -> Result<Self> {
        let simulate = simulate.or_else(|| (!gpuslice_daemon::has_driver()).then_some("h100"));
        let home = tempfile::Builder::new().prefix("gpuslice-").tempdir()?;
        let program = std::env::current_exe()?;
        let _janitor = start_janitor(home.path()).ok();
        let mut command = Command::new(&program);
        command.env(Home::VARIABLE, home.path()).arg("daemon").args(options);
        environment::leave_slice(&mut command);
        if let Some(cards) = simulate {
            command.args(["--simulate", cards]);
        }
        let mut daemon = Process::start(&mut command)?;
        let status = first_status(&mut daemon, home.path())?;
        let allowed = environment::candidate_cards().filter(|_| simulate.is_none());
        let is_usable = |card: &&api::Card| {
            card.fault.is_none()
                && allowed
                    .as_ref()
                    .is_none_or(|list| gpuslice_daemon::place_in(list, card.index, &card.uuid).is_some())
        };
        let usable = status.cards.iter().rev().filter(is_usable);
        let Some(card) = usable.max_by_key(|card| free_memory(card)).cloned() else {
            let troubles: String = status.remarks().map(|remark| format!("; {}", remark.finding)).collect();
            let among = allowed.map_or(String::new(), |list| format!(" among CUDA_VISIBLE_DEVICES={list:?}"));
            bail!("no card can be used{among}{troubles}")
        };
        Ok(Self { daemon, home, _janitor, simulate: simulate.map(String::from), program, status, card })
    }

    fn choose(&self, policy: Policy) -> Result<()> {
        Ok(self.client()?.set_policy(policy, vec![self.card.uuid.clone()])?)
    }

    /// The error says why the daemon cannot run MPS.
    pub fn parallel(&self) -> Result<Parallel<'_>> {
        self.choose(Policy::Parallel)?;
        Ok(Parallel(self))
    }

    /// An empty folder that does not outlast this process.
    pub fn folder(&self) -> Result<tempfile::TempDir> {
        Ok(tempfile::tempdir_in(self.home.path())?)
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

    pub fn client(&self) -> Result<Client> {
        Ok(Client::connect(&Home::at(self.home.path())?)?)
    }

    /// Waits until the card is as it was at the start: memory outlasts the process that held it.
    pub fn settle(&self) -> Result<()> {
        let client = self.client()?;
        let began = Instant::now();
        let is_clear = |card: &api::Card| {
            card.uuid != self.card.uuid
                || (card.slices == 0 && card.memory_foreign_bytes <= self.card.memory_foreign_bytes)
        };
        while !client.status()?.cards.iter().all(is_clear) {
            ensure!(
                !deadline::is_over(began, LONGEST_SETTLING),
                "other programs use the card; run this on an idle one"
            );
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// A command on the card, with no shim.
    pub fn bare(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        environment::leave_slice(&mut command);
        command.env(Home::VARIABLE, self.home.path()).env("CUDA_VISIBLE_DEVICES", &self.card.uuid);
        if let Some(simulator) = &self.status.simulator {
            environment::enter_simulator(&mut command, simulator);
        }
        command
    }

    /// `gpuslice run`, up to the command.
    pub fn slice(&self, mib: usize, core: Option<u32>) -> Command {
        let mut command = self.bare(&self.program);
        command.args(["run", &format!("--memory={mib}Mi")]);
        if let Some(core) = core {
            command.arg(format!("--core={core}"));
        }
        command.arg("--");
        command
    }

    /// `gpuslice run --suspendable`, up to the command.
    pub fn suspendable(&self, name: &str, mib: usize) -> Command {
        self.own_bare(&["run", "--suspendable", "--name", name, &format!("--memory={mib}Mi"), "--"])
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
