//! The admission webhook's protocol.

use super::leftovers::{differs_only_by_markers, drop_lapsed_changes, drop_removed_fractions, reset_copy};
use super::lookups::{Lookups, Outage};
use crate::state::ControlPlane;
use crate::webhook::mutation::{
    Cluster, Workload, check_update, is_stale, keep_rewrites, kept_resident, parts_of,
};
use crate::webhook::ownership::{KAI_SCHEDULERS, Neighbours, VOLCANO};
use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use gpuslice_allocation::{Factor, Priority};
use gpuslice_kubernetes::State::{Claims, Slices};
use gpuslice_kubernetes::{
    BadRequest, Charge, Demand, Kind, Pools, allows_high_priority, allows_resizing, check_spelling,
    defaults_to_suspendable,
    names::{RESIZE, SUSPENDABLE},
    resizes, uncounted_limits,
};
use k8s_openapi::api::core::v1::{Namespace, Pod, ResourceQuota};
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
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

/// One request's review.
struct Review<'a> {
    plane: &'a ControlPlane,
    lookups: Lookups,
    namespace: &'a str,
    warnings: Vec<String>,
}

impl Review<'_> {
    /// Schedulers are looked for only where the pod names one of them.
    async fn neighbours(&self, scheduler: &str) -> Result<Neighbours> {
        let hami = self.plane.cache.lock().has_hami();
        if scheduler == VOLCANO || KAI_SCHEDULERS.contains(&scheduler) {
            return Ok(self.lookups.neighbours(hami).await?);
        }
        Ok(Neighbours { hami, ..Neighbours::default() })
    }

    /// The node makes the same check, so an outage lets the object pass.
    async fn check_namespace(
        &mut self,
        allows: fn(&Namespace) -> Result<(), BadRequest>,
    ) -> Result<(), BadRequest> {
        match self.lookups.namespace(self.namespace).await {
            Ok(namespace) => return allows(&namespace),
            Err(outage) => self.warnings.push(format!("{outage}, so the node will check what it allows")),
        }
        Ok(())
    }

    /// The node checks all this again, and has the last word on the card's room.
    async fn check_resize(&mut self, old: &Value, new: &Value) -> Result<()> {
        let [before, after] = [old, new].map(|pod| &pod["metadata"]["annotations"][RESIZE]);
        if before == after || after.is_null() {
            return Ok(());
        }
        let (old, new) = (Pod::deserialize(old)?, Pod::deserialize(new)?);
        let Some(demand) = Demand::of(&new.metadata, &new.spec.clone().unwrap_or_default())? else {
            return Ok(());
        };
        let drops_share = resizes(&new.metadata, &demand)?.values().any(|resize| resize.core == Some(None));
        if drops_share
            && self.plane.cache.lock().cores_left(self.namespace, &Kind::of(new.spec.as_ref())).is_some()
        {
            Err(BadRequest::in_annotation(RESIZE, "the namespace has a quota on cores, so give a share"))?;
        }
        self.check_namespace(allows_resizing).await?;
        let (plane, namespace) = (self.plane, self.namespace);
        let (before, after) = (Charge::growth_of(&old), Charge::growth_of(&new));
        // Whoever is over a quota may still shrink.
        let asked = Charge([0, 1].map(|kind| if after.0[kind] > before.0[kind] { after.0[kind] } else { 0 }));
        let cache = plane.cache.lock();
        let checked = cache.check_quotas(
            namespace,
            (&Kind::of(new.spec.as_ref()), asked),
            &cache.growth_in(namespace, new.metadata.uid.as_deref()),
        );
        Ok(checked.map_err(|problem| BadRequest::in_annotation(RESIZE, problem))?)
    }

    /// `pod` lies at `path` in its object.
    async fn admit_workload(&mut self, pools: &Pools, path: &str, pod: &mut Value) -> Result<()> {
        let (plane, namespace) = (self.plane, self.namespace);
        let in_object = |bad: BadRequest| BadRequest {
            field: format!("{path}/{}", bad.field).replacen('/', "", 1).replacen(
                '/',
                ".",
                path.matches('/').count(),
            ),
            ..bad
        };
        if path.is_empty() {
            reset_copy(pod);
        }
        let Some((metadata, spec)) = parts_of(pod) else { return Ok(()) };
        self.warnings.extend(check_spelling(&metadata, &spec).map_err(in_object)?);
        if Demand::of(&metadata, &spec) == Ok(None) {
            return Ok(Workload::read((metadata, spec)).map(drop).map_err(in_object)?);
        }
        let neighbours = self.neighbours(spec.scheduler_name.as_deref().unwrap_or_default()).await?;
        let of_namespace = if neighbours.hami {
            self.lookups.namespace(namespace).await?.metadata
        } else {
            Default::default()
        };
        if neighbours.keep(&metadata, &spec, &of_namespace, pools) {
            return Ok(());
        }
        let Some(mut workload) = Workload::read((metadata, spec)).map_err(in_object)? else { return Ok(()) };
        // A node that serves claims may show a card to its autoscaler, and our scheduler keeps pods for whole cards off it.
        if workload.demand.has_slices() && !pools.any_offers(Slices) {
            return Ok(());
        }
        if workload.demand.priority == Priority::High {
            self.check_namespace(allows_high_priority).await.map_err(in_object)?;
        }
        if !path.is_empty() {
            return Ok(workload.admit_template(pod).map_err(in_object)?);
        }
        let overbooks = pools.list.iter().any(|pool| pool.overbook > Some(Factor::ONE));
        if workload.demand.suspendable && !overbooks {
            self.warnings.push(format!(
                "{SUSPENDABLE} has no effect, as no pool has `overbook`; the slice is resident"
            ));
        }
        if overbooks
            && pod["metadata"]["annotations"][SUSPENDABLE].is_null()
            && self.lookups.namespace(namespace).await.is_ok_and(|own| defaults_to_suspendable(&own))
        {
            pod["metadata"]["annotations"][SUSPENDABLE] = "true".into();
        }
        let cache = plane.cache.lock();
        if workload.is_for_other_nodes(&cache) {
            return Ok(());
        }
        let cluster = Cluster { cache: &cache, namespace, neighbours, speaks_volcano: pools.volcano };
        self.warnings.extend(workload.assign_shares(&cluster)?);
        workload.admit_pod(pod, &cluster)?;
        if overbooks {
            self.warnings.extend(kept_resident(pod));
        }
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
    async fn admit(&mut self, request: &AdmissionRequest<DynamicObject>, mut object: Value) -> Result<Value> {
        let (plane, old) = (self.plane, &json!(request.old_object));
        let (kind, user) = (&*request.kind.kind, request.user_info.username.as_deref().unwrap_or_default());
        let own_accounts = format!("system:serviceaccount:{}:gpuslice-", plane.client.default_namespace());
        let (path, pools) = (template_path(kind), plane.pools.lock().clone().unwrap_or_default());
        let last_applied =
            &object["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"];
        let applied: Value = last_applied
            .as_str()
            .and_then(|manifest| serde_json::from_str(manifest).ok())
            .unwrap_or_default();
        let old_template = old.pointer(path).filter(|_| !path.is_empty());
        if let Some((old, template)) = old_template.zip(object.pointer_mut(path)) {
            drop_removed_fractions(old, template, applied.pointer(path));
        }
        match kind {
            "ConfigMap" => self.warnings = drop_lapsed_changes(old, &mut object)?,
            "Pod" if !old.is_null() && (user.starts_with(&own_accounts) || is_stale(old, &object)) => {}
            "Pod" if !old.is_null() => {
                check_update(old, &object)?;
                keep_rewrites(old, &mut object);
                self.check_resize(old, &object).await?;
            }
            _ if !pools.any_offers(Slices) && !pools.any_offers(Claims) => {}
            "ResourceQuota" => {
                self.warnings.extend(ResourceQuota::deserialize(&object).iter().flat_map(uncounted_limits))
            }
            _ if !old.is_null() && old.pointer(path) == object.pointer(path) => {}
            _ => {
                if let Some(pod) = object.pointer_mut(path) {
                    self.admit_workload(&pools, path, pod).await?;
                    if let Some(old) = old_template.filter(|old| differs_only_by_markers(old, pod)) {
                        *pod = old.clone();
                    }
                }
            }
        }
        Ok(object)
    }
}

async fn answer(plane: &ControlPlane, request: &AdmissionRequest<DynamicObject>) -> AdmissionResponse {
    let (namespace, object) = (request.namespace.as_deref().unwrap_or_default(), json!(request.object));
    let mut review =
        Review { plane, lookups: Lookups::new(plane.client.clone()), namespace, warnings: Vec::new() };
    let allowed = AdmissionResponse::from(request);
    let patched = review.admit(request, object.clone()).await.and_then(|stored| {
        match json_patch::diff(&object, &stored) {
            patch if patch.is_empty() => Ok(allowed.clone()),
            patch => Ok(allowed.clone().with_patch(patch)?),
        }
    });
    let mut response = patched.unwrap_or_else(|cause| {
        let (code, advice) = if cause.is::<Outage>() {
            (503, "; nothing is wrong with this object, so try again")
        } else {
            (400, "")
        };
        let mut denied = allowed.deny(format!("{cause:#}{advice}"));
        denied.result.code = code;
        denied
    });
    response.warnings = Some(review.warnings).filter(|warnings| !warnings.is_empty());
    response
}

async fn review(
    State(plane): State<Arc<ControlPlane>>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let response = match review.try_into() {
        Ok(request) => answer(&plane, &request).await,
        Err(cause) => AdmissionResponse::invalid(cause),
    };
    plane.metrics.admissions.count(response.allowed);
    Json(response.into_review())
}

async fn readiness(State(plane): State<Arc<ControlPlane>>) -> StatusCode {
    if plane.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

pub fn routes() -> Router<Arc<ControlPlane>> {
    Router::new()
        .route("/admit", post(review))
        .route("/readyz", get(readiness))
        .route("/healthz", get(async || "ok"))
}
