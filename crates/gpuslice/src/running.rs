//! `run`, `create` and `sim exec`.

use crate::arguments::{self, Create, Run};
use crate::asking::Asked;
use crate::detached::{self, Role, Tether};
use crate::output::{print_line, say};
use crate::{summary, supervision, times};
use anyhow::{Context, Result};
use gpuslice_admin::api::AdmitResponse;
use gpuslice_admin::{Client, Home, Tenure, environment};
use gpuslice_allocation::TenantName;
use gpuslice_daemon as daemon;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

/// These are the exit codes of `env` for a command that cannot be run, and for one that is not there.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

fn whole_seconds(time: Duration) -> u64 {
    time.as_secs_f64().ceil() as u64
}

fn book(
    home: &Home,
    asked: &Asked,
    tenure: Tenure,
    longest_wait: Option<Duration>,
    tether: Option<&Tether>,
) -> Result<AdmitResponse> {
    for notice in &asked.notices {
        say(notice);
    }
    let on_wait = |reason: &str| {
        say(&format!("waiting in the queue: {reason}"));
        if let Some(tether) = tether {
            tether.cut();
        }
    };
    let (client, admitted) = Client::book(home, asked.application.clone(), tenure, longest_wait, on_wait)?;
    let policy_notice = asked.apply_policy(&client, &admitted);
    for notice in admitted.notice.iter().chain(&policy_notice) {
        say(notice);
    }
    Ok(admitted)
}

/// Returns the device's name.
pub fn create(Create { name, asking, user, wait, until }: Create) -> Result<String> {
    let mut asked = asking.resolve(Some(name), &[])?;
    asked.application.owner = user;
    asked.application.wait = wait.is_some();
    asked.application.time_limit_seconds = until.map(whole_seconds);
    // The wait also ends when the slice itself would have.
    let longest_wait = wait.and_then(|longest| longest.into_iter().chain(until).min());
    let admitted = book(&Home::locate()?, &asked, Tenure::UntilDeleted, longest_wait, None)?;
    Ok(admitted.device().into())
}

pub fn run(
    Run { asking, mut name, wait, time, summary, detach, log, within, command }: Run,
) -> Result<ExitCode> {
    let home = Home::locate()?;
    let words = Vec::from_iter(command.words.iter().map(|word| word.to_string_lossy().into_owned()));
    if wait.is_some() && times::duration(&words[0]).is_ok() {
        anyhow::bail!("write --wait={}, with `=`", words[0]);
    }
    let mut tether = None;
    if detach {
        let name = name.get_or_insert(TenantName::derived(&words[0], std::process::id() as i32));
        match detached::detach(name, log)? {
            Role::Job(own) => tether = Some(own),
            Role::Done(code) => return Ok(code.into()),
            Role::Caller { log } => {
                say(&format!("its output goes to {log:?}, and `gpuslice wait {name}` gives its exit code"));
                print_line(name);
                return Ok(ExitCode::SUCCESS);
            }
        }
    }
    let admitted = match within {
        Some(name) => Client::enter(&home, name)?,
        None => {
            let mut asked = asking.resolve(name, &words)?;
            asked.application.wait = wait.is_some() || detach;
            asked.application.time_limit_seconds = time.map(whole_seconds);
            book(&home, &asked, Tenure::Process, wait.flatten(), tether.as_ref())?
        }
    };
    if let Some(tether) = &tether {
        tether.cut();
    }
    let mut command = prepare(command, &home);
    environment::enter_slice(&mut command, &admitted);
    if !summary {
        return Ok(become_command(command));
    }
    let client = Client::connect(&home)?;
    let began = Instant::now();
    match supervision::run(&mut command, || client.daemons_pid()) {
        Ok(end) => {
            say(&summary::line(&client, &admitted.name, began.elapsed()));
            Ok(supervision::end_alike(end))
        }
        Err(error) => Ok(cannot_run(&command, &error)),
    }
}

pub fn simulator(home: &Home) -> Result<String> {
    let simulator = Client::connect(home)?.status()?.simulator;
    simulator.context("the daemon's cards are real; start one with `gpuslice daemon --simulate h100`")
}

pub fn run_on_simulator(command: arguments::Command) -> Result<ExitCode> {
    let home = Home::locate()?;
    let simulator = simulator(&home)?;
    let mut command = prepare(command, &home);
    environment::leave_slice(&mut command);
    environment::enter_simulator(&mut command, &simulator);
    Ok(become_command(command))
}

fn prepare(arguments::Command { words }: arguments::Command, home: &Home) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env(Home::VARIABLE, home.path());
    daemon::keep_ignoring_sigpipe(&mut command);
    command
}

/// Replaces this process, so that streams, signals and the exit code are the command's own.
fn become_command(mut command: Command) -> ExitCode {
    let error = command.exec();
    cannot_run(&command, &error)
}

fn cannot_run(command: &Command, error: &io::Error) -> ExitCode {
    say(&format!("cannot run {:?}: {error}; check its name and PATH", command.get_program()));
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into()
}
