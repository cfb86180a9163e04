//! The admission webhook's protocol.

use super::leftovers::{differs_only_by_markers, drop_lapsed_changes, drop_removed_fractions, reset_copy};
use super::lookups::{Lookups, Outage};
use crate::state::ControlPlane;
use crate::webhook::mutation::{Cluster, Workload, kept_resident, parts_of};
use crate::webhook::ownership::{KAI_SCHEDULERS, Neighbours, VOLCANO};
use crate::webhook::updates::{check_update, is_stale, keep_rewrites};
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

/// The JSON pointer to the pod's template in an object of this kind. It is empty for a pod itself.
fn template_path(kind: &str) -> &'static str {
    match kind {
        "Pod" => "",
        "CronJob" => "/spec/jobTemplate/spec/template",
        _ => "/spec/template",
    }
}

/// Writes the template's `path` before the field at fault, as in `spec.template.metadata`.
fn within_object(path: &str, bad: BadRequest) -> BadRequest {
    let steps = Vec::from_iter(path.split('/').skip(1).chain([&*bad.field]));
    BadRequest { field: steps.join("."), ..bad }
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

    /// Checks what the namespace allows. The node makes the same check, so an outage lets the object pass.
    async fn check_namespace(
        &mut self,
        allows: fn(&Namespace) -> Result<(), BadRequest>,
    ) -> Result<(), BadRequest> {
        match self.lookups.namespace(self.namespace).await {
            Ok(namespace) => allows(&namespace),
            Err(outage) => {
                self.warnings.push(format!("{outage}, so the node will check what it allows"));
                Ok(())
            }
        }
    }

    /// Checks a change to the pod's annotation for resizing. The node checks it again, and has the last word
    /// on the card's room.
    async fn check_resize(&mut self, old: &Value, new: &Value) -> Result<()> {
        let [before, after] = [old, new].map(|pod| &pod["metadata"]["annotations"][RESIZE]);
        if before == after || after.is_null() {
            return Ok(());
        }
        let old = Pod::deserialize(old)?;
        let new = Pod::deserialize(new)?;
        let Some(demand) = Demand::of(&new.metadata, &new.spec.clone().unwrap_or_default())? else {
            return Ok(());
        };
        let drops_share = resizes(&new.metadata, &demand)?.values().any(|resize| resize.core == Some(None));
        let kind = Kind::of(new.spec.as_ref());
        if drops_share && self.plane.cache.lock().cores_left(self.namespace, &kind).is_some() {
            let problem = "the namespace has a quota on cores, so give a share";
            return Err(BadRequest::in_annotation(RESIZE, problem).into());
        }
        self.check_namespace(allows_resizing).await?;
        let Charge(before) = Charge::growth_of(&old);
        let Charge(after) = Charge::growth_of(&new);
        // Only an amount that rises is checked, so that a pod over its quota may still shrink.
        let asked = Charge([0, 1].map(|at| if after[at] > before[at] { after[at] } else { 0 }));
        let cache = self.plane.cache.lock();
        let of_others = cache.growth_in(self.namespace, new.metadata.uid.as_deref());
        let checked = cache.check_quotas(self.namespace, (&kind, asked), &of_others);
        Ok(checked.map_err(|problem| BadRequest::in_annotation(RESIZE, problem))?)
    }

    /// Checks and rewrites a new pod, or a template that lies at `path` in its object.
    async fn admit_workload(&mut self, pools: &Pools, path: &str, pod: &mut Value) -> Result<()> {
        let plane = self.plane;
        let namespace = self.namespace;
        let in_object = |bad| within_object(path, bad);
        let is_template = !path.is_empty();
        if !is_template {
            reset_copy(pod);
        }
        let Some((metadata, spec)) = parts_of(pod) else { return Ok(()) };
        self.warnings.extend(check_spelling(&metadata, &spec).map_err(in_object)?);
        if Demand::of(&metadata, &spec) == Ok(None) {
            // A pod that asks for no GPU can still misuse our annotations and resources.
            Workload::read((metadata, spec)).map_err(in_object)?;
            return Ok(());
        }
        let neighbours = self.neighbours(spec.scheduler_name.as_deref().unwrap_or_default()).await?;
        let of_namespace = if neighbours.hami {
            self.lookups.namespace(namespace).await?.metadata
        } else {
            Default::default()
        };
        if neighbours.have_taken(&metadata, &spec, &of_namespace, pools) {
            return Ok(());
        }
        let Some(mut workload) = Workload::read((metadata, spec)).map_err(in_object)? else { return Ok(()) };
        // Without a pool that offers slices, only pods for whole cards are taken. A node that serves claims
        // may show a card to its autoscaler, and our scheduler keeps those pods off that node.
        if workload.demand.has_slices() && !pools.any_offers(Slices) {
            return Ok(());
        }
        if workload.demand.priority == Priority::High {
            self.check_namespace(allows_high_priority).await.map_err(in_object)?;
        }
        if is_template {
            return Ok(workload.admit_template(pod).map_err(in_object)?);
        }
        let overbooks = pools.list.iter().any(|pool| pool.overbook > Some(Factor::ONE));
        if workload.demand.suspendable && !overbooks {
            self.warnings.push(format!(
                "{SUSPENDABLE} has no effect, as no pool has `overbook`; the slice is resident"
            ));
        }
        if overbooks && pod["metadata"]["annotations"][SUSPENDABLE].is_null() {
            // After an outage the slice stays resident, which is no reason to refuse the pod.
            let stored = self.lookups.namespace(namespace).await;
            if stored.is_ok_and(|stored| defaults_to_suspendable(&stored)) {
                pod["metadata"]["annotations"][SUSPENDABLE] = "true".into();
            }
        }
        let cache = plane.cache.lock();
        if workload.is_for_other_nodes(&cache) {
            return Ok(());
        }
        let cluster = Cluster { cache: &cache, namespace, neighbours, speaks_volcano: pools.volcano };
        let warnings = workload.assign_shares(&cluster)?;
        self.warnings.extend(warnings);
        workload.admit_pod(pod, &cluster)?;
        if overbooks {
            self.warnings.extend(kept_resident(pod));
        }
        // The API server does the same sum, but knows nothing of growth.
        let grown = cache.growth_in(namespace, None);
        if !grown.is_empty()
            && let Some((_, spec)) = parts_of(pod)
        {
            cache
                .check_quotas(namespace, (&Kind::of(Some(&spec)), Charge::named_by(&spec)), &grown)
                .map_err(anyhow::Error::msg)?;
        }
        Ok(())
    }

    /// Returns the object as it is to be stored.
    async fn admit(&mut self, request: &AdmissionRequest<DynamicObject>, mut object: Value) -> Result<Value> {
        let old = &json!(request.old_object);
        let kind = &*request.kind.kind;
        let user = request.user_info.username.as_deref().unwrap_or_default();
        let own_accounts =
            format!("system:serviceaccount:{}:gpuslice-", self.plane.client.default_namespace());
        let path = template_path(kind);
        let pools = self.plane.pools.lock().clone().unwrap_or_default();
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
                // A quota that does not parse is for the API server to refuse.
                if let Ok(quota) = ResourceQuota::deserialize(&object) {
                    self.warnings.extend(uncounted_limits(&quota));
                }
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
    let namespace = request.namespace.as_deref().unwrap_or_default();
    let object = json!(request.object);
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
