"""What a platform team relies on, on one node: Pod Security, quotas, outages of the webhook, and who used what."""
import csv
import json
import os
import pty
import re
import select
import termios

import pytest
import yaml
from support import (
    BLOCKS,
    CARD_BLOCKS,
    DEPLOY,
    GPUS,
    GREEDY,
    HERE,
    MEMORY,
    POOL,
    SYSTEM,
    Refused,
    container,
    deployment,
    eventually,
    pod,
)

ENFORCE = "pod-security.kubernetes.io/enforce"


def recipes():
    """The manifests of the manual's page on frameworks, by kind."""
    blocks = re.findall(r"^```text\n(.*?)^```", (DEPLOY.parent / "docs/frameworks.md").read_text(), re.MULTILINE | re.DOTALL)
    return {manifest["kind"]: manifest for manifest in map(yaml.safe_load, blocks)}


def test_under_pod_security_the_install_says_why_it_cannot_work(bare_cluster):
    cluster = bare_cluster
    cluster.namespace(SYSTEM, labels={ENFORCE: "baseline"})
    with pytest.raises(Refused, match=r'(?s)needs-a-namespace-with-pod-security-privileged.*violates PodSecurity "baseline'):
        cluster.install()
    cluster.kubectl(f"label --overwrite namespace {SYSTEM} {ENFORCE}=privileged")
    cluster.install()
    warned = cluster.inside("sh", "-c", f"kubectl label --dry-run=server --overwrite namespace {SYSTEM} {ENFORCE}=restricted 2>&1")
    assert "gpuslice-node" in warned and "gpuslice-control" not in warned


def test_a_quota_on_memory_holds_and_follows_its_changes(cluster):
    cluster.namespace("sized", quota={MEMORY: "4Gi"})
    quotas = lambda: {quota["metadata"]["name"]: quota for quota in cluster.api("GET", "/api/v1/namespaces/sized/resourcequotas")["items"]}
    allows = lambda blocks: quotas().get("q-in-blocks", {}).get("status", {}).get("hard") == {f"requests.{BLOCKS}": blocks}
    eventually("it is in force", lambda: allows("32"))
    cluster.create(pod("fits", container({MEMORY: "3Gi"})), "sized")
    for limits in [{MEMORY: "2Gi"}, {GPUS: 0.25}, {GPUS: 1}]:
        with pytest.raises(Refused, match="exceeded quota"):
            cluster.create(pod("over", container(limits)), "sized")
    cluster.running("fits", "sized")
    assert re.search(r"sized +1 +3 GiB of 4 GiB", cluster.gpuslice("status --cluster"))
    team = json.loads(cluster.gpuslice("status --cluster --overview --json"))["teams"]["sized"]
    assert (team["memory_booked_bytes"], team["memory_quota_bytes"]) == (3 << 30, 4 << 30)
    entry, = json.loads(cluster.gpuslice("status --cluster --json"))
    assert (entry["node"], len(entry["status"]["cards"]), entry["totals"]["memory_booked_bytes"]) == ("node-1", 2, 3 << 30)
    set_size = lambda size: cluster.api("PATCH", "/api/v1/namespaces/sized/resourcequotas/q", {"spec": {"hard": {f"requests.{MEMORY}": size}}})
    set_size("125Gi")
    eventually("it has grown", lambda: allows("1k"))
    set_size(None)
    eventually("it has gone", lambda: "q-in-blocks" not in quotas())
    cluster.clear("sized")


def test_the_control_pods_change_only_the_quotas_that_they_have_made(cluster):
    def may(line, manifest=None):
        try:
            cluster.kubectl(f"--as=system:serviceaccount:{SYSTEM}:gpuslice-control -n guarded {line} --dry-run=server", input=json.dumps(manifest))
        except Refused as refusal:
            assert "only the quotas that it has made" in str(refusal)
            return False
        return True
    cluster.namespace("guarded", quota={MEMORY: "4Gi"})
    eventually("it has a companion", lambda: cluster.succeeds("-n guarded get quota q-in-blocks"))
    quota = lambda name, labels: {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name, "labels": labels}}
    own = {"gpuslice.io/companion": "true"}
    eventually("the policy is in force", lambda: not may("delete quota q --wait=false"))
    assert not may("create -f -", quota("new", {}))
    assert not may("apply --server-side -f -", quota("q", own))
    assert may("create -f -", quota("new", own)) and may("delete quota q-in-blocks --wait=false")


def as_drawn(output):
    """The lines that a terminal shows for this output, in which the cursor jumps over blank cells."""
    lines = [[" "] * 80 for _ in range(24)]
    row = column = 0
    move_or_style_or_text = r"\x1b\[(\d+);(\d+)H|\x1b\[[\d;?]*[A-Za-z]|([^\x1b]+)"
    for to_row, to_column, text in re.findall(move_or_style_or_text, output.decode(errors="replace")):
        if to_row:
            row, column = int(to_row) - 1, int(to_column) - 1
        lines[row][column:column + len(text)] = text
        column += len(text)
    return "\n".join("".join(line) for line in lines).encode()


def test_top_fits_a_terminal_and_gives_it_back(cluster):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    settings, shown = termios.tcgetattr(terminal), bytearray()

    def shows(text):
        if select.select([screen], [], [], 1)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return text in shown
    # In a session of its own, it cannot take the terminal that runs the tests.
    top = cluster.start_inside(cluster.binary, "top", "--cluster", stdin=terminal, stdout=terminal, start_new_session=True)
    try:
        eventually("it has drawn a frame", lambda: shows(b"q quit"))
        assert re.search(rb"node-1 +2 +2 +0 .* 14866 MiB", as_drawn(shown))
        os.write(screen, b"q")
        eventually("it has left the screen", lambda: shows(b"\x1b[?1049l"))
        assert top.wait(60) == 0 and termios.tcgetattr(terminal) == settings
    finally:
        top.kill()
        os.close(screen)
        os.close(terminal)


def test_a_quota_that_counts_nothing_is_named(cluster):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "hami"}, "spec": {"hard": {"limits.nvidia.com/gpumem": 3000}}}
    assert f"counts no slice; write requests.{MEMORY}" in cluster.warnings(quota)
    assert "in default/hami, limits.nvidia.com/gpumem counts no slice" in cluster.diagnosis()
    cluster.kubectl("delete quota hami")


def test_a_pod_that_an_outage_lets_past_is_told_and_named(cluster):
    with cluster.webhook_down():
        cluster.create(pod("sized", container({MEMORY: "1Gi"})))
        cluster.create(pod("kai", container({}), annotations={"gpu-fraction": "0.5"}))
        cluster.create(pod("volcano", container({BLOCKS: 8}), schedulerName="volcano"))
        cluster.create(pod("unharmed", container({BLOCKS: 8})))
    cluster.create(pod("seen", container({MEMORY: "1Gi"})))
    for name in ["sized", "kai", "volcano"]:
        cluster.event(name, "delete it and create it again")
    assert "will get no GPU: default/kai, default/sized, default/volcano\n" in cluster.diagnosis()


def test_a_control_pod_goes_on_answering_after_it_is_told_to_end(cluster):
    """A real cluster's Service is slower to drop it than this one's."""
    name = next(name for name in cluster.own_pods("control") if name != cluster.leader())
    address = cluster.pods(SYSTEM)[name]["status"]["podIP"]
    cluster.delete(name, SYSTEM)
    scheduler_ends = "while ctr -n k8s.io tasks ls | grep -q \"$0.*RUNNING\"; do sleep 0.1; done"
    statuses = {status["name"]: status for status in cluster.pods(SYSTEM)[name]["status"]["containerStatuses"]}
    cluster.inside("sh", "-c", scheduler_ends, statuses["scheduler"]["containerID"].split("//")[1])
    asked = f"sleep 1; kubectl --kubeconfig=/dev/null --server=https://{address}:10250 --insecure-skip-tls-verify --token=none get --raw /healthz"
    assert cluster.inside("sh", "-c", asked) == "ok"
    eventually("it has gone", lambda: name not in cluster.own_pods("control"))


def test_use_is_summed_by_workload_with_true_peaks_and_whole_cards(cluster):
    cluster.namespace("team")
    spike = "gpuslice probe hold 1000 </dev/null"
    cluster.create(deployment("web", container({MEMORY: "6Gi"}, spike), replicas=2), "team")
    cluster.create(pod("whole", container({GPUS: 1}, "sleep 9999 | gpuslice probe hold 2000 &")), "team")
    cluster.log("whole", "true", namespace="team")
    for name in eventually("both are made", lambda: len(names := cluster.pods("team")) == 3 and names):
        cluster.log(name, "true", namespace="team")
    agent, = cluster.own_pods("node")
    page = lambda: cluster.kubectl(f"get --raw /api/v1/namespaces/{SYSTEM}/pods/{agent}:2112/proxy/metrics")
    peak = lambda name: max(map(float, re.findall(rf'gpuslice_workload_memory_peak_bytes{{.*workload="{name}"}} (\S+)', page())), default=0) / 2**20
    eventually("the whole card is measured", lambda: peak("pod/whole") >= 2000)
    spiked = peak("deployment/web")
    assert 1106 <= spiked < 1130
    assert set(re.findall(r"gpuslice_card_memory_foreign_bytes{.*} (\S+)", page())) == {"0"}
    cluster.kubectl("delete deployment -n team web")
    cluster.clear("team")

    lines = {line["workload"]: line for line in json.loads(cluster.gpuslice("usage --cluster --by workload --json")) if line["namespace"] == "team"}
    web, whole = lines.pop("deployment/web"), lines.pop("pod/whole")
    assert not lines and "T4" in web["model"] and whole["whole_cards"] and whole["card_hours_occupied"] > 0
    assert [web[f"memory_{what}_bytes"] >> 20 for what in ["quota", "peak", "advised"]] == [6144, spiked, 1536]
    rows = [row for row in csv.DictReader(cluster.gpuslice("usage --cluster --csv").splitlines()) if row["namespace"] == "team"]
    assert [float(row["gib_hours_booked"]) for row in rows] == pytest.approx([web["gib_hours_booked"], whole["gib_hours_booked"]], rel=0.3)
    assert re.search(r"deployment/web .* 6 GiB +11\d\d MiB +1536 MiB", cluster.gpuslice("usage --cluster --by workload"))
    assert "Nothing was booked" in cluster.gpuslice("usage --cluster --month 2020-01")


def test_kueues_recipe_counts_a_job_and_a_pod_alike(cluster):
    """By Kueue's rules: excluded prefixes go, transformations multiply, and the queue must cover all that is left."""
    settings, queue = recipes()["Configuration"]["resources"], recipes()["ClusterQueue"]
    covered = {name for group in queue["spec"]["resourceGroups"] for name in group["coveredResources"]}
    mib = lambda size: int(size[:-2]) << {"Mi": 0, "Gi": 10}[size[-2:]]

    def charge(spec):
        limits = spec["containers"][0]["resources"]["limits"]
        limits = {name: amount for name, amount in limits.items() if not name.startswith(tuple(settings["excludeResourcePrefixes"]))}
        rule, = settings["transformations"]
        assert rule["strategy"] == "Replace"
        from_blocks = int(limits.pop(rule["input"], 0)) * mib(rule["outputs"][MEMORY])
        assert limits.keys() <= covered
        return from_blocks + mib(limits.get(MEMORY, "0Mi"))
    for limits in [{MEMORY: "4Gi"}, {BLOCKS: 32, "volcano.sh/gpu-core.percentage": 25}]:
        one = pod("one", container(limits), restartPolicy="Never")
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {"suspend": True, "template": {"spec": one["spec"]}}}
        assert charge(cluster.create(one, dry_run=True)["spec"]) == charge(cluster.create(job, dry_run=True)["spec"]["template"]["spec"]) == 4096

    cluster.create(pod("gated", container({MEMORY: "1Gi", GPUS: 0}, GREEDY), schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]))
    cluster.api("PATCH", "/api/v1/namespaces/default/pods/gated", {"spec": {"schedulingGates": None, "nodeSelector": {"kubernetes.io/os": "linux"}}})
    assert '"held_mib":896' in cluster.log("gated")


def test_recipes_are_in_their_projects_formats_and_their_pods_get_slices(cluster):
    cluster.kubectl("create -f", HERE / "framework-crds.yaml")
    cluster.kubectl("wait --for=condition=Established -f", HERE / "framework-crds.yaml")
    stored = {}
    for kind, manifest in recipes().items():
        # Kueue's settings are a file, which has no name.
        named = json.dumps({"metadata": {"name": "settings"}, **manifest})
        stored[kind] = json.loads(cluster.kubectl("create --dry-run=server --validate=strict -o json -f -", input=named))
    assert stored.keys() == {"Configuration", "ClusterQueue", "InferenceService", "RayCluster"}

    served = stored["InferenceService"]["spec"]["predictor"]["model"]["resources"]["limits"]
    # KServe looks for the name, and not at its amount.
    assert GPUS in served
    workers, = stored["RayCluster"]["spec"]["workerGroupSpecs"]
    assert workers["rayStartParams"]["num-gpus"] == "1"
    for manifest in [pod("served", container(served)), pod("worker", *workers["template"]["spec"]["containers"])]:
        spec = cluster.create(manifest, dry_run=True)["spec"]
        assert (spec["schedulerName"], spec["containers"][0]["resources"]["limits"][BLOCKS]) == ("gpuslice", "64")


def test_templates_for_karpenter_and_oke_are_in_their_formats(cluster):
    cluster.kubectl("apply -f", HERE / "nodeoverlay-crd.yaml")
    cluster.kubectl("wait --for=condition=Established crd/nodeoverlays.karpenter.sh")
    overlay = cluster.gpuslice(f"pool template {POOL} --cloud karpenter")
    stored = json.loads(cluster.kubectl("create --dry-run=server --validate=strict -o json -f -", input=overlay))
    assert stored["spec"]["capacity"][BLOCKS] == 2 * CARD_BLOCKS
    tags = json.loads(cluster.gpuslice(f"pool template {POOL} --cloud oke").split("--freeform-tags '")[1].rstrip("'\n"))
    assert all(key.startswith("cluster-autoscaler/node-template/resources/") and "." not in key for key in tags)
    assert {name: int(amount) for name, amount in (value.split("=") for value in tags.values())} == stored["spec"]["capacity"]


def test_a_pool_for_claims_shows_its_autoscaler_a_card_that_no_pod_gets(cluster):
    cluster.label_node({"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"})
    cluster.gpuslice(f"pool enable {POOL} --dra")
    cluster.offers({BLOCKS: 0, GPUS: 1})
    cluster.create(pod("whole", container({GPUS: 1})))
    cluster.event("whole", "not in an enabled pool")
    cluster.clear()
    cluster.gpuslice(f"pool enable {POOL} --dra=false")


def test_the_chart_renders_for_aks_and_openshift(installed):
    on_aks = installed.render("--kube-version=v1.30.101-akslts", values="webhook: {annotations: {admissions.enforcer/disabled: true}}")
    assert 'kube-scheduler:v1.30.0"' in on_aks and "namespaceSelector" not in on_aks and '"admissions.enforcer/disabled":"true"' in on_aks
    on_openshift = installed.render("--api-versions=security.openshift.io/v1")
    assert "securitycontextconstraints" in on_openshift and "runAsUser" not in on_openshift
