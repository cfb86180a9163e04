//! The DRA driver: its socket for the kubelet, and the node's `ResourceSlice`.

use crate::agent::Agent;
use crate::api::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use crate::api::dra::registration_server::{Registration, RegistrationServer};
use crate::api::dra::*;
use crate::claims::{Claimed, claimed, is_ours};
use crate::containers::tenant_name;
use crate::sockets;
use crate::world::World;
use anyhow::{Context, Result, ensure};
use gpuslice_allocation::Priority;
use gpuslice_daemon::{Opening, api::Container};
use gpuslice_kubernetes::names::DRA_DRIVER;
use gpuslice_kubernetes::{runs_without_shim, watch::Event};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::sync::{Notify, watch};
use tonic::{Request, Response, Status};

const RETRY: Duration = Duration::from_secs(5);
/// The kubelet looks for drivers once a second. A pod that comes before it has found ours waits a minute.
const REGISTRATION_LAG: Duration = Duration::from_secs(2);

/// None where the node neither offers devices nor has claims.
pub type Devices = Option<Vec<Value>>;

#[derive(Clone)]
struct Plugin(Arc<Agent>);

impl Plugin {
    async fn prepare(&self, Claim { namespace, uid, name }: &Claim) -> Result<Vec<ClaimedDevice>> {
        let Self(agent) = self;
        let claim = Api::<ResourceClaim>::namespaced(agent.world.client.clone(), namespace).get(name).await?;
        ensure!(claim.uid().as_ref() == Some(uid), "the claim has been replaced");
        let status = claim.status.unwrap_or_default();
        let results = status
            .allocation
            .and_then(|allocation| allocation.devices?.results)
            .context("the claim is not allocated")?;
        let pod = status.reserved_for.into_iter().flatten().next().unwrap_or_default();
        let without_shim = agent
            .namespace_named(namespace)
            .await
            .is_some_and(|namespace| runs_without_shim(&namespace, &pod.name));
        let mut requests = BTreeMap::<&str, Vec<_>>::new();
        for result in results.iter().filter(|result| is_ours(result, &agent.world.node_name)) {
            // An alternative is named `REQUEST/ALTERNATIVE`.
            requests.entry(result.request.split('/').next().unwrap_or_default()).or_default().push(result);
        }
        let (mut ledger, mut devices) = (agent.ledger.lock().await, Vec::new());
        agent.reconcile(&mut ledger).await?;
        for (request, results) in requests {
            let Claimed { slices, core } =
                claimed(&results, &ledger.books.inventory.cards).map_err(anyhow::Error::msg)?;
            let container = Container {
                namespace: namespace.clone(),
                pod: pod.name.clone(),
                pod_uid: pod.uid.clone(),
                name: format!("{name}/{request}"),
            };
            let name = tenant_name(namespace, &pod.name, request)?;
            let opening = Opening { container, name, slices, core, priority: Priority::Normal, without_shim };
            let device = agent.door.claim(format!("{uid}-{request}"), opening).await?;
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
impl DraPlugin for Plugin {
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
        self.0.world.changed.notify_one();
        Ok(Response::new(answer))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<UnpreparedClaims>, Status> {
        let mut answer = UnpreparedClaims::default();
        for Claim { uid, .. } in request.into_inner().claims {
            let failure = self.0.door.give_up(format!("{uid}-")).await.err();
            answer.claims.insert(
                uid,
                Unprepared { error: failure.map(|cause| format!("gpuslice: {cause}")).unwrap_or_default() },
            );
        }
        self.0.world.changed.notify_one();
        Ok(Response::new(answer))
    }
}

#[tonic::async_trait]
impl Registration for Plugin {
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

fn slice_name(world: &World) -> String {
    format!("{:.240}-gpuslice", world.node_name)
}

pub async fn withdraw(world: &World) {
    let _ =
        Api::<ResourceSlice>::all(world.client.clone()).delete(&slice_name(world), &Default::default()).await;
}

async fn publish(world: &World, devices: Vec<Value>) -> Result<()> {
    let (node, name) = (world.node().context("the node is not known yet")?, slice_name(world));
    // It must rise with each change, also over a restart.
    let generation = k8s_openapi::jiff::Timestamp::now().as_millisecond();
    let slice = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice",
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": world.node_name, "uid": node.uid()}]},
        "spec": {
            "driver": DRA_DRIVER, "nodeName": world.node_name, "devices": devices,
            "pool": {"name": world.node_name, "generation": generation, "resourceSliceCount": 1},
        },
    });
    let slices = Api::<ResourceSlice>::all(world.client.clone());
    Ok(slices.patch(&name, &PatchParams::apply("gpuslice").force(), &Patch::Apply(slice)).await.map(drop)?)
}

/// Returns when there are no devices to keep. The kubelet deletes the slice each time that it starts.
async fn keep_published(agent: &Agent, wanted: &mut watch::Receiver<Devices>) {
    let (world, lost) = (&agent.world, Notify::new());
    let own = format!("metadata.name={}", slice_name(world));
    let follow =
        gpuslice_kubernetes::watch::follow(Api::<ResourceSlice>::all(world.client.clone()), &own, |event| {
            if let Event::Delete(_) | Event::InitDone = event {
                lost.notify_one();
            }
        });
    let keep = async {
        tokio::time::sleep(REGISTRATION_LAG).await;
        while let Some(devices) = { wanted.borrow_and_update().clone() } {
            let failure = publish(world, devices).await.err().map(|cause| {
                format!("cannot offer the cards to claims, which needs Kubernetes 1.34: {cause:#}")
            });
            agent.ledger.lock().await.dra_failure.clone_from(&failure);
            tokio::select! {
                _ = wanted.changed() => {}
                () = lost.notified() => tokio::time::sleep(REGISTRATION_LAG).await,
                () = tokio::time::sleep(RETRY), if failure.is_some() => {}
            }
        }
    };
    tokio::select! {
        () = follow => {}
        () = keep => {}
    }
}

pub async fn serve(agent: Arc<Agent>, mut wanted: watch::Receiver<Devices>) -> Result<()> {
    loop {
        wanted.wait_for(Option::is_some).await?;
        let (_socket, callers) = sockets::listen(agent.kubelet.registry.join("gpuslice.io-reg.sock"))?;
        let plugin = Plugin(agent.clone());
        let server = tonic::transport::Server::builder()
            .add_service(RegistrationServer::new(plugin.clone()))
            .add_service(DraPluginServer::new(plugin));
        tokio::select! {
            served = server.serve_with_incoming(callers) => served?,
            () = keep_published(&agent, &mut wanted) => {}
        }
        agent.ledger.lock().await.dra_failure = None;
        withdraw(&agent.world).await;
    }
}
