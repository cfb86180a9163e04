//! The device plugin of one resource: its socket, and its registration with the kubelet.

use super::{client::Kubelet, sockets};
use crate::api::{
    self,
    device_plugin_server::{DevicePlugin, DevicePluginServer},
};
use crate::containers::starter::Starter;
use crate::reconcile::offers::Offer;
use anyhow::Result;
use backon::{ExponentialBuilder, Retryable};
use futures_util::stream::{BoxStream, StreamExt};
use gpuslice_kubernetes::{is_card_resource, names::BLOCKS};
use std::{sync::Arc, time::Duration};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};

const FIRST_RETRY: Duration = Duration::from_millis(2);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

struct Plugin {
    resource: String,
    starter: Arc<Starter>,
    /// The kubelet's stream ends when the sender of this channel is dropped.
    offer: watch::Receiver<Offer>,
}

/// Only blocks and the resources for cards prepare a container. The other resources only count.
fn options(resource: &str) -> api::DevicePluginOptions {
    api::DevicePluginOptions { pre_start_required: resource == BLOCKS || is_card_resource(resource) }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<api::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<api::Empty>,
    ) -> Result<Response<api::DevicePluginOptions>, Status> {
        Ok(Response::new(options(&self.resource)))
    }

    async fn list_and_watch(
        &self,
        _: Request<api::Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let lists = WatchStream::new(self.offer.clone()).filter_map(async |offer| offer.devices());
        Ok(Response::new(lists.map(|devices| Ok(api::ListAndWatchResponse { devices })).boxed()))
    }

    /// An error here would fail the pod for good, so whatever can go wrong is left to the start.
    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            container_responses.push(match options(&self.resource).pre_start_required {
                true => self.starter.allocate(&self.resource, container.devices_ids.len()).await,
                false => Default::default(),
            });
        }
        Ok(Response::new(api::AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        request: Request<api::PreStartContainerRequest>,
    ) -> Result<Response<api::Empty>, Status> {
        let ids = request.into_inner().devices_ids.into_iter().collect();
        match self.starter.start(&self.resource, ids).await {
            Ok(()) => Ok(Response::new(api::Empty {})),
            Err(cause) => Err(Status::failed_precondition(format!("gpuslice: {cause:#}"))),
        }
    }
}

async fn register(kubelet: &Kubelet, resource: &str, endpoint: String, on_registered: impl Fn()) {
    let request = api::RegisterRequest {
        version: "v1beta1".into(),
        endpoint,
        resource_name: resource.into(),
        options: Some(options(resource)),
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(FIRST_RETRY)
        .with_factor(1.5)
        .with_max_delay(LONGEST_RETRY)
        .without_max_times();
    let attempts = (|| kubelet.register(request.clone())).retry(pauses).notify(|cause, pause| {
        if pause >= LONGEST_RETRY {
            tracing::warn!("cannot register {resource}: {cause:#}");
        }
    });
    if attempts.await.is_ok() {
        tracing::info!("registered {resource}");
        on_registered();
    }
}

/// Passes offers on. Returns when nothing is left to offer, or when the resource comes back from another
/// plugin, which calls for a new registration.
async fn relay(offers: &mut watch::Receiver<Offer>, to: &watch::Sender<Offer>) {
    while offers.changed().await.is_ok() {
        let offer = offers.borrow_and_update().clone();
        if *to.borrow() == Offer::Yielded && offer != Offer::Yielded {
            return;
        }
        let is_last = offer == Offer::Nothing;
        to.send_replace(offer);
        if is_last {
            return;
        }
    }
}

/// Serves for as long as there is something to offer, and anew each time that the kubelet starts.
pub async fn serve(
    starter: Arc<Starter>,
    resource: &str,
    mut offers: watch::Receiver<Offer>,
    mut starts: watch::Receiver<()>,
    kubelet: &Kubelet,
    on_registered: impl Fn(),
) -> Result<()> {
    let endpoint = format!("gpuslice-{}.sock", resource.rsplit('/').next().unwrap_or(resource));
    loop {
        let first = offers.wait_for(|offer| matches!(offer, Offer::Ids(_))).await?.clone();
        let (relayed, offer) = watch::channel(first);
        starts.mark_unchanged();
        let (_socket, callers) = sockets::listen(kubelet.plugins.join(&endpoint))?;
        let plugin =
            DevicePluginServer::new(Plugin { resource: resource.into(), starter: starter.clone(), offer });
        let server = tonic::transport::Server::builder().serve_with_incoming(plugin, callers);
        tokio::select! {
            (served, ()) = futures_util::future::join(server, register(kubelet, resource, endpoint.clone(), &on_registered)) => served?,
            () = relay(&mut offers, &relayed) => {}
            _ = starts.changed() => {}
        }
    }
}
