//! The facts that the agent reads off a pod. No I/O.

use anyhow::Result;
use gpuslice_admin::api::Container;
use gpuslice_allocation::{Role, TenantName};
use gpuslice_daemon::PodName;
use gpuslice_kubernetes::{Demand, Dialect, Need, containers, count, named_profiles, names::*, workload_of};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

/// The pod's demand, with only those containers that the kubelet will ask us about. No other can be given the
/// shim.
pub fn demand_of(pod: &Pod) -> Result<Option<Demand>, String> {
    let Some(spec) = &pod.spec else { return Ok(None) };
    let Some(mut demand) = Demand::of(&pod.metadata, spec).map_err(|bad| bad.to_string())? else {
        return Ok(None);
    };
    if demand.needs.iter().any(|need| need.dialect == Dialect::Hami) {
        return Err("the webhook has not rewritten this pod's resources; create it again".into());
    }
    let is_asked_about = |name: &String| {
        containers(spec).any(|(.., container)| {
            container.name == *name
                && [BLOCKS, GPUS, VGPU_COUNT]
                    .into_iter()
                    .chain(named_profiles(container))
                    .any(|resource| count(container, resource) > 0)
        })
    };
    demand.needs.retain(|need| is_asked_about(&need.container));
    Ok(Some(demand).filter(|demand| !demand.needs.is_empty()))
}

pub fn name_of(pod: &Pod) -> PodName {
    PodName {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        workload: workload_of(pod),
    }
}

pub fn container_of(pod: &Pod, name: &str) -> Container {
    Container {
        namespace: pod.namespace().unwrap_or_default(),
        pod: pod.name_any(),
        pod_uid: pod.uid().unwrap_or_default(),
        name: name.into(),
    }
}

/// Whether the container has ended and will not be started again.
pub fn is_done(pod: &Pod, need: &Need) -> bool {
    let statuses = pod
        .status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten();
    let ended = statuses
        .filter(|status| status.name == need.container)
        .find_map(|status| status.state.as_ref()?.terminated.as_ref());
    let Some(ended) = ended else { return false };
    let restart_policy = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
    match (need.role, restart_policy) {
        (Role::Sidecar, _) => false,
        (_, Some("Never")) => true,
        (Role::Init, _) | (_, Some("OnFailure")) => ended.exit_code == 0,
        _ => false,
    }
}

pub fn tenant_name(namespace: &str, pod: &str, container: &str) -> Result<TenantName> {
    // The parts are cut to leave room for a number, in case two names come out the same.
    Ok(format!("{namespace:.16}.{pod:.30}.{container:.12}").parse()?)
}
