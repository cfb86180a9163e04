"""A cluster with the chart in it, and pods to put there."""
import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from jsonschema import Draft7Validator
from referencing import Registry
from referencing.jsonschema import DRAFT7

HERE = Path(__file__).resolve().parent
DEPLOY = HERE.parents[1] / "deploy"
MEMORY = "gpuslice.io/memory"
BLOCKS, CORES, GPUS = "volcano.sh/gpu-mem.128Mi", "volcano.sh/gpu-core.percentage", "nvidia.com/gpu"
XGPU_STATUS = "node-status.volcano.sh/nvidia"
NODE, POOL, SYSTEM = "node-1", "gpu-pool", "gpuslice-system"
TOOLS = Path(os.environ["CLUSTER_TOOLS"])
MINOR = int(os.environ.get("CLUSTER_KUBERNETES", "1.34").split(".")[1])
IMAGE = "localhost/gpuslice:dev"
# What a simulated T4 offers.
CARD_MIB, CARD_BLOCKS = 14866, 116
VALUES = {
    "simulate": "t4,t4",
    "image": {"repository": "localhost/gpuslice", "tag": "dev"},
    "scheduler": {"repository": "localhost/scheduler", "tag": "dev"},
    "node": {"kubeletFolder": os.environ.get("CLUSTER_KUBELET_ROOT", "/var/lib/kubelet")},
}


class Refused(Exception):
    pass


def eventually(what, holds, seconds=90):
    """Returns the first true value of holds()."""
    deadline = time.monotonic() + seconds
    while not (value := holds()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.2)
    return value


def container(limits, script="", name="main", **fields):
    """It runs the script and then waits, unless the script ends in `exit`."""
    command = ["sh", "-c", f"trap exit TERM\n{script}\nsleep 9999 & wait"]
    limits = {resource: str(amount) for resource, amount in limits.items()}
    return {"name": name, "image": IMAGE, "command": command, "resources": {"limits": limits}, **fields}


def pod(name, *containers, annotations=None, labels=None, **spec):
    spec = {"containers": containers, "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False, **spec}
    metadata = {"name": name, "annotations": annotations or {}, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def deployment(name, *containers, replicas=1, **spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod(name, *containers, **spec)["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def placed(stored):
    """The pod's containers in its annotation, by name."""
    placement = json.loads(stored["metadata"].get("annotations", {}).get("gpuslice.io/cards", '{"containers": []}'))
    return {entry["container"]: entry for entry in placement["containers"]}


# Prints how much memory the container can take.
GREEDY = "gpuslice worker greedy 99999 2>/dev/null"
# Prints the cards whose device nodes lead anywhere.
DEVICES = 'for node in /dev/nvidia[0-9]; do [ -z "$(head -c1 $node | od -An)" ] || echo has $node; done'


def assert_mib(output, mib):
    held = int(re.search(r'"held_mib":(\d+)', output)[1])
    # The context takes 106 MiB, and the pieces are of 64.
    assert held == (mib - 106) // 64 * 64, output


def assert_quota(output, blocks):
    assert_mib(output, blocks * 128)


def assert_valid_cdi(text):
    schema, definitions = (json.loads((TOOLS / "schema" / name).read_text()) for name in ["schema.json", "defs.json"])
    registry = Registry().with_resource("defs.json", DRAFT7.create_resource(definitions))
    Draft7Validator(schema, registry=registry).validate(json.loads(text))


def on(uuid):
    return {"gpuslice.io/uuids": uuid}


def work_reports(log):
    return [json.loads(line) for line in log.splitlines()[:-1] if '"work"' in line]


def share_between(first, last):
    # The simulated card does 15 rounds in a microsecond.
    return (last["work"] - first["work"]) / 15 * 1e3 / (last["at"] - first["at"]) * 100


def share_in(log):
    reports = work_reports(log)
    # A slice begins with a burst, on what it has saved while its container started.
    began = next(report["at"] for report in reports if report["work"])
    first = next(report for report in reports if report["at"] > began + 2e9)
    return share_between(first, reports[-1])


def recent_share(log, seconds):
    """Zero until the log is that long."""
    reports = work_reports(log)
    earlier = [report for report in reports if report["at"] <= reports[-1]["at"] - seconds * 1e9]
    return share_between(earlier[-1], reports[-1]) if earlier else 0


def share_since(log, began):
    """The share since a reading of time.monotonic_ns(), bursts included."""
    return share_between({"work": 0, "at": began}, work_reports(log)[-1])


class Cluster:
    def __init__(self):
        self.folder = Path(os.environ["CLUSTER_DIR"], os.environ.get("PYTEST_XDIST_WORKER", "main"))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.environment = {**os.environ, "CLUSTER_DIR": str(self.folder)}
        self.socket = self.folder / "api.sock"
        self.binary = self.folder / "gpuslice"
        self.proxy = None

    def script(self, *words, gates=None, node=1, **options):
        environment = {**self.environment, "CLUSTER_NODE_NUMBER": str(node), **({"CLUSTER_GATES": gates} if gates else {})}
        done = subprocess.run([HERE / "cluster", *map(str, words)], capture_output=True, text=True, env=environment,
                              timeout=300, check=False, **options)
        if done.returncode:
            raise Refused(done.stderr + done.stdout)
        return done.stdout

    def inside(self, *words, **options):
        return self.script("exec", *words, **options)

    def kubectl(self, line, *words, **options):
        return self.inside("kubectl", *line.split(), *words, **options)

    def gpuslice(self, line):
        return self.inside(self.binary, *line.split())

    def start_inside(self, *words, **options):
        return subprocess.Popen([HERE / "cluster", "exec", *words], env=self.environment, **options)

    def fill_root(self, root, *programs):
        """With a shell, the programs, and the libraries that they and our binary need, among which is the loader."""
        shutil.copytree(TOOLS / "busybox", root, symlinks=True)
        for program in programs:
            shutil.copy(program, root / "bin")
        listed = subprocess.run(["ldd", self.binary, *programs], capture_output=True, text=True, check=False).stdout
        for library in re.findall(r"(/\S+) \(", listed):
            # The tools bring some of their own.
            copy = root / re.sub(f"{TOOLS}(/kubernetes-[^/]+)?", "", library)[1:]
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)

    def image(self, name, *programs, node=1):
        with tempfile.TemporaryDirectory() as folder:
            self.fill_root(Path(folder, "root"), *programs)
            self.script("image", name, Path(folder, "root"), node=node)

    def up(self):
        self.script("down")
        self.script("up")
        subprocess.run(["strip", "-o", self.binary, os.environ["GPUSLICE"]], check=True)
        self.import_images(1)
        self.socket.unlink(missing_ok=True)
        self.proxy = self.start_inside("kubectl", "proxy", f"--unix-socket={self.socket}", stdout=subprocess.DEVNULL)
        eventually("the proxy listens", self.proxy_listens)
        self.label_node({"cloud.google.com/gke-nodepool": POOL})

    def import_images(self, node):
        self.image("gpuslice", self.binary, node=node)
        self.image("scheduler", os.environ.get("CLUSTER_SCHEDULER") or self.inside("which", "kube-scheduler").strip(), node=node)

    def add_node(self, number):
        self.script("up", node=number)
        self.import_images(number)
        self.label_node({"cloud.google.com/gke-nodepool": POOL}, f"node-{number}")

    def proxy_listens(self):
        """Its socket's file is there a moment earlier."""
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def down(self):
        self.script("down")
        if self.proxy:
            self.proxy.wait()

    def helm(self, *words, **values):
        return self.inside("helm", *words, "gpuslice", DEPLOY / "chart", "-n", SYSTEM, "-f", "-",
                           input=json.dumps({**VALUES, **values}))

    def render(self, *words, chart=DEPLOY / "chart", values=None):
        """As without a cluster. `values` is YAML."""
        return self.inside("helm", "template", "gpuslice", chart, "-n", SYSTEM, "-f", "-", *words, input=values or "{}")

    def install(self, **values):
        self.helm("upgrade", "--install", "--create-namespace", "--wait", "--timeout=90s", **values)

    def api(self, method, path, body=None):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(self.socket))
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        if response.status >= 300:
            raise Refused(json.loads(text)["message"])
        return text if "/log" in path else json.loads(text)

    def create(self, manifest, namespace="default", dry_run=False):
        group = "api" if manifest["apiVersion"] == "v1" else "apis"
        kinds = manifest["kind"].lower() + "s"
        query = "?dryRun=All" if dry_run else ""
        return self.api("POST", f"/{group}/{manifest['apiVersion']}/namespaces/{namespace}/{kinds}{query}", manifest)

    def apply(self, manifest):
        return self.kubectl("apply -f -", input=manifest if isinstance(manifest, str) else json.dumps(manifest))

    def warnings(self, manifest, namespace="default"):
        """Creates it."""
        return self.inside("sh", "-c", f"kubectl -n {namespace} create -f - 2>&1", input=json.dumps(manifest))

    def namespace(self, name, labels=None, quota=None):
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        eventually("it has an account", lambda: self.api("GET", f"/api/v1/namespaces/{name}/serviceaccounts")["items"])
        if quota:
            hard = {f"requests.{resource}": str(amount) for resource, amount in quota.items()}
            self.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}}, name)
            eventually("the quota is in force", lambda: self.quota_used(name))

    def quota_used(self, namespace):
        return self.api("GET", f"/api/v1/namespaces/{namespace}/resourcequotas/q")["status"].get("used")

    def slices(self):
        """What the node's daemon grants, as (card, MiB, cores) for each slice, by `POD.CONTAINER`."""
        return {tenant["name"].split(".", 1)[1]: [(one["card"], one["memory_quota_bytes"] >> 20, one["core_percent"])
                                                  for one in tenant["slices"]] for tenant in self.status()["tenants"]}

    def pods(self, namespace="default"):
        listed = self.api("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
        return {stored["metadata"]["name"]: stored for stored in listed}

    def running(self, name, namespace="default"):
        def look():
            stored = self.pods(namespace)[name]
            assert stored["status"]["phase"] != "Failed", stored["status"]
            return stored["status"]["phase"] == "Running" and stored
        return eventually(f"{name} runs", look)

    def delete(self, name, namespace="default"):
        self.api("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}")

    def clear(self, namespace="default"):
        self.api("DELETE", f"/api/v1/namespaces/{namespace}/pods")
        eventually("the pods are gone", lambda: not self.pods(namespace))

    def log(self, name, until="held_mib", of="main", namespace="default"):
        def look():
            try:
                text = self.api("GET", f"/api/v1/namespaces/{namespace}/pods/{name}/log?container={of}")
            except Refused:
                return None
            return until in text and text
        return eventually(f"{name} prints {until}", look)

    def event(self, name, containing):
        def look():
            events = self.api("GET", f"/api/v1/events?fieldSelector=involvedObject.name={name}")["items"]
            return next((event["message"] for event in events if containing in event.get("message", "")), None)
        return eventually(f"{name} has an event with {containing!r}", look)

    def node(self, name=NODE):
        return self.api("GET", f"/api/v1/nodes/{name}")

    def label_node(self, labels, name=NODE):
        self.api("PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": labels}})

    def report(self, name=NODE):
        return json.loads(self.node(name)["metadata"]["annotations"].get("gpuslice.io/node", "{}"))

    def uuids(self, name=NODE):
        return [card["uuid"] for card in self.report(name)["cards"]]

    def offers(self, expected):
        def look():
            allocatable = self.node()["status"]["allocatable"]
            return all(allocatable.get(name, "0") == str(amount) for name, amount in expected.items())
        eventually(f"the node offers {expected}", look)

    def enable(self):
        self.gpuslice(f"pool enable {POOL}")
        self.offers({BLOCKS: 2 * CARD_BLOCKS, CORES: 200, GPUS: 2})

    def status(self):
        """The node daemon's."""
        return json.loads(self.gpuslice("status --json"))

    def own_pods(self, part):
        return [name for name in self.pods(SYSTEM) if name.startswith(f"gpuslice-{part}-")]

    def lease_holder(self):
        """`POD_ID`. A scheduler that restarts in the same pod has another ID."""
        lease = self.api("GET", f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases/gpuslice-scheduler")
        return lease["spec"].get("holderIdentity") or ""

    def leader(self):
        """The pod whose scheduler holds the lease."""
        return self.lease_holder().split("_")[0]

    def diagnosis(self):
        """What `doctor --cluster` prints, whatever it finds."""
        return self.inside("sh", "-c", '"$0" doctor --cluster || true', self.binary)

    def kill(self, name, namespace=SYSTEM):
        """Ends every container of a pod, with no chance to tidy up."""
        for status in self.pods(namespace)[name]["status"]["containerStatuses"]:
            self.inside("ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", status["containerID"].split("//")[1])

    def restarts(self, name, namespace="default"):
        return self.pods(namespace)[name]["status"]["containerStatuses"][0]["restartCount"]

    def succeeds(self, line):
        with contextlib.suppress(Refused):
            return self.kubectl(line) is not None

    def webhook_answers(self):
        return self.create(pod("probe", container({BLOCKS: 1})), dry_run=True)["spec"]["schedulerName"] == "gpuslice"

    @contextlib.contextmanager
    def webhook_down(self):
        def set_port(port):
            patch = {"webhooks": [{"name": "pods.gpuslice.io", "clientConfig": {"service": {"port": port}}}]}
            self.kubectl("patch mutatingwebhookconfiguration gpuslice -p", json.dumps(patch))
            eventually("the API server has noticed", lambda: self.webhook_answers() == (port == 443))
        set_port(444)
        try:
            yield
        finally:
            set_port(443)
