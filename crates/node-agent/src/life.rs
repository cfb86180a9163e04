//! From waiting for a driver to cleaning up for an uninstall.

use crate::agent::Agent;
use crate::handover::Way;
use crate::stored::Stored;
use crate::web::{self, Stage};
use crate::world::World;
use crate::{dra, publish};
use anyhow::{Context, Result};
use gpuslice_daemon::{Daemon, Driver, Error, Home, Settings, until_signal};
use gpuslice_kubernetes::names::RELEASE_CARDS;
use gpuslice_sim::Simulated;
use kube::ResourceExt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{sync::Arc, time::Duration};

const DRIVER_PATIENCE: Duration = Duration::from_secs(5);
/// For the scheduler to see the pause, and for the kubelet to admit the pods that it had bound before.
const LAST_CALL: Duration = Duration::from_millis(1500);

#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// This node's name in the cluster
    #[arg(long)]
    pub name: String,
    /// Simulate these cards in place of the machine's own
    #[arg(long, value_name = "CARDS", value_delimiter = ',')]
    pub simulate: Vec<Simulated>,
    /// How containers get the driver
    #[arg(long, value_name = "WAY", default_value = "mounts")]
    pub handover: Way,
    /// Where the host's file system is mounted
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    pub host_root: PathBuf,
    /// The kubelet's folder
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/kubelet")]
    pub kubelet: PathBuf,
    /// As for `daemon`
    #[arg(long, value_name = "ACTION", default_value = "report")]
    pub on_violation: gpuslice_daemon::OnViolation,
    /// Where to answer Prometheus and probes
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:2112")]
    pub metrics: SocketAddr,
}

/// An open NVML keeps the driver from being unloaded. None where the cards are needed, or that is not known yet.
fn reason_to_leave_cards(world: &World) -> Option<&'static str> {
    let setting = world.setting()?;
    let upgrade = setting.node.labels().get("nvidia.com/gpu-driver-upgrade-state").map(String::as_str);
    match upgrade {
        _ if setting.pool.is_none() => Some("the node is in no pool"),
        _ if setting.node.labels().contains_key(RELEASE_CARDS) => {
            Some("the node has the label gpuslice.io/release-cards")
        }
        Some("pod-deletion-required" | "drain-required" | "pod-restart-required") => {
            Some("the GPU Operator is replacing the driver")
        }
        _ => None,
    }
}

async fn until_cards_are_unneeded(options: &Options, world: &World, agent: &Agent) {
    loop {
        tokio::time::sleep(DRIVER_PATIENCE).await;
        let ledger = agent.ledger.lock().await;
        let is_idle = ledger.books.placements.is_empty()
            && ledger.books.inventory.cards.iter().all(|card| card.book.slices == 0);
        if let Some(reason) = reason_to_leave_cards(world).filter(|_| is_idle && options.simulate.is_empty())
        {
            return tracing::info!("starting anew without the cards: {reason}");
        }
    }
}

/// A node may get its driver long after it has joined, or never.
async fn start_daemon(
    options: &Options,
    home: &Home,
    world: &World,
    stage: &Stage,
) -> Result<(Daemon, Option<Driver>)> {
    let (mut told, stored) = (String::new(), Stored::load(home.path())?);
    let (rules, began) = (stored.pool.rules()?, std::time::Instant::now());
    loop {
        let unneeded = match world.setting() {
            _ if !options.simulate.is_empty() || !stored.pods.is_empty() => None,
            None if stored.pool.name.is_empty() || began.elapsed() < DRIVER_PATIENCE => {
                Some("the cluster has not answered yet")
            }
            _ => reason_to_leave_cards(world),
        };
        let driver = options.simulate.is_empty().then(|| Driver::find(&options.host_root));
        let nvml = driver.iter().flatten().next().map(|driver| driver.nvml.clone());
        let settings = Settings {
            simulate: options.simulate.clone(),
            nvml,
            host_root: Some(options.host_root.clone()),
            rules,
            on_violation: options.on_violation,
            ..Settings::default()
        };
        let reason = match (driver, unneeded) {
            (Some(None), _) => "no NVIDIA driver is installed on the node".into(),
            (_, Some(reason)) => reason.into(),
            (driver, None) => match Daemon::start(home.clone(), &settings) {
                Ok(daemon) => return Ok((daemon, driver.flatten())),
                Err(cause @ (Error::NoDriver(_) | Error::NoCards(_) | Error::UnfitHome { .. })) => {
                    cause.to_string()
                }
                Err(cause) => return Err(cause.into()),
            },
        };
        if told != reason {
            tracing::info!("waiting: {reason}");
        }
        publish::waiting(world, &reason).await;
        *stage.lock() = Err(reason.clone());
        told = reason;
        tokio::time::sleep(Duration::from_millis(200)).await;
        let _ = tokio::time::timeout(DRIVER_PATIENCE, world.changed.notified()).await;
    }
}

async fn serve(options: &Options, home: &Home, world: &Arc<World>, stage: &Stage) -> Result<()> {
    let (daemon, driver) = start_daemon(options, home, world, stage).await?;
    let agent = Agent::new(options, home, daemon.door(), driver, world.clone())?;
    *stage.lock() = Ok(agent.clone());
    tokio::select! {
        ended = daemon.run() => Ok(ended?),
        ended = agent.clone().run() => ended,
        () = until_cards_are_unneeded(options, world, &agent) => Ok(()),
    }
}

async fn serve_until_uninstalled(
    options: &Options,
    home: &Home,
    world: &Arc<World>,
    stage: &Stage,
) -> Result<()> {
    tokio::select! {
        ended = serve(options, home, world, stage) => return ended,
        () = world.until_leaving(true) => {}
    }
    *stage.lock() = Err("gpuslice is being uninstalled".into());
    Agent::clear(home);
    home.clear();
    // Here the folder is a mount point, so it is removed through the host's view.
    let _ = std::fs::remove_dir(Path::new("/proc/1/root").join(home.path().strip_prefix("/")?));
    let specs = std::fs::read_dir(gpuslice_daemon::CDI_FOLDER).into_iter().flatten().flatten();
    specs
        .filter(|spec| spec.file_name().to_string_lossy().starts_with("gpuslice-"))
        .for_each(|spec| _ = std::fs::remove_file(spec.path()));
    dra::withdraw(world).await;
    publish::withdraw(world).await;
    tracing::info!("cleaned up for the uninstall");
    // If that is called off, a restart begins anew.
    world.until_leaving(false).await;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    let (ended, home) = (until_signal(), Home::locate()?);
    let client = kube::Client::try_default().await.context("cannot reach the cluster")?;
    let world = Arc::new(World::new(client, options.name.clone()));
    let listener = tokio::net::TcpListener::bind(options.metrics)
        .await
        .with_context(|| format!("cannot listen on {}", options.metrics))?;
    let stage = Stage::new(Err("the agent is starting".into()).into());
    let ended = async {
        ended.await;
        let Ok(agent) = stage.lock().clone() else { return };
        tokio::join!(tokio::time::sleep(LAST_CALL), tokio::time::timeout(LAST_CALL, agent.pause())).0
    };
    tokio::select! {
        ended = serve_until_uninstalled(&options, &home, &world, &stage) => ended,
        failed = axum::serve(listener, web::routes(stage.clone(), world.clone())) => Ok(failed?),
        () = world.follow() => Ok(()),
        () = ended => Ok(()),
    }
}
