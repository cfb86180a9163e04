//! Arguments and wiring.

mod arguments;
mod asking;
mod doctor;
mod faults;
mod tables;
mod top;

use anyhow::{Context, Result};
use arguments::{Action, Arguments, Log, Run, Scope, Sim};
use asking::Asked;
use clap::{CommandFactory, Parser, error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand};
use gpuslice_allocation::Change;
use gpuslice_bench::stage::Stage;
use gpuslice_daemon::{self as daemon, Client, Home, Role, Settings, Tenure, api::AdmitResponse};
use gpuslice_timeshare::Rules;
use serde_json::json;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

const LONGEST_LOG_QUEUE: usize = 2048;
/// As with `env`: our own failure, a command that cannot be run, and one that is not there.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

fn main() -> ExitCode {
    let runs_a_command = std::env::args_os().nth(1).is_some_and(|action| action == "run" || action == "sim");
    let mut words: Vec<_> = std::env::args_os().collect();
    words.extend((words.len() == 1 && arguments::is_kubectl_plugin()).then(|| "status".into()));
    let outcome = match Arguments::try_parse_from(words) {
        Ok(arguments) => perform(arguments.action).map_err(|error| format!("{error:#}")),
        Err(help) if !help.use_stderr() || help.kind() == DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Err(error) => Err(arguments::one_line(&error)),
    };
    outcome.unwrap_or_else(|line| {
        say(&line);
        if runs_a_command { OWN_FAILURE.into() } else { ExitCode::FAILURE }
    })
}

fn say(line: &str) {
    let _ = writeln!(io::stderr(), "gpuslice: {line}");
}

/// Lines are dropped while nobody reads them, so that a full pipe blocks nothing. The guard writes out the last ones.
fn start_log(Log { log_json }: Log) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(LONGEST_LOG_QUEUE).finish(io::stderr());
    let log = tracing_subscriber::fmt().with_writer(writer).with_target(false).log_internal_errors(false);
    if log_json {
        log.json().flatten_event(true).init()
    } else {
        log.with_ansi(io::stderr().is_terminal()).init()
    }
    guard
}

fn status(json: bool, scope: &Scope) -> Result<String> {
    if !scope.is_cluster() {
        let status = Client::connect(&Home::locate()?)?.status()?;
        return Ok(if json { serde_json::to_string_pretty(&status)? } else { tables::status(&status) });
    }
    let statuses = gpuslice_control_plane::cluster_status(scope.namespace.as_deref())?;
    let entry = |(node, status): (_, &Result<_, _>)| json!({"node": node, "status": status.as_ref().ok(), "error": status.as_ref().err()});
    Ok(if json {
        serde_json::to_string_pretty(&Vec::from_iter(statuses.iter().map(entry)))?
    } else {
        tables::cluster(&statuses)
    })
}

fn perform(action: Action) -> Result<ExitCode> {
    match action {
        Action::Run(run) => return run_in_slice(run),
        Action::Create { name, asking } => {
            let created =
                book(&Home::locate()?, &asking.resolve(Some(name), String::new())?, Tenure::UntilDeleted)?;
            let _ = writeln!(io::stdout(), "{}", created.device());
        }
        Action::Delete { name } => Client::connect(&Home::locate()?)?.delete(name)?,
        Action::NestedRuntime { words } => gpuslice_node_agent::run_nested(&words)?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gpuslice", &mut script);
            let _ = io::stdout().write_all(&script);
        }
        Action::Manual { folder } => {
            let written = std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(Arguments::command(), &folder));
            written.with_context(|| format!("cannot write in {folder:?}"))?
        }
        Action::Sim(Sim::Exec(command)) => return run_on_simulator(command),
        Action::Sim(Sim::Fault { card, fault }) => {
            faults::inflict(simulator(&Home::locate()?)?.as_ref(), card, fault)?
        }
        // A reader such as `head` may leave early.
        Action::Status { json, scope } => _ = writeln!(io::stdout(), "{}", status(json, &scope)?),
        Action::Top => top::run(Client::connect(&Home::locate()?)?)?,
        Action::Doctor { bundle, scope } => return doctor::run(&scope, bundle.as_deref()),
        Action::Demo => gpuslice_bench::demo(&Stage::new(None)?, &mut io::stdout())?,
        Action::Selftest(options) => gpuslice_selftest::selftest(options)?,
        Action::Worker(worker) => worker.run()?,
        Action::Probe(probe) => probe.run()?,
        Action::Stop { name } => Client::connect(&Home::locate()?)?.stop(name)?,
        Action::Resize { name, memory, core } => {
            let change = Change::new(memory, core.map(|core| core.0))?;
            Client::connect(&Home::locate()?)?.resize(name, change)?.notice.as_deref().map(say);
        }
        Action::Policy { policy: Some(policy), card } => {
            Client::connect(&Home::locate()?)?.set_policy(policy, card)?
        }
        Action::Policy { policy: None, .. } => _ = writeln!(io::stdout(), "{}", tables::policies()),
        Action::Pool(command) => _ = writeln!(io::stdout(), "{}", command.run()?),
        Action::Node { options, log } => {
            let _log = start_log(log);
            gpuslice_node_agent::run(options)?;
        }
        Action::Control { options, log } => {
            let _log = start_log(log);
            gpuslice_control_plane::run(options, async || daemon::until_signal().await)?;
        }
        Action::PrepareUninstall => {
            let _log = start_log(Log::default());
            gpuslice_control_plane::prepare_uninstall()?;
        }
        Action::Bench(options) => gpuslice_bench::bench::run(options)?,
        Action::Daemon { simulate, policy, placement, on_violation, metrics, cdi_folder, log, detach } => {
            if detach && !daemon::detach().context("cannot start a daemon")? {
                return Ok(ExitCode::SUCCESS);
            }
            let _log = start_log(log);
            let rules = Rules { policy, ..Rules::default() };
            daemon::serve(
                Home::locate()?,
                Settings {
                    simulate,
                    cdi_folder: Some(cdi_folder),
                    rules,
                    on_violation,
                    metrics,
                    placement,
                    role: if detach { Role::OnDemand } else { Role::Foreground },
                    ..Settings::default()
                },
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn book(home: &Home, asked: &Asked, tenure: Tenure) -> Result<AdmitResponse> {
    let (client, admitted) = Client::book(home, asked.application.clone(), tenure)?;
    admitted.notice.iter().chain(&asked.settle(&client, &admitted)).for_each(|notice| say(notice));
    Ok(admitted)
}

fn run_in_slice(Run { asking, name, command }: Run) -> Result<ExitCode> {
    let (home, program) = (Home::locate()?, command.words[0].to_string_lossy().chars().take(4096).collect());
    let admitted = book(&home, &asking.resolve(name, program)?, Tenure::Process)?;
    Ok(become_command(command, &home, |command| daemon::enter_slice(command, &admitted)))
}

fn simulator(home: &Home) -> Result<String> {
    let simulator = Client::connect(home)?.status()?.simulator;
    simulator.context("the daemon's cards are real; start one with `gpuslice daemon --simulate h100`")
}

fn run_on_simulator(command: arguments::Command) -> Result<ExitCode> {
    let home = Home::locate()?;
    let simulator = simulator(&home)?;
    Ok(become_command(command, &home, |command| {
        daemon::leave_slice(command);
        daemon::enter_simulator(command, &simulator);
    }))
}

/// Replaces this process, so that streams, signals and the exit code are the command's own.
fn become_command(
    arguments::Command { words }: arguments::Command,
    home: &Home,
    prepare: impl FnOnce(&mut Command),
) -> ExitCode {
    let mut command = Command::new(&words[0]);
    prepare(command.args(&words[1..]).env(Home::VARIABLE, home.path()));
    daemon::keep_ignoring_sigpipe(&mut command);
    let error = command.exec();
    say(&format!("cannot run {:?}: {error}; check its name and PATH", words[0]));
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into()
}
