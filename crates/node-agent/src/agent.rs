//! Wires the agent's parts together, and runs them.

use crate::cluster::cache::ClusterCache;
use crate::cluster::publish::{self, Publisher};
use crate::containers::{handover::Handover, starter::Starter};
use crate::dra::plugin::DraDriver;
use crate::kubelet::{client::Kubelet, plugin};
use crate::options::Options;
use crate::reconcile::{growth, reconciler::Reconciler, resizing::Resizer};
use anyhow::Result;
use futures_util::stream::{FuturesUnordered, StreamExt};
use gpuslice_admin::Home;
use gpuslice_daemon::NodeHandle;
use gpuslice_daemon::containers::driver::Driver;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

pub const CONTAINERS_FOLDER: &str = "containers";
const PERIOD: Duration = Duration::from_secs(2);
/// The least time between two passes. Changes come in bursts, and each pass costs the same.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

pub struct Agent {
    cluster: Arc<ClusterCache>,
    kubelet: Kubelet,
    node: NodeHandle,
    handover: Arc<Handover>,
    reconciler: Arc<Reconciler>,
    starter: Arc<Starter>,
    dra: DraDriver,
}

impl Agent {
    /// Without a `driver`, the cards are simulated.
    pub async fn new(
        options: &Options,
        home: &Home,
        node: NodeHandle,
        driver: Option<Driver>,
        cluster: Arc<ClusterCache>,
    ) -> Self {
        let driver = match driver {
            Some(driver) => driver,
            None => Driver::simulated(node.status().await.simulator().as_ref()),
        };
        let handover =
            Arc::new(Handover { way: options.handover, driver, parent: home.path().join(CONTAINERS_FOLDER) });
        let kubelet = Kubelet::at(&options.kubelet);
        let reconciler = Arc::new(Reconciler::new(
            cluster.clone(),
            node.clone(),
            handover.clone(),
            kubelet.plugins.clone(),
        ));
        let starter =
            Arc::new(Starter::new(cluster.clone(), kubelet.clone(), reconciler.clone(), handover.clone()));
        let dra =
            DraDriver::new(cluster.clone(), reconciler.clone(), node.clone(), options.host_root.clone());
        Self { cluster, kubelet, node, handover, reconciler, starter, dra }
    }

    pub fn node(&self) -> &NodeHandle {
        &self.node
    }

    pub fn reconciler(&self) -> &Reconciler {
        &self.reconciler
    }

    pub fn driver(&self) -> &Driver {
        &self.handover.driver
    }

    #[cfg(test)]
    pub fn callees(&self) -> (&Starter, &DraDriver) {
        (&self.starter, &self.dra)
    }

    /// Whether another device plugin offers the cards. Two plugins of one resource would take it from each
    /// other at every restart.
    async fn sees_other_plugin(&self) -> bool {
        if self.kubelet.has_known_plugin() {
            return true;
        }
        match self.kubelet.offered_cards().await {
            Ok(ids) => ids.iter().any(|id| !self.reconciler.offers().has_card_id(id)),
            // While the kubelet does not answer, the last finding stands.
            Err(_) => self.reconciler.view().has_other_plugin,
        }
    }

    async fn pass(&self, resizer: &mut Resizer, publisher: &mut Publisher) -> Result<()> {
        let mut view = self.reconciler.reconcile().await?;
        if !view.settings.is_current {
            return Ok(());
        }
        let has_resized = resizer.resize_all(&view, &self.cluster, &self.node).await;
        if has_resized {
            view = self.reconciler.reconcile().await?;
        }
        let writes = publisher.writes(
            &view,
            self.driver(),
            self.dra.failure(),
            self.reconciler.offers().are_registered(),
        );
        publish::send(&self.cluster, writes).await;
        Ok(())
    }

    async fn keep_up(&self) -> Result<()> {
        let mut looked_for_plugin: Option<Instant> = None;
        let mut resizer = Resizer::default();
        let mut publisher = Publisher::default();
        loop {
            let Some(settings) = self.cluster.settings() else {
                self.cluster.wait_for_change(SHORTEST_PERIOD).await;
                continue;
            };
            if settings.pool.is_none() {
                looked_for_plugin = None;
            } else if looked_for_plugin.is_none_or(|at| at.elapsed() >= PERIOD) {
                looked_for_plugin = Some(Instant::now());
                if self.sees_other_plugin().await {
                    self.reconciler.note_other_plugin();
                }
            }
            if let Err(cause) = self.pass(&mut resizer, &mut publisher).await {
                tracing::warn!("{cause:#}");
            }
            tokio::time::sleep(SHORTEST_PERIOD).await;
            self.cluster.wait_for_change(PERIOD).await;
        }
    }

    /// Serves one plugin for each resource. More come when a card gets MIG instances of a new profile.
    async fn serve_plugins(&self, starts: watch::Receiver<()>) -> Result<()> {
        let offers = self.reconciler.offers();
        let serve = async |resource: String, offer| {
            let on_registered = || {
                offers.note_registration(&resource);
                self.cluster.note_change();
            };
            plugin::serve(
                self.starter.clone(),
                &resource,
                offer,
                starts.clone(),
                &self.kubelet,
                on_registered,
            )
            .await
        };
        let mut served = BTreeSet::new();
        let mut plugins = FuturesUnordered::new();
        loop {
            tokio::select! {
                (resource, offer) = offers.next_resource(&served) => {
                    served.insert(resource.clone());
                    plugins.push(serve(resource, offer));
                }
                Some(ended) = plugins.next() => ended?,
            }
        }
    }

    pub async fn run(&self) -> Result<()> {
        let (started, starts) = watch::channel(());
        tokio::try_join!(
            self.kubelet.watch_starts(started)?,
            self.serve_plugins(starts),
            self.dra.serve(&self.kubelet.registry),
            self.keep_up(),
            growth::serve(&self.cluster, &self.reconciler, &self.node),
            publish::events(&self.cluster, self.node.notices())
        )?;
        Ok(())
    }
}
