"""The extender, with made-up nodes. Their pods are bound, and never run."""
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BLOCKS, CORES, container, eventually, placed, pod

SIZES = [14866, 40376]


def made_up_node(number):
    cards = [{"uuid": f"GPU-{number}-{card}", "model": "made up", "bookableMib": SIZES[(number + card) % 4 == 0],
              "mostSlices": 20} for card in range(2)]
    report = {"version": 1, "pool": "made-up", "state": "slices", "cards": cards}
    blocks = sum(card["bookableMib"] // 128 for card in cards)
    resources = {"pods": "110", "cpu": "8", "memory": "8Gi", BLOCKS: str(blocks), CORES: "200", "gpuslice.io/slices": "40"}
    metadata = {"name": f"made-up-{number}", "labels": {"made-up": "yes"},
                "annotations": {"gpuslice.io/node": json.dumps(report)}}
    status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": metadata, "status": status}


@pytest.mark.parametrize("node_count", [60, pytest.param(500, marks=pytest.mark.benchmark)])
def test_no_card_is_overbooked_though_the_leader_is_killed(installed, node_count):
    pod_count = 10 * node_count
    installed.gpuslice("pool enable made-up --selector made-up=no")
    nodes, chance = [made_up_node(number) for number in range(node_count)], random.Random(1)
    asks = [{BLOCKS: chance.randint(1, 40), CORES: chance.choice([0, 5, 10, 30])} for _ in range(pod_count)]
    # The controller manager takes long to untaint so many nodes.
    spec = {"nodeSelector": {"made-up": "yes"}, "tolerations": [{"operator": "Exists"}]}
    # A pod that the webhook misses would go to the default scheduler, and these nodes have no agent to give it a card.
    spec["schedulerName"] = "gpuslice"
    pods = [pod(f"p{number}", container(limits), **spec) for number, limits in enumerate(asks)]

    def unbound():
        return installed.api("GET", "/api/v1/namespaces/default/pods?fieldSelector=spec.nodeName=&limit=1")["items"]

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda node: installed.api("POST", "/api/v1/nodes", node), nodes))
        first_leader = eventually("there is a leader", installed.lease_holder)
        list(threads.map(installed.create, pods[:pod_count // 2]))
        rest = threads.map(installed.create, pods[pod_count // 2:])
        eventually("binds are in flight", unbound)
        installed.kill(first_leader.split("_")[0])
        list(rest)
    eventually("every pod is bound", lambda: not unbound(), seconds=900)
    assert installed.lease_holder() != first_leader

    memory, cores, slices = Counter(), Counter(), Counter()
    for name, stored in installed.pods().items():
        [seat], limits = placed(stored)["main"]["cards"], asks[int(name[1:])]
        assert seat["uuid"].split("-")[1] == stored["spec"]["nodeName"].split("-")[2]
        memory[seat["uuid"]] += limits[BLOCKS] * 128
        cores[seat["uuid"]] += limits[CORES]
        slices[seat["uuid"]] += 1
    reports = [json.loads(node["metadata"]["annotations"]["gpuslice.io/node"]) for node in nodes]
    sizes = {card["uuid"]: card["bookableMib"] for report in reports for card in report["cards"]}
    assert slices.total() == pod_count
    assert all(memory[uuid] <= size for uuid, size in sizes.items())
    # The cards are packed to the brim, so a pod that was forgotten would show.
    assert max(cores.values()) == 100 and max(slices.values()) <= 20
    assert sum(size - memory[uuid] < 256 for uuid, size in sizes.items()) > node_count / 5
