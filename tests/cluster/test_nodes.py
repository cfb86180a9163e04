"""What takes more than one node: three real kubelets, each with two simulated T4s."""
import json
import re
import threading
import time
from collections import Counter

import pytest
from support import BLOCKS, GPUS, MEMORY, POOL, SYSTEM, Cluster, Refused, container, deployment, eventually, placed, pod

NODES = ["node-1", "node-2", "node-3"]
HOST = "kubernetes.io/hostname"
REPLICAS = {"matchLabels": {"app": "web"}}


def has_slices(cluster, node):
    report, offered = cluster.report(node), cluster.node(node)["status"]["allocatable"]
    return report.get("state") == "slices" and not report["paused"] and offered.get(BLOCKS, "0") != "0"


@pytest.fixture(scope="module")
def three_nodes():
    cluster = Cluster()
    cluster.environment["CLUSTER_GRACE"] = "40s"
    try:
        cluster.up()
        for number in [2, 3]:
            cluster.add_node(number)
        # The last test ends the third node, and is not about the control pods.
        elsewhere = {"matchExpressions": [{"key": HOST, "operator": "NotIn", "values": ["node-3"]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}}}
        cluster.install(control={"affinity": affinity})
        cluster.gpuslice(f"pool enable {POOL}")
        yield cluster
    finally:
        cluster.down()


@pytest.fixture
def cluster(three_nodes):
    eventually("all offer slices", lambda: all(has_slices(three_nodes, node) for node in NODES))
    eventually("the webhook answers", three_nodes.webhook_answers)
    yield three_nodes
    three_nodes.kubectl("delete deployments --all")
    three_nodes.kubectl("delete pods --force --field-selector=spec.nodeName=node-3")
    three_nodes.clear()


def nodes_of(cluster, prefix, count):
    """How many pods each node has, once so many are bound."""
    def look():
        pods = [stored for name, stored in cluster.pods().items() if name.startswith(prefix) and "deletionTimestamp" not in stored["metadata"]]
        nodes = Counter(stored["spec"]["nodeName"] for stored in pods if "nodeName" in stored["spec"])
        return nodes.total() == count and nodes
    return eventually(f"{count} of {prefix} are bound", look)


def preferring(node):
    term = {"weight": 1, "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}


def attract(cluster, node):
    """With a slice there, packing prefers the node."""
    cluster.create(pod(f"on-{node}", container({BLOCKS: 8}), nodeSelector={HOST: node}))
    cluster.running(f"on-{node}")


def test_each_card_has_its_own_uuid(cluster):
    assert len({uuid for node in NODES for uuid in cluster.uuids(node)}) == 6


def test_a_pods_own_wishes_come_before_packing(cluster):
    def place(count, **spec):
        cluster.create(deployment("web", container({MEMORY: "2Gi"}), replicas=count, **spec))
        nodes = nodes_of(cluster, "web", count)
        cluster.kubectl("delete deployment web --cascade=foreground")
        return nodes
    attract(cluster, "node-2")
    apart = [{"weight": 100, "podAffinityTerm": {"topologyKey": HOST, "labelSelector": REPLICAS}}]
    spread = [{"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": REPLICAS}]
    assert place(3) == {"node-2": 3}
    assert place(3, affinity={"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}}) == Counter(NODES)
    assert place(3, topologySpreadConstraints=spread) == Counter(NODES)
    assert place(2, affinity=preferring("node-3")) == {"node-3": 2}
    cluster.kubectl("taint node node-2 worn:PreferNoSchedule")
    nodes = place(2)
    cluster.kubectl("taint node node-2 worn-")
    assert list(nodes) in (["node-1"], ["node-3"])


def test_cards_are_overbooked_last_and_never_for_a_pod_that_cannot_move(cluster, request):
    cluster.gpuslice(f"pool enable {POOL} --overbook 3")
    request.addfinalizer(lambda: cluster.gpuslice(f"pool enable {POOL} --overbook 1"))
    eventually("all cards are tried", lambda: all(card.get("overbook") == 3 for node in NODES for card in cluster.report(node)["cards"]))
    eventually("all offer more", lambda: all(int(cluster.node(node)["status"]["allocatable"][BLOCKS]) > 600 for node in NODES))
    notebook = lambda name, **limits: pod(name, container({MEMORY: "9Gi", **limits}), annotations={"gpuslice.io/suspendable": "true"})
    assert "add 9 GiB to that limit" in cluster.warnings(notebook("nb-small", memory="4Gi"))
    assert not placed(cluster.running("nb-small"))["main"].get("suspendable")
    cluster.event("nb-small", "has a resident slice")
    cards = lambda: Counter(placed(stored)["main"]["cards"][0]["uuid"] for stored in cluster.pods().values())
    for number in range(1, 8):
        cluster.create(notebook(f"nb-{number}", memory="10Gi") if number == 1 else notebook(f"nb-{number}"))
        nodes_of(cluster, "nb-", number + 1)
        assert (len(cards()), max(cards().values())) == (min(number + 1, 6), 1 if number < 6 else 2)
    assert placed(cluster.running("nb-1"))["main"]["suspendable"]


def test_a_waiting_pod_is_explained_and_the_pods_to_move_are_named(cluster):
    cluster.create(pod("small-0", container({MEMORY: "8Gi"}), affinity=preferring("node-2")))
    cluster.create(pod("pinned", container({MEMORY: "8Gi"}), nodeSelector={HOST: "node-2"}))
    assert nodes_of(cluster, "", 2) == {"node-2": 2}
    cluster.create(pod("large", container({GPUS: 1}), nodeSelector={HOST: "node-2"}))
    cluster.event("large", "node-2: container main asks for a whole card")
    shown = cluster.gpuslice("status --cluster")
    assert "default/large has waited" in shown and "It would fit if you moved default/small-0 (to node-1)\n" in shown, shown
    assert re.search(r"T4.* 6 +4 +2 +0% +16/87 \(18%\) +14866 MiB", shown), shown
    waiting, = json.loads(cluster.gpuslice("status --cluster --overview --json"))["waiting"]
    assert waiting["moves"] == [{"pod": "default/small-0", "to_node": "node-1"}]
    assert re.search(r"node-2 +2 +0 +2 .* 6674 MiB", cluster.gpuslice("top --cluster"))


def test_an_agent_changes_only_its_own_fields_on_its_own_node(cluster):
    for node in NODES[:2]:
        attract(cluster, node)
    agent = next(name for name, stored in cluster.pods(SYSTEM).items() if name.startswith("gpuslice-node") and stored["spec"]["nodeName"] == "node-1")
    token = cluster.kubectl(f"create token -n {SYSTEM} gpuslice-node --bound-object-kind=Pod --bound-object-name={agent}").strip()
    # kubectl reads what it patches.
    cluster.kubectl("create clusterrole node-reader --verb=get --resource=nodes")
    cluster.kubectl(f"create clusterrolebinding node-reader --clusterrole=node-reader --serviceaccount={SYSTEM}:gpuslice-node")
    as_agent = f"--kubeconfig=/dev/null --server=https://127.0.0.1:6443 --insecure-skip-tls-verify --token={token}"
    eventually("it may read", lambda: cluster.succeeds(f"{as_agent} get node node-1"))

    def may(what, patch):
        try:
            cluster.kubectl(f"{as_agent} patch {what} --dry-run=server -p", json.dumps(patch))
        except Refused as refusal:
            assert "a gpuslice agent may" in str(refusal)
            return False
        return True
    counted = {"metadata": {"annotations": {"gpuslice.io/counted": "true"}}}
    kept = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "false"}}}
    assert may("pod on-node-1", counted) and may("pod on-node-1", {"spec": {"activeDeadlineSeconds": 1}}) and may("node node-1", kept)
    assert not any(may(*change) for change in [
        ("pod on-node-2", counted),
        ("pod on-node-1", {"spec": {"containers": [{"name": "main", "image": "other"}]}}),
        ("pod on-node-1", {"metadata": {"labels": {"app": "web"}}}),
        ("pod on-node-1", {"metadata": {"annotations": {"other": "1"}}}),
        ("node node-2", kept),
        ("node node-1", {"spec": {"unschedulable": True}}),
        ("node node-1", {"metadata": {"labels": {HOST: None}}}),
    ])


def test_a_drain_moves_gpu_pods_and_a_control_pod(cluster):
    attract(cluster, "node-2")
    cluster.create(deployment("web", container({MEMORY: "2Gi"}), replicas=2))
    assert nodes_of(cluster, "web", 2) == {"node-2": 2}
    cluster.kubectl("drain node-2 --ignore-daemonsets --force --timeout=90s")
    cluster.kubectl("rollout status deployment/web --timeout=90s")
    nodes = nodes_of(cluster, "web", 2)
    cluster.kubectl("uncordon node-2")
    assert "node-2" not in nodes


@pytest.mark.parametrize("rollouts", [2, pytest.param(10, marks=pytest.mark.benchmark)])
def test_no_pod_gets_past_the_webhook_during_rollouts(cluster, rollouts):
    answers, done = [], threading.Event()

    def ask():
        while not done.wait(0.05):
            answers.append(cluster.webhook_answers())
    asker = threading.Thread(target=ask)
    asker.start()
    try:
        for _ in range(rollouts):
            cluster.kubectl(f"-n {SYSTEM} rollout restart deployment/gpuslice-control")
            cluster.kubectl(f"-n {SYSTEM} rollout status deployment/gpuslice-control --timeout=90s")
        eventually("the old pods have gone", lambda: len(cluster.own_pods("control")) == 2)
        assert asker.is_alive()
    finally:
        done.set()
        asker.join()
    print(f"\nFIGURE {answers.count(False)} of {len(answers)} pods were missed in {rollouts} rollouts")
    assert answers and all(answers)


def test_the_other_replica_leads_when_an_extender_crashes(cluster):
    broken = eventually("one leads", lambda: (name := cluster.leader()) in cluster.own_pods("control") and name)
    began = time.monotonic()
    cluster.kubectl(f"-n {SYSTEM} set image pod/{broken} control=localhost/busybox:dev")
    # It ends at once, as in a crash, and its successor cannot start.
    stored = cluster.pods(SYSTEM)[broken]
    control = next(status for status in stored["status"]["containerStatuses"] if status["name"] == "control")
    node = int(stored["spec"]["nodeName"][-1])
    cluster.inside("ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", control["containerID"].split("//")[1], node=node)
    eventually("the other leads", lambda: cluster.leader() not in ("", broken))
    print(f"\nFIGURE the other replica led after {time.monotonic() - began:.0f} s")
    eventually("doctor names it", lambda: f"container control of {broken} is not ready" in cluster.diagnosis())
    cluster.create(pod("after", container({BLOCKS: 8})))
    cluster.running("after")
    cluster.delete(broken, SYSTEM)


@pytest.mark.benchmark
def test_calls_of_idle_agents_and_for_a_waiting_pod(cluster):
    def calls(seconds):
        def count():
            page = cluster.kubectl("get --raw /metrics")
            lines = re.findall(r'^apiserver_request_total{.*resource="(\w*)",scope="(\w*)",subresource="(\w*)",verb="(\w+)".*} (\d+)$', page, re.MULTILINE)
            return sum((Counter({" ".join(line[:4]): int(line[4])}) for line in lines), Counter())
        before = count()
        time.sleep(seconds)
        return dict(count() - before)
    time.sleep(10)
    print(f"\nFIGURE all calls in 30 idle seconds: {calls(30)}")
    cluster.create(pod("large", container({BLOCKS: 200})))
    cluster.event("large", "asks for")
    print(f"\nFIGURE the same while a pod waits: {calls(30)}")


def test_new_pods_avoid_a_node_that_has_just_died(cluster):
    attract(cluster, "node-3")
    cluster.script("down", node=3)
    cluster.create(deployment("web", container({MEMORY: "2Gi"}), replicas=6))
    assert "node-3" not in nodes_of(cluster, "web", 6)
    eventually("it is not counted", lambda: re.search(r"2 of 3 +4\n.*node-3: the node is not ready", cluster.gpuslice("pool list")))
    with pytest.raises(Refused, match="1 of 3 nodes are left out; node-3"):
        cluster.gpuslice("usage --cluster")
