//! Answers the kubelet's two calls for a container, Allocate and PreStartContainer. Many may run at once.

use super::guess::{Guess, guess};
use super::handover::{Answer, Handover, Recipient};
use crate::api::ContainerAllocateResponse;
use crate::cluster::{cache::ClusterCache, quotas::Arrival, quotas::Quotas, quotas::is_pending};
use crate::kubelet::{checkpoint::Entry, client::Kubelet};
use crate::reconcile::pods::{container_of, demand_of, tenant_name};
use crate::reconcile::{reconciler::Reconciler, view::NodeView};
use anyhow::{Context, Result, bail, ensure};
use gpuslice_allocation::Priority;
use gpuslice_daemon::ContainerRequest;
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{
    allows_high_priority, annotation, containers, count, is_whole_resource, memory_limit, names::*,
    runs_without_shim,
};
use k8s_openapi::api::core::v1::{Container, Namespace, Pod};
use kube::ResourceExt;
use std::{collections::BTreeSet, sync::Arc};

/// The pod's containers that ask for `resource`, and for which the kubelet has yet to call Allocate.
fn waiting_containers<'a>(
    pod: &'a Pod,
    resource: &str,
    entries: &[Entry],
) -> impl Iterator<Item = &'a Container> {
    pod.spec.iter().flat_map(containers).map(|(.., container)| container).filter(move |container| {
        let is_own = |entry: &Entry| entry.is_for(pod, &container.name) && entry.resource == resource;
        count(container, resource) > 0 && !entries.iter().any(is_own)
    })
}

fn is_privileged(container: &Container) -> bool {
    container.security_context.as_ref().is_some_and(|context| context.privileged == Some(true))
}

/// The pod's priority. High priority is checked against the namespace here too, since the webhook may have
/// been down.
fn priority_of(pod: &Pod, namespace: Option<&Namespace>) -> Result<Priority> {
    let asked = demand_of(pod).ok().flatten().map_or(Priority::Normal, |demand| demand.priority);
    if asked == Priority::High {
        allows_high_priority(
            namespace.context("cannot read the namespace, which must allow high priority")?,
        )?;
    }
    Ok(asked)
}

pub struct Starter {
    cluster: Arc<ClusterCache>,
    kubelet: Kubelet,
    reconciler: Arc<Reconciler>,
    handover: Arc<Handover>,
}

impl Starter {
    pub fn new(
        cluster: Arc<ClusterCache>,
        kubelet: Kubelet,
        reconciler: Arc<Reconciler>,
        handover: Arc<Handover>,
    ) -> Self {
        Self { cluster, kubelet, reconciler, handover }
    }

    /// The pods that the kubelet has admitted, by namespace and name. Those that the cache lacks are fetched
    /// first.
    async fn admitted(&self) -> Vec<(String, String)> {
        let admitted = self.kubelet.admitted_pods().await.unwrap_or_else(|cause| {
            tracing::warn!("cannot list the kubelet's pods: {cause:#}");
            Vec::new()
        });
        self.cluster.catch_up(&admitted).await;
        admitted
    }

    pub async fn allocate(&self, resource: &str, ids: usize) -> ContainerAllocateResponse {
        let mut admitted = self.admitted().await;
        let view = match self.reconciler.reconcile().await {
            Ok(view) => view,
            // Allocate must not fail. The last view may be stale, so no pod is guessed from it.
            Err(_) => {
                admitted.clear();
                self.reconciler.view()
            }
        };
        let is_admitted =
            |pod: &&Pod| admitted.contains(&(pod.namespace().unwrap_or_default(), pod.name_any()));
        let pods: Vec<&Pod> = view.pods.values().map(|pod| &**pod).filter(is_admitted).collect();
        let may_be_privileged =
            pods.iter().flat_map(|pod| waiting_containers(pod, resource, &view.entries)).any(is_privileged);
        let cards = match guess(&view, resource, ids, &pods) {
            Guess::OnlyCharged => return ContainerAllocateResponse::default(),
            Guess::Cards(uuids) => Some(uuids),
            Guess::Unknown => None,
        };
        let keeps_compat = pods.iter().any(|pod| {
            annotation(&pod.metadata, CUDA_COMPAT).is_some_and(|value| value.eq_ignore_ascii_case("true"))
                && waiting_containers(pod, resource, &view.entries).next().is_some()
        });
        let recipient =
            Recipient { may_be_slice: !is_whole_resource(resource), may_be_privileged, keeps_compat };
        self.handover.answer(cards, recipient, &view.inventory.cards)
    }

    /// Prepares a container's start. The kubelet shows an error in the pod's status, and tries again. An init
    /// container's ids are given again to later containers, so all containers with these ids are prepared.
    pub async fn start(&self, resource: &str, ids: BTreeSet<String>) -> Result<()> {
        let matching = |view: &NodeView| -> Vec<Entry> {
            view.entries
                .iter()
                .filter(|entry| entry.resource == resource && entry.ids == ids)
                .cloned()
                .collect()
        };
        let mut view = self.reconciler.reconcile().await?;
        if matching(&view).is_empty() {
            // Two of the kubelet's writes of its checkpoint can cross, which leaves the older one. A new list
            // of ids makes the kubelet write the checkpoint again.
            self.reconciler.offers().send_again(resource);
            self.admitted().await;
            view = self.reconciler.reconcile().await?;
        }
        let entries = matching(&view);
        ensure!(!entries.is_empty(), "no live pod has these devices");
        for entry in &entries {
            if let Some(answer) = &entry.answer {
                self.prepare(&view, entry, answer).await?;
            }
        }
        Ok(())
    }

    /// Tells a pod that has asked for suspendable slices why the container's slice is resident.
    fn warn_of_resident_slice(&self, pod: &Pod, container: &str) {
        let message = format!(
            "container {container} has a resident slice: to be suspendable it needs a single card, which its pool overbooks, and a memory limit with room for the slice"
        );
        let report =
            Report { about: events::about(pod), is_warning: true, reason: "GPUKeptResident", message };
        tokio::spawn(events::record(self.cluster.client(), report));
    }

    async fn prepare(&self, view: &NodeView, entry: &Entry, answer: &Answer) -> Result<()> {
        let pod = &view.pods[&entry.pod];
        let Some(placed) = view.placed(&entry.pod, &entry.container) else {
            let reason =
                view.refusals.get(&entry.pod).map_or("the container has no booking", |reason| reason);
            bail!("{reason}");
        };
        let container = container_of(pod, &entry.container);
        let granted: Vec<String> = placed.cards.iter().map(|grant| grant.uuid.clone()).collect();
        ensure!(
            answer.cards.as_ref().is_none_or(|cards| *cards == granted),
            "the container's cards are no longer its own; delete the pod"
        );
        let namespace = self.cluster.namespace(&container.namespace).await;
        let quotas = Quotas(self.cluster.client());
        if !placed.whole {
            quotas.check_charge(pod, placed, &view.cards).await?;
        }
        let arrival = Arrival {
            pod,
            placement: view.inventory.table.placement(&entry.pod),
            lacks_share: !placed.whole && placed.core.is_none(),
            cards: &view.cards,
        };
        quotas.check_arrival(&arrival).await?;
        let mut tenant = None;
        // A privileged container has every device node, so only the shim can keep it to its own cards.
        let sees_all_cards = pod
            .spec
            .iter()
            .flat_map(containers)
            .any(|(.., own)| own.name == entry.container && is_privileged(own));
        if !placed.whole || (answer.nests && sees_all_cards) {
            let request = ContainerRequest {
                name: tenant_name(&container.namespace, &container.pod, &container.name)?,
                priority: priority_of(pod, namespace.as_ref())?,
                memory_limit: memory_limit(&pod.metadata, &container.name)?,
                without_shim: namespace
                    .is_some_and(|namespace| runs_without_shim(&namespace, &container.pod)),
                container,
            };
            if !placed.suspendable
                && is_pending(pod)
                && demand_of(pod).ok().flatten().is_some_and(|demand| demand.suspendable)
            {
                self.warn_of_resident_slice(pod, &entry.container);
            }
            tenant = Some(self.reconciler.open_container(request).await?);
        }
        self.handover
            .link(answer, &granted, tenant.as_ref(), &view.inventory.cards)
            .context("cannot prepare the container's files")
    }
}
