//! The agent's copy of this node, its pods and the pools, as the API server has them.

use super::snapshot::{self, Objects, Snapshot};
use anyhow::Result;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_kubernetes::watch::{self, LIVE_PODS, Update};
use gpuslice_kubernetes::{Demand, Pool, Pools, has_ended};
use k8s_openapi::api::core::v1::{Container, Namespace, Node, Pod};
use kube::runtime::reflector::{Store, store::Writer};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Notify, watch::Sender};
use tokio::time::timeout;

pub const API_PATIENCE: Duration = Duration::from_secs(5);
/// The kubelet gives a container's start half a minute, for this and all else.
const NAMESPACE_PATIENCE: Duration = Duration::from_secs(2);
/// How long the API server has to answer at the start, before the snapshot stands in for it.
const SNAPSHOT_DELAY: Duration = Duration::from_secs(2);
/// How often a pod that was fetched ahead of the watch is asked for again.
const RECHECK_PERIOD: Duration = Duration::from_secs(5);
/// The `spread` for `watch::reflect`. Until the list comes, the pods that the kubelet admits are fetched one
/// by one.
const LIST_SPREAD: Duration = Duration::from_secs(5);

/// Pods by UID.
pub type Pods = BTreeMap<String, Arc<Pod>>;

#[derive(Clone, Default)]
pub struct NodeSettings {
    pub node: Arc<Node>,
    pub pool: Option<Pool>,
    pub wanted_driver: Option<String>,
    pub speaks_volcano: bool,
    /// False where these settings, and the pods, are from the snapshot.
    pub is_current: bool,
}

#[derive(Default)]
struct Cached {
    are_pods_listed: bool,
    /// The pods that were fetched ahead of the watch. The watch may lag for any time, so a pod is dropped
    /// only when the watch has it, or the API server says that it is gone.
    fetched: Pods,
    node: Option<Arc<Node>>,
    pools: Option<Pools>,
    /// The pods' namespaces, as last read.
    namespaces: BTreeMap<String, Namespace>,
    snapshot: Snapshot,
}

impl Cached {
    /// A node that is in no pool, and has nothing left from one, spares the API server its watch on pods.
    fn needs_pods(&self) -> bool {
        let pool = self
            .node
            .as_ref()
            .zip(self.pools.as_ref())
            .and_then(|(node, pools)| pools.of_node(node.labels()));
        pool.is_some() || self.snapshot.pool.is_some() || self.snapshot.has_pods
    }
}

pub struct ClusterCache {
    client: Client,
    node_name: String,
    home: PathBuf,
    began: Instant,
    pods: Store<Pod>,
    pods_writer: Mutex<Option<Writer<Pod>>>,
    cached: Mutex<Cached>,
    changed: Notify,
    settings_changed: Notify,
    leaving: Sender<bool>,
}

/// A copy of the pod without the parts that the agent never reads, which may hold secrets.
fn trimmed(pod: &Pod) -> Pod {
    let mut pod = pod.clone();
    pod.metadata.managed_fields = None;
    pod.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    if let Some(spec) = &mut pod.spec {
        spec.ephemeral_containers = None;
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
            let Container { name, resources, restart_policy, security_context, .. } =
                std::mem::take(container);
            *container =
                Container { name, resources, restart_policy, security_context, ..Container::default() };
        }
    }
    pod
}

fn by_uid(pods: impl IntoIterator<Item = Arc<Pod>>) -> impl Iterator<Item = (String, Arc<Pod>)> {
    pods.into_iter().map(|pod| (pod.uid().unwrap_or_default(), pod))
}

impl ClusterCache {
    pub fn new(client: Client, node_name: String, home: &Path) -> Result<Self> {
        let snapshot = Snapshot::load(home)?;
        let writer = Writer::default();
        let namespaces = snapshot.objects.clone().unwrap_or_default().namespaces;
        Ok(Self {
            client,
            node_name,
            home: home.into(),
            began: Instant::now(),
            pods: writer.as_reader(),
            pods_writer: Some(writer).into(),
            cached: Cached { snapshot, namespaces, ..Cached::default() }.into(),
            changed: Notify::new(),
            settings_changed: Notify::new(),
            leaving: Sender::default(),
        })
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// Has the agent look at everything again.
    pub fn note_change(&self) {
        self.changed.notify_one();
    }

    pub async fn wait_for_change(&self, longest: Duration) {
        // The timeout only means that nothing has changed.
        let _ = timeout(longest, self.changed.notified()).await;
    }

    fn change(&self, change: impl FnOnce(&mut Cached)) {
        change(&mut self.cached.lock());
        self.note_change();
    }

    /// Keeps the cache up to date, and never returns. It may be called only once.
    pub async fn follow(&self) {
        let mut writer = self.pods_writer.lock().take().expect("it is followed once");
        let own_pods = format!("spec.nodeName={},{LIVE_PODS}", self.node_name);
        let own_node = format!("metadata.name={}", self.node_name);
        let note_pod = |update: Update<Pod>| {
            self.change(|cached| match update {
                Update::Applied(_) => {}
                Update::Deleted(pod) => {
                    cached.fetched.remove(&*pod.uid);
                }
                Update::Listed => cached.are_pods_listed = true,
            })
        };
        let follow_pods = async {
            while !self.cached.lock().needs_pods() {
                self.settings_changed.notified().await;
            }
            let keep = |pod: &Pod| Some(trimmed(pod));
            watch::reflect(Api::all(self.client()), &own_pods, LIST_SPREAD, &mut writer, keep, note_pod)
                .await;
        };
        tokio::join!(
            self.recheck_fetched(),
            follow_pods,
            watch::follow(Api::<Node>::all(self.client()), &own_node, |update| {
                if let Update::Applied(node) = update {
                    self.change(|cached| cached.node = Some(node.clone().into()));
                    self.settings_changed.notify_one();
                }
            }),
            watch::follow_pools(self.client(), |pools| {
                self.leaving.send_replace(pools.is_leaving);
                self.change(|cached| cached.pools = Some(pools));
                self.settings_changed.notify_one();
            }),
        );
    }

    /// Whether the pod has ended or been deleted. Without an answer from the API server, it counts as there.
    async fn is_gone(&self, pod: &Pod) -> bool {
        let pods = Api::<Pod>::namespaced(self.client(), &pod.namespace().unwrap_or_default());
        match timeout(API_PATIENCE, pods.get_opt(&pod.name_any())).await {
            Ok(Ok(now)) => now.is_none_or(|now| now.uid() != pod.uid() || has_ended(&now)),
            _ => false,
        }
    }

    async fn recheck_fetched(&self) {
        loop {
            tokio::time::sleep(RECHECK_PERIOD).await;
            let fetched = self.cached.lock().fetched.clone();
            let watched = Pods::from_iter(by_uid(self.pods.state()));
            for (uid, pod) in fetched {
                if watched.contains_key(&uid) || self.is_gone(&pod).await {
                    self.change(|cached| {
                        cached.fetched.remove(&uid);
                    });
                }
            }
        }
    }

    /// Waits until an uninstall has begun, or with `false` until none is under way.
    pub async fn until_leaving(&self, leaving: bool) {
        // The wait cannot fail, since `self` holds the sender.
        let _ = self.leaving.subscribe().wait_for(|now| *now == leaving).await;
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.cached.lock().node.clone()
    }

    /// The pool that the node was last in, and whether pods had cards here.
    pub fn last_known(&self) -> (Option<Pool>, bool) {
        let snapshot = &self.cached.lock().snapshot;
        (snapshot.pool.clone(), snapshot.has_pods)
    }

    /// Returns None until the API server has answered, or has had its time and there is a snapshot.
    pub fn settings(&self) -> Option<NodeSettings> {
        let cached = self.cached.lock();
        let knows_pods = cached.are_pods_listed || !cached.needs_pods();
        if knows_pods
            && let Some(node) = cached.node.clone()
            && let Some(pools) = &cached.pools
        {
            let pool = pools.of_node(node.labels());
            let wanted_driver = pool.and_then(|pool| pools.driver_of(pool)).map(String::from);
            return Some(NodeSettings {
                pool: pool.cloned(),
                wanted_driver,
                speaks_volcano: pools.volcano,
                node,
                is_current: true,
            });
        }
        if self.began.elapsed() < SNAPSHOT_DELAY {
            return None;
        }
        let objects = cached.snapshot.objects.as_ref()?;
        let mut node = Node::default();
        node.labels_mut().clone_from(&objects.node_labels);
        Some(NodeSettings {
            node: node.into(),
            pool: cached.snapshot.pool.clone(),
            speaks_volcano: objects.speaks_volcano,
            ..NodeSettings::default()
        })
    }

    /// The node's pods that have not ended.
    pub fn pods(&self) -> Pods {
        let cached = self.cached.lock();
        let mut pods = Pods::new();
        if !cached.are_pods_listed
            && let Some(objects) = &cached.snapshot.objects
        {
            pods.extend(by_uid(objects.pods.iter().cloned().map(Arc::new)));
        }
        // Each source overrides those before it.
        pods.extend(by_uid(cached.fetched.values().cloned()));
        pods.extend(by_uid(self.pods.state()));
        pods
    }

    /// Fetches the `admitted` pods that are not known yet, since the kubelet's watch may be ahead of ours.
    /// The pods are given by namespace and name.
    pub async fn catch_up(&self, admitted: &[(String, String)]) {
        let pods = self.pods();
        let is_known = |(namespace, name): &&(String, String)| {
            pods.values().any(|pod| {
                (pod.metadata.namespace.as_ref(), pod.metadata.name.as_ref()) == (Some(namespace), Some(name))
            })
        };
        let fetch = async |(namespace, name): &(String, String)| {
            // A pod that cannot be fetched is left to the watch.
            let Ok(pod) = Api::<Pod>::namespaced(self.client.clone(), namespace).get(name).await else {
                return;
            };
            let is_here = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) == Some(&self.node_name);
            if is_here && !has_ended(&pod) {
                self.cached.lock().fetched.insert(pod.uid().unwrap_or_default(), trimmed(&pod).into());
            }
        };
        let all = futures_util::future::join_all(admitted.iter().filter(|pod| !is_known(pod)).map(fetch));
        // After a timeout the caller goes on with the pods that are known, since the kubelet waits for it.
        let _ = timeout(API_PATIENCE, all).await;
    }

    /// The namespace as it is now. If the API server does not give it, the last one read stands in.
    pub async fn namespace(&self, name: &str) -> Option<Namespace> {
        let answer = timeout(NAMESPACE_PATIENCE, Api::<Namespace>::all(self.client()).get(name)).await;
        let Ok(Ok(mut namespace)) = answer else { return self.cached.lock().namespaces.get(name).cloned() };
        namespace.metadata.managed_fields = None;
        let earlier = self.cached.lock().namespaces.insert(name.into(), namespace.clone());
        if earlier.as_ref() != Some(&namespace) {
            self.note_change();
        }
        Some(namespace)
    }

    /// Brings the snapshot up to date. Returns its path and content if the file must be written.
    pub fn update_snapshot(
        &self,
        settings: &NodeSettings,
        pods: &Pods,
        has_pods: bool,
    ) -> Option<(PathBuf, Snapshot)> {
        let cached = &mut *self.cached.lock();
        cached
            .namespaces
            .retain(|name, _| pods.values().any(|pod| pod.metadata.namespace.as_ref() == Some(name)));
        let asks = |pod: &&Arc<Pod>| {
            pod.spec.as_ref().is_some_and(|spec| Demand::of(&pod.metadata, spec) != Ok(None))
        };
        let objects = Objects {
            node_labels: settings.node.labels().clone(),
            speaks_volcano: settings.speaks_volcano,
            pods: pods.values().filter(asks).map(|pod| Pod::clone(pod)).collect(),
            namespaces: cached.namespaces.clone(),
        };
        let snapshot = Snapshot {
            version: FORMAT_VERSION,
            pool: settings.pool.clone(),
            has_pods,
            objects: Some(objects),
        };
        let path = self.home.join(snapshot::FILE);
        if snapshot == cached.snapshot && path.exists() {
            return None;
        }
        cached.snapshot = snapshot.clone();
        Some((path, snapshot))
    }
}
