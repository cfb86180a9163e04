//! One pass from the pods to the table and the offers. Passes run one at a time, and call no other process.

use super::offers::Offers;
use super::planner::{Plan, plan};
use super::pods::name_of;
use super::pods::{container_of, demand_of, is_done};
use super::view::NodeView;
use crate::cluster::cache::{ClusterCache, Pods};
use crate::cluster::platform::{expects_other_plugin, is_being_divided};
use crate::containers::handover::Handover;
use crate::dra::sharing::another_user;
use crate::kubelet::checkpoint;
use anyhow::{Context, Result};
use gpuslice_daemon::{ContainerRequest, NodeHandle, PodUpdate, TenantFiles};
use gpuslice_kubernetes::State;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use std::{path::PathBuf, sync::Arc};
use tokio::sync::watch;

/// Another plugin that restarts, or whose kubelet does, is back within this time.
const PLUGIN_RESTART: Duration = Duration::from_secs(6);
/// Another plugin that is being upgraded takes longer. It gets this much time unless a label has turned it
/// off.
const PLUGIN_UPGRADE: Duration = Duration::from_secs(600);
/// A pod's status may say for this long that an init container is done when it has been started anew.
const STATUS_LAG: Duration = Duration::from_secs(10);

#[derive(Default, Clone, Copy)]
struct Conditions {
    other_plugin_seen_at: Option<Instant>,
    is_paused: bool,
}

pub struct Reconciler {
    cluster: Arc<ClusterCache>,
    node: NodeHandle,
    handover: Arc<Handover>,
    /// The kubelet's folder for device plugins.
    plugins: PathBuf,
    offers: Offers,
    conditions: Mutex<Conditions>,
    /// When each container was last started, by key. A pass holds this lock.
    started_at: tokio::sync::Mutex<BTreeMap<String, Instant>>,
    view: watch::Sender<Arc<NodeView>>,
}

/// The keys of the containers that will not be started again.
fn finished(pods: &Pods) -> BTreeSet<String> {
    let of_pod = |pod| {
        let needs = demand_of(pod).ok().flatten().map(|demand| demand.needs).unwrap_or_default();
        needs
            .into_iter()
            .filter(move |need| is_done(pod, need))
            .map(move |need| container_of(pod, &need.container).key())
    };
    pods.values().map(|pod| &**pod).flat_map(of_pod).collect()
}

impl Reconciler {
    pub fn new(
        cluster: Arc<ClusterCache>,
        node: NodeHandle,
        handover: Arc<Handover>,
        plugins: PathBuf,
    ) -> Self {
        Self {
            cluster,
            node,
            handover,
            plugins,
            offers: Default::default(),
            conditions: Default::default(),
            started_at: Default::default(),
            view: Default::default(),
        }
    }

    pub fn offers(&self) -> &Offers {
        &self.offers
    }

    /// The view that the last pass left.
    pub fn view(&self) -> Arc<NodeView> {
        self.view.borrow().clone()
    }

    pub fn views(&self) -> watch::Receiver<Arc<NodeView>> {
        self.view.subscribe()
    }

    pub fn note_other_plugin(&self) {
        self.conditions.lock().other_plugin_seen_at = Some(Instant::now());
    }

    /// Has our scheduler send no more pods. The kubelet would fail the pods that came while no agent runs.
    pub fn pause(&self) {
        self.conditions.lock().is_paused = true;
        self.cluster.note_change();
    }

    pub async fn reconcile(&self) -> Result<Arc<NodeView>> {
        let mut started_at = self.started_at.lock().await;
        started_at.retain(|_, at| at.elapsed() < STATUS_LAG);
        let settings = self.cluster.settings().context("the cluster has not answered yet")?;
        let pods = self.cluster.pods();
        let mut entries = checkpoint::read(&self.plugins)?;
        entries.retain(|entry| pods.contains_key(&entry.pod));
        let Conditions { other_plugin_seen_at, is_paused } = *self.conditions.lock();
        let longest_absence =
            if expects_other_plugin(&settings.node) { PLUGIN_UPGRADE } else { PLUGIN_RESTART };
        let has_other_plugin = other_plugin_seen_at.is_some_and(|at| at.elapsed() < longest_absence);
        let state = match &settings.pool {
            Some(pool) if !has_other_plugin => pool.state(),
            _ => State::Waiting,
        };
        let update = PodUpdate {
            rules: settings.pool.clone().unwrap_or_default().rules()?,
            overbook: settings.pool.as_ref().and_then(|pool| pool.overbook).unwrap_or_default(),
            pods: pods.iter().map(|(uid, pod)| (uid.clone(), name_of(pod))).collect(),
            is_current: settings.is_current,
            is_being_divided: is_being_divided(&settings.node),
            finished: finished(&pods).into_iter().filter(|key| !started_at.contains_key(key)).collect(),
        };
        let mut inventory = self.node.update_pods(update).await;
        let Plan { admissions, mut refusals } = plan(&inventory, state, &pods, &entries);
        if !admissions.is_empty() {
            let (refused, after) = self.node.admit_pods(admissions).await;
            refusals.extend(refused);
            inventory = after;
        }
        // A claim may go without the shim only while no other pod uses it.
        for (device, first) in inventory.claims_without_shim.iter() {
            if another_user(first, &pods).is_none() {
                continue;
            }
            if let Err(cause) = self.node.require_shim(device.clone()).await {
                tracing::warn!("{cause}");
            }
        }
        if settings.is_current {
            self.handover.forget(|token| {
                entries.iter().flat_map(|entry| &entry.answer).any(|answer| answer.token == token)
            });
            let has_pods = inventory.table.iter().any(|(_, allocation)| {
                !matches!(allocation, gpuslice_allocation::Allocation::OtherPlugin(_))
            });
            if let Some((path, snapshot)) = self.cluster.update_snapshot(&settings, &pods, has_pods) {
                self.node.store(path, snapshot).await;
            }
        }
        let cards = inventory.table.cards();
        let view = Arc::new(NodeView {
            settings,
            inventory,
            cards,
            pods,
            entries,
            refusals,
            state,
            has_other_plugin,
            is_paused,
        });
        self.offers.update(&view);
        self.view.send_replace(view.clone());
        Ok(view)
    }

    /// Opens the container between two passes, so that no pass that began earlier takes it for finished.
    pub async fn open_container(&self, request: ContainerRequest) -> Result<TenantFiles> {
        let mut started_at = self.started_at.lock().await;
        started_at.insert(request.container.key(), Instant::now());
        Ok(self.node.open_container(request).await?)
    }
}
