//! Moves real processes to the host and back, in each setting that overbooking relies on.

use crate::report::{Report, SKIPPED};
use anyhow::{Context, Result, ensure};
use gpuslice_admin::api::Suspension;
use gpuslice_bench::{deadline, process::Process, stage::Stage};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, path::Path, sync::mpsc, thread};

const NAME: &str = "notebook";
const QUOTA_MIB: usize = 4096;
const DATA_MIB: u64 = 1024;
const LIMIT: Duration = Duration::from_secs(20);
const TORCH: &str = include_str!("suspension.py");
/// This script hides the device nodes of all cards but one, as a container does, and then runs its arguments.
const ONE_CARD: &str = r#"for node in /dev/nvidia[0-9]*; do
  [ ! -e "$node" ] || [ "$node" = "/dev/nvidia$0" ] || mount --bind /dev/null "$node"
done; exec "$@""#;

struct Notebook<'a> {
    stage: &'a Stage,
    process: Process,
}

impl<'a> Notebook<'a> {
    fn start(stage: &'a Stage, finish: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        stage.settle()?;
        let mut process = Process::start(finish(&mut stage.suspendable(NAME, QUOTA_MIB)))?;
        ensure!(process.first_line::<bool>()?, "it was refused its memory");
        Ok(Self { stage, process })
    }

    /// Starts `gpuslice worker notebook`, behind the words of `prefix`.
    fn own(stage: &'a Stage, program: &Path, prefix: &[&str]) -> Result<Self> {
        Self::start(stage, |command| {
            command.args(prefix).arg(program).args(["worker", "notebook", &DATA_MIB.to_string()])
        })
    }

    fn shown(&self) -> Result<Suspension> {
        let mut status = self.stage.client()?.status()?;
        let tenant = status.tenants.pop();
        tenant.and_then(|tenant| tenant.suspension).context("it is not suspendable")
    }

    fn tell(&mut self, line: &str) -> Result<()> {
        let (went_well, _): (bool, f64) = self.process.ask(line, LIMIT)?;
        ensure!(went_well, "{line:?} failed, or found its data changed");
        Ok(())
    }

    fn suspend(&self) -> Result<()> {
        let client = self.stage.client()?;
        let asker = client.clone();
        let (answer, outcome) = mpsc::channel();
        thread::spawn(move || {
            let suspended = asker.suspend(NAME);
            // Nobody listens once the wait below has run out.
            let _ = answer.send(suspended);
        });
        outcome
            .recv_timeout(LIMIT.min(deadline::time_left()))
            .context("its move to the host did not end")??;
        let began = Instant::now();
        let used = || {
            let status = client.status()?;
            let card = status.cards.iter().find(|card| card.uuid == self.stage.card.uuid);
            anyhow::Ok(card.and_then(|card| card.memory_used_bytes))
        };
        while used()?.unwrap_or(u64::MAX) > self.stage.card.memory_foreign_bytes + (64 << 20) {
            ensure!(!deadline::is_over(began, LIMIT), "its memory has not left the card");
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Suspends the notebook, and has `call` wake it.
    fn cycle(mut self, call: &str) -> Result<String> {
        self.suspend()?;
        self.tell("free")?;
        let polling =
            if self.shown()?.state == "suspended" { "" } else { "; asking for free memory wakes it" };
        self.tell(call)?;
        self.tell("work")?;
        let Suspension { moves_out, moves_in, .. } = self.shown()?;
        let [out, back] = [moves_out, moves_in].map(|moves| moves.unwrap_or_default().last_seconds);
        Ok(format!("out in {out:.2} s, and back in {back:.2} s{polling}"))
    }
}

/// The copy must be the process's own memory, since that is what its cgroup is charged for.
fn host_charge(stage: &Stage) -> Result<String> {
    let notebook = Notebook::own(stage, &stage.program, &[])?;
    let own_mib = || -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", notebook.process.child.id()))?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<u64>().ok());
        Ok(kib.context("the kernel gives no size")? / 1024)
    };
    let before = own_mib()?;
    notebook.suspend()?;
    let grown = own_mib()?.saturating_sub(before);
    let counted = notebook.shown()?.memory_on_host_bytes >> 20;
    ensure!(grown <= counted + 128, "the process grew by {grown} MiB, and room is kept for only {counted}");
    Ok(format!("the process grew by {grown} MiB, for {counted} MiB on the card"))
}

/// The shim answers a monitor's questions by itself, and must wake the process for others, such as the card's name.
fn nvml_answers(stage: &Stage) -> Result<String> {
    let mut notebook = Notebook::own(stage, &stage.program, &[])?;
    notebook.suspend()?;
    notebook.tell("monitor")?;
    ensure!(notebook.shown()?.state == "suspended", "asking for memory and utilisation woke it");
    notebook.tell("name")?;
    notebook.tell("work")?;
    Ok(String::new())
}

/// With no daemon to ask, the shim has a child process ask NVML whether the card has room.
fn without_daemon(stage: &Stage) -> Result<String> {
    let mut notebook = Notebook::own(stage, &stage.program, &[])?;
    notebook.suspend()?;
    let daemon = Pid::from_raw(stage.daemon.child.id() as i32);
    kill(daemon, Signal::SIGSTOP)?;
    let woken = notebook.tell("work");
    kill(daemon, Signal::SIGCONT)?;
    woken.map(|()| String::new())
}

fn stays_resident(stage: &Stage) -> Result<String> {
    let mut notebook = Notebook::own(stage, &stage.program, &[])?;
    notebook.tell("managed")?;
    ensure!(stage.client()?.suspend(NAME).is_err(), "it was suspended");
    notebook.tell("work")?;
    Ok(String::new())
}

fn can_run(words: &[&str]) -> bool {
    let Ok(mut process) = Process::start(Command::new(words[0]).args(&words[1..])) else { return false };
    process.finish(LIMIT).is_ok()
}

fn without_root(stage: &Stage) -> Result<String> {
    let prefix = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    if !nix::unistd::geteuid().is_root() || !can_run(&[&prefix[..], &["true"]].concat()) {
        return Ok(format!("{SKIPPED}, as it takes root and setpriv to become another user"));
    }
    // That user may not be able to reach this binary, or the daemon's folder.
    let folder = stage.folder()?;
    let program = folder.path().join("gpuslice");
    fs::copy(&stage.program, &program)?;
    for path in folder.path().ancestors().take(2) {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
    }
    Notebook::own(stage, &program, &prefix)?.cycle("work")
}

fn in_container(stage: &Stage) -> Result<String> {
    let unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
    if !can_run(&[&unshare[..], &["true"]].concat()) {
        return Ok(format!("{SKIPPED}, as it takes root and unshare to make namespaces"));
    }
    let minor = match stage.status.simulated {
        true => stage.card.index,
        false => nvml_wrapper::Nvml::init()?.device_by_uuid(&*stage.card.uuid)?.minor_number()?,
    };
    let minor = minor.to_string();
    let prefix = [&unshare[..], &["sh", "-c", ONE_CARD, &minor]].concat();
    Notebook::own(stage, &stage.program, &prefix)?.cycle("work")
}

fn with_torch(stage: &Stage, python: &Path, allocator: &str, words: &[&str]) -> Result<String> {
    if stage.status.simulated || !can_run(&[&python.to_string_lossy(), "-c", "import torch"]) {
        return Ok(format!("{SKIPPED}, as it needs a real card, and PyTorch in --python"));
    }
    Notebook::start(stage, |command| {
        command.env("PYTORCH_CUDA_ALLOC_CONF", allocator).arg(python).args(["-c", TORCH]).args(words)
    })?
    .cycle("work")
}

pub fn record(stage: &Stage, python: &Path, report: &mut Report) -> Result<()> {
    let method = "Each holds data and a CUDA graph, is moved to the host, and wakes by its next call.";
    report.table("Suspension", method, ["Check", "Result"])?;
    let stage = &match stage.overbooked()? {
        Ok(stage) => stage,
        Err(reason) if reason.contains("or newer") => {
            return report.check("all", || Ok(format!("{SKIPPED}, as {reason}")));
        }
        Err(reason) => return report.check("the daemon's own trial", || Err(anyhow::Error::msg(reason))),
    };
    let woken_by = |call| Notebook::own(stage, &stage.program, &[])?.cycle(call);
    report.check("a graph's launch", || woken_by("work"))?;
    report.check("NVML in a suspended process", || nvml_answers(stage))?;
    report.check("PyTorch", || with_torch(stage, python, "", &[]))?;
    report.check("a call without a hook", || woken_by("unhooked"))?;
    report.check("managed memory stays", || stays_resident(stage))?;
    report.check("the cgroup's charge", || host_charge(stage))?;
    report.check("no daemon", || without_daemon(stage))?;
    report.check("no root", || without_root(stage))?;
    report.check("a container with one card", || in_container(stage))?;
    report.check("PyTorch after its profiler", || with_torch(stage, python, "", &["profiled"]))?;
    report.check("PyTorch with expandable segments", || {
        with_torch(stage, python, "expandable_segments:True", &[])
    })?;
    // This check runs last, since it rests on a guess about where the driver blocks.
    report.check("a call past the shim", || woken_by("past"))
}
