//! `gpuslice control`: one replica of the webhook and the extender.

use crate::scheduler::{decisions::Packing, displacement, extender, probing, reminder};
use crate::webhook::certificate::{self, Identity};
use crate::{companions, missed_pods, state::ControlPlane, state::own_pod, webhook::review};
use anyhow::{Context, Result};
use axum::{extract::DefaultBodyLimit, extract::State, routing::get};
use axum_server::{Handle, tls_rustls::RustlsConfig};
use backon::{ConstantBuilder, Retryable};
use std::{net::SocketAddr, sync::Arc, time::Duration};

/// An update brings two objects, and the API server takes none above 3 MiB.
const LARGEST_BODY: usize = 7 << 20;
const CERTIFICATE_CHECK: Duration = Duration::from_secs(10);
/// Our pod is told to end before the Service has dropped it. A call that failed meanwhile would let a pod
/// past the webhook.
const SERVICE_LAG: Duration = Duration::from_secs(10);
/// The API server gives up on a call after so long.
const LONGEST_CALL: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where the webhook listens
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8443")]
    webhook: SocketAddr,
    /// Where the extender listens. It trusts its callers, so keep it on loopback
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8888")]
    extender: SocketAddr,
    /// Where Prometheus may read
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:2112")]
    metrics: SocketAddr,
    /// For pods that do not say
    #[arg(long, value_name = "WAY", default_value = "least-stranded")]
    placement: Packing,
}

async fn identity(plane: &ControlPlane) -> Identity {
    let attempts = (|| certificate::ensure(&plane.client)).retry(ConstantBuilder::new().without_max_times());
    attempts
        .notify(|cause, _| tracing::warn!("the webhook's certificate: {cause:#}"))
        .await
        .expect("it is tried for ever")
}

async fn metrics(State(plane): State<Arc<ControlPlane>>) -> ([(&'static str, &'static str); 1], String) {
    let booked_pods = plane.cache.lock().pod_count();
    let page = plane.metrics.page(booked_pods, plane.candidate_count());
    ([("content-type", prometheus::TEXT_FORMAT)], page)
}

async fn serve_webhook(
    plane: Arc<ControlPlane>,
    address: SocketAddr,
    handle: Handle<SocketAddr>,
) -> Result<()> {
    let mut current = identity(&plane).await;
    let tls = RustlsConfig::from_pem(current.certificate.clone(), current.key.clone()).await?;
    let routes = review::routes().layer(DefaultBodyLimit::max(LARGEST_BODY)).with_state(plane.clone());
    let server =
        axum_server::bind_rustls(address, tls.clone()).handle(handle).serve(routes.into_make_service());
    let renew = async {
        loop {
            tokio::time::sleep(CERTIFICATE_CHECK).await;
            let stored = identity(&plane).await;
            if stored != current {
                current = stored;
                tls.reload_from_pem(current.certificate.clone(), current.key.clone()).await?;
            }
        }
    };
    tokio::select! {
        failed = server => failed.with_context(|| format!("cannot serve on {address}")),
        failed = renew => failed,
    }
}

/// Runs one replica. A replica stores nothing of its own, so it may be ended at any moment.
#[tokio::main]
pub async fn run(options: Options, ended: impl AsyncFnOnce()) -> Result<()> {
    let mut config = kube::Config::infer().await.context("cannot reach the cluster")?;
    // A disruption budget refuses with 429. The client must not retry that, since our callers do not wait
    // long.
    config.default_retry = false;
    let client = kube::Client::try_from(config)?;
    let plane = Arc::new(ControlPlane::new(client, options.placement));
    let serve = async |address, routes: axum::Router<Arc<ControlPlane>>| {
        let listener = tokio::net::TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        let routes = routes.layer(DefaultBodyLimit::max(LARGEST_BODY)).with_state(plane.clone());
        Ok(axum::serve(listener, routes).await?)
    };
    let own_pod = own_pod();
    let webhook = Handle::new();
    let wind_down = async {
        ended().await;
        tokio::time::sleep(SERVICE_LAG).await;
        webhook.graceful_shutdown(Some(LONGEST_CALL));
        tokio::time::sleep(LONGEST_CALL).await;
    };
    tokio::select! {
        failed = serve_webhook(plane.clone(), options.webhook, webhook.clone()) => failed,
        failed = serve(options.extender, extender::routes()) => failed,
        failed = serve(options.metrics, axum::Router::new().route("/metrics", get(metrics))) => failed,
        () = plane.clone().follow() => Ok(()),
        () = displacement::serve(&plane, displacement::RETRY) => Ok(()),
        () = reminder::serve(&plane, own_pod.as_deref().unwrap_or_default(), reminder::INTERVAL), if own_pod.is_some() => Ok(()),
        () = probing::serve(&plane) => Ok(()),
        () = missed_pods::serve(&plane, missed_pods::PERIOD) => Ok(()),
        () = companions::serve(plane.client.clone()) => Ok(()),
        () = wind_down => Ok(()),
    }
}
