//! The agent's life, from waiting for a driver to cleaning up for an uninstall.

use crate::agent::Agent;
use crate::cluster::{cache::ClusterCache, publish};
use crate::dra::resource_slice;
use crate::options::Options;
use crate::web::{self, Pages};
use crate::{host, kubelet::client::Kubelet, state_folder::StateFolder};
use anyhow::{Context, Result};
use gpuslice_admin::Home;
use gpuslice_daemon::config::file::Config;
use gpuslice_daemon::containers::{cdi::CDI_FOLDER, driver::Driver};
use gpuslice_daemon::{Daemon, Error, LimitedListener, Role, Settings, until_signal};
use gpuslice_kubernetes::names::RELEASE_CARDS;
use kube::ResourceExt;
use std::{fs, sync::Arc, time::Duration};

const DRIVER_PATIENCE: Duration = Duration::from_secs(5);
/// The time for the scheduler to see the pause, and for the kubelet to admit the pods that were bound before
/// it.
const LAST_CALL: Duration = Duration::from_millis(1500);

/// Says why the agent should let go of the cards, since an open NVML keeps the driver from being unloaded.
/// Returns None where the cards are needed, or that is not known yet.
fn reason_to_leave_cards(cluster: &ClusterCache) -> Option<&'static str> {
    let settings = cluster.settings()?;
    let upgrade = settings.node.labels().get("nvidia.com/gpu-driver-upgrade-state").map(String::as_str);
    match upgrade {
        _ if settings.pool.is_none() => Some("the node is in no pool"),
        _ if settings.node.labels().contains_key(RELEASE_CARDS) => {
            Some("the node has the label gpuslice.io/release-cards")
        }
        Some("pod-deletion-required" | "drain-required" | "pod-restart-required") => {
            Some("the GPU Operator is replacing the driver")
        }
        _ => None,
    }
}

async fn until_cards_are_unneeded(
    options: &Options,
    cluster: &ClusterCache,
    agent: &Agent,
    folder: &StateFolder,
) {
    loop {
        tokio::time::sleep(DRIVER_PATIENCE).await;
        let is_idle = || {
            let view = agent.reconciler().view();
            view.inventory
                .table
                .iter()
                .all(|(_, allocation)| matches!(allocation, gpuslice_allocation::Allocation::OtherPlugin(_)))
        };
        if folder.successor.is_some() && is_idle() {
            agent.reconciler().pause();
            tokio::time::sleep(LAST_CALL).await;
            return tracing::info!("starting anew, since the old state folder is no longer in use");
        }
        if let Some(reason) = reason_to_leave_cards(cluster)
            && is_idle()
            && options.simulate.is_empty()
        {
            return tracing::info!("starting anew without the cards: {reason}");
        }
    }
}

/// Waits until the daemon can start and is needed. A node may get its driver long after it has joined, or
/// never.
async fn start_daemon(
    options: &Options,
    folder: &StateFolder,
    cluster: &ClusterCache,
    pages: &Pages,
) -> Result<(Daemon, Option<Driver>)> {
    let (pool, had_pods) = cluster.last_known();
    let rules = pool.clone().unwrap_or_default().rules()?;
    let began = std::time::Instant::now();
    let is_simulated = !options.simulate.is_empty();
    let mut logged_reason = String::new();
    loop {
        let unneeded = match cluster.settings() {
            _ if is_simulated || had_pods => None,
            None if pool.is_none() || began.elapsed() < DRIVER_PATIENCE => {
                Some("the cluster has not answered yet")
            }
            _ => reason_to_leave_cards(cluster),
        };
        let driver = if is_simulated {
            None
        } else {
            Driver::find_from(&options.host_root, options.driver_folder.as_deref())
        };
        let nvml = driver.as_ref().map(|driver| driver.nvml_file.clone());
        let settings = Settings {
            config: Config {
                simulate: options.simulate.clone(),
                on_violation: Some(options.on_violation),
                runtime_folder: options.runtime_folder.clone(),
                ..Config::default()
            },
            nvml,
            host_root: Some(options.host_root.clone()),
            host_driver: options.driver_folder.clone(),
            node_name: Some(options.name.clone()),
            rules: Some(rules),
            role: Role::Kubernetes,
            history: folder.successor.clone(),
        };
        let reason = match unneeded {
            _ if driver.is_none() && !is_simulated => "no NVIDIA driver is installed on the node".into(),
            Some(reason) => reason.into(),
            None => match Daemon::start(folder.home.clone(), &settings).await {
                Ok(daemon) => return Ok((daemon, driver)),
                Err(
                    cause @ (Error::NoDriver(_)
                    | Error::DriverHangs(_)
                    | Error::NoCards(_)
                    | Error::Admin(gpuslice_admin::Error::UnfitHome { .. })),
                ) => cause.to_string(),
                Err(cause) => return Err(cause.into()),
            },
        };
        if logged_reason != reason {
            tracing::info!("waiting: {reason}");
        }
        publish::waiting(cluster, &reason).await;
        pages.set_agent(Err(reason.clone()));
        logged_reason = reason;
        tokio::time::sleep(Duration::from_millis(200)).await;
        cluster.wait_for_change(DRIVER_PATIENCE).await;
    }
}

async fn serve(
    options: &Options,
    folder: &StateFolder,
    cluster: &Arc<ClusterCache>,
    pages: &Pages,
) -> Result<()> {
    let home = &folder.home;
    let (daemon, driver) = start_daemon(options, folder, cluster, pages).await?;
    folder.note_use();
    if let Some(driver) = &driver
        && let Err(cause) = host::ensure_uvm(&driver.device("nvidia-uvm"))
    {
        tracing::warn!("cannot make /dev/nvidia-uvm: {cause:#}");
    }
    let agent = Arc::new(Agent::new(options, home, daemon.node(), driver, cluster.clone()).await);
    pages.set_agent(Ok(agent.clone()));
    tokio::select! {
        ended = daemon.run() => Ok(ended?),
        ended = agent.run() => ended,
        () = until_cards_are_unneeded(options, cluster, &agent, folder) => Ok(()),
    }
}

fn remove_cdi_specs() {
    // A node that never had a claim may have no such folder.
    let Ok(specs) = fs::read_dir(CDI_FOLDER) else { return };
    for spec in specs.flatten() {
        if spec.file_name().to_string_lossy().starts_with("gpuslice-") {
            // A spec that stays behind must not hold up the uninstall.
            let _ = fs::remove_file(spec.path());
        }
    }
}

async fn serve_until_uninstalled(
    options: &Options,
    folder: &StateFolder,
    cluster: &Arc<ClusterCache>,
    pages: &Pages,
) -> Result<()> {
    tokio::select! {
        ended = serve(options, folder, cluster, pages) => return ended,
        () = cluster.until_leaving(true) => {}
    }
    pages.set_agent(Err("gpuslice is being uninstalled".into()));
    folder.remove();
    remove_cdi_specs();
    resource_slice::withdraw(cluster).await;
    publish::withdraw(cluster).await;
    tracing::info!("cleaned up for the uninstall");
    // If the uninstall is called off, the agent ends, and its restart begins anew.
    cluster.until_leaving(false).await;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    let signal = until_signal();
    let folder = StateFolder::choose(Home::locate()?, &Kubelet::at(&options.kubelet).plugins);
    let home = &folder.home;
    let client = kube::Client::try_default().await.context("cannot reach the cluster")?;
    let cluster = Arc::new(ClusterCache::new(client, options.name.clone(), home.path())?);
    let listener = tokio::net::TcpListener::bind(options.metrics)
        .await
        .with_context(|| format!("cannot listen on {}", options.metrics))?;
    let pages = Arc::new(Pages::new(options.clone(), home.clone(), cluster.clone()));
    let wind_down = async {
        signal.await;
        if let Ok(agent) = pages.agent() {
            agent.reconciler().pause();
            tokio::time::sleep(LAST_CALL).await;
        }
    };
    tokio::select! {
        ended = serve_until_uninstalled(&options, &folder, &cluster, &pages) => ended,
        failed = axum::serve(LimitedListener::new(listener), web::routes(pages.clone())) => Ok(failed?),
        ((), ()) = futures_util::future::join(cluster.follow(), pages.publish_key()) => Ok(()),
        () = wind_down => Ok(()),
    }
}
