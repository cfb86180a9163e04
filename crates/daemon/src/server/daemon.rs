//! The daemon's life, from claiming its folder to its end.

use super::admin::AdminService;
use super::connections::LimitedListener;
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
use crate::state::home::{HomeLock, check_no_system_daemon};
use crate::state::storage::{RUNTIME_FOLDER, Storage};
use crate::state::{clock, files::set_mode, simulator::Simulator};
use axum::serve::Listener;
use gpuslice_abi::AUTO_SOCKET;
use gpuslice_admin::Home;
use gpuslice_admin::api::admin_server::AdminServer;
use gpuslice_admin::api::metrics;
use gpuslice_admin::home::{LAST_SEEN, SOCKET};
use nix::unistd::{AccessFlags, access, geteuid};
use std::sync::Arc;
use std::{fs, io, net::SocketAddr, path::Path, time::Duration};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;

/// Admission and status look for ended tenants themselves, so a thorough look is rarely needed.
const ROUNDS_PER_THOROUGH_LOOK: u32 = 16;
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LAST_FLUSH: Duration = Duration::from_secs(2);
/// A process's memory outlasts it for a moment.
const MEMORY_POLL: Duration = Duration::from_millis(5);
const LARGEST_REQUEST: usize = 64 << 10;
const MOST_CALLS_PER_CONNECTION: u32 = 64;

fn is_roots(home: &Home) -> bool {
    home.is_system() && geteuid().is_root()
}

/// Runs until SIGTERM or SIGINT. Tenants outlive it, and the next daemon takes them over.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(source: ConfigSource, loaded: Loaded, role: Role) -> Result<(), Error> {
    let (mut ended, hangups) =
        (std::pin::pin!(until_signal()), signal(SignalKind::hangup()).expect("the runtime takes signals"));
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
    let fixed = |config: &Config| {
        format!(
            "{:?}",
            (config.metrics, &config.cdi_folder, &config.runtime_folder, config.log_json, &config.simulate)
        )
    };
    let (at_start, mut loaded) = (fixed(&first.config), Ok::<_, Error>(first));
    loop {
        let (config, problem) = match loaded {
            Ok(loaded) => {
                source.keep(&loaded, node.writer());
                if fixed(&loaded.config) != at_start {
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
        if let Some(unknown) = directory::ask(move || unknown_name(&to_check?)).await.flatten() {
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
            if !node.call(serve).await || began.elapsed() >= PERIOD {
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
        axum::serve(
            LimitedListener::new(listener),
            axum::Router::new().route("/metrics", axum::routing::get(page)),
        )
        .await
    };
    serve.await.map_err(|cause| Error::Listen(address, cause))
}

/// Takes SIGTERM and SIGINT from now on.
pub fn until_signal() -> impl Future<Output = ()> {
    let [mut terminate, mut interrupt] = [SignalKind::terminate(), SignalKind::interrupt()]
        .map(|kind| signal(kind).expect("the runtime takes signals"));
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

/// Once this has returned, whoever started an on-demand daemon sees its stderr close, and knows that it is ready.
fn open_to_callers(home: &Home, role: Role) -> Result<Listeners, Error> {
    let listen = |name| {
        let socket = home.socket(name).on("open", home.path())?;
        let _ = fs::remove_file(&socket.path);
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
            [] => check_no_system_daemon(&home).map(|()| None)?,
            cards => Some(Simulator::install(&home, cards, &boot_id, settings.node_name.as_deref())?),
        };
        let of_machine = || Ok(DriverSite::of_machine(settings.nvml.clone()));
        let exits = Arc::new(Notify::new());
        let around = Surroundings {
            boot_id,
            storage: Storage::open(home.clone(), settings.config.runtime_folder.as_deref())?,
            driver: simulator.as_ref().map_or_else(of_machine, Simulator::site)?,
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
        let ((accepted, callers), (renewed, mut new_listeners)) = (mpsc::channel(1), mpsc::channel(1));
        let accept = async {
            let [mut admin, mut auto] = [listeners.admin, listeners.auto].map(LimitedListener::new);
            loop {
                tokio::select! {
                    (caller, _) = admin.accept() => drop(accepted.send(io::Result::Ok(caller)).await),
                    (caller, _) = auto.accept() => drop(tokio::spawn(auto::serve(node.clone(), caller))),
                    Some(Listeners { admin: new_admin, auto: new_auto }) = new_listeners.recv() => (admin.inner, auto.inner) = (new_admin, new_auto),
                }
            }
        };
        let admin =
            AdminServer::new(AdminService { node: node.clone() }).max_decoding_message_size(LARGEST_REQUEST);
        let server = tonic::transport::Server::builder().max_concurrent_streams(MOST_CALLS_PER_CONNECTION);
        let home = housekeeper.home.clone();
        tokio::select! {
            failed = server.serve_with_incoming(admin, ReceiverStream::new(callers)) => {
                failed.map_err(io::Error::other).on("serve in", home.path())
            }
            never = accept => never,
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
    /// So that a `run` waits for this daemon's restart, and starts none with other settings.
    fn announce(&self) {
        if self.role != Role::OnDemand {
            self.home.note_daemon();
        }
    }

    /// As `announce`, without waiting for the disk.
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
        let _ = self.simulator.as_ref().map(|simulator| simulator.put_back(&self.home));
    }

    /// From then on nobody is admitted. Returns whether the daemon is to end, for this or another reason.
    async fn close_if(&self, may_end_when_idle: bool) -> bool {
        let close = move |node: &mut Node| {
            node.life.is_closing |= may_end_when_idle && node.is_idle();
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
            let may_end = self.role == Role::OnDemand && (!is_intact || idle_since.elapsed() >= LONGEST_IDLE);
            if self.role == Role::OnDemand && self.close_if(may_end).await {
                return;
            }
            if !is_intact {
                match self.put_back().await {
                    Ok(listener) => _ = renewed.send(listener).await,
                    Err(cause) if thoroughly => {
                        tracing::warn!("the state folder cannot be put back: {cause}")
                    }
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
            // A slow card holds up the next audit, and nothing else.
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
        open_to_callers(&self.home, self.role)
            .inspect(|_| tracing::warn!("the state folder was removed, and is put back"))
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        self.announce();
    }
}
