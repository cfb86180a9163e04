//! The daemon's life, from claiming its folder to its end.

use crate::admin::Service;
use crate::api::admin_server::AdminServer;
use crate::audit::{self, OnViolation};
use crate::containers::Door;
use crate::error::{Error, OnPath};
use crate::home::{Home, SocketPath, set_mode};
use crate::metrics;
use crate::node::Node;
use crate::processes::ProcessId;
use gpuslice_sim::Simulated;
use gpuslice_timeshare::Rules;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use std::{fs, net::SocketAddr, path::Path, path::PathBuf, sync::Arc, time::Duration};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::UnixListenerStream;

/// Admission and status look for ended tenants themselves, so a thorough look is rarely needed.
const ROUNDS_PER_REAP: u32 = 16;
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LARGEST_REQUEST: usize = 64 << 10;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// Empty for the machine's own cards.
    pub simulate: Vec<Simulated>,
    /// NVML's file, where the loader would not find it.
    pub nvml: Option<PathBuf>,
    /// Where the host's file system is mounted, if not at the root.
    pub host_root: Option<PathBuf>,
    /// For CDI specs, in place of the usual one.
    pub cdi_folder: Option<PathBuf>,
    pub rules: Rules,
    pub on_violation: OnViolation,
    /// Where Prometheus may read.
    pub metrics: Option<SocketAddr>,
    /// For a daemon that `run` starts: it goes to the background, logs to a file, and ends when idle.
    pub detach: bool,
}

/// Runs until SIGTERM or SIGINT. Tenants outlive it, and the next daemon takes them over.
pub fn serve(home: Home, settings: Settings) -> Result<(), Error> {
    if settings.detach && !crate::os::fork_detached().on("start a daemon in", home.path())? {
        return Ok(());
    }
    run(home, settings)
}

#[tokio::main(flavor = "current_thread")]
async fn run(home: Home, settings: Settings) -> Result<(), Error> {
    let ended = until_signal();
    let daemon = Daemon::start(home, &settings)?;
    let door = daemon.door();
    tokio::select! {
        outcome = daemon.run() => outcome,
        failed = serve_metrics(settings.metrics, door) => failed,
        () = ended => Ok(()),
    }
}

async fn serve_metrics(address: Option<SocketAddr>, door: Door) -> Result<(), Error> {
    let Some(address) = address else { return std::future::pending().await };
    let page = async move || ([("content-type", metrics::CONTENT_TYPE)], metrics::page(&door.status().await));
    let serve = async {
        let listener = tokio::net::TcpListener::bind(address).await?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        axum::serve(listener, axum::Router::new().route("/metrics", axum::routing::get(page))).await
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

/// Removes the socket, and only then gives up the folder.
struct Claim {
    socket: SocketPath,
    _lock: fs::File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket.path);
    }
}

pub struct Daemon {
    home: Home,
    service: Service,
    listener: UnixListener,
    exit_when_idle: bool,
    claim: Claim,
}

impl Daemon {
    /// Only within a runtime.
    pub fn start(home: Home, settings: &Settings) -> Result<Self, Error> {
        let lock = home.claim()?;
        // Each tenant takes two descriptors, and each caller one.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        let node = Node::start(home.clone(), settings)?;
        for card in &node.cards.list {
            tracing::info!("card {} is {}, with {} to book", card.index, card.name, card.bookable);
        }
        for (index, reason) in &node.cards.left_out {
            tracing::warn!("card {index} is left alone: {reason}");
        }
        let socket = home.socket().on("open", home.path())?;
        let _ = fs::remove_file(&socket.path);
        let listener = UnixListener::bind(&socket.path).on("listen in", home.path())?;
        set_mode(Path::new(&socket.path), 0o666)?;
        if settings.detach {
            // Whoever started us reads our errors until this point, and then knows that we are ready.
            let log = home.path().join("daemon.log");
            nix::unistd::dup2_stderr(fs::File::create(&log).on("create", &log)?).on("log to", &log)?;
        }
        tracing::info!("serving in {} with the {} policy", home.path().display(), settings.rules.policy);
        let (service, claim) = (Service(Arc::new(Mutex::new(node))), Claim { socket, _lock: lock });
        Ok(Self { home, service, listener, exit_when_idle: settings.detach, claim })
    }

    pub fn door(&self) -> Door {
        Door(self.service.clone())
    }

    pub async fn run(self) -> Result<(), Error> {
        let (_claim, callers) = (self.claim, UnixListenerStream::new(self.listener));
        let admin = AdminServer::new(self.service.clone()).max_decoding_message_size(LARGEST_REQUEST);
        tokio::select! {
            failed = tonic::transport::Server::builder().serve_with_incoming(admin, callers) => {
                failed.map_err(std::io::Error::other).on("serve in", self.home.path())
            }
            () = keep_house(&self.service, self.exit_when_idle) => Ok(()),
        }
    }
}

/// Returns when the daemon has been idle for long enough.
async fn keep_house(service: &Service, exit_when_idle: bool) {
    let mut idle_since = Instant::now();
    for round in (0..ROUNDS_PER_REAP).cycle() {
        sleep(audit::PERIOD).await;
        let may_exit = exit_when_idle && idle_since.elapsed() >= LONGEST_IDLE;
        let look = move |node: &mut Node| {
            let idle = node.tenants.is_empty();
            node.check_health();
            if round == 0 {
                node.look_for_cards();
            }
            node.keep_shims(round == 0);
            node.audit();
            if round == 0
                || node.tenants.iter().any(|tenant| {
                    !tenant.is_kept() && !tenant.members.last().is_some_and(ProcessId::may_be_running)
                })
            {
                node.reap();
            }
            node.closing = idle && may_exit;
            idle
        };
        match service.with_node(look).await {
            true if may_exit => return,
            true => {}
            false => idle_since = Instant::now(),
        }
    }
}
