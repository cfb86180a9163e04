//! The admission webhook's protocol.

use crate::admission::{Cluster, Workload, check_update, keep_rewrites, parts_of};
use crate::ownership::{KAI_SCHEDULERS, Neighbours, VOLCANO};
use crate::state::Shared;
use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use gpuslice_allocation::Priority;
use gpuslice_kubernetes::{
    BadRequest, Charge, Demand, Kind, Pools, allows_high_priority, allows_resizing, names::RESIZE, resizes,
};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::Api;
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

/// Where a kind keeps what its pods are made from.
fn template_path(kind: &str) -> &'static str {
    match kind {
        "Pod" => "",
        "CronJob" => "/spec/jobTemplate/spec/template",
        _ => "/spec/template",
    }
}

/// Schedulers are looked for only where the pod names one of them.
async fn neighbours(shared: &Shared, scheduler: &str) -> Result<Neighbours> {
    let groups = match scheduler == VOLCANO || KAI_SCHEDULERS.contains(&scheduler) {
        true => shared.client.list_api_groups().await?.groups,
        false => Vec::new(),
    };
    let has = |name: &str| groups.iter().any(|group| group.name == name);
    Ok(Neighbours {
        hami: shared.cache.lock().has_hami(),
        kai: has("scheduling.run.ai"),
        volcano: has("scheduling.volcano.sh"),
    })
}

async fn namespace_named(shared: &Shared, name: &str) -> Result<Namespace> {
    Ok(Api::all(shared.client.clone()).get(name).await?)
}

/// The node checks all this again, and has the last word on the card's room.
async fn check_resize(shared: &Shared, namespace: &str, old: &Value, new: &Value) -> Result<()> {
    let [before, after] = [old, new].map(|pod| &pod["metadata"]["annotations"][RESIZE]);
    if before == after || after.is_null() {
        return Ok(());
    }
    let (old, new) = (Pod::deserialize(old)?, Pod::deserialize(new)?);
    let Some(demand) = Demand::of(&new.metadata, &new.spec.clone().unwrap_or_default())? else {
        return Ok(());
    };
    resizes(&new.metadata, &demand)?;
    allows_resizing(&namespace_named(shared, namespace).await?)?;
    let (before, after) = (Charge::growth_of(&old), Charge::growth_of(&new));
    // Whoever is over a quota may still shrink.
    let asked = Charge([0, 1].map(|kind| if after.0[kind] > before.0[kind] { after.0[kind] } else { 0 }));
    let cache = shared.cache.lock();
    let checked = cache.check_quotas(
        namespace,
        (&Kind::of(new.spec.as_ref()), asked),
        &cache.growth_in(namespace, new.metadata.uid.as_deref()),
    );
    Ok(checked.map_err(|problem| BadRequest::in_annotation(RESIZE, problem))?)
}

/// `pod` lies at `path` in its object.
async fn admit_workload(
    shared: &Shared,
    pools: &Pools,
    namespace: &str,
    path: &str,
    pod: &mut Value,
) -> Result<()> {
    let in_object = |bad: BadRequest| BadRequest {
        field: format!("{path}/{}", bad.field).replacen('/', "", 1).replacen(
            '/',
            ".",
            path.matches('/').count(),
        ),
        ..bad
    };
    let Some((metadata, spec)) =
        parts_of(pod).filter(|(metadata, spec)| Demand::of(metadata, spec) != Ok(None))
    else {
        return Ok(());
    };
    let neighbours = neighbours(shared, spec.scheduler_name.as_deref().unwrap_or_default()).await?;
    let of_namespace =
        if neighbours.hami { namespace_named(shared, namespace).await?.metadata } else { Default::default() };
    if neighbours.keep(&metadata, &spec, &of_namespace, pools) {
        return Ok(());
    }
    let Some(workload) = Workload::read((metadata, spec)).map_err(in_object)? else { return Ok(()) };
    if workload.demand.priority == Priority::High {
        allows_high_priority(&namespace_named(shared, namespace).await?).map_err(in_object)?;
    }
    if !path.is_empty() {
        return Ok(workload.admit_template(pod).map_err(in_object)?);
    }
    let cache = shared.cache.lock();
    workload
        .admit_pod(pod, &Cluster { cache: &cache, namespace, neighbours, speaks_volcano: pools.volcano })?;
    // The API server does the same sum, but knows nothing of growth.
    let grown = cache.growth_in(namespace, None);
    if let Some((_, spec)) = parts_of(pod).filter(|_| !grown.is_empty()) {
        cache
            .check_quotas(namespace, (&Kind::of(Some(&spec)), Charge::named_by(&spec)), &grown)
            .map_err(anyhow::Error::msg)?;
    }
    Ok(())
}

/// The object as it is to be stored.
async fn admit(shared: &Shared, request: &Value) -> Result<Value> {
    let (mut object, old) = (request["object"].clone(), &request["oldObject"]);
    let [kind, namespace, user] =
        [&request["kind"]["kind"], &request["namespace"], &request["userInfo"]["username"]]
            .map(|text| text.as_str().unwrap_or_default());
    let own_accounts = format!("system:serviceaccount:{}:gpuslice-", shared.client.default_namespace());
    let (path, pools) = (template_path(kind), shared.pools.lock().clone().unwrap_or_default());
    match kind {
        "ConfigMap" => _ = Pools::read(&serde_json::from_value(object["data"].clone()).unwrap_or_default())?,
        "Pod" if !old.is_null() && user.starts_with(&own_accounts) => {}
        "Pod" if !old.is_null() => {
            check_update(old, &object)?;
            keep_rewrites(old, &mut object);
            check_resize(shared, namespace, old, &object).await?;
        }
        _ if !pools.any_offers(gpuslice_kubernetes::State::Slices)
            || (!old.is_null() && old.pointer(path) == object.pointer(path)) => {}
        _ => {
            if let Some(pod) = object.pointer_mut(path) {
                admit_workload(shared, &pools, namespace, path, pod).await?;
            }
        }
    }
    Ok(object)
}

async fn review(State(shared): State<Arc<Shared>>, Json(review): Json<Value>) -> Json<Value> {
    let request = &review["request"];
    let mut response = match admit(&shared, request)
        .await
        .map(|object| json_patch::diff(&request["object"], &object))
    {
        Ok(patch) if patch.is_empty() => json!({"allowed": true}),
        Ok(patch) => {
            json!({"allowed": true, "patchType": "JSONPatch", "patch": ByteString(json!(patch).to_string().into())})
        }
        Err(cause) => json!({"allowed": false, "status": {"code": 400, "message": format!("{cause:#}")}}),
    };
    shared.metrics.admissions.count(response["allowed"] == true);
    response["uid"] = request["uid"].clone();
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

async fn readiness(State(shared): State<Arc<Shared>>) -> StatusCode {
    if shared.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

pub fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/admit", post(review))
        .route("/readyz", get(readiness))
        .route("/healthz", get(async || "ok"))
}
