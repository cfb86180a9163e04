//! `status` and `doctor` for a whole cluster.

use crate::commands::installation::Installation;
use crate::commands::overview::Overview;
use crate::commands::trial_pod;
use crate::scheduler::decisions::full_name;
use anyhow::Result;
use gpuslice_admin::Check;
use gpuslice_admin::api::StatusResponse;
use gpuslice_kubernetes::{NodeReport, Pools, State, names::*, uncounted_limits, watch::LIVE_PODS};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, Node, Pod, ResourceQuota};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, LogParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const LOG_LINES: i64 = 500;
const MOST_PODS_NAMED: usize = 10;
/// The age in seconds at which a lease counts as lost. A leader renews its lease every two seconds, and the
/// rest allows for this machine's clock.
const OLDEST_LEASE: i64 = 60;

/// Each node's status, or why there is none, by node.
pub type Statuses = BTreeMap<String, Result<StatusResponse, String>>;
/// The checks by node, with the cluster's own under the empty name.
pub type Checks = BTreeMap<String, Vec<Check>>;

pub struct ClusterStatus {
    /// The overview can fail by itself, since it takes rights in all namespaces.
    pub overview: Result<Overview>,
    pub nodes: Statuses,
}

impl Installation {
    /// The nodes that are in a pool. If the pools cannot be read, those that have a report count.
    fn members_among(&self, mut nodes: Vec<Node>) -> Vec<Node> {
        match self.read_pools() {
            Ok(pools) => nodes.retain(|node| pools.of_node(node.labels()).is_some()),
            Err(_) => nodes.retain(|node| node.annotations().contains_key(NODE_REPORT)),
        }
        nodes
    }

    async fn ask_members<T: serde::de::DeserializeOwned>(
        &self,
        members: &[Node],
        page: &str,
    ) -> Result<BTreeMap<String, Result<T, String>>> {
        let mut answers = self.ask_agents(page).await?;
        let mut of_members = BTreeMap::new();
        for name in members.iter().map(Node::name_any) {
            let answer = answers.remove(&name).unwrap_or(Err("no agent runs there".into()));
            of_members.insert(name, answer);
        }
        Ok(of_members)
    }

    async fn status(&self) -> Result<ClusterStatus> {
        let nodes = self.list("").await?;
        let overview = self.overview(&nodes).await;
        let nodes = self.ask_members(&self.members_among(nodes), "status").await?;
        Ok(ClusterStatus { overview, nodes })
    }

    async fn check_webhook(&self, pools: &Pools) -> Result<Check> {
        if !pools.any_offers(State::Slices) {
            return Ok(if pools.any_offers(State::Claims) {
                Check::passed("webhook", "claims do not need it")
            } else {
                Check::failed("pools", "none is enabled", "run `gpuslice pool enable NAME`")
            });
        }
        let fix = "let the API server reach port 10250 of the gpuslice-control pods; on a private cluster that takes a firewall rule";
        Ok(match trial_pod::is_taken(&self.pod_api()).await {
            Ok(true) => Check::passed("webhook", "it takes a trial pod"),
            Ok(false) => Check::failed("webhook", "a trial pod passed it by", fix),
            Err(cause) => Check::failed(
                "webhook",
                format!("a trial pod was refused: {cause}"),
                "run this as a user who may create pods there",
            ),
        })
    }

    async fn check_scheduler(&self) -> Result<Check> {
        let leases = Api::<Lease>::namespaced(self.client.clone(), &self.namespace);
        let lease = leases.get(LEASE).await?.spec.unwrap_or_default();
        let age = lease.renew_time.map(|time| Timestamp::now().as_second() - time.0.as_second());
        let holder = lease.holder_identity.unwrap_or_default();
        if !holder.is_empty() && age.is_some_and(|age| age < OLDEST_LEASE) {
            let pod = holder.split('_').next().unwrap_or_default();
            return Ok(Check::passed("scheduler", format!("{pod} leads")));
        }
        let fix =
            format!("see `kubectl -n {} logs deployment/gpuslice-control -c scheduler`", self.namespace);
        Ok(Check::failed("scheduler", "none leads", fix))
    }

    /// Checks the control pods' containers. The lease does not show their health, since a scheduler can hold
    /// it beside a dead extender.
    async fn check_replicas(&self) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        for pod in self.pods("control").await?.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none())
        {
            let containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
            for container in containers.filter(|container| !container.ready) {
                let name = &container.name;
                let pod = pod.name_any();
                let fix = format!("see `kubectl -n {} logs {pod} -c {name}`", self.namespace);
                checks.push(Check::failed("control", format!("container {name} of {pod} is not ready"), fix));
            }
        }
        Ok(checks)
    }

    /// Reports why there is no agent at all, where the DaemonSet has said so.
    async fn check_daemon_set(&self) -> Result<Vec<Check>> {
        if !self.pods("node").await?.is_empty() {
            return Ok(Vec::new());
        }
        let refused = ListParams::default().fields("involvedObject.name=gpuslice-node,reason=FailedCreate");
        let events = Api::<Event>::namespaced(self.client.clone(), &self.namespace).list(&refused).await?;
        let fix = format!(
            "under Pod Security, run `kubectl label namespace {} pod-security.kubernetes.io/enforce=privileged`",
            self.namespace
        );
        let message = events.into_iter().filter_map(|event| event.message).next_back();
        Ok(Vec::from_iter(message.map(|message| Check::failed("agents", message, fix))))
    }

    async fn check_missed_pods(&self) -> Result<Vec<Check>> {
        let all = self.list(LIVE_PODS).await?;
        let pods = self.missed_among(&all).await?;
        let names = Vec::from_iter(pods.iter().copied().take(MOST_PODS_NAMED).map(full_name)).join(", ");
        let finding = format!("the webhook has missed {}, which will get no GPU: {names}", pods.len());
        let check =
            Check::failed("pods", finding, "delete them, and create them again if no controller does");
        Ok(if pods.is_empty() { Vec::new() } else { vec![check] })
    }

    async fn check_quotas(&self) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        for quota in self.list::<ResourceQuota>("").await? {
            let namespace = quota.namespace().unwrap_or_default();
            let name = quota.name_any();
            for problem in uncounted_limits(&quota) {
                let fix = format!("run `kubectl -n {namespace} edit quota {name}`");
                checks.push(Check::failed("quotas", format!("in {namespace}/{name}, {problem}"), fix));
            }
        }
        Ok(checks)
    }

    async fn checks(&self, members: &[Node]) -> Result<Checks> {
        let first = match self.read_pools() {
            Ok(pools) => self.check_webhook(&pools).await?,
            Err(cause) => Check::failed("pools", cause, format!("correct the ConfigMap {POOLS}")),
        };
        let fix = "check the gpuslice-node pod there, the chart's node.tolerations, and that the API server reaches its port 2112";
        let of_node = |(node, answer): (_, Result<_, String>)| {
            (node, answer.unwrap_or_else(|cause| vec![Check::failed("agent", cause, fix)]))
        };
        let mut own = vec![first, self.check_scheduler().await?];
        own.extend(self.check_replicas().await?);
        // These checks take rights that the user may not have, so an error is no failure.
        let or_not_checked = |part, checks: Result<Vec<Check>>| {
            checks.unwrap_or_else(|cause| vec![Check::passed(part, format!("not checked: {cause}"))])
        };
        own.extend(or_not_checked("agents", self.check_daemon_set().await));
        own.extend(or_not_checked("pods", self.check_missed_pods().await));
        own.extend(or_not_checked("quotas", self.check_quotas().await));
        let answers = self.ask_members(members, "checks").await?;
        let mut checks: Checks = answers.into_iter().map(of_node).collect();
        checks.insert(String::new(), own);
        Ok(checks)
    }

    /// The last lines of a container's log, or the error in their place.
    async fn log_of(&self, pod: &str, container: &str, previous: bool) -> Vec<String> {
        let options = LogParams {
            container: Some(container.into()),
            tail_lines: Some(LOG_LINES),
            previous,
            ..Default::default()
        };
        let log = self.pod_api().logs(pod, &options).await.unwrap_or_else(|cause| cause.to_string());
        log.lines().map(String::from).collect()
    }

    /// The logs of the members' agents and of the control pods, by `POD/CONTAINER`.
    async fn logs(&self, members: &[Node]) -> Result<BTreeMap<String, Vec<String>>> {
        let is_on_member = |pod: &Pod| {
            members
                .iter()
                .any(|node| pod.spec.as_ref().is_some_and(|spec| spec.node_name == node.metadata.name))
        };
        let agents = self.pods("node").await?.into_iter().filter(is_on_member);
        let control_pods = self.pods("control").await?;
        let mut logs = BTreeMap::new();
        for pod in agents.chain(control_pods) {
            let pod_name = pod.name_any();
            for status in pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten()) {
                let container = &status.name;
                let current = self.log_of(&pod_name, container, false).await;
                logs.insert(format!("{pod_name}/{container}"), current);
                if status.restart_count > 0 {
                    let previous = self.log_of(&pod_name, container, true).await;
                    logs.insert(format!("{pod_name}/{container} (previous)"), previous);
                }
            }
        }
        Ok(logs)
    }

    /// Gathers the evidence for a bug report. It must have no pod's spec or environment, and no Secret.
    async fn evidence(&self, members: &[Node]) -> Result<Value> {
        let logs = self.logs(members).await?;
        let events = Api::<Event>::all(self.client.clone())
            .list(&ListParams::default().fields(&format!("source={SCHEDULER}")))
            .await?;
        let event = |event: &Event| {
            let event_time = event.event_time.as_ref().map(|time| time.0);
            let time = event_time.or(event.last_timestamp.as_ref().map(|time| time.0));
            json!([time, event.involved_object.name, event.reason, event.message])
        };
        let node = |node: &Node| {
            let status = node.status.clone().unwrap_or_default();
            json!({"name": node.name_any(), "labels": node.labels(), "report": NodeReport::of(&node.metadata), "system": status.node_info, "allocatable": status.allocatable})
        };
        let version = self.client.apiserver_version().await?.git_version;
        let statuses = self.ask_members::<StatusResponse>(members, "status").await?;
        Ok(json!({
            "kubernetes": version,
            "pools": self.pools.data,
            "nodes": members.iter().map(node).collect::<Vec<_>>(),
            "status": statuses,
            "events": events.iter().filter(|event| event.reason.as_deref() != Some("Scheduled")).map(event).collect::<Vec<_>>(),
            "logs": logs,
        }))
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn cluster_status(namespace: Option<&str>) -> Result<ClusterStatus> {
    Installation::find(namespace).await?.status().await
}

/// The evidence is null unless it is asked for.
#[tokio::main(flavor = "current_thread")]
pub async fn check_cluster(namespace: Option<&str>, with_evidence: bool) -> Result<(Checks, Value)> {
    let installation = Installation::find(namespace).await?;
    let members = installation.members_among(installation.list("").await?);
    let checks = installation.checks(&members).await?;
    let evidence = if with_evidence { installation.evidence(&members).await? } else { Value::Null };
    Ok((checks, evidence))
}
