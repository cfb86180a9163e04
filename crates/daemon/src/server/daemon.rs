//! The daemon's life, from claiming its folder to its end.

use super::admin::AdminService;
use super::connections::LimitedListener;
use super::handle::NodeHandle;
use crate::api::{admin_server::AdminServer, metrics};
use crate::audit::auditor::PERIOD;
use crate::error::{Error, OnPath};
use crate::node::coordinator::Node;
use crate::node::settings::{Role, Settings};
use crate::os::startup::raise_descriptor_limit;
use crate::state::files::set_mode;
use crate::state::home::{Home, HomeLock};
use axum::serve::Listener;
use std::{fs, io, net::SocketAddr, path::Path, time::Duration};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;

/// Admission and status look for ended tenants themselves, so a thorough look is rarely needed.
const ROUNDS_PER_THOROUGH_LOOK: u32 = 16;
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LARGEST_REQUEST: usize = 64 << 10;
const MOST_CALLS_PER_CONNECTION: u32 = 64;

/// Runs until SIGTERM or SIGINT. Tenants outlive it, and the next daemon takes them over.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(home: Home, settings: Settings) -> Result<(), Error> {
    let ended = until_signal();
    let serve = async {
        let daemon = Daemon::start(home, &settings).await?;
        tokio::select! {
            failed = serve_metrics(settings.metrics, daemon.node()) => failed,
            outcome = daemon.run() => outcome,
        }
    };
    tokio::select! {
        outcome = serve => outcome,
        () = ended => Ok(()),
    }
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

/// Once this has returned, whoever started an on-demand daemon sees its stderr close, and knows that it is ready.
fn open_to_callers(home: &Home, role: Role) -> Result<UnixListener, Error> {
    let socket = home.socket().on("open", home.path())?;
    let _ = fs::remove_file(&socket.path);
    let listener = UnixListener::bind(&socket.path).on("listen in", home.path())?;
    set_mode(Path::new(&socket.path), 0o666)?;
    if role == Role::OnDemand {
        let log = home.path().join("daemon.log");
        nix::unistd::dup2_stderr(fs::File::create(&log).on("create", &log)?).on("log to", &log)?;
    }
    Ok(listener)
}

pub struct Daemon {
    listener: UnixListener,
    housekeeper: Housekeeper,
}

impl Daemon {
    /// Nothing is served before all allocations are restored.
    pub async fn start(home: Home, settings: &Settings) -> Result<Self, Error> {
        let lock = home.claim()?;
        raise_descriptor_limit();
        let node = NodeHandle::start(&home, settings).await?;
        let listener = open_to_callers(&home, settings.role)?;
        tracing::info!("serving in {} with the {} policy", home.path().display(), settings.rules.policy);
        let housekeeper = Housekeeper { home, role: settings.role, node, lock };
        housekeeper.announce();
        Ok(Self { listener, housekeeper })
    }

    pub fn node(&self) -> NodeHandle {
        self.housekeeper.node.clone()
    }

    pub async fn run(self) -> Result<(), Error> {
        let Self { listener, mut housekeeper } = self;
        let ((accepted, callers), (renewed, mut new_listeners)) = (mpsc::channel(1), mpsc::channel(1));
        let accept = async {
            let mut listener = LimitedListener::new(listener);
            loop {
                tokio::select! {
                    (caller, _) = listener.accept() => drop(accepted.send(io::Result::Ok(caller)).await),
                    Some(new) = new_listeners.recv() => listener.inner = new,
                }
            }
        };
        let admin = AdminServer::new(AdminService(housekeeper.node.clone()))
            .max_decoding_message_size(LARGEST_REQUEST);
        let server = tonic::transport::Server::builder().max_concurrent_streams(MOST_CALLS_PER_CONNECTION);
        let home = housekeeper.home.clone();
        tokio::select! {
            failed = server.serve_with_incoming(admin, ReceiverStream::new(callers)) => {
                failed.map_err(io::Error::other).on("serve in", home.path())
            }
            never = accept => never,
            () = housekeeper.run(renewed) => Ok(()),
        }
    }
}

struct Housekeeper {
    home: Home,
    role: Role,
    node: NodeHandle,
    lock: HomeLock,
}

impl Housekeeper {
    /// So that a `run` waits for this daemon's restart, and starts none with other settings.
    fn announce(&self) {
        if self.role != Role::OnDemand {
            self.home.note_daemon();
        }
    }

    /// Returns when the daemon is to end.
    async fn run(&mut self, renewed: mpsc::Sender<UnixListener>) {
        let mut idle_since = Instant::now();
        for thoroughly in (0..ROUNDS_PER_THOROUGH_LOOK).cycle().map(|round| round == 0) {
            sleep(PERIOD).await;
            let is_intact = self.lock.is_intact();
            let may_end = self.role == Role::OnDemand && (!is_intact || idle_since.elapsed() >= LONGEST_IDLE);
            if self.role == Role::OnDemand && self.node.call(move |node| node.close_if(may_end)).await {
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
                node.keep_house(thoroughly);
                node.is_idle()
            };
            if !self.node.call(round).await {
                idle_since = Instant::now();
            }
            if thoroughly {
                self.announce();
            }
        }
    }

    async fn put_back(&mut self) -> Result<UnixListener, Error> {
        self.lock.put_back()?;
        self.node.call(Node::put_back_files).await;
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
