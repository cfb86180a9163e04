"""Suspendable pods and claims, on a node with two simulated T4s that may be overbooked threefold."""
import pytest
from support import BLOCKS, POOL, Refused, container, eventually, on, placed, pod

SUSPENDABLE = "gpuslice.io/suspendable"
# Two of these do not fit on one card.
NOTEBOOK = "sleep 9999 | gpuslice worker notebook 7800 &"


@pytest.fixture
def overbooked(cluster):
    cluster.gpuslice(f"pool enable {POOL} --overbook 3")
    eventually("both cards are tried", lambda: [card.get("overbook") for card in cluster.report()["cards"]] == [3, 3])
    return cluster


def states(cluster):
    return sorted(tenant["suspension"]["state"] for tenant in cluster.status()["tenants"] if tenant["suspension"])


def test_pods_are_overbooked_only_where_they_or_their_namespace_ask(overbooked):
    cluster, card = overbooked, on(overbooked.uuids()[0])
    with pytest.raises(Refused, match="suspendable"):
        cluster.create(pod("typo", container({BLOCKS: 8}), annotations={SUSPENDABLE: "maybe"}))
    cluster.create(pod("first", container({BLOCKS: 72}, NOTEBOOK), annotations={**card, SUSPENDABLE: "true"}))
    cluster.log("first", until="true")
    cluster.create(pod("resident", container({BLOCKS: 72}), annotations=card))
    cluster.event("resident", "at best card")
    cluster.namespace("notebooks", labels={SUSPENDABLE: "true"})
    cluster.create(pod("second", container({BLOCKS: 72}, NOTEBOOK), annotations=card), "notebooks")
    cluster.log("second", until="true", namespace="notebooks")
    assert placed(cluster.running("second", "notebooks"))["main"]["suspendable"]
    assert states(cluster) == ["on the card", "suspended"]
    cluster.event("first", "has moved to the host")
    cluster.clear("notebooks")


def test_claims_of_the_suspendable_class_are_overbooked_unless_they_cannot_move(overbooked):
    cluster = overbooked
    cluster.gpuslice(f"pool enable {POOL} --dra")
    # The scheduler of 1.34 holds every claim against the first card's resident room, so that card must stay empty.
    second_card = [{"cel": {"expression": 'device.attributes["gpuslice.io"].index == 1'}}]
    exactly = {"deviceClassName": "suspendable.gpuslice.io", "selectors": second_card, "capacity": {"requests": {"memory": "9Gi"}}}
    spec = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}}
    cluster.apply({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "notebook"}, "spec": spec})

    def start(name, **limits):
        main = {**container({}, NOTEBOOK), "resources": {"limits": limits, "claims": [{"name": "gpu"}]}}
        cluster.create(pod(name, main, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "notebook"}]))
    for name in ["a", "b"]:
        start(name)
        cluster.log(name, until="true")
    assert states(cluster) == ["on the card", "suspended"]
    start("small", memory="4Gi")
    assert "add 9 GiB to that limit" in cluster.event("small", "waits for room as a resident slice")
