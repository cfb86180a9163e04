//! The disruption budgets, each with the pods that it covers.

use crate::scheduler::preemption::Budget;
use crate::state::ControlPlane;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{Api, ResourceExt, api::ListParams, core::Selector};
use std::collections::HashSet;

/// Those of the namespaces whose pods have cards on these nodes.
pub async fn list(plane: &ControlPlane, nodes: &[String]) -> kube::Result<Vec<Budget>> {
    let namespaces: HashSet<String> = {
        let cache = plane.cache.lock();
        let pods = nodes.iter().filter_map(|name| cache.node(name)).flat_map(|node| node.pods.values());
        pods.filter_map(|info| Some(info.name.split_once('/')?.0.to_string())).collect()
    };
    let client = &plane.client;
    let all = Api::<PodDisruptionBudget>::all(client.clone()).list(&ListParams::default()).await?;
    let read = |budget: PodDisruptionBudget| {
        let namespace = budget.namespace().filter(|namespace| namespaces.contains(namespace))?;
        let selector = Selector::try_from(budget.spec?.selector?).ok()?;
        let allowed = budget.status.map_or(0, |status| status.disruptions_allowed.max(0) as usize);
        Some(async move {
            let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
            let covered = pods.list_metadata(&ListParams::default().labels_from(&selector)).await?;
            let staying = covered.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
            Ok(Budget { allowed, uids: staying.filter_map(|pod| pod.uid()).collect() })
        })
    };
    futures_util::future::try_join_all(all.into_iter().filter_map(read)).await
}
