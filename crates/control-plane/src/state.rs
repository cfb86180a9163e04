//! Keeps the cache in step with the API server.

use crate::metrics::Metrics;
use crate::scheduler::agents::Agent;
use crate::scheduler::cache::SchedulerCache;
use crate::scheduler::decisions::{Candidate, Packing};
use crate::scheduler::explanation::why_it_waits;
use crate::scheduler::{waiting::Waiting, watch_lag::WatchLag};
use crate::webhook::{missed::Suspects, missed::is_suspect, ownership::has_hamis_webhook};
use anyhow::Result;
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::watch::{self, Identity, LIVE_PODS, Update};
use gpuslice_kubernetes::{Allowance, Pools, names::*};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::runtime::reflector::{Store, store::Writer};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Notify, watch::Sender};

/// Another scheduler cannot have led and lost the lease again in so short a pause.
const SHORTEST_TERM: Duration = Duration::from_secs(1);
const HOUSEKEEPING: Duration = Duration::from_secs(30);
/// While the candidates are few, only the housekeeping sweeps them.
const FEW_CANDIDATES: usize = 512;

/// Which kinds of object have been listed in full.
#[derive(Default)]
struct Listed {
    nodes: bool,
    quotas: bool,
    webhooks: bool,
    budgets: bool,
    /// The term for which the pods were last listed.
    pods: Option<u64>,
}

/// The pods between filter and bind.
#[derive(Default)]
struct Candidates {
    by_uid: HashMap<String, Candidate>,
    after_last_sweep: usize,
}

pub struct ControlPlane {
    pub client: Client,
    pub packing: Packing,
    pub cache: Mutex<SchedulerCache>,
    pub pools: Mutex<Option<Pools>>,
    candidates: Mutex<Candidates>,
    /// The pods that are bound, are ours to schedule, or may have been missed by the webhook.
    live_pods: Store<Identity>,
    live_pods_writer: tokio::sync::Mutex<Writer<Identity>>,
    /// Why each waiting pod was last said to wait, by UID.
    explained: Mutex<HashMap<String, String>>,
    pub(crate) waiting: Waiting,
    pub(crate) suspects: Suspects,
    /// Signals that a pod's cards have been released.
    pub released: Notify,
    pub(crate) watch_lag: Mutex<WatchLag>,
    /// Signals that the filter has passed no node for a pod.
    pub refused: Notify,
    pub metrics: Metrics,
    listed: Sender<Listed>,
    /// Counts the times that the lease has changed hands.
    term: Sender<u64>,
    /// When `take_over` was last called, and who held the lease then.
    last_call: Mutex<Option<(Instant, String)>>,
}

fn is_ours_to_schedule(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.scheduler_name.as_deref() == Some(SCHEDULER))
}

fn is_unschedulable(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    is_ours_to_schedule(pod)
        && conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
}

async fn lease(client: Client) -> Result<LeaseSpec> {
    Ok(Api::<Lease>::default_namespaced(client).get(LEASE).await?.spec.unwrap_or_default())
}

/// This replica's pod, where it runs in one.
pub fn own_pod() -> Option<String> {
    std::env::var("HOSTNAME").ok()
}

/// Whether this replica's scheduler holds the lease. Where that cannot be told, the answer is yes.
pub async fn is_leader(client: Client) -> bool {
    let holder = lease(client).await.ok().and_then(|lease| lease.holder_identity);
    // A scheduler holds the lease under its pod's name, followed by `_` and an id.
    holder.zip(own_pod()).is_none_or(|(holder, own)| holder.split('_').next() == Some(&own))
}

impl ControlPlane {
    pub fn new(client: Client, packing: Packing) -> Self {
        let writer = Writer::default();
        Self {
            waiting: Waiting::default(),
            suspects: Suspects::default(),
            client,
            packing,
            cache: Default::default(),
            pools: Default::default(),
            candidates: Default::default(),
            live_pods: writer.as_reader(),
            live_pods_writer: writer.into(),
            explained: Default::default(),
            released: Default::default(),
            watch_lag: Mutex::default(),
            refused: Default::default(),
            metrics: Default::default(),
            listed: Default::default(),
            term: Default::default(),
            last_call: Default::default(),
        }
    }

    pub fn remember(&self, candidate: Candidate) {
        let mut candidates = self.candidates.lock();
        candidates.by_uid.insert(candidate.uid.clone(), candidate);
        if candidates.by_uid.len() > 2 * candidates.after_last_sweep.max(FEW_CANDIDATES) {
            self.sweep(&mut candidates);
        }
    }

    /// Drops the candidates whose pods are gone. A pod's deletion may come before its filter call, and then
    /// nothing else would drop it. A candidate that is dropped too early is read again at its bind.
    fn sweep(&self, candidates: &mut Candidates) {
        candidates.by_uid.retain(|uid, candidate| {
            let (namespace, name) = candidate.name.split_once('/').unwrap_or_default();
            let identity =
                Identity { namespace: Some(namespace.into()), name: name.into(), ..Identity::default() };
            self.live_pods.get(&identity.key()).is_some_and(|live| *live.uid == **uid)
        });
        candidates.after_last_sweep = candidates.by_uid.len();
    }

    pub fn take_candidate(&self, uid: &str) -> Option<Candidate> {
        self.explained.lock().remove(uid);
        self.candidates.lock().by_uid.remove(uid)
    }

    pub fn candidate_count(&self) -> usize {
        self.candidates.lock().by_uid.len()
    }

    pub fn is_ready(&self) -> bool {
        let listed = self.listed.borrow();
        listed.nodes
            && listed.quotas
            && listed.webhooks
            && listed.budgets
            && listed.pods.is_some()
            && self.pools.lock().is_some()
    }

    /// Returns once the cache holds all that an earlier leader has bound.
    pub async fn take_over(&self) -> Result<()> {
        let last_call = self.last_call.lock().clone();
        let holder = match last_call {
            Some((at, holder)) if at.elapsed() < SHORTEST_TERM => holder,
            _ => {
                let lease = lease(self.client.clone()).await?;
                json!([lease.holder_identity, lease.acquire_time]).to_string()
            }
        };
        // The term moves on under the lock, so that no other call sees the new holder with the old term.
        self.term.send_if_modified(|term| {
            let earlier = self.last_call.lock().replace((Instant::now(), holder.clone()));
            let is_new = earlier.is_none_or(|(_, earlier)| earlier != holder);
            if is_new {
                *term += 1;
            }
            is_new
        });
        let term = *self.term.borrow();
        self.listed
            .subscribe()
            .wait_for(|listed| listed.nodes && listed.quotas && listed.budgets && listed.pods >= Some(term))
            .await?;
        Ok(())
    }

    fn note_pod(&self, pod: &Pod) {
        self.suspects.note(pod);
        if is_unschedulable(pod) {
            self.explain(pod);
            return self.waiting.note(pod);
        }
        let Some(spec) = &pod.spec else { return };
        let uid = pod.uid().unwrap_or_default();
        self.waiting.forget(&uid);
        let Some(node) = &spec.node_name else { return };
        self.take_candidate(&uid);
        let mut cache = self.cache.lock();
        if let Some(agent) = Agent::of(pod, self.client.default_namespace()) {
            cache.set_agent(node, agent, Instant::now());
        }
        cache.note_bound_pod(pod, node);
    }

    fn release(&self, uid: &str) {
        self.take_candidate(uid);
        self.waiting.forget(uid);
        self.suspects.forget(uid);
        let mut cache = self.cache.lock();
        let now = Instant::now();
        cache.forget_agent(uid, now);
        cache.anti_affinities.forget(uid);
        cache.budgets.forget(uid);
        cache.note_departure(uid, now);
        let had_cards = cache.release(uid);
        if had_cards {
            self.released.notify_waiters();
        }
    }

    /// Records an event that says why the pod waits. The scheduler's own event has no numbers where a node's
    /// totals have run out.
    fn explain(&self, pod: &Pod) {
        let Some(message) = why_it_waits(pod, &self.cache.lock()) else { return };
        let earlier = self.explained.lock().insert(pod.uid().unwrap_or_default(), message.clone());
        if earlier.as_ref() == Some(&message) {
            return;
        }
        let client = self.client.clone();
        let report = Report { about: events::about(pod), is_warning: true, reason: "NoCardFits", message };
        // Every replica comes to the same explanation, and one event is enough.
        tokio::spawn(async move {
            if is_leader(client.clone()).await {
                events::record(client, report).await;
            }
        });
    }

    /// Lists the pods anew for each term.
    async fn follow_pods(&self) {
        let mut terms = self.term.subscribe();
        let mut writer = self.live_pods_writer.lock().await;
        let keep = |pod: &Pod| {
            let is_bound = pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some());
            (is_bound || is_ours_to_schedule(pod) || is_suspect(pod)).then(|| Identity::of(pod))
        };
        loop {
            let term = *terms.borrow_and_update();
            let take = |update: Update<Pod>| match update {
                Update::Applied(pod) => self.note_pod(pod),
                Update::Deleted(pod) => self.release(&pod.uid),
                Update::Listed => self.listed.send_modify(|listed| listed.pods = Some(term)),
            };
            tokio::select! {
                () = watch::reflect(Api::all(self.client.clone()), LIVE_PODS, Duration::ZERO, &mut writer, keep, take) => {}
                _ = terms.changed() => {}
            }
        }
    }

    fn note_node(&self, update: Update<Node>) {
        match update {
            Update::Applied(node) => self.cache.lock().note_node(node),
            Update::Deleted(node) => self.cache.lock().forget_node(&node.name),
            Update::Listed => self.listed.send_modify(|listed| listed.nodes = true),
        }
    }

    fn note_quota(&self, update: Update<ResourceQuota>) {
        match update {
            Update::Applied(quota) => {
                let uid = quota.uid().unwrap_or_default();
                let mut cache = self.cache.lock();
                cache.quotas.remove(&uid);
                if let Some(allowance) = Allowance::of(quota) {
                    cache.quotas.insert(uid, allowance);
                }
            }
            Update::Deleted(quota) => {
                self.cache.lock().quotas.remove(&*quota.uid);
            }
            Update::Listed => self.listed.send_modify(|listed| listed.quotas = true),
        }
    }

    fn note_webhook(&self, update: Update<MutatingWebhookConfiguration>) {
        match update {
            Update::Applied(configuration) if has_hamis_webhook(configuration) => {
                self.cache.lock().hami_webhooks.insert(configuration.name_any());
            }
            Update::Applied(configuration) => {
                self.cache.lock().hami_webhooks.remove(&configuration.name_any());
            }
            Update::Deleted(configuration) => {
                self.cache.lock().hami_webhooks.remove(&*configuration.name);
            }
            Update::Listed => self.listed.send_modify(|listed| listed.webhooks = true),
        }
    }

    fn note_budget(&self, update: Update<PodDisruptionBudget>) {
        match update {
            Update::Applied(budget) => self.cache.lock().budgets.note_budget(budget),
            Update::Deleted(budget) => self.cache.lock().budgets.forget(&budget.uid),
            Update::Listed => self.listed.send_modify(|listed| listed.budgets = true),
        }
    }

    pub async fn follow(self: Arc<Self>) {
        let keep_house = async {
            loop {
                tokio::time::sleep(HOUSEKEEPING).await;
                self.cache.lock().give_up_binds(Instant::now());
                self.sweep(&mut self.candidates.lock());
            }
        };
        let pools = watch::follow_pools(self.client.clone(), |pools| *self.pools.lock() = Some(pools));
        tokio::join!(
            self.follow_pods(),
            watch::follow(Api::all(self.client.clone()), "", |update| self.note_node(update)),
            watch::follow(Api::all(self.client.clone()), "", |update| self.note_quota(update)),
            watch::follow(Api::all(self.client.clone()), "", |update| self.note_webhook(update)),
            watch::follow(Api::all(self.client.clone()), "", |update| self.note_budget(update)),
            pools,
            keep_house
        );
    }
}
