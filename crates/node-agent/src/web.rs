//! The agent's pages, for probes, Prometheus, and the commands with `--cluster`. They change nothing.

use crate::agent::Agent;
use crate::checks::check_node;
use crate::cluster::cache::ClusterCache;
use crate::options::Options;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router, extract::Path, extract::State, routing::get};
use backon::{ExponentialBuilder, Retryable};
use gpuslice_admin::api::{StatusResponse, Workload, metrics};
use gpuslice_admin::{Check, Home};
use gpuslice_daemon::history::report;
use gpuslice_kubernetes::names::{ACCESS_KEY, ACCESS_KEY_HEADER};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::Patch};
use parking_lot::Mutex;
use serde_json::json;
use std::sync::{Arc, OnceLock};

const STARTING: &str = "the agent is starting";

type Refusal = (StatusCode, String);

pub struct Pages {
    options: Options,
    home: Home,
    cluster: Arc<ClusterCache>,
    /// The agent, or why there is none yet.
    agent: Mutex<Result<Arc<Agent>, String>>,
    key: OnceLock<String>,
}

impl Pages {
    pub fn new(options: Options, home: Home, cluster: Arc<ClusterCache>) -> Self {
        Self { options, home, cluster, agent: Mutex::new(Err(STARTING.into())), key: OnceLock::new() }
    }

    pub fn agent(&self) -> Result<Arc<Agent>, String> {
        self.agent.lock().clone()
    }

    pub fn set_agent(&self, agent: Result<Arc<Agent>, String>) {
        *self.agent.lock() = agent;
    }

    /// Puts the key to the pages into an annotation of the agent's pod. The API server's proxy passes no
    /// credentials on, so a caller shows its right by this key. Only those who may read the pod can know it.
    pub async fn publish_key(&self) {
        let Some(name) = &self.options.pod else { return };
        let pods = Api::<Pod>::default_namespaced(self.cluster.client());
        let publish = || async {
            if let Some(key) = pods.get(name).await?.annotations().get(ACCESS_KEY) {
                return Ok(key.clone());
            }
            let key = uuid::Uuid::new_v4().simple().to_string();
            let patch = Patch::Merge(json!({"metadata": {"annotations": {ACCESS_KEY: key}}}));
            pods.patch(name, &Default::default(), &patch).await.map(|_| key)
        };
        let attempts = publish
            .retry(ExponentialBuilder::new().without_max_times())
            .notify(|cause, _| tracing::warn!("cannot publish the key to the agent's pages: {cause}"));
        if let Ok(key) = attempts.await {
            self.key.get_or_init(|| key);
        }
    }

    fn authorize(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let has_key = self
            .key
            .get()
            .is_some_and(|key| headers.get(ACCESS_KEY_HEADER).is_some_and(|given| given == key));
        if has_key {
            return Ok(());
        }
        let way_out = format!(
            "give this pod's annotation {ACCESS_KEY} in the header {ACCESS_KEY_HEADER}, as `gpuslice status --cluster` does"
        );
        Err((StatusCode::FORBIDDEN, way_out))
    }
}

async fn status(
    State(pages): State<Arc<Pages>>,
    headers: HeaderMap,
) -> Result<Json<StatusResponse>, Refusal> {
    pages.authorize(&headers)?;
    // The refusal is not a 503, which clients would try again until they time out.
    let agent = pages.agent().map_err(|reason| (StatusCode::CONFLICT, reason))?;
    Ok(Json(agent.node().status().await))
}

/// The history lies in the folder that the settings name, also while pods keep the agent in an older one.
async fn usage(
    State(pages): State<Arc<Pages>>,
    Path((since, until)): Path<(i64, i64)>,
    headers: HeaderMap,
) -> Result<Json<Vec<Workload>>, Refusal> {
    pages.authorize(&headers)?;
    if let Ok(agent) = pages.agent() {
        agent.node().flush_history().await;
    }
    let read = move || anyhow::Ok(report::workloads(&Home::locate()?, since, until)?);
    let workloads = tokio::task::spawn_blocking(read).await.unwrap_or_else(|cause| Err(cause.into()));
    workloads.map(Json).map_err(|cause| (StatusCode::CONFLICT, format!("{cause:#}")))
}

/// Outside the pools, a node without cards is no failure.
async fn metrics(State(pages): State<Arc<Pages>>) -> ([(&'static str, &'static str); 1], String) {
    let (page, waits) = match pages.agent() {
        Ok(agent) => (metrics::page(&agent.node().status().await), false),
        Err(_) => (String::new(), pages.cluster.settings().is_some_and(|settings| settings.pool.is_some())),
    };
    ([("content-type", metrics::CONTENT_TYPE)], page + &metrics::node_page(waits))
}

async fn checks(State(pages): State<Arc<Pages>>, headers: HeaderMap) -> Result<Json<Vec<Check>>, Refusal> {
    pages.authorize(&headers)?;
    let fix = "make `nvidia-smi` on the node show a card or a MIG instance; the node then joins by itself";
    Ok(Json(match pages.agent() {
        Ok(agent) => check_node(&agent, &pages.options, &pages.home).await,
        Err(reason) => vec![Check::failed("driver", reason, fix)],
    }))
}

/// Our scheduler sends pods only to a ready agent. An agent that waits for a driver or a pool counts as
/// ready, since it has done all that it can.
async fn readiness(State(pages): State<Arc<Pages>>) -> StatusCode {
    let is_ready = match pages.agent() {
        Ok(agent) => {
            agent.reconciler().view().settings.is_current && agent.reconciler().offers().are_registered()
        }
        Err(reason) => reason != STARTING && pages.cluster.settings().is_some(),
    };
    if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

pub fn routes(pages: Arc<Pages>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .route("/usage/{since}/{until}", get(usage))
        .route("/checks", get(checks))
        .with_state(pages)
}
