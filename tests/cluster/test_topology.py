"""A node with the example machine of two pairs, which NVLink joins as 0 with 2 and 1 with 3."""
import json

from support import DEPLOY, GPUS, POOL, container, eventually, placed, pod


def test_pods_and_claims_get_linked_cards(bare_cluster):
    cluster = bare_cluster
    # The agent finds the host's files under /host.
    machine = f"/host{DEPLOY}/simulated/two-pairs.toml"
    cluster.helm("install", "--create-namespace", "--wait", "--timeout=90s", simulate=machine)
    cluster.gpuslice(f"pool enable {POOL}")
    cluster.offers({GPUS: 4})
    eventually("the webhook answers", cluster.webhook_answers)
    cluster.create(pod("pair", container({GPUS: 2})))
    cards = placed(cluster.running("pair"))["main"]["cards"]
    assert [card["uuid"] for card in cards] == cluster.uuids()[0::2]
    checkpoint = json.loads(cluster.inside("cat", "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
    assert [list(entry["DeviceIDs"]) for entry in checkpoint["Data"]["PodDeviceEntries"]] == [["0"]], "the ids are on NUMA node 0"
    cluster.clear()

    cluster.gpuslice(f"pool enable {POOL} --dra")
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpuslice.io", "count": 2, "capacity": {"requests": {"memory": "1Gi"}}}}
    alike = ["gpuslice.io/nvlinkGroup", "resource.kubernetes.io/numaNode"]
    constraints = [{"distinctAttribute": "gpuslice.io/uuid"}, *({"matchAttribute": name} for name in alike)]
    spec = {"devices": {"requests": [request], "constraints": constraints}}
    cluster.apply({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "pair"}, "spec": spec})
    main = {**container({}), "resources": {"claims": [{"name": "gpu"}]}}
    cluster.create(pod("claimant", main, resourceClaims=[{"name": "gpu", "resourceClaimName": "pair"}]))
    cluster.running("claimant")
    (slices,) = cluster.slices().values()
    assert sorted(card for card, _, _ in slices) in ([0, 2], [1, 3])
