//! Keeps the cache in step with the API server.

use crate::cache::{PodInfo, SchedulerCache};
use crate::decisions::{Candidate, full_name};
use crate::metrics::Metrics;
use anyhow::Result;
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::watch::{self, Event, LIVE_PODS};
use gpuslice_kubernetes::{Allowance, NodeReport, Placement, Pools, names::*};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Notify, watch::Sender};

/// Another scheduler cannot have led and lost the lease again in so short a pause.
const SHORTEST_TERM: Duration = Duration::from_secs(1);
const HOUSEKEEPING: Duration = Duration::from_secs(30);

/// What has been listed.
#[derive(Default)]
struct Listed {
    nodes: bool,
    quotas: bool,
    webhooks: bool,
    /// The term for which the pods were.
    pods: Option<u64>,
}

pub struct Shared {
    pub client: Client,
    pub spread: bool,
    pub cache: Mutex<SchedulerCache>,
    pub pools: Mutex<Option<Pools>>,
    /// By UID, from filter to bind.
    pub candidates: Mutex<HashMap<String, Candidate>>,
    pub released: Notify,
    pub metrics: Metrics,
    listed: Sender<Listed>,
    /// Counts the times that the lease has changed hands.
    term: Sender<u64>,
    last_call: tokio::sync::Mutex<Option<(Instant, String)>>,
}

fn is_unschedulable(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.spec.as_ref().is_some_and(|spec| spec.scheduler_name.as_deref() == Some(SCHEDULER))
        && conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
}

fn keep_if(names: &mut HashSet<String>, name: String, is_kept: bool) {
    if is_kept {
        names.insert(name)
    } else {
        names.remove(&name)
    };
}

impl Shared {
    pub fn new(client: Client, spread: bool) -> Self {
        let (cache, pools, candidates, released, metrics, listed, term, last_call) = Default::default();
        Self { client, spread, cache, pools, candidates, released, metrics, listed, term, last_call }
    }

    pub fn is_ready(&self) -> bool {
        let listed = self.listed.borrow();
        listed.nodes
            && listed.quotas
            && listed.webhooks
            && listed.pods.is_some()
            && self.pools.lock().is_some()
    }

    /// Returns once the cache holds all that an earlier leader has bound.
    pub async fn take_over(&self) -> Result<()> {
        let mut last_call = self.last_call.lock().await;
        let holder = match last_call.clone() {
            Some((at, holder)) if at.elapsed() < SHORTEST_TERM => holder,
            earlier => {
                let lease = Api::<Lease>::default_namespaced(self.client.clone())
                    .get(LEASE)
                    .await?
                    .spec
                    .unwrap_or_default();
                let holder = json!([lease.holder_identity, lease.acquire_time]).to_string();
                if earlier.is_none_or(|(_, earlier)| earlier != holder) {
                    self.term.send_modify(|term| *term += 1);
                }
                holder
            }
        };
        *last_call = Some((Instant::now(), holder));
        drop(last_call);
        let term = *self.term.borrow();
        self.listed
            .subscribe()
            .wait_for(|listed| listed.nodes && listed.quotas && listed.pods >= Some(term))
            .await?;
        Ok(())
    }

    fn note_pod(&self, pod: &Pod) {
        let (uid, Some(spec)) = (pod.uid().unwrap_or_default(), &pod.spec) else { return };
        let Some(node) = &spec.node_name else { return };
        self.candidates.lock().remove(&uid);
        if let Some(placement) = Placement::of(&pod.metadata) {
            let (name, priority) = (full_name(pod).into(), spec.priority.unwrap_or(0));
            let is_leaving = pod.metadata.deletion_timestamp.is_some();
            let mut cache = self.cache.lock();
            cache.add_pod(&uid, node, PodInfo { placement, name, priority, is_leaving, binding_since: None });
            cache.note_growth(&uid, pod);
        }
    }

    fn release(&self, uid: &str) {
        self.candidates.lock().remove(uid);
        if self.cache.lock().release(uid) {
            self.released.notify_waiters();
        }
    }

    /// The scheduler's own event has no numbers where a node's totals have run out.
    fn explain(&self, pod: &Pod) {
        let cache = self.cache.lock();
        let Some(message) =
            Candidate::of(pod, &cache, self.spread).ok().flatten().and_then(|pod| pod.explain(&cache))
        else {
            return;
        };
        // Both replicas arrive at this, so the event is made once.
        let identity = BuildHasherDefault::<DefaultHasher>::new().hash_one((pod.uid(), &message));
        let about =
            events::pod(pod.namespace().unwrap_or_default(), pod.name_any(), pod.uid().unwrap_or_default());
        let report = Report { about, is_warning: true, reason: "NoCardFits", message, identity };
        tokio::spawn(events::record(self.client.clone(), report));
    }

    async fn follow_pods(&self) {
        let mut terms = self.term.subscribe();
        loop {
            let (term, mut unseen) = (*terms.borrow_and_update(), HashSet::new());
            let take = |event: Event<Pod>| match event {
                Event::Init => unseen = self.cache.lock().bound_pods(),
                Event::InitApply(pod) => {
                    unseen.remove(pod.uid().unwrap_or_default().as_str());
                    self.note_pod(&pod);
                }
                Event::InitDone => {
                    std::mem::take(&mut unseen).iter().for_each(|uid| self.release(uid));
                    self.listed.send_modify(|listed| listed.pods = Some(term));
                }
                Event::Apply(pod) if is_unschedulable(&pod) => self.explain(&pod),
                Event::Apply(pod) => self.note_pod(&pod),
                Event::Delete(pod) => self.release(&pod.uid().unwrap_or_default()),
            };
            tokio::select! {
                () = watch::follow(Api::all(self.client.clone()), LIVE_PODS, take) => {}
                _ = terms.changed() => {}
            }
        }
    }

    async fn follow_nodes(&self) {
        let mut unseen = HashSet::new();
        let forget = |name: &str| {
            let mut cache = self.cache.lock();
            cache.set_node(name, None, Default::default());
            cache.hami_nodes.remove(name);
        };
        let take = |event: Event<Node>| match event {
            Event::Init => unseen = self.cache.lock().node_names().cloned().collect(),
            Event::InitApply(node) | Event::Apply(node) => {
                unseen.remove(&node.name_any());
                let mut cache = self.cache.lock();
                cache.set_node(&node.name_any(), NodeReport::of(&node.metadata), node.labels().clone());
                keep_if(
                    &mut cache.hami_nodes,
                    node.name_any(),
                    node.annotations().contains_key(HAMI_REGISTER),
                );
            }
            Event::InitDone => {
                unseen.drain().for_each(|name: String| forget(&name));
                self.listed.send_modify(|listed| listed.nodes = true);
            }
            Event::Delete(node) => forget(&node.name_any()),
        };
        watch::follow(Api::all(self.client.clone()), "", take).await
    }

    async fn follow_quotas(&self) {
        let mut relisted = HashMap::new();
        let note = |quotas: &mut HashMap<String, Allowance>, quota: ResourceQuota| {
            match Allowance::of(&quota) {
                Some(allowance) => quotas.insert(quota.uid().unwrap_or_default(), allowance),
                None => quotas.remove(&quota.uid().unwrap_or_default()),
            };
        };
        let take = |event: Event<ResourceQuota>| match event {
            Event::Init => relisted.clear(),
            Event::InitApply(quota) => note(&mut relisted, quota),
            Event::InitDone => {
                self.cache.lock().quotas = std::mem::take(&mut relisted);
                self.listed.send_modify(|listed| listed.quotas = true);
            }
            Event::Apply(quota) => note(&mut self.cache.lock().quotas, quota),
            Event::Delete(quota) => _ = self.cache.lock().quotas.remove(&quota.uid().unwrap_or_default()),
        };
        watch::follow(Api::all(self.client.clone()), "", take).await
    }

    async fn follow_webhooks(&self) {
        let mut relisted = HashSet::new();
        let note = |names: &mut HashSet<String>, configuration: MutatingWebhookConfiguration| {
            let is_hamis =
                configuration.webhooks.iter().flatten().any(|webhook| webhook.name == "vgpu.hami.io");
            keep_if(names, configuration.name_any(), is_hamis);
        };
        let take = |event: Event<MutatingWebhookConfiguration>| match event {
            Event::Init => relisted.clear(),
            Event::InitApply(configuration) => note(&mut relisted, configuration),
            Event::InitDone => {
                self.cache.lock().hami_webhooks = std::mem::take(&mut relisted);
                self.listed.send_modify(|listed| listed.webhooks = true);
            }
            Event::Apply(configuration) => note(&mut self.cache.lock().hami_webhooks, configuration),
            Event::Delete(configuration) => {
                _ = self.cache.lock().hami_webhooks.remove(&configuration.name_any())
            }
        };
        watch::follow(Api::all(self.client.clone()), "", take).await
    }

    pub async fn follow(self: Arc<Self>) {
        let keep_house = async {
            loop {
                tokio::time::sleep(HOUSEKEEPING).await;
                self.cache.lock().give_up_binds(Instant::now());
            }
        };
        let pools = watch::follow_pools(self.client.clone(), |pools| *self.pools.lock() = Some(pools));
        tokio::join!(
            self.follow_pods(),
            self.follow_nodes(),
            self.follow_quotas(),
            self.follow_webhooks(),
            pools,
            keep_house
        );
    }
}
