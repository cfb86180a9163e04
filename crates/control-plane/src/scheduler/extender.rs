//! The scheduler extender's protocol.

use super::{budgets::Budget, cache::SchedulerCache, eviction, preemption, probing};
use crate::scheduler::decisions::{
    Candidate, Filtered, Packing, Question, Refusal, millicpu_of, score_bystander,
};
use crate::state::ControlPlane;
use anyhow::Result;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, body::Bytes, extract::State, http::StatusCode, routing::post};
use gpuslice_kubernetes::{names::CARDS, placement_text};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After this time the kubelet has withdrawn a dead agent's resources, and their return wakes the scheduler.
const SHORT_OUTAGE: Duration = Duration::from_secs(30);

type Malformed = (StatusCode, String);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Preemption {
    pod: Pod,
    node_name_to_meta_victims: Option<BTreeMap<String, Victims>>,
}

#[derive(Serialize, Deserialize)]
struct Victims {
    #[serde(rename = "Pods")]
    pods: Option<Vec<Victim>>,
    #[serde(rename = "NumPDBViolations")]
    budget_violations: i64,
}

#[derive(Serialize, Deserialize)]
struct Victim {
    #[serde(rename = "UID")]
    uid: String,
}

fn read_question(body: &[u8]) -> Result<(Pod, Vec<&str>), Malformed> {
    let Question { pod, node_names } =
        serde_json::from_slice(body).map_err(|cause| (StatusCode::BAD_REQUEST, cause.to_string()))?;
    Ok((pod, node_names.unwrap_or_default()))
}

async fn filter(State(plane): State<Arc<ControlPlane>>, body: Bytes) -> Result<Response, Malformed> {
    let (pod, names) = read_question(&body)?;
    let answer = |filtered: Filtered| Ok(Json(filtered).into_response());
    if let Err(cause) = plane.take_over().await {
        return answer(Filtered { error: format!("{cause:#}"), ..Filtered::default() });
    }
    let timer = plane.metrics.filter_seconds.start_timer();
    // The handler listens from before it filters, so that it misses no release in between.
    let released = plane.released.notified();
    let candidate = Candidate::of(&pod, &plane.cache.lock(), plane.packing);
    let candidate = match candidate {
        Ok(Some(candidate)) => candidate,
        Ok(None) => return answer(Filtered { node_names: names, ..Filtered::default() }),
        Err(problem) => {
            let failed_and_unresolvable_nodes =
                names.into_iter().map(|name| (name, Refusal::BadRequest(&problem))).collect();
            return answer(Filtered { failed_and_unresolvable_nodes, ..Filtered::default() });
        }
    };
    let mut filtered = candidate.filter(&plane.cache.lock(), &names);
    let release_would_help = filtered.node_names.is_empty() && !filtered.failed_nodes.is_empty();
    let wait = if release_would_help { plane.watch_lag.lock().allow_wait(Instant::now()) } else { None };
    let has_released = match wait {
        Some(wait) => tokio::time::timeout(wait, released).await.is_ok(),
        None => false,
    };
    if has_released {
        filtered = candidate.filter(&plane.cache.lock(), &names);
    }
    drop(timer);
    if filtered.node_names.is_empty() {
        // After an error the scheduler asks again soon. After a refusal it waits for news, and none may come.
        let is_back_soon = |(name, _): &&(&str, Refusal)| {
            plane.cache.lock().node(name).is_some_and(|node| {
                node.agent_down_since.is_some_and(|since| since.elapsed() < SHORT_OUTAGE)
                    && candidate.has_room_on(node)
            })
        };
        if let Some((name, reason)) = filtered.failed_and_unresolvable_nodes.iter().find(is_back_soon) {
            return answer(Filtered { error: format!("{name}: {reason}"), ..Filtered::default() });
        }
        plane.refused.notify_one();
        let plane = plane.clone();
        let pod = candidate.clone();
        let nodes = Vec::from_iter(filtered.failed_nodes.iter().map(|(name, _)| name.to_string()));
        // Evictions run in a task of their own, since the handler ends if the scheduler hangs up.
        let evictions =
            tokio::spawn(async move { eviction::make_room(&plane, &pod, &nodes, |_, _| true).await });
        // The task fails only by a panic, which has been printed and does not change the answer.
        let _ = evictions.await;
    }
    let response = answer(filtered);
    plane.remember(candidate);
    response
}

async fn prioritize(State(plane): State<Arc<ControlPlane>>, body: Bytes) -> Result<Response, Malformed> {
    let (pod, names) = read_question(&body)?;
    let cache = plane.cache.lock();
    let scores = match Candidate::of(&pod, &cache, plane.packing) {
        Ok(Some(candidate)) => candidate.score(&cache, &names),
        Ok(None) if plane.packing == Packing::LeastStranded => {
            score_bystander(&cache, millicpu_of(&pod), &names)
        }
        _ => Vec::new(),
    };
    drop(cache);
    Ok(Json(scores).into_response())
}

/// One write both binds the pod and records its cards.
async fn bind_pod(
    plane: Arc<ControlPlane>,
    Binding { pod_name, pod_namespace, pod_uid, node }: Binding,
) -> Result<()> {
    plane.take_over().await?;
    let pods = Api::<Pod>::namespaced(plane.client.clone(), &pod_namespace);
    let candidate = match plane.take_candidate(&pod_uid) {
        Some(candidate) => Some(candidate),
        None => {
            let pod = pods.get(&pod_name).await?;
            anyhow::ensure!(pod.uid().as_ref() == Some(&pod_uid), "the pod is gone");
            Candidate::of(&pod, &plane.cache.lock(), plane.packing).map_err(anyhow::Error::msg)?
        }
    };
    let mut annotations = BTreeMap::new();
    if let Some(candidate) = candidate {
        anyhow::ensure!(probing::may_be_alive(&plane, &node).await, "{node}: {}", Refusal::AgentDown);
        let begun = candidate.begin_bind(&mut plane.cache.lock(), &node, Instant::now());
        if let Some(placement) = begun.map_err(anyhow::Error::msg)? {
            annotations.insert(CARDS, placement_text(&placement));
        }
        let wants_slices = candidate.demand.has_slices();
        let changeover = plane
            .cache
            .lock()
            .node(&node)
            .and_then(|info| info.changeover_left(wants_slices, Instant::now()));
        if let Some(left) = changeover {
            tokio::time::sleep(left).await;
        }
    }
    let binding = json!({
        "apiVersion": "v1", "kind": "Binding",
        "metadata": {"name": pod_name, "uid": pod_uid, "annotations": annotations},
        "target": {"kind": "Node", "name": node},
    });
    let bound =
        pods.create_subresource::<_, Value>("binding", &pod_name, &Default::default(), &binding).await;
    // Only a refusal frees the room. After any other failure the pod may be bound all the same, and the watch
    // will tell.
    if matches!(&bound, Err(kube::Error::Api(status)) if status.code < 500) {
        let mut cache = plane.cache.lock();
        if cache.pod(&pod_uid).is_some_and(|info| info.binding_since.is_some()) {
            cache.release(&pod_uid);
        }
    }
    bound?;
    Ok(())
}

async fn bind(State(plane): State<Arc<ControlPlane>>, Json(binding): Json<Binding>) -> Json<Value> {
    // The bind runs in a task of its own, since the handler ends if the scheduler hangs up.
    let bound =
        tokio::spawn(bind_pod(plane.clone(), binding)).await.unwrap_or_else(|cause| Err(cause.into()));
    plane.metrics.binds.count(bound.is_ok());
    Json(json!({"Error": bound.err().map(|cause| format!("{cause:#}")).unwrap_or_default()}))
}

/// Replaces the victims that the scheduler has `named` on one node with those that make room on its cards.
/// The list becomes None where no eviction helps.
fn revise_victims(
    named: &mut Victims,
    node_name: &str,
    candidate: &Candidate,
    cache: &SchedulerCache,
    budgets: &[Budget],
) {
    let uids: Vec<String> = named.pods.take().into_iter().flatten().map(|victim| victim.uid).collect();
    let node = cache.node(node_name);
    let chosen = match candidate.fit_on(node) {
        _ if cache.awaits_victims(&candidate.uid) => None,
        Ok(None) => Some(uids.clone()),
        Err(Refusal::NotEnabled | Refusal::Paused | Refusal::AgentDown) => None,
        _ => node.and_then(|node| preemption::victims(candidate, node, &uids, budgets)),
    };
    // The scheduler prefers the node with the fewest violations, so their count must follow the new victims.
    let violations = |uids: &[String]| preemption::violations(uids, budgets).count() as i64;
    named.budget_violations =
        (named.budget_violations - violations(&uids)).max(0) + chosen.as_deref().map_or(0, violations);
    named.pods = chosen.map(|uids| uids.into_iter().map(|uid| Victim { uid }).collect());
}

async fn preempt(
    State(plane): State<Arc<ControlPlane>>,
    Json(Preemption { pod, node_name_to_meta_victims }): Json<Preemption>,
) -> Json<Value> {
    let mut nodes = node_name_to_meta_victims.unwrap_or_default();
    let is_current = plane.take_over().await.is_ok();
    let cache = plane.cache.lock();
    let budgets = cache.budgets.on_nodes(&Vec::from_iter(nodes.keys().cloned()));
    match Candidate::of(&pod, &cache, plane.packing) {
        Err(_) => nodes.clear(),
        Ok(None) => {}
        Ok(Some(candidate)) => {
            for (name, named) in &mut nodes {
                revise_victims(named, name, &candidate, &cache, &budgets);
            }
            nodes.retain(|_, named| is_current && named.pods.is_some());
        }
    }
    Json(json!({"NodeNameToMetaVictims": nodes}))
}

pub fn routes() -> Router<Arc<ControlPlane>> {
    Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/bind", post(bind))
        .route("/preempt", post(preempt))
}
