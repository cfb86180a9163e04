"""Teams that share an enabled node with two simulated T4s."""
import json
import subprocess

import pytest
from support import (
    BLOCKS,
    CARD_BLOCKS,
    CORES,
    GPUS,
    GREEDY,
    NODE,
    POOL,
    Refused,
    assert_mib,
    assert_quota,
    container,
    deployment,
    eventually,
    on,
    placed,
    pod,
)

QUOTA = {BLOCKS: 40, CORES: 30}


def test_a_pod_that_asks_for_no_gpu_blocks_nobody(cluster):
    cluster.create(pod("model", container({GPUS: 2})))
    copied = {"gpuslice.io/cards": cluster.running("model")["metadata"]["annotations"]["gpuslice.io/cards"]}
    cluster.clear()
    hoarder = pod("hoarder", container({"gpuslice.io/slices": 40}))
    with pytest.raises(Refused, match="gpuslice sets gpuslice.io/slices"):
        cluster.create(hoarder)
    with cluster.webhook_down():
        cluster.create(pod("copy", container({}), annotations=copied))
        cluster.create(hoarder)
    cluster.running("copy")
    eventually("it is bound", lambda: cluster.pods()["hoarder"]["spec"].get("nodeName"))
    cluster.create(pod("honest", container({BLOCKS: 8}, GREEDY)))
    assert_quota(cluster.log("honest"), 8)


def test_under_a_quota_on_cores_every_slice_has_a_share_that_counts(cluster):
    cluster.namespace("shares", quota=QUOTA)
    assert "so it gets 17" in cluster.warnings(pod("bare", container({BLOCKS: 20})), "shares")
    cluster.running("bare", "shares")
    assert cluster.slices()["bare.main"][0][2] == 17 and cluster.quota_used("shares")[f"requests.{CORES}"] == "17"
    with cluster.webhook_down():
        cluster.create(pod("past", container({BLOCKS: 10})), "shares")
    cluster.event("past", f"so a slice must name {CORES}")
    assert "past.main" not in cluster.slices()
    cluster.clear("shares")


def test_whole_cards_that_the_webhook_missed_are_held_to_the_quota(cluster):
    cluster.namespace("whole", quota=QUOTA)
    with cluster.webhook_down():
        cluster.create(pod("greedy", container({GPUS: 2}, "echo ran")), "whole")
    cluster.create(pod("honest", container({BLOCKS: 8}, GREEDY)))
    assert "quota" in cluster.event("greedy", "ended: ")
    assert_quota(cluster.log("honest"), 8)
    assert cluster.pods("whole")["greedy"]["status"]["phase"] == "Failed"
    cluster.clear("whole")


def test_a_whole_card_that_the_webhook_missed_counts_against_later_slices(cluster):
    cluster.namespace("mixed", quota={BLOCKS: 120})
    with cluster.webhook_down():
        cluster.create(pod("card", container({GPUS: 1})), "mixed")
        cluster.running("card", "mixed")
        cluster.create(pod("later", container({BLOCKS: 100})), "mixed")
    cluster.event("later", "116 of 120 are in use")
    cluster.clear("mixed")


def staying(cluster):
    return sorted(name for name, stored in cluster.pods().items() if "deletionTimestamp" not in stored["metadata"])


def test_preemption_spares_what_a_budget_protects(cluster):
    cluster.kubectl("create priorityclass middling --value=50")
    cluster.kubectl("create priorityclass important --value=100")
    cluster.create(pod("protected", container({BLOCKS: 100}), labels={"app": "protected"}))
    cluster.create(pod("other", container({BLOCKS: 100}), priorityClassName="middling"))
    for name in ["protected", "other"]:
        cluster.running(name)
    cluster.kubectl("create poddisruptionbudget keep --selector=app=protected --min-available=1")
    cluster.create(pod("important", container({BLOCKS: 100}), priorityClassName="important"))
    cluster.running("important")
    assert staying(cluster) == ["important", "protected"]
    cluster.kubectl("delete poddisruptionbudget keep")


def test_whole_cards_and_slices_displace_each_other(cluster):
    for value in [1, 2]:
        cluster.kubectl(f"create priorityclass level-{value} --value={value}")
    for card, uuid in enumerate(cluster.uuids()):
        cluster.create(pod(f"slice-{card}", container({BLOCKS: 8}), annotations=on(uuid)))
        cluster.running(f"slice-{card}")
    claim = {"accessModes": ["ReadWriteOnce"], "storageClassName": "misspelt", "resources": {"requests": {"storage": "1Gi"}}}
    cluster.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim})
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    cluster.create(pod("hopeless", container({GPUS: 2}), priorityClassName="level-2", volumes=volumes))
    cluster.event("hopeless", "unbound")
    cluster.create(pod("slice-2", container({BLOCKS: 8})))
    cluster.running("slice-2")
    assert staying(cluster) == ["hopeless", "slice-0", "slice-1", "slice-2"]
    cluster.delete("hopeless")
    cluster.create(pod("whole", container({GPUS: 2}), priorityClassName="level-1"))
    cluster.running("whole")
    assert staying(cluster) == ["whole"]
    cluster.create(pod("slice", container({BLOCKS: 8}), priorityClassName="level-2"))
    cluster.running("slice")
    assert staying(cluster) == ["slice"]


def test_autoscalers_keep_a_node_for_as_long_as_it_has_slices(cluster):
    names = ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"]
    marks = lambda: [cluster.node()["metadata"]["annotations"].get(name) for name in names]
    eventually("an empty node may go", lambda: marks() == [None, None])
    cluster.create(pod("small", container({BLOCKS: 8})))
    eventually("it is kept", lambda: marks() == ["true", "true"])
    cluster.clear()
    eventually("it may go again", lambda: marks() == [None, None])
    cluster.kubectl(f"annotate node {NODE} {names[0]}=true")
    cluster.create(pod("small", container({BLOCKS: 8})))
    eventually("it is kept", lambda: marks() == ["true", "true"])
    cluster.clear()
    eventually("only the operator's mark stays", lambda: marks() == ["true", None])


def test_names_as_people_type_them(cluster):
    refused = [
        ({BLOCKS: 8}, {"gpuslice.io/model": "A100"}, "the nearest is gpuslice.io/models"),
        ({"gpuslice.io/mem": "4Gi"}, {}, "the nearest is gpuslice.io/memory"),
        ({GPUS: 1, "nvidia.com/gpumem": 4}, {}, "no CUDA context fits in 4 MiB"),
    ]
    for limits, annotations, reason in refused:
        with pytest.raises(Refused, match=reason):
            cluster.create(pod("typed", container(limits), annotations=annotations))
    warned = [
        ({BLOCKS: 8}, {"volcano.sh/gpu-num": "2"}, "make it a label"),
        ({BLOCKS: 8, "volcano.sh/gpu-core": 20}, {}, f"write {CORES}"),
        ({"volcano.sh/gpu-mem.128mi": 8}, {}, f"write {BLOCKS}"),
    ]
    for number, (limits, annotations, advice) in enumerate(warned):
        assert advice in cluster.warnings(pod(f"typed-{number}", container(limits), annotations=annotations))
    cluster.create(pod("sized", container({"gpuslice.io/memory": "4Gi"}, GREEDY)))
    assert_mib(cluster.log("sized"), 4096)
    assert "no node matches it" in cluster.gpuslice("pool enable nowhere --selector no=such")
    assert "no node matches it" not in cluster.gpuslice(f"pool enable {POOL}")


def test_a_copy_for_debugging_gets_a_slice_of_its_own(cluster):
    for number, limits in enumerate([{BLOCKS: CARD_BLOCKS // 2}, {GPUS: 0.5}]):
        cluster.create(pod(f"job-{number}", container(limits, GREEDY)))
        cluster.running(f"job-{number}")
        cluster.kubectl(f"debug job-{number} --copy-to=copy-{number} --keep-annotations --set-image=main=localhost/gpuslice:dev")
        assert_quota(cluster.log(f"copy-{number}"), CARD_BLOCKS // 2)
        assert placed(cluster.running(f"copy-{number}"))
    assert len(cluster.slices()) == 4


def test_a_fraction_that_is_taken_out_of_a_deployment_frees_its_gpu(cluster):
    for options in ["", "--server-side"]:
        for limits, expected in [({GPUS: "500m"}, 1), ({"cpu": "100m"}, 0)]:
            cluster.kubectl(f"apply {options} -f -", input=json.dumps(deployment("web", container(limits))))
            cluster.kubectl("rollout status deployment/web --timeout=60s")
            eventually(f"there are {expected} slices", lambda expected=expected: len(cluster.slices()) == expected)
        cluster.kubectl("delete deployment web")


def test_the_nodes_driver_wins_over_the_one_in_an_image(cluster, tmp_path):
    root, compat = tmp_path / "root", "usr/local/cuda/compat"
    cluster.fill_root(root, cluster.binary)
    (root / compat).mkdir(parents=True)
    (root / "etc").mkdir(exist_ok=True)
    build = ["cc", "-xc", "-shared", "-Wl,-soname,libcuda.so.1", "-", "-o", root / compat / "libcuda.so.1"]
    subprocess.run(build, input=b"int cuInit() { return 803; }", check=True)
    (root / compat / "libcuda.so").symlink_to("libcuda.so.1")
    subprocess.run(["ldconfig", "-r", root, f"/{compat}"], check=True)
    cluster.script("image", "with-compat", root)
    own = container({BLOCKS: 8}, "gpuslice worker greedy 99999 2>&1; echo ended", image="localhost/with-compat:dev")
    cluster.create(pod("plain", own))
    cluster.create(pod("keeps", own, annotations={"gpuslice.io/cuda-compat": "true"}))
    assert_quota(cluster.log("plain", "ended"), 8)
    assert "held_mib" not in cluster.log("keeps", "ended")
