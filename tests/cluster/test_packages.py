"""What deploy/release writes, and containers without Kubernetes. The node serves as a machine of our own."""
import contextlib
import json
import subprocess

import pytest
from support import (
    BLOCKS,
    DEPLOY,
    DEVICES,
    GREEDY,
    SYSTEM,
    VALUES,
    Refused,
    assert_mib,
    assert_valid_cdi,
    container,
    eventually,
    pod,
    share_in,
)


@pytest.fixture(scope="module")
def packages(bare_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    bare_cluster.inside("env", f"GPUSLICE={bare_cluster.binary}", DEPLOY / "release", folder)
    return {path.suffix: path for path in folder.iterdir()}


def podman(cluster, *words):
    options = ["--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc"]
    return cluster.inside("podman", *options, *words)


RUN = ["run", "--rm", "--network=host", "--ulimit=host"]


@contextlib.contextmanager
def daemon(cluster):
    words = ["sh", "-c", '"$0" daemon --simulate t4,t4 & read -r _; kill $!; wait', cluster.binary]
    with cluster.start_inside(*words, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        eventually("it listens", lambda: "admin.sock" in cluster.inside("sh", "-c", "ls /var/lib/gpuslice; true"))
        yield


def test_podman_takes_a_created_slice_as_a_device(bare_cluster, tmp_path):
    cluster, root = bare_cluster, tmp_path / "root"
    cluster.fill_root(root, cluster.binary)
    with daemon(cluster):
        device = cluster.inside("env", "GPU_IDX=1", cluster.binary, "create", "notebook", "--memory=3000Mi", "--core=25").strip()
        assert_valid_cdi(cluster.inside("cat", "/var/run/cdi/gpuslice-notebook.json"))
        run = lambda script: podman(cluster, *RUN, "--user=4242", "--read-only", "--device", device, "--rootfs", root, "sh", "-c", script)
        output = run(f"{DEVICES}; {GREEDY}")
        assert_mib(output, 3000)
        assert output.startswith("has /dev/nvidia1\n{")
    with daemon(cluster):
        assert 0 < share_in(run("timeout 8 gpuslice worker load mid; true")) < 27
        cluster.gpuslice("delete notebook")
        with pytest.raises(Refused, match="unresolvable CDI device"):
            run("true")
    cluster.inside("rm", "-r", "/var/lib/gpuslice")


def test_the_deb_installs_and_runs_the_demo(bare_cluster, packages, tmp_path):
    # Installed into overlays that end with the shell.
    script = """set -e; cd "$1"
        for folder in /usr /var/lib/dpkg /var/cache; do
            mkdir -p ".$folder/upper" ".$folder/work"
            mount -t overlay overlay -o "lowerdir=$folder,upperdir=$PWD$folder/upper,workdir=$PWD$folder/work" $folder
        done
        dpkg --install --path-include='/usr/share/*' "$0"
        cd /; PATH=/usr/sbin:/usr/bin:/sbin:/bin
        gpuslice demo
        man gpuslice-run
        bash -c '. /usr/share/bash-completion/completions/gpuslice; COMP_WORDS=(gpuslice doc); COMP_CWORD=1
            _gpuslice gpuslice doc gpuslice; echo "completed ${COMPREPLY[*]}"'
        dpkg --remove gpuslice
        [ ! -e /usr/bin/gpuslice ]
        mkdir -p /var/lib/gpuslice; touch /var/lib/gpuslice/history.db
        dpkg --purge gpuslice
        [ ! -e /var/lib/gpuslice ]"""
    shown = bare_cluster.inside("unshare", "--mount", "bash", "-c", script, packages[".deb"], tmp_path)
    assert "simulated" in shown and "Memory on each card" in shown and "completed doctor" in shown


def test_the_image_runs_the_demo_and_the_packaged_chart(bare_cluster, packages):
    cluster = bare_cluster
    policy = json.dumps({"default": [{"type": "insecureAcceptAnything"}]})
    cluster.inside("install", "-D", "/dev/stdin", "/etc/containers/policy.json", input=policy)
    name = podman(cluster, "load", "-i", packages[".tar"]).split()[-1]
    assert "simulated" in podman(cluster, *RUN, name, "demo")
    cluster.inside("ctr", "-n", "k8s.io", "images", "import", packages[".tar"])
    values = json.dumps({key: value for key, value in VALUES.items() if key != "image"})
    cluster.inside("helm", "install", "gpuslice", packages[".tgz"], "-n", SYSTEM, "--create-namespace", "--wait", "-f", "-", input=values)
    cluster.enable()
    cluster.create(pod("p", container({BLOCKS: 8}, GREEDY)))
    assert_mib(cluster.log("p"), 1024)
