//! The extender and the webhook against a mock API server.

use crate::scheduler::{displacement, extender, reminder};
use crate::state::ControlPlane;
use crate::webhook::review;
use axum::{Router, http::Request};
use gpuslice_kubernetes::names::*;
use gpuslice_mock_api::{Fault, MockApi, call, eventually};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};

/// One node, with two cards of ten blocks.
struct Cluster {
    api: MockApi,
    plane: Arc<ControlPlane>,
    routes: Router,
}

fn pod(name: &str, blocks: u32, priority: i32) -> Value {
    let containers = json!([{"name": "main", "resources": {"limits": {BLOCKS: blocks.to_string()}}}]);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "team", "name": name, "uid": format!("uid-{name}"), "labels": {"app": name}},
        "spec": {"schedulerName": SCHEDULER, "priority": priority, "containers": containers},
    })
}

fn bound(name: &str, blocks: u32, card: u32) -> Value {
    let (mut pod, grant) =
        (pod(name, blocks, 0), json!({"uuid": format!("GPU-{card}"), "mib": blocks * 128}));
    let placement =
        json!({"version": 1, "containers": [{"container": "main", "role": "main", "cards": [grant]}]});
    (pod["spec"]["nodeName"], pod["metadata"]["annotations"]) =
        ("node".into(), json!({CARDS: placement.to_string()}));
    pod
}

fn lease(holder: &str) -> Value {
    json!({"metadata": {"name": LEASE}, "spec": {"holderIdentity": holder}})
}

impl Cluster {
    async fn with(pods: impl IntoIterator<Item = Value>) -> Self {
        let api = MockApi::default();
        let cards =
            [0, 1].map(|card| json!({"uuid": format!("GPU-{card}"), "bookableMib": 1280, "mostSlices": 20}));
        let report = json!({"version": 1, "state": "slices", "cards": cards}).to_string();
        api.put("nodes", json!({"metadata": {"name": "node", "labels": {"zone": "east"}, "annotations": {NODE_REPORT: report}}}));
        let pools = json!({"pools": [{"name": "pool", "virtualization": true}]}).to_string();
        api.put("configmaps", json!({"metadata": {"name": POOLS}, "data": {"pools.json": pools}}));
        api.put("namespaces", json!({"metadata": {"name": "team"}}));
        api.put("leases", lease("first"));
        pods.into_iter().for_each(|pod| api.put("pods", pod));
        let plane = Arc::new(ControlPlane::new(api.client(), Default::default()));
        tokio::spawn(plane.clone().follow());
        eventually("all is listed", async || plane.is_ready()).await;
        Self { api, routes: extender::routes().merge(review::routes()).with_state(plane.clone()), plane }
    }

    async fn fits(&self, pod: &Value) -> bool {
        let (_, answer) =
            call(&self.routes, Request::post("/filter"), &json!({"Pod": pod, "NodeNames": ["node"]})).await;
        assert_eq!(answer["Error"], "");
        answer["NodeNames"] == json!(["node"])
    }

    /// Returns once the watch has told of it.
    async fn protect(&self, app: &str, allowed: u32) {
        let spec = json!({"selector": {"matchLabels": {"app": app}}});
        let status = json!({"disruptionsAllowed": allowed, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0});
        let budget = json!({"metadata": {"namespace": "team", "name": app, "uid": app}, "spec": spec, "status": status});
        self.api.put("poddisruptionbudgets", budget);
        eventually("it is known", async || {
            !self.plane.cache.lock().budgets.on_nodes(&["node".into()]).is_empty()
        })
        .await;
    }

    /// The pods that were evicted in earnest, by UID.
    fn evicted(&self) -> Vec<Value> {
        let options =
            self.api.requests("/eviction").into_iter().map(|eviction| eviction["deleteOptions"].clone());
        options
            .filter(|options| options["dryRun"].is_null())
            .map(|options| options["preconditions"]["uid"].clone())
            .collect()
    }

    async fn review(&self, pod: &Value) -> Value {
        let request = json!({
            "uid": "1", "name": "p", "namespace": "team", "operation": "CREATE", "userInfo": {}, "dryRun": false, "object": pod,
            "kind": {"group": "", "version": "v1", "kind": "Pod"}, "resource": {"group": "", "version": "v1", "resource": "pods"},
        });
        let review =
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        call(&self.routes, Request::post("/admit"), &review).await.1["response"].clone()
    }
}

#[tokio::test]
async fn a_new_leader_knows_all_that_the_last_one_did_before_it_answers() {
    let cluster = Cluster::with([bound("gone", 10, 0), bound("replaced", 10, 1)]).await;
    assert!(!cluster.fits(&pod("small", 4, 0)).await);
    cluster.api.unwatched(|api| {
        let mut namesake = bound("replaced", 5, 1);
        namesake["metadata"]["uid"] = "another".into();
        api.delete("pods", "gone");
        [namesake, bound("new", 8, 0)].into_iter().for_each(|pod| api.put("pods", pod));
        api.put("leases", lease("second"));
    });
    // No lease changes hands twice in less time.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    assert_eq!(
        [cluster.fits(&pod("five", 5, 0)).await, cluster.fits(&pod("six", 6, 0)).await],
        [true, false]
    );
}

#[tokio::test]
async fn eviction_passes_over_a_pod_that_a_budget_protects() {
    let important = pod("important", 7, 9);
    let cluster = Cluster::with([bound("a", 6, 0), bound("b", 6, 1), important.clone()]).await;
    cluster.protect("a", 0).await;
    assert!(!cluster.fits(&important).await);
    assert_eq!(cluster.evicted(), ["uid-b"]);
    cluster.api.delete("pods", "b");
    eventually("the room is there", async || cluster.fits(&important).await).await;
    assert!(!cluster.fits(&pod("sneak", 5, 0)).await);
    assert_eq!(cluster.evicted(), ["uid-b"]);
}

#[tokio::test]
async fn many_protected_replicas_do_not_hide_a_pod_that_may_go() {
    for allowed in [0, 1] {
        let (important, mut batch) = (pod("important", 3, 9), bound("batch", 9, 1));
        batch["spec"]["priority"] = 1.into();
        let replicas = (0..10).map(|number| {
            let mut replica = bound(&format!("web-{number}"), 1, 0);
            replica["metadata"]["labels"]["app"] = "web".into();
            replica
        });
        let cluster = Cluster::with(replicas.chain([batch, important.clone()])).await;
        cluster.protect("web", allowed).await;
        assert!(!cluster.fits(&important).await);
        assert_eq!(cluster.evicted(), ["uid-batch"]);
    }
}

#[tokio::test]
async fn a_pod_displaces_others_only_once_no_anti_affinity_is_in_its_way() {
    let (mut repeller, mut innocent, mut whole) =
        (bound("repeller", 1, 0), bound("innocent", 1, 1), pod("whole", 0, 9));
    let term = json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "whole"}}});
    repeller["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    innocent["spec"]["priority"] = 1.into();
    whole["spec"]["containers"][0]["resources"] = json!({"limits": {GPUS: "1"}});
    let message = format!("Insufficient {GPUS}");
    whole["status"] = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]});
    let cluster = Cluster::with([repeller, innocent, whole]).await;
    // With no holder, every replica takes itself for the leader.
    cluster.api.put("leases", json!({"metadata": {"name": LEASE}}));
    cluster.protect("repeller", 0).await;
    let steps = async {
        eventually("it has been tried twice", async || cluster.api.requests("/leases").len() > 4).await;
        assert!(cluster.evicted().is_empty());
        cluster.api.delete("poddisruptionbudgets", "repeller");
        eventually("one is evicted", async || !cluster.evicted().is_empty()).await;
    };
    tokio::select! {
        () = displacement::serve(&cluster.plane, Duration::from_millis(20)) => {}
        () = steps => {}
    }
    assert_eq!(cluster.evicted(), ["uid-repeller"]);
    // Each is listed once and watched, however often a pod is tried.
    assert_eq!(["/nodes", "/poddisruptionbudgets"].map(|path| cluster.api.requests(path).len()), [2, 2]);
}

#[tokio::test]
async fn the_scheduler_is_not_reminded_while_it_works_through_a_backlog() {
    let cluster = Cluster::with([pod("replica", 0, 0)]).await;
    let refusals = async {
        loop {
            cluster.plane.refused.notify_one();
            tokio::task::yield_now().await;
        }
    };
    // In this order, so that a refusal is there each time that the reminder looks.
    tokio::select! {
        biased;
        () = tokio::time::sleep(Duration::from_millis(100)) => {}
        () = refusals => {}
        () = reminder::serve(&cluster.plane, "replica", Duration::from_millis(1)) => {}
    }
    assert!(cluster.api.requests("/pods/replica/status").is_empty());
}

#[tokio::test]
async fn the_scheduler_is_reminded_once_of_a_refusal_even_through_an_outage() {
    let cluster = Cluster::with([bound("a", 6, 0), bound("b", 6, 1), pod("replica", 0, 0)]).await;
    let reminders = async || {
        tokio::time::sleep(Duration::from_millis(100)).await;
        cluster.api.requests("/pods/replica/status").len()
    };
    let steps = async {
        assert!(cluster.fits(&pod("small", 4, 0)).await);
        assert_eq!(reminders().await, 0);
        cluster.api.inject("/status", Fault::Status(500), 2);
        assert!(!cluster.fits(&pod("large", 5, 0)).await);
        eventually("one has got through", async || reminders().await >= 3).await;
        assert_eq!(reminders().await, 3);
    };
    tokio::select! {
        () = reminder::serve(&cluster.plane, "replica", Duration::from_millis(1)) => unreachable!(),
        () = steps => {}
    }
}

#[tokio::test]
async fn nobody_is_evicted_where_the_trial_is_refused() {
    let important = pod("important", 7, 9);
    let cluster = Cluster::with([bound("a", 6, 0), bound("b", 6, 1), important.clone()]).await;
    cluster.api.inject("/eviction", Fault::Status(429), usize::MAX);
    assert!(!cluster.fits(&important).await);
    assert_eq!((cluster.api.requests("/eviction").len(), cluster.evicted()), (2, vec![]));
}

#[tokio::test]
async fn candidates_whose_deletion_came_first_are_forgotten() {
    let waiting = pod("waiting", 1, 0);
    let cluster = Cluster::with([waiting.clone()]).await;
    cluster.fits(&waiting).await;
    for number in 0..100_000 {
        cluster.fits(&pod(&format!("deleted-{number}"), 1, 0)).await;
        assert!(cluster.plane.candidate_count() <= 1024);
    }
    assert!(cluster.plane.take_candidate("uid-waiting").is_some());
}

#[tokio::test]
async fn an_outage_is_waited_out_and_is_never_the_pods_fault() {
    let (cluster, mut urgent, mut for_volcano) = (Cluster::with([]).await, pod("p", 1, 0), pod("p", 1, 0));
    urgent["metadata"]["annotations"] = json!({PRIORITY: "high"});
    for_volcano["spec"]["schedulerName"] = "volcano".into();
    for code in [429, 500] {
        cluster.api.inject("GET /api", Fault::Status(code), 3);
        assert_eq!(cluster.review(&for_volcano).await["allowed"], true);
        cluster.api.inject("GET /api", Fault::Status(code), 3);
        assert!(cluster.review(&urgent).await["status"]["message"].to_string().contains(ALLOW_HIGH_PRIORITY));
    }
    cluster.api.inject("GET /api", Fault::Status(500), usize::MAX);
    let (left_to_node, undecided) = tokio::join!(cluster.review(&urgent), cluster.review(&for_volcano));
    assert!(left_to_node["allowed"] == true && left_to_node["warnings"][0].is_string(), "{left_to_node}");
    assert!(
        undecided["status"]["code"] == 503
            && undecided["status"]["message"].to_string().contains("try again"),
        "{undecided}"
    );
}

#[tokio::test]
async fn a_pod_with_scheduling_gates_gets_no_node_and_preempts_nobody() {
    let (cluster, mut gated) = (Cluster::with([bound("a", 6, 0)]).await, pod("gated", 1, 9));
    gated["spec"]["schedulingGates"] = json!([{"name": "kueue.x-k8s.io/admission"}]);
    assert!(!cluster.fits(&gated).await);
    let victims = json!({"node": {"Pods": [{"UID": "uid-a"}], "NumPDBViolations": 0}});
    let question = json!({"Pod": gated, "NodeNameToMetaVictims": victims});
    let (_, answer) = call(&cluster.routes, Request::post("/preempt"), &question).await;
    assert_eq!(answer["NodeNameToMetaVictims"], json!({}));
}

#[tokio::test]
async fn a_node_without_its_agent_holds_up_only_pods_that_it_has_room_for() {
    let containers = json!([{"name": "node", "ready": false, "image": "", "imageID": "", "restartCount": 1}]);
    let agent = json!({
        "metadata": {"namespace": "system", "name": "agent", "uid": "agent", "labels": {"app.kubernetes.io/name": "gpuslice-node"}},
        "spec": {"nodeName": "node", "containers": []}, "status": {"containerStatuses": containers},
    });
    let cluster = Cluster::with([agent]).await;
    assert!(!cluster.fits(&pod("too-large", 11, 0)).await);
    let question = json!({"Pod": pod("small", 1, 0), "NodeNames": ["node"]});
    assert_ne!(call(&cluster.routes, Request::post("/filter"), &question).await.1["Error"], "");
}
