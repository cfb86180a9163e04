//! What the API server says of this node, its pods and the pools.

use gpuslice_kubernetes::watch::{self, Event, LIVE_PODS};
use gpuslice_kubernetes::{Pool, Pools, has_ended};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::Notify;

/// By then the watch has told of a pod that was fetched ahead of it, or the pod has gone.
const HEAD_START: Duration = Duration::from_secs(30);

/// By UID.
pub type Pods = BTreeMap<String, Arc<Pod>>;

#[derive(Default)]
struct Known {
    /// None until they have been listed.
    pods: Option<Pods>,
    relisted: Pods,
    fetched: BTreeMap<String, (Arc<Pod>, Instant)>,
    node: Option<Arc<Node>>,
    pools: Option<Pools>,
}

pub struct Setting {
    pub node: Arc<Node>,
    pub pool: Option<Pool>,
    pub wanted_driver: Option<String>,
    pub speaks_volcano: bool,
}

pub struct World {
    pub client: Client,
    pub node_name: String,
    pub changed: Notify,
    known: Mutex<Known>,
    leaving: tokio::sync::watch::Sender<bool>,
}

impl Known {
    fn take(&mut self, event: Event<Pod>) {
        match event {
            Event::Init => self.relisted.clear(),
            Event::InitApply(pod) => _ = self.relisted.insert(pod.uid().unwrap_or_default(), pod.into()),
            Event::InitDone => self.pods = Some(std::mem::take(&mut self.relisted)),
            Event::Apply(pod) => {
                _ = self.pods.get_or_insert_default().insert(pod.uid().unwrap_or_default(), pod.into())
            }
            Event::Delete(pod) => {
                self.fetched.remove(&pod.uid().unwrap_or_default());
                self.pods.get_or_insert_default().remove(&pod.uid().unwrap_or_default());
            }
        }
    }
}

impl World {
    pub fn new(client: Client, node_name: String) -> Self {
        Self {
            client,
            node_name,
            changed: Notify::new(),
            known: Mutex::default(),
            leaving: Default::default(),
        }
    }

    fn change(&self, change: impl FnOnce(&mut Known)) {
        change(&mut self.known.lock());
        self.changed.notify_one();
    }

    pub async fn follow(&self) {
        let (own_pods, own_node) = (
            format!("spec.nodeName={},{LIVE_PODS}", self.node_name),
            format!("metadata.name={}", self.node_name),
        );
        tokio::join!(
            watch::follow(Api::all(self.client.clone()), &own_pods, |event| self
                .change(|known| known.take(event))),
            watch::follow(Api::<Node>::all(self.client.clone()), &own_node, |event| {
                if let Event::Apply(node) | Event::InitApply(node) = event {
                    self.change(|known| known.node = Some(node.into()));
                }
            }),
            watch::follow_pools(self.client.clone(), |pools| {
                self.leaving.send_replace(pools.is_leaving);
                self.change(|known| known.pools = Some(pools));
            }),
        );
    }

    pub async fn until_leaving(&self, leaving: bool) {
        let _ = self.leaving.subscribe().wait_for(|now| *now == leaving).await;
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.known.lock().node.clone()
    }

    pub fn setting(&self) -> Option<Setting> {
        let known = self.known.lock();
        let (node, pools) = (known.node.clone()?, known.pools.as_ref()?);
        let pool = pools.of_node(node.labels());
        Some(Setting {
            wanted_driver: pool.and_then(|pool| pools.driver_of(pool)).map(String::from),
            speaks_volcano: pools.volcano,
            pool: pool.cloned(),
            node,
        })
    }

    /// Those that have not ended.
    pub fn pods(&self) -> Option<Pods> {
        let mut known = self.known.lock();
        known.fetched.retain(|_, (_, at)| at.elapsed() < HEAD_START);
        let fetched = known.fetched.iter().map(|(uid, (pod, _))| (uid.clone(), pod.clone()));
        Some(fetched.chain(known.pods.clone()?).collect())
    }

    /// The kubelet's watch may be ahead of ours. Pods are given by namespace and name.
    pub async fn catch_up(&self, admitted: &[(String, String)]) {
        let pods = self.pods().unwrap_or_default();
        let is_known = |(namespace, name): &&(String, String)| {
            pods.values().any(|pod| {
                (pod.metadata.namespace.as_ref(), pod.metadata.name.as_ref()) == (Some(namespace), Some(name))
            })
        };
        let fetch = async |(namespace, name): &(String, String)| {
            let pod = Api::<Pod>::namespaced(self.client.clone(), namespace).get(name).await.ok();
            let is_here = |pod: &Pod| {
                pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) == Some(&self.node_name)
            };
            if let Some(pod) = pod.filter(|pod| is_here(pod) && !has_ended(pod)) {
                self.known.lock().fetched.insert(pod.uid().unwrap_or_default(), (pod.into(), Instant::now()));
            }
        };
        let all = futures_util::future::join_all(admitted.iter().filter(|pod| !is_known(pod)).map(fetch));
        let _ = tokio::time::timeout(crate::publish::API_PATIENCE, all).await;
    }
}
