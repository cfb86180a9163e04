"""Watching, faults and upgrades, on an enabled node with two simulated T4s."""
import contextlib
import json
import random
import re
import shutil
import subprocess
import time
from urllib.parse import urlencode

import pytest
import yaml
from support import (
    BLOCKS,
    CARD_BLOCKS,
    CORES,
    DEPLOY,
    GPUS,
    GREEDY,
    NODE,
    POOL,
    SYSTEM,
    TOOLS,
    Refused,
    assert_quota,
    container,
    eventually,
    on,
    placed,
    pod,
    share_in,
)

LOAD = "exec gpuslice worker load long"


@contextlib.contextmanager
def prometheus(cluster):
    """Gives a function that runs a query."""
    config = cluster.folder / "run/prometheus.yaml"
    discovery = f"role: pod, kubeconfig_file: {cluster.folder}/run/kubeconfig"
    scrape = (DEPLOY / "monitoring/scrape.yaml").read_text().replace("role: pod", discovery)
    config.write_text(f"global: {{scrape_interval: 1s}}\nrule_files: [{DEPLOY}/monitoring/alerts.yaml]\n{scrape}")
    options = [f"--config.file={config}", f"--storage.tsdb.path={cluster.folder}/run/tsdb", "--web.listen-address=127.0.0.1:9090"]

    def query(expression):
        with contextlib.suppress(Refused):
            url = "http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": expression})
            return json.loads(cluster.inside(TOOLS / "busybox/bin/busybox", "wget", "-qO-", url))["data"]["result"]
    words = ["sh", "-c", 'prometheus "$@" & read -r _; kill $!', "-", *options]
    with cluster.start_inside(*words, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        yield query


def alert(name):
    """Its expression."""
    group, = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"]
    return next(rule["expr"] for rule in group["rules"] if rule["alert"] == name)


def test_a_silent_pod_is_noticed_by_its_job_or_by_its_label(tmp_path):
    ours = ['up{job="gpuslice-node"}', 'up{job="kubernetes-pods", app_kubernetes_io_name="gpuslice-control"}']
    values = dict.fromkeys(ours, "0")
    values['up{job="kubernetes-pods", app_kubernetes_io_name="other"}'] = "0"
    values['up{job="kubernetes-pods", app_kubernetes_io_name="gpuslice-node"}'] = "1"
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": value} for series, value in values.items()],
        "promql_expr_test": [{"expr": alert("GpusliceDown"), "exp_samples": [{"labels": series, "value": 0} for series in ours]}],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([TOOLS / "bin/promtool", "test", "rules", tmp_path / "test.yaml"], check=True)


def test_prometheus_reads_the_pages_the_rules_and_the_dashboard(cluster, request):
    cluster.gpuslice(f"pool enable {POOL} --overbook 2")
    request.addfinalizer(lambda: cluster.gpuslice(f"pool enable {POOL} --overbook 1"))
    eventually("it is overbooked", lambda: int(cluster.node()["status"]["allocatable"][BLOCKS]) > 4 * CARD_BLOCKS)
    suspendable = {"gpuslice.io/suspendable": "true"}
    cluster.create(pod("busy", container({BLOCKS: 40, CORES: 25}, f"{GREEDY}; {LOAD}"), annotations=suspendable))
    cluster.create(pod("whole", container({GPUS: 1}, "sleep 9999 | gpuslice probe hold 2000 &")))
    with prometheus(cluster) as query:
        value = lambda expression: next((float(one["value"][1]) for one in query(expression) or []), None)
        eventually("it is measured", lambda: value('gpu_pod_core_percentage_used{namespace="default",pod="busy",container="main"}'))
        assert value('gpu_pod_memory_total{pod="busy"}') == 5 << 30 and value('xgpu_memory_total{pod="busy"}') == 5120
        eventually("the whole card shows", lambda: value('gpu_pod_core_percentage_total{pod="whole"}') == 100)
        eventually("its memory shows", lambda: (value('gpu_pod_memory_used{pod="whole"}') or 0) >= 2000 << 20)
        assert query(alert("GpusliceMemoryOutsideSlices")) == []
        eventually("all three are read", lambda: value("sum(up)") == 3)
        assert value('sum(gpuslice_extender_binds_total{result="granted"})') == 2
        panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
        for expression in [target["expr"] for panel in panels for target in panel["targets"]]:
            expression = re.sub(r"\$(instance|namespace)", ".*", expression).replace("$__rate_interval", "1m")
            eventually(expression, lambda expression=expression: query(expression), seconds=10)
        # Without its threshold, each alert must find the series that it watches.
        for expression in re.findall(r"expr: (.+?) (?:==|>) ", (DEPLOY / "monitoring/alerts.yaml").read_text()):
            assert query(expression), expression
        for name in cluster.pods(SYSTEM):
            page = cluster.kubectl(f"get --raw /api/v1/namespaces/{SYSTEM}/pods/{name}:2112/proxy/metrics")
            # The linter keeps `_total` for counters, and four of xGPU's gauges end in it.
            cluster.inside("promtool", "check", "metrics", input=re.sub(r"(x?gpu_\w+)_total\b", r"\1_quota", page))
        cluster.inside("promtool", "check", "rules", DEPLOY / "monitoring/alerts.yaml")
        shutil.copy(cluster.binary, cluster.folder / "kubectl-gpuslice")
        shown = cluster.inside("sh", "-c", 'PATH=$PATH:$0 kubectl gpuslice', cluster.folder)
        assert f"Node {NODE}" in shown and "default.busy.main" in shown and "held whole by default/whole/main" in shown
        cluster.clear()
        eventually("the series go with the pods", lambda: query("gpu_pod_memory_total") == [])
    cluster.event("busy", "container main was refused 64 MiB of GPU memory under its quota of 5 GiB")


def test_an_operator_can_restart_one_workload_without_the_shim(cluster):
    script = f"{GREEDY}; sleep 9999 | gpuslice probe hold 100 & until [ -e /again ]; do sleep 0.2; done; exit"
    for name in ["trainer-1", "other"]:
        wishful = pod(name, container({BLOCKS: 8}, script), annotations={"gpuslice.io/without-shim": "*"})
        with pytest.raises(Refused, match="sets this on the namespace"):
            cluster.create(wishful)
        with cluster.webhook_down():
            cluster.create(wishful)
        assert_quota(cluster.log(name), 8)
    cluster.kubectl("annotate namespace default", "gpuslice.io/without-shim=notebook, trainer-*")
    for name in ["other", "trainer-1"]:
        cluster.kubectl(f"exec {name} -- touch /again")
        eventually("it has restarted", lambda name=name: cluster.restarts(name) == 1)
        held = int(re.search(r'"held_mib":(\d+)', cluster.log(name, "true"))[1])
        assert (held > 1024) == (name == "trainer-1")
    cluster.kubectl("annotate namespace default gpuslice.io/without-shim-")
    free = lambda: next(tenant for tenant in cluster.status()["tenants"] if tenant["without_shim"])["slices"][0]
    eventually("it is audited", lambda: free()["memory_used_bytes"] >> 20 == 200)
    assert cluster.status()["cards"][0]["memory_booked_bytes"] >> 27 == 16


def test_a_faulty_card_takes_no_pod_until_it_is_well(cluster):
    cluster.create(pod("victim", container({BLOCKS: 100}), annotations=on(cluster.uuids()[0])))
    cluster.running("victim")
    cluster.gpuslice("sim fault 0 79")
    cluster.event("victim", "container main is on card 0, which is out of service")
    cluster.event(NODE, "is out of service")
    cluster.offers({BLOCKS: 100 + CARD_BLOCKS, GPUS: 1})
    cluster.create(pod("large", container({BLOCKS: CARD_BLOCKS})))
    assert placed(cluster.running("large"))["main"]["cards"][0]["uuid"] == cluster.uuids()[1]
    cluster.delete("victim")
    cluster.create(pod("waits", container({BLOCKS: 1}), annotations=on(cluster.uuids()[0])))
    cluster.event("waits", "card 0 has a fault")
    with pytest.raises(Refused, match="FAIL cards +card 0 is out of service: Xid 79"):
        cluster.gpuslice("doctor --cluster")
    cluster.gpuslice("sim fault 0 none")
    cluster.event(NODE, "card 0 is in service again")
    cluster.running("waits")


def test_doctor_passes_a_sound_cluster_and_collects_the_evidence(cluster):
    bundle = cluster.folder / "run/bundle.json"
    shown = cluster.gpuslice(f"doctor --cluster --bundle {bundle}")
    assert re.findall(r"ok   (.+?)  ", shown) == [
        "webhook", "scheduler", "driver", "state folder", "shim", "runtime", "kubelet", "other plugins"]
    evidence = json.loads(bundle.read_text())["evidence"]
    assert len(evidence["logs"]) == 5 and evidence["events"] and "PRIVATE KEY" not in bundle.read_text()
    with cluster.webhook_down(), pytest.raises(Refused, match="FAIL webhook +a trial pod passed it by\n +Fix"):
        cluster.gpuslice("doctor --cluster")


def test_a_nodes_status_is_closed_to_those_without_the_key(cluster):
    agent, = cluster.own_pods("node")
    for page in ["status", "checks"]:
        with pytest.raises(Refused, match="Forbidden"):
            cluster.kubectl(f"get --raw /api/v1/namespaces/{SYSTEM}/pods/{agent}:2112/proxy/{page}")


def test_twenty_pods_notice_no_upgrade_rollback_or_restart(cluster):
    # Another build, with another shim in it.
    other = cluster.folder / "run/other/gpuslice"
    other.parent.mkdir()
    other.write_bytes(cluster.binary.read_bytes().replace(b" MiB asked for, with ", b" MiB requested, with "))
    other.chmod(0o755)
    cluster.image("gpuslice:other", other)
    names = [f"job-{number}" for number in range(20)]
    for name in names:
        cluster.create(pod(name, container({BLOCKS: 5, CORES: 5}, LOAD)))
    for name in names:
        cluster.log(name, "work")
    booked = lambda: [(tenant["name"], tenant["slices"][0]["card"]) for tenant in cluster.status()["tenants"]]
    before = sorted(booked())
    cluster.install(image={"repository": "localhost/gpuslice", "tag": "other"}, logJson=True)
    assert json.loads(cluster.log(cluster.own_pods("node")[0], "serving", "node", SYSTEM).splitlines()[0])["level"] == "INFO"
    eventually("there are two shims", lambda: len(cluster.inside("ls", "/var/lib/gpuslice/lib").split()) == 2)
    assert '"held_mib":384' in cluster.kubectl("exec job-0 -- sh -c", GREEDY)
    cluster.inside("helm", "rollback", "gpuslice", "-n", SYSTEM, "--wait", "--timeout=90s")
    cluster.script("restart", "containerd")
    eventually("the node follows", lambda: cluster.succeeds("exec job-0 -- true"))
    assert sorted(booked()) == before
    for name in names:
        log = cluster.log(name, "work")
        assert cluster.restarts(name) == 0 and "gpuslice:" not in log and 0 < share_in(log) < 8
    assert '"held_mib":384' in cluster.kubectl("exec job-19 -- sh -c", GREEDY)


def test_pods_that_come_while_the_agent_is_replaced_wait_for_it(cluster):
    cluster.delete(cluster.own_pods("node")[0], SYSTEM)
    eventually("it has said that it ends", lambda: cluster.report()["paused"])
    for number in range(8):
        cluster.create(pod(f"p{number}", container({BLOCKS: 4} if number else {GPUS: 1})))
        time.sleep(0.4)
    for number in range(8):
        cluster.running(f"p{number}")


def test_an_agent_that_starts_without_the_api_server_keeps_its_bookings_and_restarts_containers(cluster):
    cluster.gpuslice(f"pool enable {POOL} --policy elastic")
    cluster.create(pod("stays", container({BLOCKS: 100, CORES: 50})))
    container_id = cluster.running("stays")["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    cluster.create(pod("whole", container({GPUS: 1})))
    cluster.running("whole")
    tasks = lambda: {line.split()[0] for line in cluster.inside("ctr", "-n", "k8s.io", "tasks", "ls").splitlines() if "RUNNING" in line}
    agent, = cluster.inside("cat", "/var/lib/gpuslice/daemon.lock").split()
    server = (cluster.folder / "run/apiserver.pid").read_text().strip()
    cluster.inside("sh", "-c", f"kill -STOP {server}; kill -KILL {agent}")
    try:
        eventually("it is back", lambda: cluster.inside("cat", "/var/lib/gpuslice/daemon.lock").split() not in ([], [agent]))
        card = cluster.status()["cards"][0]
        assert (card["policy"], card["memory_booked_bytes"] >> 27, card["core_booked_percent"]) == ("elastic", 100, 50)
        assert cluster.status()["cards"][1]["exclusive"]
        before = tasks()
        cluster.inside("ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", container_id)
        eventually("the container runs again", lambda: tasks() - before)
    finally:
        cluster.inside("sh", "-c", f"kill -CONT {server}")
    cluster.gpuslice(f"pool enable {POOL} --policy hybrid")


def test_a_container_starts_though_the_kubelet_has_overwritten_its_checkpoint_with_an_older_one(cluster):
    checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    cluster.create(pod("first", container({BLOCKS: 8})))
    cluster.running("first")
    cluster.inside("cp", checkpoint, "/run/older")
    cluster.create(pod("missed", container({BLOCKS: 8})))
    cluster.running("missed")
    cluster.inside("sh", "-c", f"cp /run/older {checkpoint}.draft && mv {checkpoint}.draft {checkpoint}")
    cluster.kill("missed", "default")
    eventually("it runs again", lambda: cluster.succeeds("exec missed -- true") and cluster.restarts("missed"))


def test_containers_restart_on_their_cards_though_the_state_is_wiped(cluster):
    for card in range(2):
        cluster.create(pod(f"on-{card}", container({BLOCKS: 70 + card}, GREEDY), annotations=on(cluster.uuids()[1 - card])))
        cluster.log(f"on-{card}")
    kubelet = (cluster.folder / "run/kubelet.pid").read_text().strip()
    cluster.inside("sh", "-c", f"kill -STOP {kubelet}")
    for name, namespace in [("on-0", "default"), ("on-1", "default"), (cluster.own_pods("node")[0], SYSTEM)]:
        cluster.kill(name, namespace)
    cluster.inside("rm", "-rf", "/var/lib/gpuslice")
    cluster.inside("sh", "-c", f"kill -CONT {kubelet}")
    for card in range(2):
        name = f"on-{card}"
        eventually("it runs again", lambda name=name: cluster.succeeds(f"exec {name} -- true") and cluster.restarts(name))
        assert_quota(cluster.log(name), 70 + card)
    assert sorted((tenant["name"], tenant["slices"][0]["card"]) for tenant in cluster.status()["tenants"]) == [
        ("default.on-0.main", 1), ("default.on-1.main", 0)]


def test_pods_come_and_go_while_the_agent_and_the_kubelet_are_killed(cluster):
    chance, alive = random.Random(1), {}
    for number in range(40):
        alive[f"p{number}"] = chance.randint(3, 20)
        cluster.create(pod(f"p{number}", container({BLOCKS: alive[f"p{number}"], CORES: 5}, GREEDY)))
        time.sleep(chance.random())
        if len(alive) > 8:
            name = chance.choice(sorted(alive))
            cluster.delete(name)
            del alive[name]
        if number % 13 == 5:
            cluster.script("restart", "kubelet")
        elif number % 13 == 11:
            # The kubelet would wait longer and longer before it restarts a killed one.
            cluster.kubectl(f"delete pod -n {SYSTEM} -l app.kubernetes.io/name=gpuslice-node --force")
        with contextlib.suppress(Refused):
            cluster.gpuslice(f"sim fault {number % 2} 31")
            assert all(card["memory_booked_bytes"] <= card["memory_bookable_bytes"] for card in cluster.status()["cards"])
    # The kubelet fails a pod that it admits while no plugin is registered.
    settled = lambda pods: pods.keys() == alive.keys() and all(one["status"]["phase"] != "Pending" for one in pods.values())
    eventually("all have settled", lambda: settled(cluster.pods()))
    running = [name for name, stored in cluster.pods().items() if stored["status"]["phase"] == "Running"]
    assert running
    for name in running:
        assert_quota(cluster.log(name), alive[name])
    cluster.clear()
    is_free = lambda status: not status["tenants"] and not any(card["slices"] for card in status["cards"])
    eventually("nothing is booked", lambda: is_free(cluster.status()))
    eventually("nothing is left", lambda: not cluster.inside("sh", "-c", "find /run/gpuslice/tenants /var/lib/gpuslice/containers -mindepth 1"))


def test_a_node_waits_for_its_driver(cluster):
    simulator = cluster.status()["simulator"]
    cluster.install(simulate="")
    with pytest.raises(Refused, match="FAIL driver +no NVIDIA driver"):
        eventually("it says so", lambda: not cluster.gpuslice("doctor --cluster"))
    agent = cluster.own_pods("node")[0]
    assert "gpuslice_node_waiting 1" in cluster.kubectl(f"get --raw /api/v1/namespaces/{SYSTEM}/pods/{agent}:2112/proxy/metrics")
    assert "no NVIDIA driver" in cluster.gpuslice("status --cluster")
    eventually("the pool says so", lambda: "no NVIDIA driver" in cluster.gpuslice("pool list"))
    copy = "mkdir -p $1 && cp $0/board $1 && for name in cuda nvidia-ml; do cp $0/lib$name.so.1 $1/lib$name.so.580.0; done"
    cluster.inside("sh", "-c", copy, simulator, "/usr/local/nvidia/lib64")
    eventually("it has cards", lambda: cluster.report()["cards"])
    with pytest.raises(Refused, match="FAIL device nodes +/dev/nvidiactl"):
        cluster.gpuslice("doctor --cluster")
    cluster.label_node({"nvidia.com/gpu-driver-upgrade-state": "pod-restart-required"})
    eventually("it lets go of the driver", lambda: "replacing the driver" in cluster.gpuslice("pool list"))
    cluster.label_node({"nvidia.com/gpu-driver-upgrade-state": "upgrade-done", "gpuslice.io/release-cards": "true"})
    eventually("it stays away", lambda: "release-cards" in cluster.gpuslice("pool list"))
    cluster.label_node({"gpuslice.io/release-cards": None})
    eventually("it has cards again", lambda: cluster.report()["cards"])
