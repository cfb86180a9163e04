"""One installation's life, in order: each test goes on from the one before."""
import json
import re
import subprocess
import sys
import time

import pytest
from support import (
    BLOCKS,
    CARD_BLOCKS,
    DEPLOY,
    GPUS,
    GREEDY,
    HERE,
    NODE,
    POOL,
    SYSTEM,
    XGPU_STATUS,
    Refused,
    assert_quota,
    container,
    eventually,
    placed,
    pod,
)


def own_marks(cluster):
    metadata = cluster.node()["metadata"]
    return [name for name in [*metadata["annotations"], *metadata["labels"]] if re.search("gpuslice|nvidia.com|volcano", name)]


def test_installing_changes_nothing(installed):
    stored = installed.create(pod("whole", container({GPUS: 1})), dry_run=True)
    assert stored["spec"]["schedulerName"] == "default-scheduler"
    assert POOL in installed.gpuslice("pool list")
    assert not own_marks(installed) and GPUS not in installed.node()["status"]["capacity"]


def test_a_node_outside_the_enabled_pool_is_left_alone(installed):
    assert "0 of 0" in installed.gpuslice("pool enable elsewhere --selector gpu=l4")
    assert installed.status()["cards"] and not own_marks(installed)
    with pytest.raises(Refused, match=f"no pool \"typo\" .known: elsewhere, {POOL}"):
        installed.gpuslice("pool enable typo")


def test_enabling_waits_for_a_rival_and_for_its_pods(installed):
    uuids = [card["uuid"] for card in installed.status()["cards"]]
    with installed.start_inside(sys.executable, HERE / "rival.py", uuids[1], stdin=subprocess.PIPE):
        installed.offers({GPUS: 1})
        installed.create(pod("old", container({GPUS: 1})))
        installed.running("old")
        assert "gke-no-default-nvidia-gpu-device-plugin=true" in installed.gpuslice(f"pool enable {POOL}")
        assert XGPU_STATUS not in own_marks(installed) and BLOCKS not in installed.node()["status"]["capacity"]
    # Until the label has turned it off, it may only be restarting.
    time.sleep(10)
    assert installed.report()["state"] == "waiting"
    installed.label_node({"gke-no-default-nvidia-gpu-device-plugin": "true"})
    installed.offers({BLOCKS: CARD_BLOCKS, GPUS: 2})
    installed.create(pod("new", container({BLOCKS: 8}), annotations={"gpuslice.io/uuids": uuids[1]}))
    installed.event("new", "holds it whole")
    assert f"still holds {uuids[1]}" in installed.gpuslice("pool list")
    installed.delete("old")
    installed.running("new")
    installed.clear()


def test_an_enabled_node_has_the_annotation_and_labels(installed):
    metadata = installed.node()["metadata"]
    assert metadata["annotations"][XGPU_STATUS] == '{"enableXGPU":true}'
    labels = [metadata["labels"][f"nvidia.com/gpu.{name}"] for name in ["product", "memory", "count"]]
    assert labels == ["Tesla-T4-simulated", "15360", "2"]


def test_a_pools_settings_reach_the_node_and_a_bad_one_does_not(installed):
    shown = installed.gpuslice(f"pool enable {POOL} --policy 6 --slices-per-card 4 --driver-version 470")
    assert f"not 470; to change it: gcloud container node-pools update {POOL}" in shown
    with pytest.raises(Refused, match="1 to 20"):
        installed.gpuslice(f"pool enable {POOL} --slices-per-card 21")
    with pytest.raises(Refused, match="policy"):
        installed.install(pools=[{"name": POOL, "virtualization": True, "policy": "fair"}])
    with pytest.raises(Refused, match="pools.json"):
        installed.api("PATCH", f"/api/v1/namespaces/{SYSTEM}/configmaps/gpuslice-pools", {"data": {"pools.json": "{"}})
    # Without its label the webhook does not see it, as when the webhook is down.
    path = f"/api/v1/namespaces/{SYSTEM}/configmaps/gpuslice-pools"
    installed.api("PATCH", path, {"metadata": {"labels": {"gpuslice.io/config": None}}})
    installed.api("PATCH", path, {"data": {"pool.bad": "{"}})
    installed.log(installed.own_pods("node")[0], "stay as they were", "node", SYSTEM)
    assert [(card["policy"], card["max_slices"]) for card in installed.status()["cards"]] == [("elastic", 4)] * 2
    installed.api("PATCH", path, {"data": {"pool.bad": None}})


def test_switching_off_lets_running_slices_finish_and_leaves_whole_cards(installed):
    installed.offers({BLOCKS: 2 * CARD_BLOCKS})
    installed.create(pod("first", container({BLOCKS: 8})))
    installed.running("first")
    installed.gpuslice(f"pool disable {POOL}")
    assert XGPU_STATUS not in own_marks(installed)
    installed.offers({BLOCKS: 8, GPUS: 1})
    installed.create(pod("late", container({BLOCKS: 8})))
    installed.create(pod("whole", container({GPUS: 1})))
    installed.event("late", "not in an enabled pool")
    assert placed(installed.running("whole"))["main"]["whole"]
    assert_quota(installed.kubectl("exec first -- sh -c", GREEDY), 8)
    installed.delete("late")
    installed.delete("whole")


def test_the_chart_gives_the_gpu_operator_a_driver_for_each_pool(installed):
    installed.kubectl("apply -f", HERE / "nvidiadriver-crd.yaml")
    installed.kubectl("wait --for=condition=Established crd/nvidiadrivers.nvidia.com")
    pools = [{"name": POOL, "virtualization": True, "policy": 4},
             {"name": "Old_T4", "virtualization": False, "nodeSelector": {"old": True}, "driverVersion": "535.54.03"}]
    installed.install(pools=pools, driverVersion="570.86.15", gpuOperator={"enabled": True, "cloud": "gke"}, volcano=True)
    drivers = [driver["spec"] for driver in installed.api("GET", "/apis/nvidia.com/v1alpha1/nvidiadrivers")["items"]]
    assert [(driver["version"], driver["nodeSelector"]) for driver in drivers] == [
        ("570.86.15", {"cloud.google.com/gke-nodepool": POOL}), ("535.54.03", {"old": "true"})]
    eventually("the chart's entry wins", lambda: installed.status()["cards"][0]["policy"] == "weighted")
    listed = json.loads(installed.gpuslice("pool list --json"))
    assert [list(entry["nodes"]) for entry in listed] == [[NODE], [], []]
    installed.gpuslice("pool remove elsewhere")
    assert "elsewhere" not in installed.gpuslice("pool list")
    with pytest.raises(Refused, match="in the chart's values"):
        installed.gpuslice(f"pool remove {POOL}")


def test_the_examples_are_admitted(installed):
    listed = json.loads(installed.kubectl("create --dry-run=server -o json -f", DEPLOY / "examples/vector-add.yaml"))
    assert listed["spec"]["containers"][0]["resources"]["limits"][BLOCKS] == "29"
    assert installed.kubectl("create --dry-run=server -f", DEPLOY / "examples").count("created") == 7


def test_uninstalling_refuses_while_slices_run_and_then_leaves_nothing(installed):
    with pytest.raises(Refused, match="gpuslice-uninstall"):
        installed.inside("helm", "uninstall", "gpuslice", "-n", SYSTEM)
    refusal = installed.kubectl(f"logs -n {SYSTEM} job/gpuslice-uninstall")
    revision = json.loads(installed.inside("helm", "history", "gpuslice", "-n", SYSTEM, "-o", "json"))[-1]["revision"]
    assert "default/first" in refusal and f"rollback gpuslice {revision}`" in refusal
    assert_quota(installed.kubectl("exec first -- sh -c", GREEDY), 8)
    installed.kubectl(f"-n {SYSTEM} annotate configmap gpuslice-pools gpuslice.io/force-uninstall=true")
    installed.inside("helm", "uninstall", "gpuslice", "-n", SYSTEM, "--wait")
    eventually("the chart's pods are gone", lambda: not installed.pods(SYSTEM))
    assert not own_marks(installed) and "volcano.sh/vgpu-memory" not in installed.node()["status"]["capacity"]
    kinds = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings,priorityclasses,deviceclasses,secrets,leases,configmaps"
    assert "gpuslice" not in installed.kubectl(f"get {kinds} -A -o name")
    assert "gpuslice" not in installed.inside("ls", "/var/lib", "/var/lib/kubelet/device-plugins")
