//! The chart in a cluster, as an operator's commands find it.

use crate::scheduler::agents::PORT as AGENT_PORT;
use crate::webhook::lookups::Lookups;
use crate::webhook::missed::{is_suspect, was_missed};
use crate::webhook::ownership::has_hamis_webhook;
use anyhow::{Result, anyhow, bail};
use futures_util::{StreamExt, stream};
use gpuslice_kubernetes::names::{ACCESS_KEY, ACCESS_KEY_HEADER, POOLS};
use gpuslice_kubernetes::{BadPool, Pools};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, fmt::Debug, time::Duration};

const PATIENCE: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 32;

pub struct Installation {
    pub client: Client,
    pub namespace: String,
    pub pools: ConfigMap,
}

impl Installation {
    /// Finds the chart in the `namespace`, or without one in any namespace.
    pub async fn find(namespace: Option<&str>) -> Result<Self> {
        let client = Client::try_default()
            .await
            .map_err(|cause| anyhow!("cannot reach a cluster; check KUBECONFIG ({cause})"))?;
        let maps = match namespace {
            Some(namespace) => Api::<ConfigMap>::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        };
        let listed = maps.list(&ListParams::default().fields(&format!("metadata.name={POOLS}"))).await;
        match &listed.map_err(|cause| anyhow!("cannot look for the chart: {cause}"))?.items[..] {
            [pools] => {
                Ok(Self { client, namespace: pools.namespace().unwrap_or_default(), pools: pools.clone() })
            }
            [] => bail!("gpuslice is not installed there; `helm install` its chart first"),
            _ => bail!("several namespaces have a ConfigMap {POOLS}; choose one with --namespace"),
        }
    }

    pub fn read_pools(&self) -> Result<Pools, BadPool> {
        Pools::read(&self.pools.data.clone().unwrap_or_default())
    }

    /// Lists the objects in all namespaces that match the field selector.
    pub async fn list<K>(&self, fields: &str) -> Result<Vec<K>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        let listed = Api::<K>::all(self.client.clone()).list(&ListParams::default().fields(fields)).await;
        Ok(listed.map_err(|cause| anyhow!("cannot list the cluster's {}: {cause}", K::plural(&())))?.items)
    }

    /// The pods that the webhook has missed.
    pub async fn missed_among<'a>(&self, pods: &'a [Pod]) -> Result<Vec<&'a Pod>> {
        if !pods.iter().any(is_suspect) {
            return Ok(Vec::new());
        }
        let hami = self.list("").await?.iter().any(has_hamis_webhook);
        let neighbours = Lookups::new(self.client.clone()).neighbours(hami).await?;
        let pools = self.read_pools()?;
        Ok(pods.iter().filter(|pod| was_missed(pod, neighbours, &pools)).collect())
    }

    pub fn pod_api(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The chart's own pods. `part` is `node` or `control`.
    pub async fn pods(&self, part: &str) -> Result<Vec<Pod>> {
        let of_part = ListParams::default().labels(&format!("app.kubernetes.io/name=gpuslice-{part}"));
        Ok(self.pod_api().list(&of_part).await?.items)
    }

    async fn ask<T: DeserializeOwned>(&self, agent: &Pod, page: &str) -> Result<T> {
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}:{AGENT_PORT}/proxy/{page}",
            self.namespace,
            agent.name_any()
        );
        let key = agent.annotations().get(ACCESS_KEY).map_or("", String::as_str);
        let request = axum::http::Request::get(path).header(ACCESS_KEY_HEADER, key).body(Vec::new())?;
        let Ok(answer) = tokio::time::timeout(PATIENCE, self.client.request(request)).await else {
            bail!("its agent does not answer");
        };
        answer.map_err(|cause| match cause {
            kube::Error::Api(status) => anyhow!(status.message),
            cause => cause.into(),
        })
    }

    /// Asks each node's agent for a page, through the API server. Returns the page or the failure, by node.
    pub async fn ask_agents<T: DeserializeOwned>(
        &self,
        page: &str,
    ) -> Result<BTreeMap<String, Result<T, String>>> {
        let ask = async |agent: Pod| {
            let answer = self.ask(&agent, page).await.map_err(|cause| cause.to_string());
            Some((agent.spec?.node_name?, answer))
        };
        let agents = self.pods("node").await?;
        let answers = stream::iter(agents).map(ask).buffer_unordered(AT_ONCE);
        Ok(answers.filter_map(async |answer| answer).collect().await)
    }
}

/// A page of every node's agent, by node.
#[tokio::main(flavor = "current_thread")]
pub async fn ask_nodes<T: DeserializeOwned>(
    namespace: Option<&str>,
    page: &str,
) -> Result<BTreeMap<String, Result<T, String>>> {
    Installation::find(namespace).await?.ask_agents(page).await
}
