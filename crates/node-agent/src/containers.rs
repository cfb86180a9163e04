//! The kubelet's two calls for a container.

use crate::agent::Agent;
use crate::api::ContainerAllocateResponse;
use crate::bookings::{Guess, demand_of};
use crate::checkpoint::Entry;
use anyhow::{Context, Result, anyhow, ensure};
use gpuslice_allocation::{Bytes, Priority, TenantName};
use gpuslice_daemon::{Opening, api::Container};
use gpuslice_kubernetes::{
    Placed, Role, allows_high_priority, allows_resizing, containers, count, names::*, runs_without_shim,
};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{Api, ResourceExt};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// Other containers wait meanwhile.
const NAMESPACE_PATIENCE: Duration = Duration::from_secs(2);

pub fn container_of(pod: &Pod, name: &str) -> Container {
    let (namespace, pod_uid) = (pod.namespace().unwrap_or_default(), pod.uid().unwrap_or_default());
    Container { namespace, pod: pod.name_any(), pod_uid, name: name.into() }
}

/// Whether it has ended and will not be started again.
pub fn is_done(pod: &Pod, placed: &Placed) -> bool {
    let statuses = pod
        .status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten();
    let ended = statuses
        .filter(|status| status.name == placed.container)
        .find_map(|status| status.state.as_ref()?.terminated.as_ref());
    ended.is_some_and(|ended| {
        match (placed.role, pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref())) {
            (Role::Sidecar, _) => false,
            (_, Some("Never")) => true,
            (Role::Init, _) | (_, Some("OnFailure")) => ended.exit_code == 0,
            _ => false,
        }
    })
}

pub fn tenant_name(namespace: &str, pod: &str, container: &str) -> Result<TenantName> {
    // Room is left for a number, in case two are cut to the same.
    Ok(format!("{namespace:.16}.{pod:.30}.{container:.12}").parse()?)
}

pub fn slices_of(placed: &Placed) -> Vec<(String, Bytes)> {
    placed.cards.iter().map(|grant| (grant.uuid.clone(), Bytes::mib(grant.mib.into()))).collect()
}

fn may_be_privileged(pod: &Pod, resource: &str, entries: &[Entry]) -> bool {
    pod.spec.iter().flat_map(containers).any(|(.., container)| {
        let is_own = |entry: &Entry| {
            Some(&entry.pod) == pod.metadata.uid.as_ref()
                && entry.container == container.name
                && entry.resource == resource
        };
        container.security_context.as_ref().is_some_and(|context| context.privileged == Some(true))
            && count(container, resource) > 0
            && !entries.iter().any(is_own)
    })
}

/// Checked here too, since the webhook may have been down.
fn priority_of(pod: &Pod, namespace: Option<&Namespace>) -> Result<Priority> {
    let asked = demand_of(pod).ok().flatten().map_or(Priority::Normal, |demand| demand.priority);
    if asked == Priority::High {
        allows_high_priority(
            namespace.context("cannot read the namespace, which must allow high priority")?,
        )?;
    }
    Ok(asked)
}

impl Agent {
    /// The pods that the kubelet has admitted, by namespace and name, once we know them too.
    async fn admitted(&self) -> Option<Vec<(String, String)>> {
        let admitted = self
            .kubelet
            .admitted_pods()
            .await
            .inspect_err(|cause| tracing::warn!("cannot list the kubelet's pods: {cause:#}"))
            .ok()?;
        self.world.catch_up(&admitted).await;
        Some(admitted)
    }

    pub async fn allocate(&self, resource: &str, ids: usize) -> ContainerAllocateResponse {
        let admitted = self.admitted().await.unwrap_or_default();
        let mut ledger = self.ledger.lock().await;
        let is_current = self.reconcile(&mut ledger).await.is_ok();
        let is_admitted = |pod: &&Pod| {
            is_current && admitted.contains(&(pod.namespace().unwrap_or_default(), pod.name_any()))
        };
        let pods: Vec<&Pod> = ledger.pods.values().map(|pod| &**pod).filter(is_admitted).collect();
        let guess = ledger.books.guess(resource, ids, &pods, &ledger.entries);
        let is_privileged = pods.iter().any(|pod| may_be_privileged(pod, resource, &ledger.entries));
        let promised = match guess {
            Guess::OnlyCharged => return ContainerAllocateResponse::default(),
            Guess::Cards(uuids) => Some(uuids),
            Guess::Unknown => None,
        };
        self.handover(&ledger.books).answer(
            promised,
            resource != GPUS,
            is_privileged,
            &ledger.books.inventory.cards,
        )
    }

    pub async fn namespace_named(&self, name: &str) -> Option<Namespace> {
        let namespaces = Api::<Namespace>::all(self.world.client.clone());
        tokio::time::timeout(NAMESPACE_PATIENCE, namespaces.get(name)).await.ok()?.ok()
    }

    /// The kubelet shows an error in the pod's status, and tries again. An init container's ids are
    /// given again to later containers, so all that have these are made ready.
    pub async fn start(&self, resource: &str, ids: BTreeSet<String>) -> Result<()> {
        let matching = |entry: &&Entry| entry.resource == resource && entry.ids == ids;
        let mut ledger = self.ledger.lock().await;
        self.reconcile(&mut ledger).await?;
        if !ledger.entries.iter().any(|entry| matching(&entry)) {
            self.admitted().await;
            self.reconcile(&mut ledger).await?;
        }
        let entries: Vec<_> = ledger.entries.iter().filter(matching).cloned().collect();
        ensure!(!entries.is_empty(), "no live pod has these devices");
        for (entry, promise) in entries.iter().filter_map(|entry| Some((entry, entry.promise.as_ref()?))) {
            if let Some(namespace) =
                self.namespace_named(&ledger.pods[&entry.pod].namespace().unwrap_or_default()).await
            {
                ledger.namespaces.insert(namespace.name_any(), namespace);
            }
            let (books, pod) = (&ledger.books, &ledger.pods[&entry.pod]);
            let container = container_of(pod, &entry.container);
            let (key, namespace) = (container.key(), ledger.namespaces.get(&container.namespace));
            let placed = books
                .placements
                .get(&entry.pod)
                .and_then(|placement| placement.of_container(&entry.container));
            let placed = placed.ok_or_else(|| {
                anyhow!(
                    "{}",
                    books.refusals.get(&entry.pod).map_or("the container has no booking", |reason| reason)
                )
            })?;
            let granted: Vec<String> = placed.cards.iter().map(|grant| grant.uuid.clone()).collect();
            ensure!(
                promise.cards.as_ref().is_none_or(|cards| *cards == granted),
                "the container's cards are no longer its own; delete the pod"
            );
            if namespace.is_some_and(|namespace| allows_resizing(namespace).is_ok()) {
                self.check_arrival(pod).await?;
            }
            let mut tenant = None;
            if !placed.whole {
                self.check_charge(pod, placed, &books.cards).await?;
                let (slices, priority) = (slices_of(placed), priority_of(pod, namespace)?);
                let name = tenant_name(&container.namespace, &container.pod, &container.name)?;
                let without_shim =
                    namespace.is_some_and(|namespace| runs_without_shim(namespace, &container.pod));
                tenant = Some(
                    self.door
                        .open(Opening { container, name, slices, core: placed.core, priority, without_shim })
                        .await?,
                );
            }
            let fulfilled =
                self.handover(books).fulfil(promise, &granted, tenant.as_ref(), &books.inventory.cards);
            fulfilled.context("cannot prepare the container's files")?;
            ledger.started_at.insert(key, Instant::now());
        }
        Ok(())
    }
}
