//! The DRA driver's socket for the kubelet.

use super::devices::{cards_for_claims, claimed, devices, own_requests, wishes_suspendable};
use super::resource_slice::{keep_published, withdraw};
use super::sharing::{is_only_for, lack_of_ram, takes, uses};
use crate::api::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use crate::api::dra::registration_server::{Registration, RegistrationServer};
use crate::api::dra::*;
use crate::cluster::cache::{API_PATIENCE, ClusterCache};
use crate::cluster::quotas::{Arrival, Quotas, is_pending};
use crate::containers::runtime::{cdi_remedy, runtime_of};
use crate::kubelet::sockets;
use crate::reconcile::{pods::tenant_name, reconciler::Reconciler};
use anyhow::{Context, Result, bail, ensure};
use gpuslice_admin::api::Container;
use gpuslice_allocation::Slices;
use gpuslice_daemon::{ClaimRequest, NodeHandle};
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{names::DRA_DRIVER, pods_memory_limit, runs_without_shim};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tonic::{Request, Response, Status};

#[derive(Clone)]
pub struct DraDriver {
    cluster: Arc<ClusterCache>,
    reconciler: Arc<Reconciler>,
    node: NodeHandle,
    host_root: PathBuf,
    /// Why the cards cannot be offered.
    failure: Arc<Mutex<Option<String>>>,
}

impl DraDriver {
    pub fn new(
        cluster: Arc<ClusterCache>,
        reconciler: Arc<Reconciler>,
        node: NodeHandle,
        host_root: PathBuf,
    ) -> Self {
        Self { cluster, reconciler, node, host_root, failure: Arc::default() }
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Listens in the kubelet's `registry` while there are devices or claims.
    pub async fn serve(&self, registry: &Path) -> Result<()> {
        let mut views = self.reconciler.views();
        loop {
            views.wait_for(|view| devices(view).is_some()).await?;
            let (_socket, callers) = sockets::listen(registry.join("gpuslice.io-reg.sock"))?;
            let server = tonic::transport::Server::builder()
                .add_service(RegistrationServer::new(self.clone()))
                .add_service(DraPluginServer::new(self.clone()));
            tokio::select! {
                served = server.serve_with_incoming(callers) => served?,
                () = keep_published(&self.cluster, &mut views, |failure| *self.failure.lock() = failure) => {}
            }
            *self.failure.lock() = None;
            withdraw(&self.cluster).await;
        }
    }

    async fn claim(&self, namespace: &str, name: &str) -> Result<ResourceClaim> {
        let claims = Api::namespaced(self.cluster.client(), namespace);
        Ok(tokio::time::timeout(API_PATIENCE, claims.get(name))
            .await
            .context("the API server does not answer")??)
    }

    /// Refuses a container that takes several requests. Each request becomes a tenant, and a container can
    /// belong to only one.
    async fn check_containers(&self, pod: &Pod) -> Result<()> {
        let mut taken = BTreeMap::<&str, BTreeSet<String>>::new();
        for (container, claim, chosen) in uses(pod).collect::<Vec<_>>() {
            let stored = self.claim(&pod.namespace().unwrap_or_default(), claim).await?;
            let requests = own_requests(&stored, self.cluster.node_name()).into_keys();
            let used = requests.filter(|request| takes(chosen, request));
            taken.entry(container).or_default().extend(used.map(|request| format!("{claim}/{request}")));
        }
        match taken.into_iter().find(|(_, requests)| requests.len() > 1) {
            Some((container, requests)) => bail!(
                "container {container} takes several requests ({}), and can have only one; for several cards, give one request a count",
                Vec::from_iter(requests).join(", ")
            ),
            None => Ok(()),
        }
    }

    /// The first of the claim's pods on this node that can use it.
    async fn first_pod(&self, claim: &ResourceClaim) -> Result<Arc<Pod>> {
        let consumers =
            claim.status.as_ref().and_then(|status| status.reserved_for.clone()).unwrap_or_default();
        let names =
            consumers.iter().map(|consumer| (claim.namespace().unwrap_or_default(), consumer.name.clone()));
        self.cluster.catch_up(&Vec::from_iter(names)).await;
        let mut pods = self.cluster.pods();
        let mut refusal = anyhow::anyhow!("no pod on this node has the claim");
        for consumer in &consumers {
            let Some(pod) = pods.remove(&consumer.uid) else { continue };
            match self.check_containers(&pod).await {
                Ok(()) => return Ok(pod),
                Err(cause) => refusal = cause,
            }
        }
        Err(refusal)
    }

    fn warn(&self, pod: &Pod, reason: &'static str, message: String) {
        let report = Report { about: events::about(pod), is_warning: true, reason, message };
        tokio::spawn(events::record(self.cluster.client(), report));
    }

    /// Says why a request that wishes to be suspendable must be resident, if it must. The scheduler checks
    /// none of these reasons.
    fn why_resident(&self, claim: &ResourceClaim, request: &str, wanted: &ClaimRequest) -> Option<String> {
        let slice = match &wanted.slices {
            _ if wanted.without_shim => return Some("it runs without the shim".into()),
            Slices { suspendable: true, memory, .. } => memory.first()?.1,
            _ => return Some("to be suspendable it needs a single card, which its pool overbooks".into()),
        };
        let pods = self.cluster.pods();
        let mut neighbours = pods.values().filter(|pod| pod.namespace() == claim.namespace());
        neighbours.find_map(|pod| lack_of_ram(pod, &claim.name_any(), request, slice))
    }

    /// Books the request as a resident slice. Booked as suspendable, a slice that cannot move would be
    /// refused its first context.
    async fn book_as_resident(&self, pod: &Pod, mut wanted: ClaimRequest, why: &str) -> Result<String> {
        let name = wanted.container.name.clone();
        wanted.slices.suspendable = false;
        let prepared = self.node.prepare_claim(wanted).await;
        let device =
            prepared.with_context(|| format!("claim {name} waits for room as a resident slice ({why})"))?;
        // A kubelet that has restarted prepares the claims of running pods again, and those pods have been
        // told.
        if is_pending(pod) {
            self.warn(pod, "GPUKeptResident", format!("claim {name} has a resident slice: {why}"));
        }
        Ok(device)
    }

    async fn runs_without_shim(&self, claim: &ResourceClaim, pod: &Pod) -> Result<bool> {
        let namespace = self.cluster.namespace(&pod.namespace().unwrap_or_default()).await;
        let namespace = namespace.context("cannot read the namespace")?;
        if !runs_without_shim(&namespace, &pod.name_any()) {
            return Ok(false);
        }
        if is_only_for(claim, &pod.uid().unwrap_or_default()) {
            return Ok(true);
        }
        let message = format!(
            "keeps the shim, since other pods can use the claim {}; make the claim from a template",
            claim.name_any()
        );
        self.warn(pod, "GPUShimKept", message);
        Ok(false)
    }

    pub async fn prepare(&self, Claim { namespace, uid, name }: &Claim) -> Result<Vec<ClaimedDevice>> {
        let node = self.cluster.node().unwrap_or_default();
        let runtime = runtime_of(&node).unwrap_or_default();
        if let Some(remedy) = cdi_remedy(runtime, &self.host_root).await? {
            bail!("{runtime} has no CDI, so the pod would start with no GPU; {remedy}");
        }
        let claim = self.claim(namespace, name).await?;
        ensure!(claim.uid().as_ref() == Some(uid), "the claim has been replaced");
        let pod = self.first_pod(&claim).await?;
        let without_shim = self.runs_without_shim(&claim, &pod).await?;
        let view = self.reconciler.reconcile().await?;
        let cards = cards_for_claims(&view.inventory.table, false);
        let mut devices = Vec::new();
        for (request, results) in own_requests(&claim, self.cluster.node_name()) {
            let wish = wishes_suspendable(&claim, request).map_err(anyhow::Error::msg)?;
            let wanted = ClaimRequest {
                device: format!("{uid}-{request}"),
                name: tenant_name(namespace, &pod.name_any(), request)?,
                container: Container {
                    namespace: namespace.clone(),
                    pod: pod.name_any(),
                    pod_uid: pod.uid().unwrap_or_default(),
                    name: format!("{name}/{request}"),
                },
                slices: claimed(&results, &cards, wish).map_err(anyhow::Error::msg)?,
                memory_limit: pods_memory_limit(&pod.metadata)?,
                without_shim,
            };
            let lacks_share = wanted.slices.core.is_none()
                && results.iter().any(|result| result.consumed_capacity.is_some());
            let arrival = Arrival { pod: &pod, placement: None, lacks_share, cards: &cards };
            Quotas(self.cluster.client()).check_arrival(&arrival).await?;
            let why_resident = if wish { self.why_resident(&claim, request, &wanted) } else { None };
            let device = match why_resident {
                Some(why) => self.book_as_resident(&pod, wanted, &why).await?,
                None => self.node.prepare_claim(wanted).await?,
            };
            devices.extend(results.into_iter().map(|result| ClaimedDevice {
                request_names: vec![request.into()],
                pool_name: result.pool.clone(),
                device_name: result.device.clone(),
                cdi_device_ids: vec![device.clone()],
                share_id: result.share_id.clone(),
            }));
        }
        Ok(devices)
    }
}

/// The kubelet shows an error in the pod's events, and asks again.
#[tonic::async_trait]
impl DraPlugin for DraDriver {
    async fn node_prepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<PreparedClaims>, Status> {
        let mut answer = PreparedClaims::default();
        for claim in request.into_inner().claims {
            let prepared = match self.prepare(&claim).await {
                Ok(devices) => Prepared { devices, ..Prepared::default() },
                Err(cause) => Prepared { error: format!("gpuslice: {cause:#}"), ..Prepared::default() },
            };
            answer.claims.insert(claim.uid, prepared);
        }
        self.cluster.note_change();
        Ok(Response::new(answer))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<UnpreparedClaims>, Status> {
        let mut answer = UnpreparedClaims::default();
        for Claim { uid, .. } in request.into_inner().claims {
            let error = match self.node.unprepare_claim(format!("{uid}-")).await {
                Ok(()) => String::new(),
                Err(cause) => format!("gpuslice: {cause}"),
            };
            answer.claims.insert(uid, Unprepared { error });
        }
        self.cluster.note_change();
        Ok(Response::new(answer))
    }
}

#[tonic::async_trait]
impl Registration for DraDriver {
    /// With no endpoint, the kubelet goes on using this socket.
    async fn get_info(&self, _: Request<Blank>) -> Result<Response<PluginInfo>, Status> {
        let supported_versions = vec!["v1.DRAPlugin".into()];
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRA_DRIVER.into(),
            endpoint: String::new(),
            supported_versions,
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Result<Response<Blank>, Status> {
        match status.into_inner() {
            RegistrationStatus { plugin_registered: true, .. } => {
                tracing::info!("the kubelet has taken the DRA driver")
            }
            RegistrationStatus { error, .. } => {
                tracing::warn!("the kubelet has refused the DRA driver: {error}")
            }
        }
        Ok(Response::new(Blank {}))
    }
}
