//! Child processes, and what they report.

use crate::deadline;
use crate::progress::{self, Progress};
use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::{prctl, signal::Signal};
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs::File, thread};

pub(crate) const POLL: Duration = Duration::from_millis(10);
const LONGEST_START: Duration = Duration::from_secs(60);
const LONGEST_END: Duration = Duration::from_secs(10);

/// A child process that is killed when this value is dropped, or when the thread that started it ends.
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
        let child = child.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok(Self { child, errors })
    }

    /// Returns all that the process has written to stderr.
    pub fn errors(&mut self) -> String {
        let mut text = String::new();
        // The text only adds detail to a report, so it stays empty if it cannot be read.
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

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => Err(self.failure(format!("a process ended early ({status})"))),
            None => Ok(()),
        }
    }

    /// Closes the processes' stdin, and gives them a moment to end by themselves.
    pub fn end_gently(all: impl Iterator<Item = Self>) {
        let mut all: Vec<Self> = all.collect();
        let began = Instant::now();
        for process in &mut all {
            process.child.stdin = None;
        }
        while began.elapsed() < Duration::from_secs(2)
            && all.iter_mut().any(|process| process.ensure_running().is_ok())
        {
            thread::sleep(POLL);
        }
    }

    /// Waits for the process to succeed, and returns its stdout.
    pub fn finish(&mut self, limit: Duration) -> Result<String> {
        let stdout = self.child.stdout.take().context("stdout is taken")?;
        let began = Instant::now();
        let reader = thread::spawn(move || std::io::read_to_string(stdout));
        loop {
            match self.child.try_wait()? {
                Some(status) if !status.success() => return Err(self.failure(status)),
                // A child of its own may keep the pipe open.
                Some(_) if reader.is_finished() => {
                    return Ok(reader.join().expect("reading does not panic")?);
                }
                _ if deadline::is_over(began, limit) => {
                    return Err(self.failure(format!("no end after {} s", began.elapsed().as_secs())));
                }
                _ => thread::sleep(POLL),
            }
        }
    }

    /// Waits for the process to succeed, and returns the JSON on its last line.
    pub fn answer<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        let output = self.finish(limit)?;
        Ok(serde_json::from_str(output.lines().last().unwrap_or_default())?)
    }

    pub fn tell(&self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_ref().context("stdin is closed")?, "{line}")?)
    }

    /// Gives the process a line, and returns the JSON on its next one.
    pub fn ask<T: DeserializeOwned>(&mut self, line: &str, limit: Duration) -> Result<T> {
        self.tell(line)?;
        self.next_line(limit).with_context(|| format!("after {line:?}"))
    }

    /// Returns the JSON on the process's first line. The process goes on.
    pub fn first_line<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.next_line(LONGEST_START)
    }

    fn next_line<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        let limit = limit.min(deadline::time_left());
        let stdout = self.child.stdout.as_mut().context("stdout is taken")?;
        let timeout = PollTimeout::try_from(limit)?;
        let ready = poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::POLLIN)], timeout)?;
        if ready == 0 {
            return Err(self.failure(format!("no answer within {} s", limit.as_secs())));
        }
        let mut line = String::new();
        BufReader::new(stdout).read_line(&mut line)?;
        serde_json::from_str(&line).map_err(|_| self.failure("no answer"))
    }
}

impl Drop for Process {
    /// The wait is limited, since a process that hangs in the driver may never end.
    fn drop(&mut self) {
        // The process may have ended already.
        let _ = self.child.kill();
        let began = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < LONGEST_END {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// A worker that reports its progress.
pub struct Running {
    pub process: Process,
    reports: Arc<Mutex<Vec<Progress>>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = Process::start(command)?;
        let output = process.child.stdout.take().context("stdout is taken")?;
        let reports = Arc::<Mutex<Vec<Progress>>>::default();
        let sink = reports.clone();
        thread::spawn(move || {
            progress::read(output, |progress| sink.lock().expect("no holder panics").push(progress))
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
            ensure!(
                !deadline::is_over(began, LONGEST_START),
                "no count of work came within {} s; is the output flushed?",
                began.elapsed().as_secs()
            );
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Returns the work per second between the worker's first and last reports from `since` on.
    pub fn rate(&mut self, since: u64) -> Result<f64> {
        self.process.ensure_running()?;
        let mut reports = self.reports();
        reports.retain(|progress| progress.at >= since);
        let [first, .., last] = reports[..] else { return Ok(0.0) };
        Ok((last.work - first.work) as f64 * 1e9 / (last.at - first.at) as f64)
    }
}
