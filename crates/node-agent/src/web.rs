//! The agent's pages, for probes, Prometheus, `status --cluster` and `doctor --cluster`. They change nothing.

use crate::agent::Agent;
use crate::world::World;
use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use gpuslice_daemon::{api::StatusResponse, checks::Check, metrics};
use parking_lot::Mutex;
use std::sync::Arc;

/// The agent, or why there is none yet.
pub type Stage = Arc<Mutex<Result<Arc<Agent>, String>>>;

/// Not with 503, which clients try again until they time out.
async fn status(State(stage): State<Stage>) -> Result<Json<StatusResponse>, (StatusCode, String)> {
    let agent = stage.lock().clone().map_err(|reason| (StatusCode::CONFLICT, reason))?;
    Ok(Json(agent.door.status().await))
}

/// Outside the pools, a node without cards is no failure.
async fn page(stage: State<Stage>, world: Arc<World>) -> ([(&'static str, &'static str); 1], String) {
    let page = status(stage).await.map(|status| metrics::page(&status));
    let waits = u8::from(page.is_err() && world.setting().is_some_and(|setting| setting.pool.is_some()));
    let name = "gpuslice_node_waiting";
    let own = format!(
        "# HELP {name} 1 on a pool's node that has no usable card\n# TYPE {name} gauge\n{name} {waits}\n"
    );
    ([("content-type", metrics::CONTENT_TYPE)], page.unwrap_or_default() + &own)
}

async fn checks(State(stage): State<Stage>) -> Json<Vec<Check>> {
    let agent = stage.lock().clone();
    Json(match agent {
        Ok(agent) => agent.checks().await,
        Err(reason) => {
            vec![Check::failed(
                "driver",
                reason,
                "make `nvidia-smi` on the node show a card that is not in MIG mode; the node then joins by itself",
            )]
        }
    })
}

pub fn routes(stage: Stage, world: Arc<World>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/metrics", get(move |stage| page(stage, world)))
        .route("/status", get(status))
        .route("/checks", get(checks))
        .with_state(stage)
}
