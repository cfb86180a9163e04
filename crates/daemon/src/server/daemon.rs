//! The daemon's life, from taking its state folder to its end.

use super::admin::AdminService;
use super::connections::{Connection, LimitedListener};
use super::handle::NodeHandle;
use super::{auto, growth};
use crate::audit::auditor::PERIOD;
use crate::config::directory::{self, Directory, unknown_name};
use crate::config::file::{Config, ConfigSource, Loaded};
use crate::config::simulation::simulated_cards;
use crate::error::{Error, OnPath};
use crate::gpu::driver::DriverSite;
use crate::history;
use crate::node::settings::{Role, Settings};
use crate::node::{coordinator::Node, jobs, rounds, startup::Surroundings};
use crate::notices::Notices;
use crate::os::{cgroups, processes::boot_id, startup::raise_descriptor_limit};
use crate::state::files::{remove_leftover, set_mode};
use crate::state::home::{HomeLock, check_no_system_daemon};
use crate::state::storage::{RUNTIME_FOLDER, Storage};
use crate::state::{clock, simulator::Simulator};
use axum::serve::Listener;
use gpuslice_abi::AUTO_SOCKET;
use gpuslice_admin::Home;
use gpuslice_admin::api::admin_server::AdminServer;
use gpuslice_admin::api::metrics;
use gpuslice_admin::home::{LAST_SEEN, SOCKET};
use nix::unistd::{AccessFlags, access, geteuid};
use std::convert::Infallible;
use std::sync::Arc;
use std::{fs, io, net::SocketAddr, path::Path, time::Duration};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;

/// Admission and status look for ended tenants themselves, so a thorough look is rarely needed.
const ROUNDS_PER_THOROUGH_LOOK: u32 = 16;
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LAST_FLUSH: Duration = Duration::from_secs(2);
/// A process's memory outlasts it for a moment, and is looked for this often meanwhile.
const MEMORY_POLL: Duration = Duration::from_millis(5);
const LARGEST_REQUEST: usize = 64 << 10;
const MOST_CALLS_PER_CONNECTION: u32 = 64;

fn is_roots(home: &Home) -> bool {
    home.is_system() && geteuid().is_root()
}

/// Runs until SIGTERM or SIGINT. Tenants outlive it, and the next daemon takes them over.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(source: ConfigSource, loaded: Loaded, role: Role) -> Result<(), Error> {
    let mut ended = std::pin::pin!(until_signal());
    let hangups = signal(SignalKind::hangup()).expect("the runtime takes signals");
    let mut settings = Settings { config: loaded.config.clone(), role, ..Settings::default() };
    if is_roots(source.home()) && access("/run", AccessFlags::W_OK).is_ok() {
        settings.config.runtime_folder.get_or_insert(RUNTIME_FOLDER.into());
    }
    let daemon = tokio::select! {
        started = Daemon::start(source.home().clone(), &settings) => started?,
        () = &mut ended => return Ok(()),
    };
    let node = daemon.node();
    if source.home().is_system() {
        crate::machine::auto::refresh();
    }
    let outcome = tokio::select! {
        failed = serve_metrics(settings.config.metrics, node.clone()) => failed,
        () = follow_settings(&source, loaded, hangups, &node) => Ok(()),
        outcome = daemon.run() => outcome,
        () = ended => Ok(()),
    };
    let flush = async { tokio::join!(node.flush_history(), node.writer().until_done()) };
    // A disk that hangs must not keep the daemon from ending.
    let _ = tokio::time::timeout(LAST_FLUSH, flush).await;
    outcome
}

/// Reads the settings again at each SIGHUP.
async fn follow_settings(
    source: &ConfigSource,
    first: Loaded,
    mut hangups: tokio::signal::unix::Signal,
    node: &NodeHandle,
) {
    let needing_restart = |config: &Config| {
        format!(
            "{:?}",
            (config.metrics, &config.cdi_folder, &config.runtime_folder, config.log_json, &config.simulate)
        )
    };
    let at_start = needing_restart(&first.config);
    let mut loaded = Ok::<_, Error>(first);
    loop {
        let (config, problem) = match loaded {
            Ok(loaded) => {
                source.keep(&loaded, node.writer());
                if needing_restart(&loaded.config) != at_start {
                    tracing::warn!(
                        "metrics, cdi_folder, runtime_folder, log_json and simulate change only with a restart"
                    );
                }
                (Some(loaded.config), loaded.problem)
            }
            Err(mistake) => (None, Some(mistake.to_string())),
        };
        let problem = problem.map(|problem| format!("the last good settings stay, since {problem}"));
        let to_check = config.clone().filter(|_| problem.is_none());
        node.call(|node| rounds::configure(node, config, problem)).await;
        let unknown = directory::ask(move || unknown_name(&to_check?)).await.flatten();
        if let Some(unknown) = unknown {
            let problem = format!("the settings file is in force, but {unknown}");
            node.call(|node| rounds::configure(node, None, Some(problem))).await;
        }
        hangups.recv().await;
        tracing::info!("reading the settings again");
        loaded = source.reload();
    }
}

/// Gives the room of a tenant that has just ended to the next job.
async fn follow_exits(node: &NodeHandle, exits: &Notify) {
    loop {
        exits.notified().await;
        let began = Instant::now();
        loop {
            node.survey(false).await;
            let serve = |node: &mut Node| {
                node.reap();
                jobs::serve_queue(node)
            };
            let memory_lingers = node.call(serve).await;
            if !memory_lingers || began.elapsed() >= PERIOD {
                break;
            }
            sleep(MEMORY_POLL).await;
        }
    }
}

async fn audit(node: NodeHandle, thoroughly: bool) {
    node.survey(thoroughly).await;
    node.call(move |node| rounds::audit(node, thoroughly)).await;
}

async fn serve_metrics(address: Option<SocketAddr>, node: NodeHandle) -> Result<(), Error> {
    let Some(address) = address else { return std::future::pending().await };
    let page = async move || ([("content-type", metrics::CONTENT_TYPE)], metrics::page(&node.status().await));
    let serve = async {
        let listener = tokio::net::TcpListener::bind(address).await?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let router = axum::Router::new().route("/metrics", axum::routing::get(page));
        axum::serve(LimitedListener::new(listener), router).await
    };
    serve.await.map_err(|cause| Error::Listen(address, cause))
}

/// Takes SIGTERM and SIGINT from now on.
pub fn until_signal() -> impl Future<Output = ()> {
    let mut terminate = signal(SignalKind::terminate()).expect("the runtime takes signals");
    let mut interrupt = signal(SignalKind::interrupt()).expect("the runtime takes signals");
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

struct Listeners {
    admin: UnixListener,
    auto: UnixListener,
}

/// Opens the sockets. An on-demand daemon then moves its stderr to a log.
/// Its starter sees that stderr close, and so knows that the daemon is ready.
fn open_to_callers(home: &Home, role: Role) -> Result<Listeners, Error> {
    let listen = |name| {
        let socket = home.socket(name).on("open", home.path())?;
        remove_leftover(Path::new(&socket.path));
        let listener = UnixListener::bind(&socket.path).on("listen in", home.path())?;
        set_mode(Path::new(&socket.path), 0o666).map(|()| listener)
    };
    let listeners = Listeners { auto: listen(AUTO_SOCKET)?, admin: listen(SOCKET)? };
    if role == Role::OnDemand {
        let log = home.path().join("daemon.log");
        nix::unistd::dup2_stderr(fs::File::create(&log).on("create", &log)?).on("log to", &log)?;
    }
    Ok(listeners)
}

/// Accepts callers on both sockets, for good. Those of the admin socket are passed on through `accepted`.
/// `new_listeners` brings the sockets of a state folder that has been put back.
async fn accept_callers(
    node: &NodeHandle,
    listeners: Listeners,
    mut new_listeners: mpsc::Receiver<Listeners>,
    accepted: mpsc::Sender<io::Result<Connection<UnixStream>>>,
) -> Infallible {
    let mut admin = LimitedListener::new(listeners.admin);
    let mut auto = LimitedListener::new(listeners.auto);
    loop {
        tokio::select! {
            (caller, _) = admin.accept() => {
                // The send fails only once the server has ended, which ends the daemon.
                let _ = accepted.send(Ok(caller)).await;
            }
            (caller, _) = auto.accept() => {
                tokio::spawn(auto::serve(node.clone(), caller));
            }
            Some(new) = new_listeners.recv() => {
                admin.inner = new.admin;
                auto.inner = new.auto;
            }
        }
    }
}

pub struct Daemon {
    listeners: Listeners,
    exits: Arc<Notify>,
    housekeeper: Housekeeper,
}

impl Daemon {
    /// Nothing is served before all allocations are restored.
    pub async fn start(home: Home, settings: &Settings) -> Result<Self, Error> {
        let lock = HomeLock::take(&home)?;
        raise_descriptor_limit();
        if is_roots(&home) {
            cgroups::leave();
        }
        let boot_id = boot_id().on("read the boot's id for", home.path())?;
        clock::take_over(&home, &boot_id)?;
        let simulator = match &simulated_cards(&settings.config.simulate)?[..] {
            [] => {
                check_no_system_daemon(&home)?;
                None
            }
            cards => Some(Simulator::install(&home, cards, &boot_id, settings.node_name.as_deref())?),
        };
        let exits = Arc::new(Notify::new());
        let around = Surroundings {
            boot_id,
            storage: Storage::open(home.clone(), settings.config.runtime_folder.as_deref())?,
            driver: match &simulator {
                Some(simulator) => simulator.site()?,
                None => DriverSite::of_machine(settings.nvml.clone()),
            },
            notices: Notices::default(),
            directory: Directory::load(&home)?,
            exits: exits.clone(),
            async_runtime: tokio::runtime::Handle::current(),
            growth: Default::default(),
            makes_cgroups: is_roots(&home) && settings.role != Role::Kubernetes,
        };
        let history = settings.history.clone().unwrap_or_else(|| history::place::for_writing(&home));
        let node =
            NodeHandle::start(&Settings { history: Some(history), ..settings.clone() }, around).await?;
        let listeners = open_to_callers(&home, settings.role)?;
        tracing::info!("serving in {} with the {} policy", home.path().display(), settings.rules().policy);
        let housekeeper = Housekeeper { home, role: settings.role, node, lock, simulator };
        housekeeper.announce();
        Ok(Self { listeners, exits, housekeeper })
    }

    pub fn node(&self) -> NodeHandle {
        self.housekeeper.node.clone()
    }

    pub async fn run(self) -> Result<(), Error> {
        let Self { listeners, exits, mut housekeeper } = self;
        let node = housekeeper.node.clone();
        let (accepted, callers) = mpsc::channel(1);
        let (renewed, new_listeners) = mpsc::channel(1);
        let accept = accept_callers(&node, listeners, new_listeners, accepted);
        let admin =
            AdminServer::new(AdminService { node: node.clone() }).max_decoding_message_size(LARGEST_REQUEST);
        let server = tonic::transport::Server::builder().max_concurrent_streams(MOST_CALLS_PER_CONNECTION);
        let home = housekeeper.home.clone();
        tokio::select! {
            failed = server.serve_with_incoming(admin, ReceiverStream::new(callers)) => {
                failed.map_err(io::Error::other).on("serve in", home.path())
            }
            never = accept => match never {},
            () = follow_exits(&node, &exits) => Ok(()),
            () = growth::serve(&node) => Ok(()),
            () = housekeeper.run(renewed) => Ok(()),
        }
    }
}

struct Housekeeper {
    home: Home,
    role: Role,
    node: NodeHandle,
    lock: HomeLock,
    simulator: Option<Simulator>,
}

impl Housekeeper {
    /// Notes this daemon in the state folder, so that a `run` waits for its restart,
    /// and starts none with other settings.
    fn announce(&self) {
        if self.role != Role::OnDemand {
            self.home.note_daemon();
        }
    }

    /// Does what `announce` does, without waiting for the disk.
    fn announce_again(&self) {
        if self.role != Role::OnDemand {
            let home = self.home.clone();
            self.node.writer().change(home.path().join(LAST_SEEN), move |_| {
                home.note_daemon();
                Ok(())
            });
        }
    }

    fn put_back_simulator(&self) {
        if let Some(simulator) = &self.simulator {
            // The next thorough round tries again.
            let _ = simulator.put_back(&self.home);
        }
    }

    /// Closes an idle node to new tenants if `may_end`.
    /// Returns whether the daemon is to end, for this or another reason.
    async fn close_if_idle(&self, may_end: bool) -> bool {
        let close = move |node: &mut Node| {
            if may_end && node.is_idle() {
                node.life.is_closing = true;
            }
            node.life.is_closing
        };
        self.node.call(close).await
    }

    /// Returns when the daemon is to end.
    async fn run(&mut self, renewed: mpsc::Sender<Listeners>) {
        let mut idle_since = Instant::now();
        let is_system = self.home.is_system();
        let mut audits = JoinSet::new();
        for thoroughly in (0..ROUNDS_PER_THOROUGH_LOOK).cycle().map(|round| round == 0) {
            sleep(PERIOD).await;
            if is_system {
                crate::machine::auto::put_back();
            }
            let is_intact = self.lock.is_intact();
            if self.role == Role::OnDemand {
                let may_end = !is_intact || idle_since.elapsed() >= LONGEST_IDLE;
                let is_closing = self.close_if_idle(may_end).await;
                if is_closing {
                    return;
                }
            }
            if !is_intact {
                match self.put_back().await {
                    Ok(listeners) => {
                        // The receiver lasts as long as the daemon runs.
                        let _ = renewed.send(listeners).await;
                    }
                    Err(cause) if thoroughly => {
                        tracing::warn!("the state folder cannot be put back: {cause}")
                    }
                    // Each round tries again, and only the thorough ones warn.
                    Err(_) => {}
                }
            }
            let round = move |node: &mut Node| {
                rounds::keep_house(node, thoroughly);
                node.is_idle()
            };
            let is_idle = self.node.call(round).await;
            if !is_idle {
                idle_since = Instant::now();
            }
            // Only one audit runs at a time, as a task of its own.
            // So a slow card holds up the next audit, and nothing else.
            audits.try_join_next();
            if audits.is_empty() && (thoroughly || !is_idle) {
                audits.spawn(audit(self.node.clone(), thoroughly));
            }
            if thoroughly {
                self.put_back_simulator();
                self.announce_again();
            }
        }
    }

    async fn put_back(&mut self) -> Result<Listeners, Error> {
        self.lock.put_back()?;
        self.put_back_simulator();
        self.node.call(rounds::put_back_files).await;
        self.announce();
        let listeners = open_to_callers(&self.home, self.role)?;
        tracing::warn!("the state folder was removed, and is put back");
        Ok(listeners)
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        self.announce();
    }
}
