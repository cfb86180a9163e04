"""Pods on an enabled node with two simulated T4s."""
import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    BLOCKS,
    CARD_BLOCKS,
    CORES,
    DEVICES,
    GPUS,
    GREEDY,
    MINOR,
    NODE,
    SYSTEM,
    Refused,
    assert_quota,
    container,
    eventually,
    on,
    placed,
    pod,
    recent_share,
    share_in,
    share_since,
)


def burst(cluster, cards, rejects=0):
    """Twenty pods at once, each with its own numbers."""
    asks = {f"burst-{n}": (4 + n % 4, 3 + n % 5, n % len(cards)) for n in range(20)}
    script = f"{DEVICES}; {GREEDY}; exec gpuslice worker load long"
    pods = [pod(name, container({BLOCKS: blocks, CORES: cores}, script), annotations=on(cluster.uuids()[cards[card]]))
            for name, (blocks, cores, card) in asks.items()]
    for number in range(rejects):
        # The kubelet rejects these for their processors, and with the gate off it goes on listing them.
        pods.insert(3 * number, pod(f"reject-{number}", container({BLOCKS: 4 + number, "cpu": 99}), nodeName=NODE))
    began = time.monotonic_ns()
    with ThreadPoolExecutor(20) as threads:
        list(threads.map(cluster.create, pods))
    for name, (blocks, cores, card) in asks.items():
        log = cluster.log(name)
        assert_quota(log, blocks)
        assert re.findall(r"has /dev/nvidia(\d)", log) == [str(cards[card])]
        # A tenant may be a few kernels of 20 ms ahead of its share, which must stay under one point.
        # On a busy host it can spend its savings late. Its total never passes the share.
        most = cores + 1
        eventually(f"{name} keeps to its share", lambda name=name, most=most: 0 < recent_share(cluster.log(name), 10) < most, 45)
        assert share_since(cluster.log(name), began) < most
    got = {tenant["name"].split(".")[1]: tenant["slices"][0] for tenant in cluster.status()["tenants"]}
    assert {name: (one["memory_quota_bytes"] >> 27, one["core_percent"], one["card"]) for name, one in got.items()} == {
        name: (blocks, cores, cards[card]) for name, (blocks, cores, card) in asks.items()}
    assert not any(one["unchecked"] or one["memory_unseen_bytes"] for one in got.values())


def test_twenty_pods_share_a_card_and_the_next_waits_for_one_to_end(cluster):
    burst(cluster, [1])
    cluster.create(pod("next", container({BLOCKS: 2}, GREEDY), annotations=on(cluster.uuids()[1])))
    cluster.event("next", "card 1 has all 20 slices taken")
    cluster.delete("burst-7")
    assert_quota(cluster.log("next"), 2)


def test_the_limit_holds_for_any_user_root_and_environment(cluster):
    context = {"runAsUser": 4242, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    variables = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    main = container({BLOCKS: 40, CORES: 25}, GREEDY, securityContext=context, env=variables)
    cluster.create(pod("locked", main, schedulerName="volcano"))
    assert_quota(cluster.log("locked"), 40)
    for environment in ["-i", "GPUSLICE_TENANT=/tmp CUDA_VISIBLE_DEVICES=0 LD_PRELOAD="]:
        assert_quota(cluster.kubectl(f"exec locked -- env {environment} /bin/gpuslice worker greedy 99999"), 40)
    # The node's state folder is on overlayfs, where a mapping keeps no lock alive.
    beside = f"sleep 3 | gpuslice probe hold 1024 | (read; {GREEDY})"
    assert '"held_mib":3840' in cluster.kubectl("exec locked -- sh -c", beside)
    load = "timeout 8 env -i /bin/gpuslice worker load mid; true"
    assert 0 < share_in(cluster.kubectl("exec locked -- sh -c", load)) < 27
    with pytest.raises(Refused, match="change or delete the pod"):
        cluster.gpuslice("resize default.locked.main --core 100")


def test_a_process_that_passes_the_shim_by_is_charged_to_its_container(cluster):
    hide = "umount /etc/ld.so.preload; sleep 9999 | gpuslice probe hold 1000"
    cluster.create(pod("sly", container({BLOCKS: 4}, hide, securityContext={"privileged": True})))
    cluster.log("sly", "true")
    tenant = eventually("it is named", lambda: next((t for t in cluster.status()["tenants"] if t["bypassing_pids"]), None))
    assert tenant["name"] == "default.sly.main"
    cluster.event("sly", "container main uses a card past the shim")


@pytest.mark.skipif(MINOR < 29, reason="no sidecars")
def test_each_container_of_a_pod_has_its_own_slice(cluster):
    init = [container({BLOCKS: 5}, GREEDY, "side", restartPolicy="Always"),
            container({BLOCKS: 100}, f"{GREEDY}; exit", "large"),
            container({BLOCKS: 30, CORES: 90}, f"{GREEDY}; exit", "twin")]
    main = [container({BLOCKS: 30, CORES: 20}, GREEDY, "a"), container({}, "ls /dev/nvidia* /run/gpuslice; echo end", "plain"),
            container({GPUS: 0.25}, GREEDY, "b")]
    cluster.create(pod("many", *main, initContainers=init, annotations=on(cluster.uuids()[0])))
    for name, blocks in {"side": 5, "large": 100, "twin": 30, "a": 30, "b": 29}.items():
        assert_quota(cluster.log("many", of=name), blocks)
    assert cluster.log("many", "end", "plain").count("No such file") == 2
    names = lambda: sorted(tenant["name"].split(".")[2] for tenant in cluster.status()["tenants"])
    eventually("the init containers' slices are taken back", lambda: names() == ["a", "b", "side"])
    assert cluster.status()["cards"][0]["memory_booked_bytes"] >> 27 == 105


def test_a_total_is_split_over_cards_and_returns_when_the_pod_is_done(cluster):
    main = container({BLOCKS: 64, CORES: 120}, f"{DEVICES}; {GREEDY}; exit")
    cluster.create(pod("split", main, labels={"volcano.sh/gpu-num": "2"}, restartPolicy="Never"))
    log = cluster.log("split")
    assert_quota(log, 32)
    assert log.count("has /dev/nvidia") == 2 and placed(cluster.pods()["split"])["main"]["core"] == 60
    is_free = lambda status: not status["tenants"] and not any(card["slices"] for card in status["cards"])
    eventually("the cards are free", lambda: is_free(cluster.status()))


def test_fractions_work_in_every_kind_of_workload(cluster):
    def template(name):
        return {"metadata": {"labels": {"app": name}}, "spec": pod(name, container({GPUS: 0.1}, GREEDY))["spec"]}
    job = {"template": template("job")}
    job["template"]["spec"]["restartPolicy"] = "Never"
    specs = {kind: {"selector": {"matchLabels": {"app": kind}}, "template": template(kind)}
             for kind in ["Deployment", "StatefulSet", "DaemonSet"]}
    specs["StatefulSet"]["serviceName"] = "none"
    specs |= {"Job": job, "CronJob": {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}}}
    for kind, spec in specs.items():
        version = "batch/v1" if "Job" in kind else "apps/v1"
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": kind.lower()}, "spec": spec}
        for _ in range(2):
            cluster.kubectl("apply -f -", input=json.dumps(manifest))
    cluster.kubectl("create job cron --from=cronjob/cronjob")
    for name in eventually("each has a pod", lambda: len(pods := cluster.pods()) == 5 and pods):
        assert_quota(cluster.log(name), 11)
    assert len(cluster.api("GET", "/apis/apps/v1/namespaces/default/replicasets")["items"]) == 1
    cluster.kubectl("delete deployments,statefulsets,daemonsets,jobs,cronjobs --all")


def test_a_whole_card_has_no_shim_and_shares_the_node_with_slices(cluster):
    cluster.create(pod("whole", container({GPUS: 1}, f"{DEVICES}; cat /etc/ld.so.preload; {GREEDY}")))
    cluster.create(pod("slice", container({BLOCKS: 8}, f"{DEVICES}; {GREEDY}")))
    whole, sliced = cluster.log("whole"), cluster.log("slice")
    assert '"held_mib":14784' in whole and "No such file" in whole
    assert sorted(re.findall(r"has (\S+)", whole + sliced)) == ["/dev/nvidia0", "/dev/nvidia1"]
    cluster.offers({BLOCKS: CARD_BLOCKS, GPUS: 1})


def test_without_the_webhook_slices_still_work_and_whole_cards_wait(cluster):
    with cluster.webhook_down():
        for name in ["a", "b"]:
            cluster.create(pod(name, container({BLOCKS: 70, CORES: 10}, GREEDY)))
            assert_quota(cluster.log(name), 70)
        cluster.offers({GPUS: 0})
        cluster.create(pod("whole", container({GPUS: 1})))
        # The node's total has room for it, but neither card has. Its annotation is forged.
        seat = {"container": "main", "role": "main", "cards": [{"uuid": cluster.uuids()[0], "mib": 1}]}
        forged = {"gpuslice.io/cards": json.dumps({"version": 1, "containers": [seat]})}
        cluster.create(pod("third", container({BLOCKS: 70}, GREEDY), annotations=forged))
        with pytest.raises(Refused, match="must be an integer"):
            cluster.create(pod("half", container({GPUS: 0.5})))
    cluster.event("whole", "Insufficient nvidia.com/gpu")
    cluster.event("third", "waiting for room: container main asks for 8960 MiB")
    pods = cluster.pods()
    assert {placed(pods[name])["main"]["cards"][0]["uuid"] for name in "ab"} == set(cluster.uuids())
    assert pods["a"]["spec"]["schedulerName"] == "default-scheduler" and "nodeName" not in pods["whole"]["spec"]
    cluster.delete("whole")
    cluster.delete("b")
    assert_quota(cluster.log("third"), 70)


def test_bad_requests_are_refused_with_the_field_and_the_fix(cluster):
    for manifest, message in [
        (pod("p", container({CORES: 20})), r"spec.containers\[0\].resources.limits\[.*percentage\]: cores need memory"),
        (pod("p", container({BLOCKS: 8, CORES: 101})), "more than 100"),
        (pod("p", container({BLOCKS: 9}), labels={"volcano.sh/gpu-num": "2"}), "ask for 10"),
        (pod("p", container({BLOCKS: 8, GPUS: 0.5})), "keep one way"),
        (pod("p", container({BLOCKS: 8}), annotations={"gpuslice.io/priority": "high"}), "label namespace default"),
        ({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"},
          "spec": {"template": pod("p", container({CORES: 20}))}}, r": spec.template.spec.containers\[0\]"),
    ]:
        with pytest.raises(Refused, match=message):
            cluster.create(manifest)
    forged = pod("p", container({BLOCKS: 8}), annotations={"gpuslice.io/cards": "{}"})
    assert "gpuslice.io/cards" not in cluster.create(forged, dry_run=True)["metadata"].get("annotations", {})
    cluster.create(pod("huge", container({BLOCKS: 999})))
    cluster.event("huge", "127872 MiB, and the largest card offers 14866 MiB")
    with pytest.raises(Refused, match="cannot change"):
        cluster.kubectl("annotate pod huge gpuslice.io/priority=high")


@pytest.mark.skipif(MINOR < 28, reason="no match conditions")
def test_the_api_server_never_asks_about_pods_with_no_gpu(cluster):
    def calls():
        metrics = cluster.kubectl("get --raw /metrics")
        return re.findall(r'apiserver_admission_webhook_request_total\{.*pods.gpuslice.io.*CREATE.*', metrics)
    cluster.create(pod("gpu", container({BLOCKS: 1})), dry_run=True)
    before = calls()
    stored = cluster.create(pod("plain", container({"cpu": 1}), schedulerName="volcano"), dry_run=True)
    assert before and calls() == before and stored["spec"]["schedulerName"] == "volcano"


def test_high_priority_needs_the_namespaces_permission(cluster):
    urgent = pod("urgent", container({BLOCKS: 8, CORES: 10}), annotations={"gpuslice.io/priority": "High"})
    cluster.namespace("serving", {"gpuslice.io/allow-high-priority": "true"})
    cluster.create(urgent, "serving")
    with cluster.webhook_down():
        cluster.create(urgent)
    cluster.running("urgent", "serving")
    cluster.event("urgent", "label namespace default")
    assert [tenant["priority"] for tenant in cluster.status()["tenants"]] == ["high"]
    cluster.clear("serving")


def test_every_request_is_charged_to_the_namespaces_quota(cluster):
    cluster.namespace("team", quota={BLOCKS: 200, CORES: 180})
    for name, limits in [("whole", {GPUS: 1}), ("half", {GPUS: 0.5}), ("named", {BLOCKS: 10, CORES: 30})]:
        cluster.create(pod(name, container(limits, GREEDY)), "team")
    assert cluster.quota_used("team") == {f"requests.{BLOCKS}": str(116 + 58 + 10), f"requests.{CORES}": str(100 + 49 + 30)}
    with pytest.raises(Refused, match="exceeded quota"):
        cluster.create(pod("more", container({GPUS: 0.2})), "team")
    assert '"held_mib":14784' in cluster.log("whole", namespace="team")
    assert_quota(cluster.log("half", namespace="team"), 58)
    cluster.clear("team")
    with pytest.raises(Refused, match="quota cannot be charged"):
        cluster.create(pod("nowhere", container({GPUS: 0.5}), nodeSelector={"pool": "empty"}), "team")
    forged = {"gpuslice.io/converted": json.dumps({"main": {"thousandths": 900, "blocks": 1}})}
    with cluster.webhook_down():
        cluster.create(pod("forged", container({BLOCKS: 1}), annotations=forged), "team")
    cluster.event("forged", "would get 104 blocks here, and the namespace's quota was charged 1")
    cluster.clear("team")


def test_preemption_takes_its_victims_from_one_card(cluster):
    cluster.kubectl("create priorityclass important --value=100")
    # By age, which is how the scheduler chooses, they alternate between the cards.
    for number in range(6):
        cluster.create(pod(f"low-{number}", container({BLOCKS: 38}), annotations=on(cluster.uuids()[number % 2])))
        cluster.running(f"low-{number}")
    cluster.create(pod("important", container({BLOCKS: 70}), priorityClassName="important"))
    card = cluster.uuids().index(placed(cluster.running("important"))["main"]["cards"][0]["uuid"])
    # A victim's room is free once it has ended, which is before it leaves the list.
    staying = [name for name, stored in cluster.pods().items() if "deletionTimestamp" not in stored["metadata"]]
    gone = [number for number in range(6) if f"low-{number}" not in staying]
    assert [number % 2 for number in gone] == [card, card]


def test_a_missing_shim_stops_the_container_and_says_why(cluster):
    shim = cluster.inside("sh", "-c", "echo /var/lib/gpuslice/lib/*.so").strip()
    cluster.inside("sh", "-c", 'rm "$0" && mkdir "$0"', shim)
    cluster.create(pod("blocked", container({BLOCKS: 8}, GREEDY)))
    cluster.event("blocked", shim)
    cluster.inside("sh", "-c", 'rmdir "$0" && touch "$0"', shim)
    assert_quota(cluster.log("blocked"), 8)


def test_restarts_of_the_agent_the_kubelet_and_the_api_server_lose_nothing(cluster):
    init = [container({BLOCKS: 8}, "exit", "init")]
    cluster.create(pod("stays", container({BLOCKS: 100, CORES: 50}), initContainers=init))
    cluster.create(pod("goes", container({BLOCKS: 100})))
    card = placed(cluster.running("stays"))["main"]["cards"][0]["uuid"]
    cluster.running("goes")
    agent = cluster.own_pods("node")[0]
    cluster.kill(agent)
    eventually("the agent is back", lambda: cluster.restarts(agent, SYSTEM) == 1)
    registrations = lambda: cluster.log(agent, "registered", "node", SYSTEM).count("registered")
    eventually("it has registered", lambda: registrations() == 4)
    cluster.script("restart", "kubelet")
    eventually("it has registered again", lambda: registrations() == 8)
    cluster.script("restart", "apiserver")

    def is_deleted():
        with contextlib.suppress(Refused, ValueError):
            return cluster.delete("goes") is None
    eventually("the API server is back", is_deleted)
    cluster.create(pod("new", container({BLOCKS: 100}, GREEDY)))
    assert_quota(cluster.log("new"), 100)
    assert_quota(cluster.kubectl("exec stays -- sh -c", GREEDY), 100)
    assert cluster.restarts("stays") == 0
    eventually("it has the other card", lambda: placed(cluster.pods()["new"]))
    assert placed(cluster.pods()["new"])["main"]["cards"][0]["uuid"] != card


@pytest.mark.skipif(MINOR < 34, reason="no such gate")
def test_a_burst_over_both_cards_is_right_on_an_older_kubelet(cluster):
    agent = cluster.own_pods("node")[0]
    registrations = lambda: cluster.log(agent, "registered", "node", SYSTEM).count("registered")
    before = registrations()
    cluster.script("restart", "kubelet", gates="KubeletPodResourcesListUseActivePods=false")
    eventually("it has registered again", lambda: registrations() == before + 4)
    cluster.offers({BLOCKS: 2 * CARD_BLOCKS})
    burst(cluster, [0, 1], rejects=4)
