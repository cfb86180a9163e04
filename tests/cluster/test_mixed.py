"""A node with a plain card, one in MIG mode and one in exclusive mode."""
import json

import pytest
from support import BLOCKS, GPUS, GREEDY, MEMORY, POOL, SYSTEM, Refused, container, eventually, placed, pod

SMALL, MIDDLE, LARGE = (f"nvidia.com/mig-{profile}" for profile in ["1g.10gb", "2g.20gb", "3g.40gb"])


@pytest.fixture(scope="module")
def mixed(bare_cluster):
    bare_cluster.install(simulate="t4,h100+3g.40gb+1g.10gb+2g.20gb,t4+exclusive")
    bare_cluster.gpuslice(f"pool enable {POOL}")
    bare_cluster.offers({GPUS: 2, SMALL: 1, MIDDLE: 1, LARGE: 1})
    eventually("the webhook answers", bare_cluster.webhook_answers)
    return bare_cluster


def kind_of(cluster, uuid):
    (card,) = (card for card in cluster.status()["cards"] if card["uuid"] == uuid)
    return card["name"].split("MIG ")[1].split()[0] if "MIG " in card["name"] else card["compute_mode"]


def start(cluster, name, limits, **fields):
    """Returns the kind of card that it got."""
    cluster.create(pod(name, container(limits, "gpuslice probe start && echo started"), **fields))
    (grant,) = placed(cluster.running(name))["main"]["cards"]
    cluster.log(name, until="started")
    return kind_of(cluster, grant["uuid"])


def restart_agent(cluster):
    cluster.kubectl(f"rollout restart -n {SYSTEM} daemonset gpuslice-node")
    cluster.kubectl(f"rollout status -n {SYSTEM} daemonset gpuslice-node --timeout=90s")


def test_each_card_serves_the_pods_that_it_can(mixed):
    assert start(mixed, "whole", {SMALL: 1}) == "1g.10gb"
    assert start(mixed, "isolated", {MEMORY: "2Gi"}, annotations={"gpuslice.io/isolated": "true"}) == "2g.20gb"
    assert {start(mixed, name, {MEMORY: "10Gi"}) for name in ["first", "second"]} == {"default", "exclusive"}
    assert [start(mixed, name, {MEMORY: "19Gi"}) for name in ["third", "fourth"]] == ["3g.40gb"] * 2
    assert start(mixed, "last", {MEMORY: "4Gi"}) == "default"
    mixed.offers({GPUS: 0, SMALL: 1, MIDDLE: 0, LARGE: 0})
    before = mixed.slices()
    restart_agent(mixed)
    eventually("the slices are back", lambda: mixed.slices() == before)
    mixed.create(pod("extra", container({MEMORY: "4Gi"})))
    mixed.event("extra", "at best")
    mixed.delete("whole")
    assert kind_of(mixed, placed(mixed.running("extra"))["main"]["cards"][0]["uuid"]) == "1g.10gb"
    mixed.clear()


def test_instances_are_charged_to_a_quota_and_isolation_is_fixed(mixed):
    mixed.namespace("team", {"gpuslice.io/allow-resize": "true"}, quota={BLOCKS: 1000})
    mixed.create(pod("two", container({SMALL: 1}, name="small"), container({LARGE: 1}, name="large")), "team")
    grants = placed(mixed.running("two", "team"))
    blocks = sum(-(-one["cards"][0]["mib"] // 128) for one in grants.values())
    eventually("it is charged", lambda: blocks - 2 <= int(mixed.quota_used("team")[f"requests.{BLOCKS}"]) <= blocks)
    mixed.create(pod("isolated", container({MEMORY: "2Gi"}), annotations={"nvidia.com/vgpu-mode": "mig"}), "team")
    mixed.running("isolated", "team")
    for change, reason in [("gpuslice.io/resize=core=10", "isolated slices"), ("nvidia.com/vgpu-mode-", "cannot change")]:
        with pytest.raises(Refused, match=reason):
            mixed.kubectl(f"annotate -n team pod isolated {change}")
    mixed.clear("team")


def test_the_mig_manager_gets_the_card_and_its_result_is_offered(mixed):
    mixed.label_node({"nvidia.com/mig.config.state": "pending"})
    mixed.offers({GPUS: 2, SMALL: 0, MIDDLE: 0, LARGE: 0})
    mixed.gpuslice("sim mig 1 4g.40gb,1g.10gb,1g.10gb")
    mixed.label_node({"nvidia.com/mig.config.state": "success"})
    mixed.offers({GPUS: 2, SMALL: 2, "nvidia.com/mig-4g.40gb": 1, LARGE: 0})


def test_each_card_serves_the_claims_that_it_can(mixed):
    def claim(name, device_class, memory):
        request = {"name": "gpu", "exactly": {"deviceClassName": device_class, "capacity": {"requests": {"memory": memory}}}}
        mixed.apply({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}})
        main = {**container({}, GREEDY), "resources": {"claims": [{"name": "gpu"}]}}
        mixed.create(pod(name, main, resourceClaims=[{"name": "gpu", "resourceClaimName": name}]))

    def slots():
        listed = mixed.api("GET", "/apis/resource.k8s.io/v1/resourceslices")["items"]
        return [int(device["capacity"]["slots"]["value"]) for one in listed for device in one["spec"].get("devices") or []]

    mixed.gpuslice(f"pool enable {POOL} --dra")
    eventually("the exclusive card has one slot", lambda: slots() == [20, 1, 20, 20, 20])
    for name, device_class in [("instance", "mig.gpuslice.io"), ("plain", "gpuslice.io")]:
        claim(name, device_class, "2Gi")
        mixed.running(name)
        assert 1536 < json.loads(mixed.log(name))["held_mib"] < 2048
    cards = {card["index"]: card["uuid"] for card in mixed.status()["cards"]}
    before = mixed.slices()
    assert sorted(cards[slices[0][0]][:3] for slices in before.values()) == ["GPU", "MIG"]
    restart_agent(mixed)
    eventually("the slices are back", lambda: mixed.slices() == before)
