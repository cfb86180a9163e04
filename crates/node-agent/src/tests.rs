//! The agent with a real daemon on simulated cards, against a mock API server and a made-up checkpoint.

use crate::agent::Agent;
use crate::api::dra::Claim;
use crate::cluster::cache::ClusterCache;
use crate::containers::handover::Way;
use crate::options::Options;
use crate::web::{self, Pages};
use axum::http::Request;
use gpuslice_admin::Home;
use gpuslice_admin::api::{Card, StatusResponse};
use gpuslice_daemon::config::file::Config;
use gpuslice_daemon::{Daemon, Role, Settings};
use gpuslice_kubernetes::names::*;
use gpuslice_mock_api::{Fault, MockApi, call, eventually};
use k8s_openapi::{ByteString, api::core::v1::Pod};
use prost::Message;
use serde_json::{Value, json};
use std::{fs, sync::Arc, time::Duration};
use tempfile::TempDir;
use tokio::task::JoinSet;

struct Machine {
    folder: TempDir,
    api: MockApi,
    /// The kubelet's.
    checkpoint: Vec<Value>,
}

struct Running {
    tasks: JoinSet<()>,
    agent: Arc<Agent>,
    cluster: Arc<ClusterCache>,
    /// As the daemon had it before the agent ran.
    first_status: StatusResponse,
}

fn pod(name: &str, resource: &str, amount: u32) -> Value {
    let containers = json!([{"name": "main", "env": [{"name": "TOKEN", "value": "secret"}], "resources": {"limits": {resource: amount.to_string()}}}]);
    json!({"metadata": {"namespace": "team", "name": name, "uid": name}, "spec": {"nodeName": "node", "containers": containers}})
}

impl Machine {
    fn new(pool: Value) -> Self {
        let (folder, api) = (tempfile::tempdir().unwrap(), MockApi::default());
        ["device-plugins", "plugins_registry", "home"]
            .iter()
            .for_each(|name| fs::create_dir(folder.path().join(name)).unwrap());
        api.put(
            "nodes",
            json!({"metadata": {"name": "node", "labels": {"cloud.google.com/gke-nodepool": "pool"}}}),
        );
        api.put("namespaces", json!({"metadata": {"name": "team", "labels": {ALLOW_HIGH_PRIORITY: "true"}, "annotations": {WITHOUT_SHIM: "named*"}}}));
        let machine = Self { folder, api, checkpoint: Vec::new() };
        machine.set_pools(json!([pool]));
        machine
    }

    fn for_slices() -> Self {
        Self::new(json!({"name": "pool", "virtualization": true}))
    }

    fn home(&self) -> Home {
        Home::at(&self.folder.path().join("home")).unwrap()
    }

    fn options(&self) -> Options {
        Options {
            name: "node".into(),
            pod: Some("agent".into()),
            simulate: vec!["t4".parse().unwrap(); 2],
            handover: Way::Mounts,
            host_root: self.folder.path().into(),
            kubelet: self.folder.path().into(),
            on_violation: Default::default(),
            runtime_folder: None,
            driver_folder: None,
            metrics: ([127, 0, 0, 1], 0).into(),
        }
    }

    /// Only the cache, with no daemon and no agent. Returns once it has heard all that it needs.
    async fn follow(&self) -> (Arc<ClusterCache>, JoinSet<()>) {
        let cluster =
            Arc::new(ClusterCache::new(self.api.client(), "node".into(), self.home().path()).unwrap());
        let (mut tasks, followed) = (JoinSet::new(), cluster.clone());
        tasks.spawn(async move { followed.follow().await });
        eventually("all is listed", async || cluster.settings().is_some_and(|settings| settings.is_current))
            .await;
        (cluster, tasks)
    }

    fn set_pools(&self, pools: Value) {
        let data = json!({"pools.json": json!({"pools": pools}).to_string()});
        self.api.put("configmaps", json!({"metadata": {"name": POOLS}, "data": data}));
    }

    /// The trial move takes the real binary, so the cards are noted as having passed it.
    async fn overbooked_for_claims() -> Self {
        let machine = Self::for_slices();
        let probe = machine.start().await;
        let status = probe.status().await;
        probe.end().await;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        let valid_for = format!("{} {}", boot.trim(), status.driver_version);
        let proven = Vec::from_iter(status.cards.iter().map(|card| &card.uuid));
        let proofs = json!({"version": 1, "valid_for": valid_for, "proven": proven});
        fs::write(machine.home().path().join("proofs.json"), proofs.to_string()).unwrap();
        machine.set_pools(json!([{"name": "pool", "virtualization": true, "dra": true, "overbook": 3}]));
        machine
    }

    async fn start(&self) -> Running {
        let cluster =
            Arc::new(ClusterCache::new(self.api.client(), "node".into(), self.home().path()).unwrap());
        let (rules, cdi_folder) = (
            cluster.last_known().0.unwrap_or_default().rules().unwrap(),
            Some(self.folder.path().join("cdi")),
        );
        let config = Config { simulate: self.options().simulate, cdi_folder, ..Config::default() };
        // Daemons in one process may take each other's board for their own. With like UUIDs they would then share leases.
        let node_name = Some(self.folder.path().display().to_string());
        let settings =
            Settings { config, node_name, role: Role::Kubernetes, rules: Some(rules), ..Settings::default() };
        let daemon = Daemon::start(self.home(), &settings).await.unwrap();
        let first_status = daemon.node().status().await;
        let agent =
            Arc::new(Agent::new(&self.options(), &self.home(), daemon.node(), None, cluster.clone()).await);
        let (mut tasks, followed, running) = (JoinSet::new(), cluster.clone(), agent.clone());
        tasks.spawn(async move { followed.follow().await });
        tasks.spawn(async move { daemon.run().await.unwrap() });
        tasks.spawn(async move { running.run().await.unwrap() });
        eventually("the agent has made a pass", async || !agent.reconciler().view().cards.is_empty()).await;
        Running { tasks, agent, cluster, first_status }
    }

    /// Does what the kubelet does to admit a pod with one container.
    async fn admit(&mut self, running: &Running, pod: Value, resource: &str) {
        let name = pod["metadata"]["name"].as_str().unwrap().to_string();
        self.api.put("pods", pod);
        eventually("it is placed", async || {
            running.agent.reconciler().view().placed(&name, "main").is_some()
        })
        .await;
        let answer = ByteString(running.agent.callees().0.allocate(resource, 1).await.encode_to_vec());
        let ids = json!({"-1": [format!("gs-{name}")]});
        self.checkpoint.push(json!({"PodUID": name, "ContainerName": "main", "ResourceName": resource, "DeviceIDs": ids, "AllocResp": answer}));
        let file = json!({"Data": {"PodDeviceEntries": self.checkpoint}});
        fs::write(self.folder.path().join("device-plugins/kubelet_internal_checkpoint"), file.to_string())
            .unwrap();
    }
}

impl Running {
    async fn start_container(&self, pod: &str, resource: &str) -> anyhow::Result<()> {
        self.agent.callees().0.start(resource, [format!("gs-{pod}")].into()).await
    }

    async fn status(&self) -> StatusResponse {
        self.agent.node().status().await
    }

    async fn end(mut self) {
        self.tasks.shutdown().await;
    }
}

#[tokio::test]
async fn a_pod_is_placed_started_annotated_and_released() {
    let mut machine = Machine::for_slices();
    let running = machine.start().await;
    machine.checkpoint.push(json!({"PodUID": "of another vendor", "DeviceIDs": ["in an older form"]}));
    machine.admit(&running, pod("job", BLOCKS, 8), BLOCKS).await;
    running.start_container("job", BLOCKS).await.unwrap();
    assert_eq!(running.status().await.tenants[0].slices[0].memory_quota_bytes, 1 << 30);
    let annotation = || machine.api.get("pods", "job").unwrap()["metadata"]["annotations"][CARDS].to_string();
    eventually("its cards are written back", async || annotation().contains("1024")).await;
    machine.api.delete("pods", "job");
    eventually("it is released", async || running.status().await.cards.iter().all(|card| card.slices == 0))
        .await;
}

#[tokio::test]
async fn a_pod_that_the_watch_never_tells_of_stays_until_the_api_server_has_lost_it() {
    let machine = Machine::for_slices();
    let (cluster, _tasks) = machine.follow().await;
    machine.api.unwatched(|api| api.put("pods", pod("job", GPUS, 1)));
    cluster.catch_up(&[("team".into(), "job".into())]).await;
    eventually("it has been asked for twice more", async || machine.api.requests("pods/job").len() > 2).await;
    assert_eq!(cluster.pods().len(), 1);
    machine.api.unwatched(|api| api.delete("pods", "job"));
    eventually("it is dropped", async || cluster.pods().is_empty()).await;
}

#[tokio::test]
async fn pods_are_watched_only_once_the_node_is_in_a_pool() {
    let machine = Machine::new(json!({"name": "other", "virtualization": true}));
    machine.api.put("pods", pod("job", GPUS, 1));
    let (cluster, _tasks) = machine.follow().await;
    assert_eq!(machine.api.requests("/pods").len(), 0);
    machine.set_pools(json!([{"name": "pool", "virtualization": true}]));
    eventually("its pod is listed", async || cluster.pods().len() == 1).await;
}

#[tokio::test]
async fn a_node_that_has_left_its_pool_watches_the_pods_that_it_still_has() {
    let mut machine = Machine::for_slices();
    let running = machine.start().await;
    machine.admit(&running, pod("job", BLOCKS, 8), BLOCKS).await;
    machine.set_pools(json!([]));
    eventually("it has left", async || running.agent.reconciler().view().settings.pool.is_none()).await;
    running.end().await;
    machine.api.delete("pods", "job");
    let (cluster, _tasks) = machine.follow().await;
    assert_eq!(cluster.last_known(), (None, true));
    assert_eq!(cluster.pods().len(), 0);
}

#[tokio::test]
async fn without_the_api_server_a_new_agent_keeps_whole_cards_and_restarts_containers() {
    let (mut machine, mut urgent) = (Machine::for_slices(), pod("urgent", BLOCKS, 8));
    urgent["metadata"]["annotations"] = json!({PRIORITY: "high"});
    let first = machine.start().await;
    machine.admit(&first, pod("whole", GPUS, 1), GPUS).await;
    machine.admit(&first, urgent, BLOCKS).await;
    first.start_container("urgent", BLOCKS).await.unwrap();
    first.agent.reconciler().reconcile().await.unwrap();
    first.end().await;
    assert!(!fs::read_to_string(machine.home().path().join("cluster.json")).unwrap().contains("secret"));

    machine.api.inject("/api", Fault::Status(500), usize::MAX);
    let second = machine.start().await;
    assert_eq!(
        Vec::from_iter(second.first_status.cards.iter().map(|card| (card.exclusive, card.slices))),
        [(true, 1), (false, 1)]
    );
    second.start_container("whole", GPUS).await.unwrap();
    second.start_container("urgent", BLOCKS).await.unwrap();

    machine.api.delete("pods", "whole");
    machine.api.clear_faults();
    eventually("what ended meanwhile is released", async || !second.status().await.cards[0].exclusive).await;
}

#[tokio::test]
async fn the_first_releases_pods_file_opens_whole() {
    let machine = Machine::for_slices();
    let probe = machine.start().await;
    let uuid = probe.first_status.cards[1].uuid.clone();
    probe.end().await;
    let placed =
        json!({"container": "main", "role": "main", "cards": [{"uuid": uuid, "mib": 1024}], "core": 30});
    let pool = json!({"name": "pool", "virtualization": true, "policy": "elastic", "slicesPerCard": 7});
    let released =
        json!({"version": 1, "pods": {"job": {"version": 1, "containers": [placed]}}, "pool": pool});
    fs::write(machine.home().path().join("pods.json"), released.to_string()).unwrap();
    fs::remove_file(machine.home().path().join("cluster.json")).unwrap();
    let card = machine.start().await.first_status.cards[1].clone();
    assert_eq!(
        (card.memory_booked_bytes, card.core_booked_percent, &*card.policy, card.max_slices),
        (1 << 30, 30, "elastic", 7)
    );
}

#[tokio::test]
async fn containers_start_side_by_side_while_the_api_server_is_slow() {
    let mut machine = Machine::for_slices();
    let (running, names) =
        (machine.start().await, Vec::from_iter((0..20).map(|number| format!("job-{number}"))));
    for name in &names {
        machine.admit(&running, pod(name, BLOCKS, 2), BLOCKS).await;
    }
    machine.api.inject("GET /api/v1/namespaces/team", Fault::Delay(Duration::from_secs(60)), usize::MAX);
    let starts =
        futures_util::future::try_join_all(names.iter().map(|name| running.start_container(name, BLOCKS)));
    // One after the other, each would wait two seconds for the namespace.
    tokio::time::timeout(Duration::from_secs(30), starts)
        .await
        .expect("all start within the kubelet's limit")
        .unwrap();
    assert_eq!(running.status().await.tenants.len(), 20);
}

/// A pod whose one container uses all of a claim, and that claim with one request for each name.
fn claimant(
    api: &MockApi,
    card: &str,
    name: &str,
    claim: &str,
    requests: &[&str],
    is_from_template: bool,
) -> Claim {
    let result = |request| json!({"request": request, "driver": DRA_DRIVER, "pool": "node", "device": card.to_lowercase(), "consumedCapacity": {"memory": "1Gi"}});
    let owners = Vec::from_iter(
        is_from_template.then(|| json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": name})),
    );
    let status = json!({
        "allocation": {"devices": {"results": Vec::from_iter(requests.iter().map(result))}},
        "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
    });
    api.put("resourceclaims", json!({"metadata": {"namespace": "team", "name": claim, "uid": claim, "ownerReferences": owners}, "spec": {}, "status": status}));
    join_claim(api, name, claim);
    Claim { namespace: "team".into(), uid: claim.into(), name: claim.into() }
}

fn join_claim(api: &MockApi, name: &str, claim: &str) {
    let mut pod = pod(name, "cpu", 1);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": claim}]);
    pod["spec"]["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
    api.put("pods", pod);
}

#[tokio::test]
async fn a_claim_runs_without_the_shim_only_while_it_is_one_named_pods() {
    let machine = Machine::new(json!({"name": "pool", "virtualization": true, "dra": true}));
    let running = machine.start().await;
    let (card, dra) = (&running.first_status.cards[0].uuid, running.agent.callees().1);
    dra.prepare(&claimant(&machine.api, card, "named-a", "shared", &["main"], false)).await.unwrap();
    dra.prepare(&claimant(&machine.api, card, "named-b", "own", &["main"], true)).await.unwrap();
    let exempt =
        async || Vec::from_iter(running.status().await.tenants.iter().map(|tenant| tenant.without_shim));
    assert_eq!(exempt().await, [false, true]);
    join_claim(&machine.api, "intruder", "own");
    eventually("the shim is back", async || exempt().await == [false, false]).await;
}

/// A pod, and its suspendable claim of 9 GiB.
fn notebook(api: &MockApi, card: &str, name: &str) -> Claim {
    let claim = claimant(api, card, name, name, &["main"], true);
    let mut stored = api.get("resourceclaims", name).unwrap();
    let devices = &mut stored["status"]["allocation"]["devices"];
    devices["results"][0]["device"] = format!("{}-suspendable", card.to_lowercase()).into();
    devices["results"][0]["consumedCapacity"]["memory"] = "9Gi".into();
    devices["config"] = json!([{"source": "FromClass", "opaque": {"driver": DRA_DRIVER, "parameters": {"suspendable": true}}}]);
    api.put("resourceclaims", stored);
    claim
}

#[tokio::test]
async fn a_claim_that_cannot_move_is_resident_or_waits_and_its_pod_is_told() {
    let machine = Machine::overbooked_for_claims().await;
    let running = machine.start().await;
    let (cards, dra) = (&running.first_status.cards, running.agent.callees().1);
    let prepare = async |card: usize, name: &str, ram: &str| {
        let claim = notebook(&machine.api, &cards[card].uuid, name);
        let mut pod = machine.api.get("pods", name).unwrap();
        pod["spec"]["containers"][0]["resources"]["limits"]["memory"] = ram.into();
        machine.api.put("pods", pod);
        let is_limited = |pod: &Arc<Pod>| json!(**pod).to_string().contains(ram);
        eventually("the limit is known", async || running.cluster.pods().get(name).is_some_and(is_limited))
            .await;
        dra.prepare(&claim).await.map_err(|cause| format!("{cause:#}"))
    };
    prepare(0, "roomy-a", "10Gi").await.unwrap();
    prepare(0, "roomy-b", "10Gi").await.unwrap();
    prepare(1, "small-a", "4Gi").await.unwrap();
    let booked = |card: &Card| (card.memory_booked_bytes >> 30, card.memory_suspendable_bytes >> 30);
    assert_eq!(Vec::from_iter(running.status().await.cards.iter().map(booked)), [(18, 18), (9, 0)]);
    let is_warning = |event: &Value| event["reason"] == "GPUKeptResident";
    let warning = || machine.api.requests("/events").into_iter().find(is_warning);
    eventually("it is told", async || warning().is_some()).await;
    assert_eq!(warning().unwrap()["regarding"]["name"], "small-a");
    for card in [0, 1] {
        let refusal = prepare(card, &format!("late-{card}"), "9Gi").await.unwrap_err();
        assert!(
            refusal.contains("waits for room") && refusal.contains("add 9 GiB to that limit"),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_container_with_two_requests_is_refused_with_the_cause() {
    let machine = Machine::new(json!({"name": "pool", "virtualization": true, "dra": true}));
    let running = machine.start().await;
    let claim = claimant(&machine.api, &running.first_status.cards[0].uuid, "job", "pair", &["a", "b"], true);
    let refusal = running.agent.callees().1.prepare(&claim).await.unwrap_err().to_string();
    assert!(refusal.contains("main takes several requests (pair/a, pair/b)"), "{refusal}");
    assert_eq!(running.status().await.tenants, []);
}

#[tokio::test]
async fn pages_that_name_pods_need_the_key_and_metrics_do_not() {
    let machine = Machine::for_slices();
    machine.api.put("pods", json!({"metadata": {"name": "agent", "uid": "agent"}}));
    let running = machine.start().await;
    let pages = Arc::new(Pages::new(machine.options(), machine.home(), running.cluster.clone()));
    pages.set_agent(Ok(running.agent.clone()));
    tokio::time::timeout(Duration::from_secs(30), pages.publish_key()).await.unwrap();
    let (routes, own) = (web::routes(pages), machine.api.get("pods", "agent").unwrap());
    let key = own["metadata"]["annotations"][ACCESS_KEY].as_str().unwrap();
    for (page, given, code) in
        [("/status", "", 403), ("/checks", "guess", 403), ("/status", key, 200), ("/metrics", "", 200)]
    {
        assert_eq!(
            call(&routes, Request::get(page).header(ACCESS_KEY_HEADER, given), &Value::Null).await.0,
            code,
            "{page}"
        );
    }
}
