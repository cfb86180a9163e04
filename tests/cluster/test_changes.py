"""Resizing, eviction and autoscaling, on an enabled node with two simulated T4s."""
import re
import time

import pytest
from support import (
    BLOCKS,
    CARD_BLOCKS,
    CARD_MIB,
    CORES,
    GPUS,
    GREEDY,
    POOL,
    Refused,
    assert_mib,
    container,
    eventually,
    on,
    placed,
    pod,
)


def resize(cluster, name, wish, namespace):
    cluster.api("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}", {"metadata": {"annotations": {"gpuslice.io/resize": wish}}})


def test_a_running_pod_is_resized_within_the_cards_books(cluster):
    cluster.namespace("elastic", {"gpuslice.io/allow-resize": "true"})
    for name, blocks in [("grows", 16), ("beside", 50)]:
        cluster.create(pod(name, container({BLOCKS: blocks, CORES: 20}), annotations=on(cluster.uuids()[0])), "elastic")
        cluster.running(name, "elastic")
    becomes = lambda *size: eventually(f"it has {size}", lambda: cluster.slices()["grows.main"] == [(0, *size)])
    resize(cluster, "grows", " Memory = 6Gi,\r\ncore=40% ", "elastic")
    becomes(6144, 40)
    assert_mib(cluster.kubectl("exec -n elastic grows -- sh -c", GREEDY), 6144)
    cluster.event("grows", "container main now has 6 GiB and 40% of the time")
    cluster.create(pod("late", container({BLOCKS: 30}), annotations=on(cluster.uuids()[0])))
    cluster.event("late", "card 0 has 2322 MiB")
    cluster.delete("late")

    resize(cluster, "grows", "memory=10Gi", "elastic")
    cluster.event("grows", "the slice can grow to 8466 MiB but not to 10 GiB")
    cluster.delete("beside", "elastic")
    becomes(10240, 20)

    hold = "(until [ -e /done ]; do sleep 0.2; done | gpuslice probe hold 3000) >/held 2>&1 & until [ -s /held ]; do sleep 0.1; done"
    cluster.kubectl("exec -n elastic grows -- sh -c", hold)
    resize(cluster, "grows", None, "elastic")
    cluster.event("grows", "the tenant holds 3106 MiB")
    cluster.kubectl("exec -n elastic grows -- touch /done")
    becomes(2048, 20)
    assert cluster.restarts("grows", "elastic") == 0
    cluster.clear("elastic")


def test_resizing_needs_permission_and_stays_within_the_quota(cluster):
    cluster.namespace("team", quota={BLOCKS: 50})
    for name in "ab":
        cluster.create(pod(name, container({BLOCKS: 10})), "team")
        cluster.running(name, "team")
    with pytest.raises(Refused, match="label namespace team gpuslice.io/allow-resize=true"):
        resize(cluster, "a", "memory=4Gi", "team")
    with cluster.webhook_down():
        resize(cluster, "b", "memory=8Gi", "team")
    cluster.event("b", "resizing needs an operator's")
    cluster.kubectl("label namespace team gpuslice.io/allow-resize=true")
    with cluster.webhook_down():
        resize(cluster, "b", "memory=9Gi", "team")
    cluster.event("b", "exceeded quota q: 62 more")
    resize(cluster, "b", None, "team")
    for wish, message in [("8Gi", "write it as memory=8Gi"), ("memory=8", "with a unit"), ("container=x, core=5", "name one of main"),
                          ("memory=6Gi", "38 more of volcano.sh/gpu-mem.128Mi are asked for, and 20 of 50")]:
        with pytest.raises(Refused, match=message):
            resize(cluster, "a", wish, "team")
    resize(cluster, "a", "memory=4Gi", "team")
    eventually("it is recorded", lambda: placed(cluster.pods("team")["a"])["main"]["cards"][0]["mib"] == 4096)
    for refused in [lambda: resize(cluster, "b", "memory=3Gi", "team"), lambda: cluster.create(pod("c", container({BLOCKS: 9})), "team")]:
        with pytest.raises(Refused, match="42 of 50 are in use"):
            refused()
    assert cluster.slices() == {"a.main": [(0, 4096, None)], "b.main": [(0, 1280, None)]}

    # Only one of these fits. In a burst, too, the webhook would pass both.
    with cluster.webhook_down():
        for name in "xy":
            cluster.create(pod(name, container({BLOCKS: 8})), "team")
            time.sleep(1)
    cluster.running("x", "team")
    cluster.event("y", "50 of 50 are in use")
    cluster.clear("team")


def test_a_quota_for_another_priority_class_does_not_hold_a_resize_back(cluster):
    cluster.namespace("scoped", {"gpuslice.io/allow-resize": "true"})
    cluster.kubectl(f"-n scoped create quota q --hard=requests.{BLOCKS}=8 --scopes=PriorityClass")
    cluster.create(pod("plain", container({BLOCKS: 20})), "scoped")
    cluster.running("plain", "scoped")
    resize(cluster, "plain", "memory=5Gi", "scoped")
    cluster.event("plain", "now has 5 GiB")
    cluster.create(pod("next", container({BLOCKS: 20})), "scoped")
    cluster.running("next", "scoped")
    cluster.clear("scoped")


def test_a_pod_that_fragmentation_keeps_out_evicts_just_enough_and_gets_the_room(cluster):
    cluster.kubectl("create priorityclass urgent --value=100")
    cluster.kubectl("create priorityclass patient --value=100 --preemption-policy=Never")
    for name, blocks, card in [("guarded", 60, 0), ("large", 50, 1), ("small", 10, 1)]:
        # It takes its time to end, as room must be held meanwhile.
        main = container({BLOCKS: blocks}, "trap '' TERM")
        cluster.create(pod(name, main, annotations=on(cluster.uuids()[card]), labels={"app": name}, terminationGracePeriodSeconds=4))
        cluster.running(name)
    cluster.kubectl("create pdb guarded --selector=app=guarded --min-available=1")
    cluster.create(pod("patient", container({BLOCKS: 100}), priorityClassName="patient"))
    cluster.event("patient", "100 percent of its time free")
    assert not any("deletionTimestamp" in stored["metadata"] for stored in cluster.pods().values())
    cluster.delete("patient")

    cluster.create(pod("urgent", container({BLOCKS: 100}), priorityClassName="urgent"))
    cluster.event("large", "evicted to make room on its card for default/urgent")
    cluster.create(pod("sneaks", container({BLOCKS: 20}), annotations=on(cluster.uuids()[1])))
    assert placed(cluster.running("urgent"))["main"]["cards"][0]["uuid"] == cluster.uuids()[1]
    pods = cluster.pods()
    assert sorted(pods) == ["guarded", "small", "sneaks", "urgent"] and "nodeName" not in pods["sneaks"]["spec"]
    cluster.kubectl("delete pdb guarded")


def test_nobody_is_evicted_unless_the_budget_lets_all_victims_go(cluster):
    cluster.kubectl("create priorityclass pressing --value=100")
    cluster.create(pod("equal", container({BLOCKS: 30}), annotations=on(cluster.uuids()[1]), priorityClassName="pressing"))
    for name in "ab":
        cluster.create(pod(name, container({BLOCKS: 20}), annotations=on(cluster.uuids()[0]), labels={"app": "pair"}))
        cluster.running(name)
    cluster.kubectl("create pdb pair --selector=app=pair --min-available=1")
    cluster.kubectl("wait pdb/pair --for=jsonpath={.status.disruptionsAllowed}=1")
    cluster.create(pod("pressing", container({BLOCKS: 100}), priorityClassName="pressing"))
    cluster.event("pressing", "0/1 nodes are available")
    assert sorted(name for name, stored in cluster.pods().items() if "deletionTimestamp" not in stored["metadata"]) == [
        "a", "b", "equal", "pressing"]
    # A budget's end is no news to the scheduler. The node's next status, due within ten seconds, still is.
    time.sleep(13)
    cluster.kubectl("delete pdb pair")
    cluster.running("pressing")


def test_room_that_an_eviction_frees_does_not_go_to_a_waiting_resize(cluster):
    cluster.kubectl("create priorityclass first --value=100")
    cluster.kubectl("label namespace default gpuslice.io/allow-resize=true")
    here = on(cluster.uuids()[0])
    cluster.create(pod("wishes", container({BLOCKS: 10}), annotations=here, priorityClassName="first"))
    for name, seconds in [("quick", 1), ("slow", 8)]:
        cluster.create(pod(name, container({BLOCKS: 50}, "trap '' TERM"), annotations=here, terminationGracePeriodSeconds=seconds))
        cluster.running(name)
    resize(cluster, "wishes", "memory=6Gi", "default")
    cluster.event("wishes", "cannot have 6 GiB")
    cluster.create(pod("big", container({BLOCKS: 100}), annotations=here, priorityClassName="first"))
    cluster.running("big")


def test_the_template_has_all_that_a_pod_names_and_what_a_node_offers(cluster):
    template = dict(re.findall(r"nodetemplate-resources\.([^=]+)=(\d+)", shown := cluster.gpuslice(f"pool template {POOL}")))
    assert f"node-pools update {POOL}" in shown
    cluster.offers(template)
    stored = cluster.create(pod("p", container({"nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 5})), dry_run=True)
    assert stored["spec"]["containers"][0]["resources"]["requests"].keys() == template.keys()
    assert cluster.gpuslice(f"pool template {POOL} --cloud GKE --cards 2 --card-memory {CARD_MIB}Mi") == shown
    assert f"node-template/resources/{BLOCKS},Value={2 * CARD_BLOCKS}," in cluster.gpuslice(f"pool template {POOL} --cloud eks")
    assert "_resources_gpuslice.io_slices=40" in cluster.gpuslice(f"pool template {POOL} --cloud aks")
    with pytest.raises(Refused, match="give --cards and --card-memory"):
        cluster.gpuslice("pool template empty")


def test_a_node_full_of_slices_still_counts_as_ready_for_the_autoscaler(cluster):
    cluster.label_node({"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"})
    for name in "ab":
        cluster.create(pod(name, container({BLOCKS: 70})))
        cluster.running(name)
    cluster.offers({GPUS: 1})
    with cluster.webhook_down():
        cluster.create(pod("whole", container({GPUS: 1})))
    cluster.event("whole", "too few cards are empty")
    assert cluster.pods()["whole"]["status"]["phase"] == "Pending"
    cluster.label_node({"cloud.google.com/gke-accelerator": None})


def test_pods_grow_within_their_namespaces_quota_and_the_scheduler_sees_it(cluster):
    cluster.namespace("growing", quota={BLOCKS: 80})
    card = on(cluster.uuids()[0])
    kai = {"nvidia.com/container.main.gpu-memory.request": "1Gi", "nvidia.com/container.main.gpu-memory.limit": "3Gi"}
    cluster.create(pod("kai", container({}, GREEDY), annotations={**card, **kai}), "growing")
    assert_mib(cluster.log("kai", namespace="growing"), 3072)
    eventually("it has shrunk", lambda: cluster.slices()["kai.main"] == [(0, 1024, None)])

    hold = "sleep 9999 | gpuslice probe hold 7000"
    cluster.create(pod("ours", container({BLOCKS: 8}, hold), annotations={**card, "gpuslice.io/memory-limit": "100%"}), "growing")
    cluster.log("ours", until="true", namespace="growing")
    grown = lambda name: cluster.pods("growing")[name]["metadata"]["annotations"].get("gpuslice.io/grown-blocks")
    eventually("both are written down", lambda: (grown("ours"), grown("kai")) == ("48", None))
    eventually("the node reports it", lambda: cluster.report()["cards"][0]["takenMib"] == 48 * 128)
    # 16 blocks of the quota are left.
    assert_mib(cluster.kubectl("exec -n growing ours -- sh -c", GREEDY), 9216 - 7106)
    said = cluster.kubectl("exec -n growing ours -- sh -c", "gpuslice probe hold 4000 </dev/null 2>&1")
    assert "the namespace does not allow it: exceeded quota q" in said
    with pytest.raises(Refused, match="exceeded quota q"):
        cluster.create(pod("late", container({BLOCKS: 30})), "growing")
    cluster.create(pod("other", container({BLOCKS: 70}), annotations=card))
    cluster.event("other", "card 0 has 6674 MiB")
    for wrong, named in ({"gpuslice.io/memory-limit": "20"}, "no unit"), ({**kai, "nvidia.com/container.mian.gpu-memory.limit": "1Gi"}, "containers"):
        with pytest.raises(Refused, match=named):
            cluster.create(pod("wrong", container({}), annotations=wrong), dry_run=True)
    cluster.clear("growing")
