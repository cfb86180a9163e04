"""The chart as Argo CD applies it, and the node's life around it."""
import json
import shutil

import pytest
import yaml
from support import (
    BLOCKS,
    CARD_BLOCKS,
    DEPLOY,
    GPUS,
    GREEDY,
    POOL,
    SYSTEM,
    VALUES,
    Refused,
    assert_quota,
    container,
    deployment,
    eventually,
    pod,
)

TYPED = """
image: {tag: 20260101, digest: "sha256:%s"}
pools:
  - {name: 2026, virtualization: true, nodeSelector: {rack: 1000000}, slicesPerCard: "10", policy: Elastic,
     matchExpressions: [{key: gpu, operator: In, values: [true]}]}
node:
  nodeSelector: {gpu: true}
  tolerations: [{key: gpu, value: true, effect: NoExecute, tolerationSeconds: 1000000}]
  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
    {matchExpressions: [{key: rack, operator: In, values: [1000000]}]}]}}}
  podLabels: {team: 7}
  podAnnotations: {prometheus.io/scrape: false}
  updateStrategy: {type: OnDelete}
control: {updateStrategy: {type: Recreate}}
webhook: {failurePolicy: Fail, namespaceSelector: {matchLabels: {gpu: true}}}
networkPolicy: {enabled: true, metricsFrom: [{namespaceSelector: {matchLabels: {monitoring: true}}}]}
""" % ("0" * 64)


def by_kind(rendered):
    return {one["kind"]: one for one in yaml.safe_load_all(rendered) if one}


def apply(cluster, enabled=True, **values):
    pools = [{"name": POOL, "virtualization": enabled}]
    rendered = cluster.render(values=json.dumps({**VALUES, "pools": pools, **values}))
    said = cluster.inside("sh", "-c", "kubectl apply -f - 2>&1", input=rendered)
    for part in ["daemonset/gpuslice-node", "deployment/gpuslice-control"]:
        cluster.kubectl(f"-n {SYSTEM} rollout status {part} --timeout=90s")
    return rendered, said


@pytest.fixture(scope="module")
def installed(bare_cluster):
    bare_cluster.kubectl(f"create namespace {SYSTEM}")
    apply(bare_cluster)
    return bare_cluster


def test_values_as_people_type_them_mean_what_was_meant(installed):
    rendered = installed.render(values=TYPED)
    assert rendered == installed.render(values=TYPED)
    installed.kubectl("apply --dry-run=server -f -", input=rendered)
    objects = by_kind(rendered)
    agent = objects["DaemonSet"]["spec"]["template"]
    assert agent["spec"]["containers"][0]["image"] == "gpuslice:20260101@sha256:" + "0" * 64
    assert agent["spec"]["nodeSelector"]["gpu"] == agent["spec"]["tolerations"][0]["value"] == "true"
    assert (agent["metadata"]["labels"]["team"], agent["metadata"]["annotations"]["prometheus.io/scrape"]) == ("7", "false")
    pool, = json.loads(by_kind(installed.render("-s", "templates/pools.yaml", values=TYPED))["ConfigMap"]["data"]["pools.json"])["pools"]
    assert [pool[key] for key in ["name", "nodeSelector", "slicesPerCard", "policy"]] == ["2026", {"rack": "1000000"}, 10, "elastic"]
    with pytest.raises(Refused, match="put it in quotes"):
        installed.render(values="image: {tag: 1.0}")
    for_pods = objects["MutatingWebhookConfiguration"]["webhooks"][0]
    assert for_pods["failurePolicy"] == "Fail" and SYSTEM in for_pods["namespaceSelector"]["matchExpressions"][0]["values"]


def test_it_renders_for_the_cluster_that_it_is_told_of_and_as_a_subchart(installed):
    assert "kube-scheduler:v1.25." in installed.render()
    on_gke = installed.render("--kube-version=v1.31.4-gke.1183000")
    assert 'kube-scheduler:v1.31.4"' in on_gke and "/home/kubernetes/bin/gpuslice" in on_gke
    assert 'kube-scheduler:v1.30.0"' in installed.render("--kube-version=1.30", "--api-versions=apps/v1/Deployment")
    parent = installed.folder / "run/platform"
    shutil.copytree(DEPLOY / "chart", parent / "charts/gpuslice")
    needs = [{"name": "gpuslice", "version": "*", "condition": "gpuslice.enabled"}]
    (parent / "Chart.yaml").write_text(json.dumps({"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": needs}))
    objects = by_kind(installed.render(chart=parent, values="gpuslice: {enabled: true, serviceMonitor: {enabled: true}}"))
    assert objects["ServiceMonitor"]["spec"]["endpoints"][0]["honorLabels"] and "Job" not in objects


def test_an_older_scheduler_is_told_to_ask_again_soon_if_it_has_the_flag(installed):
    has_flag = ["--pod-max-in-unschedulable" in installed.render(f"--kube-version={version}") for version in ["1.23.6", "1.25.3", "1.34.3"]]
    assert has_flag == [False, True, False]


def test_a_command_does_not_come_back_over_the_values(installed):
    installed.offers({BLOCKS: 2 * CARD_BLOCKS})
    installed.gpuslice(f"pool disable {POOL}")
    installed.offers({BLOCKS: 0})
    assert "a command has changed it" in installed.gpuslice("pool list")
    assert "replace what `gpuslice pool` had set" in apply(installed, enabled=False)[1]
    apply(installed)
    installed.offers({BLOCKS: 2 * CARD_BLOCKS})


def test_a_new_state_folder_waits_until_the_old_ones_pods_have_gone(cluster):
    cluster.create(pod("old", container({BLOCKS: 100}, GREEDY)))
    cluster.log("old")
    apply(cluster, node={"stateFolder": "/var/lib/elsewhere"})
    cluster.create(pod("new", container({BLOCKS: 100}, GREEDY)))
    assert_quota(cluster.log("new"), 100)
    assert sorted(slices[0][0] for slices in cluster.slices().values()) == [0, 1]
    cluster.clear()
    eventually("it has moved", lambda: "gpuslice" not in cluster.inside("ls", "/var/lib").split())
    cluster.create(pod("last", container({BLOCKS: 8}, GREEDY)))
    assert_quota(cluster.log("last"), 8)
    cluster.clear()
    assert "pod/old" in cluster.gpuslice("usage --cluster --by workload")
    apply(cluster)
    eventually("it has moved back", lambda: "elsewhere" not in cluster.inside("ls", "/var/lib").split())


def test_no_pod_is_sent_to_a_node_whose_agent_is_dead(cluster):
    agent, = cluster.own_pods("node")
    for _ in range(2):
        # The second time, the kubelet waits ten seconds before it starts it again.
        restarts = cluster.restarts(agent, SYSTEM)
        cluster.kill(agent)
        cluster.create(deployment(f"web-{restarts}", container({BLOCKS: 8})))
        eventually("the agent is back", lambda restarts=restarts: cluster.restarts(agent, SYSTEM) > restarts)
        cluster.kubectl(f"rollout status deployment/web-{restarts} --timeout=90s")
    assert [stored["status"]["phase"] for stored in cluster.pods().values()] == ["Running"] * 2
    cluster.kubectl("delete deployments --all")
    cluster.delete(agent, SYSTEM)
    eventually("it is replaced", lambda: agent not in cluster.own_pods("node"))


def test_a_deployment_comes_back_after_a_reboot_and_a_bare_pod_fails(cluster):
    cluster.create(deployment("web", container({BLOCKS: 100}, GREEDY)))
    cluster.create(pod("bare", container({BLOCKS: 100})))
    cluster.kubectl("rollout status deployment/web --timeout=90s")
    cluster.running("bare")
    cluster.script("reboot")
    eventually("the bare pod has failed", lambda: cluster.pods()["bare"]["status"]["phase"] == "Failed")
    is_running = lambda name: name.startswith("web") and cluster.succeeds(f"exec {name} -- true")
    name = eventually("the Deployment has a pod again", lambda: next(filter(is_running, cluster.pods()), None), seconds=150)
    assert_quota(cluster.log(name), 100)
    assert len(cluster.pods()) <= 3
    cluster.kubectl("delete deployment web")


def test_it_is_removed_only_when_no_pod_has_a_card(cluster):
    cluster.create(pod("whole", container({GPUS: 1})))
    cluster.running("whole")
    with pytest.raises(Refused, match=r"cards are still held \(default/whole\)"):
        cluster.gpuslice("prepare-uninstall")
    cluster.clear()
    cluster.gpuslice("prepare-uninstall")
    cluster.kubectl("delete -f -", input=cluster.render(values=json.dumps(VALUES)))
    eventually("its pods have gone", lambda: not cluster.pods(SYSTEM))
    node = cluster.node()
    assert "gpuslice" not in json.dumps([node["metadata"]["annotations"], node["metadata"]["labels"]])
    assert "gpuslice" not in cluster.inside("ls", "/var/lib", "/var/lib/kubelet/device-plugins")
