"""DRA, on a node with two simulated T4s. The scheduler of 1.34 gives out card 1 only while card 0 has room too."""
import json
import re
import time

import pytest
from support import (
    BLOCKS,
    CARD_MIB,
    CORES,
    DEVICES,
    GPUS,
    GREEDY,
    POOL,
    SYSTEM,
    Refused,
    assert_mib,
    assert_valid_cdi,
    container,
    eventually,
    on,
    pod,
)


def request(name, count=1, **capacity):
    return {"name": name, "exactly": {"deviceClassName": "gpuslice.io", "count": count, "capacity": {"requests": capacity}}}


def claimant(cluster, name, *requests, constraints=(), namespace="default", **fields):
    """A pod with one container for each request."""
    spec = {"spec": {"devices": {"requests": requests, "constraints": constraints}}}
    cluster.apply({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name, "namespace": namespace}, "spec": spec})
    containers = [{**container({}, f"{DEVICES}; {GREEDY}", one["name"]), "resources": {"claims": [{"name": "gpu", "request": one["name"]}]}}
                  for one in requests]
    cluster.create(pod(name, *containers, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": name}], **fields), namespace)


def offered(cluster):
    listed = cluster.api("GET", "/apis/resource.k8s.io/v1/resourceslices")["items"]
    return [device["attributes"]["index"]["int"] for one in listed for device in one["spec"].get("devices") or []]


def specs(cluster):
    return [f"/var/run/cdi/{name}" for name in cluster.inside("ls", "/var/run/cdi").split()]


@pytest.fixture
def for_claims(cluster):
    assert "on, for claims" in cluster.gpuslice(f"pool enable {POOL} --dra")
    eventually("both cards are offered", lambda: offered(cluster) == [0, 1])
    yield cluster
    cluster.gpuslice(f"pool enable {POOL} --dra=false")


def test_the_stock_scheduler_places_claims_and_the_node_holds_them_to_their_capacity(for_claims):
    cluster = for_claims
    cluster.offers({BLOCKS: 0, GPUS: 0})
    claimant(cluster, "pair", request("a", memory="4Gi", compute="25"), request("b", memory="2000Mi"))
    claimant(cluster, "wide", request("main", 2, memory="1Gi", compute="10"), constraints=[{"distinctAttribute": "gpuslice.io/uuid"}])
    for name, of, mib, cards in [("pair", "a", 4096, 1), ("pair", "b", 2000, 1), ("wide", "main", 1024, 2)]:
        log = cluster.log(name, of=of)
        assert_mib(log, mib)
        assert log.count("has /dev/nvidia") == cards
    assert cluster.slices() == {"pair.a": [(0, 4096, 25)], "pair.b": [(0, 2000, None)], "wide.main": [(0, 1024, 10), (1, 1024, 10)]}
    assert {stored["spec"]["schedulerName"] for stored in cluster.pods().values()} == {"default-scheduler"}
    assert re.search(r"default +2 +8 GiB, no quota +45, no quota", cluster.gpuslice("status --cluster"))
    assert len(specs(cluster)) == 3
    for path in specs(cluster):
        assert_valid_cdi(cluster.inside("cat", path))

    claimant(cluster, "all", request("main"))
    cluster.event("all", "cannot allocate all claims")
    cluster.delete("wide")
    cluster.delete("pair")
    assert_mib(cluster.log("all"), CARD_MIB)
    with pytest.raises(Refused, match="change or delete the pod"):
        cluster.gpuslice("delete default.all.main")
    cluster.clear()
    eventually("nothing is left", lambda: not cluster.slices() and not specs(cluster))


def test_a_claim_that_could_get_one_card_twice_is_refused(cluster):
    def make(kind, *requests, constraints=()):
        spec = {"devices": {"requests": requests, "constraints": constraints}}
        made = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "twice"}, "spec": spec if kind == "ResourceClaim" else {"spec": spec}}
        cluster.kubectl("create --dry-run=server -f -", input=json.dumps(made))

    def distinct(*requests):
        return [{"distinctAttribute": "gpuslice.io/uuid", "requests": requests}]

    two, one = request("two", 2, memory="1Gi"), request("one", memory="1Gi")
    either = {"name": "either", "firstAvailable": [{"name": "small", **two["exactly"]}]}
    suspendable = {"name": "idle", "exactly": {"deviceClassName": "suspendable.gpuslice.io", "count": 2}}
    of_another_driver = {"name": "other", "exactly": {**two["exactly"], "deviceClassName": "other.example"}}
    for kind in ["ResourceClaim", "ResourceClaimTemplate"]:
        for requests, constraints in [([two], []), ([either], []), ([suspendable], []), ([two, one], distinct("one"))]:
            with pytest.raises(Refused, match="could get the same card twice"):
                make(kind, *requests, constraints=constraints)
        make(kind, two, one, constraints=distinct("two"))
        make(kind, two, constraints=distinct())
        make(kind, either, constraints=distinct("either/small"))
        make(kind, one, request("whole", 2), of_another_driver)
        make(kind)


def test_claims_outlast_the_agent_and_the_kubelet(for_claims):
    cluster = for_claims
    claimant(cluster, "stays", request("main", memory="8Gi"))
    cluster.log("stays")
    cluster.delete(cluster.own_pods("node")[0], SYSTEM)
    eventually("no card is offered meanwhile", lambda: not offered(cluster))
    cluster.script("restart", "kubelet")
    claimant(cluster, "later", request("main", memory="5Gi"))
    assert_mib(cluster.log("later"), 5120)
    assert_mib(cluster.kubectl("exec stays -- sh -c", GREEDY), 8192)
    assert cluster.slices() == {"stays.main": [(0, 8192, None)], "later.main": [(0, 5120, None)]}
    cluster.clear()
    eventually("both are freed", lambda: not cluster.slices())


def test_a_runtime_without_cdi_is_named_and_the_pod_starts_once_it_has_it(for_claims):
    cluster = for_claims

    def set_cdi(value):
        cluster.inside("sed", "-i", f"s/^enable_cdi = .*/enable_cdi = {value}/", cluster.folder / "run/containerd.toml")
        cluster.script("restart", "containerd")
        eventually("containerd is back", lambda: cluster.inside("sh", "-c", "ctr version >/dev/null && echo up || true"))

    set_cdi("false")
    try:
        claimant(cluster, "early", request("main", memory="1Gi"))
        cluster.event("early", "has no CDI, so the pod would start with no GPU; set enable_cdi")
    finally:
        set_cdi("true")
    cluster.delete("early")
    claimant(cluster, "late", request("main", memory="1Gi"))
    assert_mib(cluster.log("late"), 1024)
    cluster.clear()


def test_a_card_never_serves_claims_and_resources_at_once(cluster):
    cluster.create(pod("old", container({BLOCKS: 8}), annotations=on(cluster.uuids()[0])))
    cluster.running("old")
    cluster.gpuslice(f"pool enable {POOL} --dra")
    eventually("only the other card is offered", lambda: offered(cluster) == [1])
    claimant(cluster, "claims", request("main", memory="1Gi"))
    cluster.log("claims")

    # An allocation from before the card was withdrawn.
    result = {"request": "main", "driver": "gpuslice.io", "pool": "node-1", "device": cluster.uuids()[0].lower(),
              "consumedCapacity": {"memory": "1Gi"}}
    claim = cluster.create({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "stale"},
                            "spec": {"devices": {"requests": [request("main", memory="1Gi")]}}})
    claim["status"] = {"allocation": {"devices": {"results": [result]}}}
    cluster.kubectl("replace --subresource=status -f -", input=json.dumps(claim))
    main = {**container({}), "resources": {"claims": [{"name": "gpu"}]}}
    cluster.create(pod("stale", main, resourceClaims=[{"name": "gpu", "resourceClaimName": "stale"}]))
    cluster.event("stale", "card 0 still has pods that asked by resources")
    cluster.delete("stale")

    cluster.gpuslice(f"pool enable {POOL} --dra=false")
    eventually("no card is offered to claims", lambda: not offered(cluster))
    cluster.create(pod("new", container({BLOCKS: 8}), annotations=on(cluster.uuids()[1])))
    cluster.event("new", "card 1 serves claims")
    assert cluster.slices() == {"old.main": [(0, 1024, None)], "claims.main": [(1, 1024, None)]}
    cluster.delete("claims")
    cluster.running("new")
    eventually("the slice is gone", lambda: not cluster.api("GET", "/apis/resource.k8s.io/v1/resourceslices")["items"])


def test_claims_count_against_the_quota(for_claims):
    cluster = for_claims
    cluster.namespace("team", quota={BLOCKS: 40, CORES: 30})
    # The older pod comes to the node second, while the younger is still pending there.
    claimant(cluster, "beyond", request("main", memory="4Gi", compute="5"), namespace="team", nodeSelector={"late": "yes"})
    cluster.event("beyond", "didn't match")
    time.sleep(1)
    claimant(cluster, "within", request("main", memory="4Gi", compute="20"), namespace="team", initContainers=[container({}, name="slow")])
    eventually("it has its slice", cluster.slices)
    cluster.label_node({"late": "yes"})
    claimant(cluster, "timeless", request("main", memory="1Gi"), namespace="team")
    cluster.event("beyond", "quota")
    cluster.event("timeless", "must name compute")
    assert list(cluster.slices()) == ["within.main"]
    cluster.clear("team")


def test_a_pod_with_a_claim_starts_again_after_a_reboot(for_claims):
    cluster = for_claims
    claimant(cluster, "lasting", request("main", memory="4Gi"))
    cluster.log("lasting")
    cluster.script("reboot")
    eventually("it runs again", lambda: cluster.restarts("lasting") and cluster.succeeds("exec lasting -- true"), seconds=150)
    assert_mib(cluster.log("lasting"), 4096)


def test_a_claim_grows_within_the_quota_and_its_card_offers_less_meanwhile(for_claims):
    cluster = for_claims
    cluster.namespace("growing-claims", quota={BLOCKS: 32})
    limit = {"gpuslice.io/memory-limit": "8Gi"}
    claimant(cluster, "grows", request("main", memory="1Gi"), namespace="growing-claims", annotations=limit)
    assert_mib(cluster.log("grows", namespace="growing-claims"), 4096)
    (card, *_), = cluster.slices()["grows.main"]

    def capacity():
        listed = cluster.api("GET", "/apis/resource.k8s.io/v1/resourceslices")["items"]
        device = next(device for device in listed[0]["spec"]["devices"] if device["attributes"]["index"]["int"] == card)
        return device["capacity"]["memory"]["value"]

    eventually("it has shrunk", lambda: capacity() == f"{CARD_MIB}Mi" and cluster.slices()["grows.main"] == [(card, 1024, None)])
    cluster.kubectl("exec -n growing-claims grows -- sh -c", "(sleep 9999 | gpuslice probe hold 2900) >/dev/null 2>&1 &")
    eventually("the card offers less", lambda: capacity() == f"{CARD_MIB - 2048}Mi")
    cluster.clear("growing-claims")
