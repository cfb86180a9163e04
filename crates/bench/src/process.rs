//! Child processes, and what they report.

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

    pub fn ensure_running(&mut self) -> Result<()> {
        self.child
            .try_wait()?
            .map_or(Ok(()), |status| Err(self.failure(format!("a process ended early ({status})"))))
    }

    /// Closes their stdin, and gives them a moment to end by themselves.
    pub fn end_gently(all: impl Iterator<Item = Self>) {
        let (mut all, began): (Vec<Self>, _) = (all.collect(), Instant::now());
        all.iter_mut().for_each(|process| process.child.stdin = None);
        while began.elapsed() < Duration::from_secs(2)
            && all.iter_mut().any(|process| process.ensure_running().is_ok())
        {
            thread::sleep(POLL);
        }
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

    /// Gives it a line, and returns the JSON on its next one.
    pub fn ask<T: DeserializeOwned>(&mut self, line: &str, limit: Duration) -> Result<T> {
        writeln!(self.child.stdin.as_ref().context("stdin is closed")?, "{line}")?;
        let mut output =
            [PollFd::new(self.child.stdout.as_ref().context("stdout is taken")?.as_fd(), PollFlags::POLLIN)];
        ensure!(
            poll(&mut output, PollTimeout::try_from(limit)?)? == 1,
            "no answer to {line:?} within {limit:?}"
        );
        self.first_line()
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
        let (output, sink) = (process.child.stdout.take().context("stdout is taken")?, reports.clone());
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
                began.elapsed() < LONGEST_START,
                "no count of work came within {LONGEST_START:?}; is the output flushed?"
            );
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
