//! Arguments and wiring.

mod arguments;
mod asking;
mod detached;
mod doctor;
mod draining;
mod faults;
mod me;
mod moves;
mod output;
mod overview;
mod running;
mod scope;
mod slurm;
mod summary;
mod supervision;
mod tables;
mod times;
mod top;
mod usage;

use anyhow::{Context, Result};
use arguments::{Action, Arguments, Log, Sim, Switch};
use clap::{CommandFactory, Parser, error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand};
use gpuslice_admin::{Client, Home, api::StopRequest};
use gpuslice_allocation::Change;
use gpuslice_bench::stage::Stage;
use gpuslice_daemon::config::file::{Config, ConfigSource};
use gpuslice_daemon::{self as daemon, Role};
use output::{print, print_line, say};
use scope::Scope;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

const LONGEST_LOG_QUEUE: usize = 2048;
/// A command that passes on another program's exit code fails with this one itself, as `env` does.
const OWN_FAILURE: u8 = 125;
/// `EX_TEMPFAIL`: the same request may work later.
const NO_ROOM_NOW: u8 = 75;

fn main() -> ExitCode {
    let runs_a_command = std::env::args_os()
        .nth(1)
        .is_some_and(|action| ["run", "sim", "wait"].iter().any(|word| action == *word));
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.len() == 1 && scope::is_kubectl_plugin() {
        words.push("status".into());
    }
    let outcome = match Arguments::try_parse_from(words) {
        Ok(arguments) => match perform(arguments.action) {
            Err(error) if matches!(error.downcast_ref(), Some(gpuslice_admin::Error::NoRoomNow(_))) => {
                say(&error.to_string());
                Ok(NO_ROOM_NOW.into())
            }
            outcome => outcome.map_err(|error| format!("{error:#}")),
        },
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

fn connect() -> Result<Client> {
    Ok(Client::connect(&Home::locate()?)?)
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

fn status(json: bool, processes: bool, scope: &Scope) -> Result<String> {
    if !scope.is_cluster() {
        let status = connect()?.status()?;
        return Ok(if json {
            serde_json::to_string_pretty(&status)?
        } else {
            tables::status(&status, processes)
        });
    }
    let cluster = gpuslice_control_plane::cluster_status(scope.namespace.as_deref())?;
    if json {
        return Ok(serde_json::to_string_pretty(&overview::node_entries(&cluster))?);
    }
    let summary = match &cluster.overview {
        Ok(overview) => overview::summary(overview, overview::ANY_WIDTH),
        Err(cause) => format!(" ! {}", tables::plain(&cause.to_string())),
    };
    Ok(format!("{summary}\n\n{}", tables::cluster(&cluster.nodes, processes)))
}

fn only_overview(json: bool, scope: &Scope) -> Result<String> {
    anyhow::ensure!(scope.is_cluster(), "only a cluster has an overview; add --cluster");
    let overview = gpuslice_control_plane::cluster_overview(scope.namespace.as_deref())?;
    Ok(if json {
        serde_json::to_string_pretty(&overview)?
    } else {
        overview::with_nodes(&overview, overview::ANY_WIDTH)
    })
}

fn perform(action: Action) -> Result<ExitCode> {
    match action {
        Action::Run(run) => return running::run(run),
        Action::Create(create) => print_line(running::create(create)?),
        Action::Wait { name } => return Ok(detached::wait(&name)?.into()),
        Action::Me { user } => print_line(me::describe(&Home::locate()?, user)?),
        Action::Drain(drain) => say(&drain.run(&connect()?)?),
        Action::Undrain(cards) => cards.undrain(&connect()?)?,
        Action::Promote { name } => connect()?.promote(name)?,
        Action::Delete { name } => connect()?.delete(name)?,
        Action::NestedRuntime { words } => gpuslice_node_agent::run_nested(&words)?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gpuslice", &mut script);
            print(script);
        }
        Action::Manual { folder } => {
            let written = std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(Arguments::command(), &folder));
            written.with_context(|| format!("cannot write in {folder:?}"))?
        }
        Action::Sim(Sim::Exec(command)) => return running::run_on_simulator(command),
        Action::Sim(Sim::Fault { card, fault }) => {
            faults::inflict(running::simulator(&Home::locate()?)?.as_ref(), card, fault)?
        }
        Action::Sim(Sim::Mode { card, mode }) => {
            faults::set_mode(running::simulator(&Home::locate()?)?.as_ref(), card, mode)?
        }
        Action::Sim(Sim::Mig { card, profiles }) => {
            faults::divide(running::simulator(&Home::locate()?)?.as_ref(), card, &profiles)?
        }
        Action::Status { json, overview: true, scope, .. } => print_line(only_overview(json, &scope)?),
        Action::Status { json, processes, scope, .. } => print_line(status(json, processes, &scope)?),
        Action::Top { scope } if scope.is_cluster() => top::of_cluster(scope.namespace)?,
        Action::Top { .. } => top::of_machine(connect()?)?,
        Action::Doctor { bundle, scope } => return doctor::run(&scope, bundle.as_deref()),
        Action::Demo => gpuslice_bench::demo::run(&Stage::new(None)?, &mut io::stdout())?,
        Action::Selftest(options) => gpuslice_selftest::selftest(options)?,
        Action::KeepFiles => daemon::keep_files()?,
        Action::TryCheckpoint { driver, shim, folder } => {
            daemon::try_checkpoint(&daemon::TrialFiles { driver, shim, folder })
                .map_err(anyhow::Error::msg)?
        }
        Action::TryMemoryLimit { nvml, card, cgroup } => {
            daemon::try_memory_limit(nvml, &card, &cgroup).map_err(anyhow::Error::msg)?
        }
        Action::Suspend { name } => moves::suspend(&connect()?, &name, say)?,
        Action::Resume { name } => moves::resume(&connect()?, &name, say)?,
        Action::Worker(worker) => worker.run()?,
        Action::Probe(probe) => probe.run()?,
        Action::Stop { name, user, reason } => {
            let request =
                StopRequest { name: name.unwrap_or_default(), user, reason: reason.unwrap_or_default() };
            connect()?.stop(request)?
        }
        Action::Usage(usage) => {
            let answer = usage.run()?;
            print(answer.text);
            if let Some(notice) = answer.notice {
                say(&notice);
            }
            return Ok(u8::from(answer.lacks_nodes).into());
        }
        Action::Auto { switch: Some(Switch::On) } => {
            if let Some(notice) = daemon::auto::switch_on()? {
                say(notice);
            }
        }
        Action::Auto { switch: Some(Switch::Off) } => daemon::auto::switch_off()?,
        Action::Auto { switch: None } => print_line(if daemon::auto::is_on() { "on" } else { "off" }),
        Action::SlurmTaskProlog { shards_per_card } => return slurm::task_prolog(shards_per_card),
        Action::VisibleCards => print_line(slurm::visible_cards(&Home::locate()?)?),
        Action::Resize { name, memory, core } => {
            let change = Change::new(memory, core.map(|core| core.0))?;
            let resized = connect()?.resize(name, change)?;
            if let Some(notice) = resized.notice {
                say(&notice);
            }
        }
        Action::Policy { policy: Some(policy), card } => connect()?.set_policy(policy, card)?,
        Action::Policy { policy: None, .. } => print_line(tables::policies()),
        Action::Pool(command) => print_line(command.run()?),
        Action::Node { options, log } => {
            let _log = start_log(log);
            gpuslice_node_agent::run(options)?;
        }
        Action::Control { options, log } => {
            let _log = start_log(log);
            gpuslice_control_plane::run(options, async || daemon::until_signal().await)?;
        }
        Action::PrepareUninstall(options) => {
            let _log = start_log(Log::default());
            gpuslice_control_plane::prepare_uninstall(options)?;
        }
        Action::Bench(options) => gpuslice_bench::bench::run(options)?,
        Action::Daemon {
            config,
            simulate,
            policy,
            placement,
            overbook,
            on_violation,
            metrics,
            cdi_folder,
            runtime_folder,
            log,
            detach,
        } => {
            if detach && !daemon::detach().context("cannot start a daemon")? {
                return Ok(ExitCode::SUCCESS);
            }
            let log_json = log.log_json.then_some(true);
            let options = Config {
                simulate,
                policy,
                placement,
                overbook,
                on_violation,
                metrics,
                cdi_folder,
                runtime_folder,
                log_json,
                ..Config::default()
            };
            let source = ConfigSource::new(Home::locate()?, config, options);
            let loaded = source.load()?;
            let _log = start_log(Log { log_json: loaded.config.log_json == Some(true) });
            daemon::serve(source, loaded, if detach { Role::OnDemand } else { Role::Foreground })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
