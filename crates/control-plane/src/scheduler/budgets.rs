//! The disruption budgets, each with the pods that it covers.

use crate::scheduler::preemption::Budget;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{Api, Client, ResourceExt, api::ListParams, core::Selector};
use std::collections::HashSet;

pub async fn list(client: &Client, namespaces: &HashSet<String>) -> kube::Result<Vec<Budget>> {
    let all = Api::<PodDisruptionBudget>::all(client.clone()).list(&ListParams::default()).await?;
    let read = |budget: PodDisruptionBudget| {
        let namespace = budget.namespace().filter(|namespace| namespaces.contains(namespace))?;
        let selector = Selector::try_from(budget.spec?.selector?).ok()?;
        let allowed = budget.status.map_or(0, |status| status.disruptions_allowed.max(0) as usize);
        Some(async move {
            let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
            let covered = pods.list_metadata(&ListParams::default().labels_from(&selector)).await?;
            Ok(Budget { allowed, uids: covered.iter().filter_map(|pod| pod.uid()).collect() })
        })
    };
    futures_util::future::try_join_all(all.into_iter().filter_map(read)).await
}
