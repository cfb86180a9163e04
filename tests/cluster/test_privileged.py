"""Privileged pods, such as YTsaurus's exec nodes, on an enabled node with two simulated T4s."""
import json
import subprocess

import pytest
from support import GPUS, GREEDY, HERE, TOOLS, Refused, assert_quota, container, eventually, on, pod

PRIVILEGED = {"securityContext": {"privileged": True}, "image": "localhost/exec-node:dev"}


@pytest.fixture(scope="module", autouse=True)
def image(installed, tmp_path_factory):
    finder = tmp_path_factory.mktemp("build") / "finder"
    subprocess.run(["cc", "-std=gnu17", HERE / "finder.c", "-o", finder, "-Wl,--export-dynamic,-z,lazy,--unresolved-symbols=ignore-in-object-files"], check=True)
    installed.image("exec-node", installed.binary, finder, TOOLS / "bin/runc")


def test_an_exec_node_finds_its_slice_and_passes_it_on_to_its_jobs(cluster):
    uuid = cluster.uuids()[1]
    jobs = container({GPUS: 0.25}, name="jobs", volumeMounts=[{"name": "work", "mountPath": "/work"}], **PRIVILEGED)
    cluster.create(pod("end-0", container({}, name="ytserver", **PRIVILEGED), jobs, annotations=on(uuid), volumes=[{"name": "work", "emptyDir": {}}]))
    cluster.running("end-0")
    run = lambda script, **options: cluster.kubectl("exec -i end-0 -c jobs -- sh -c", script, **options)
    assert run("finder; finder lookup").splitlines() == [f"{uuid} 1 3712"] * 2
    assert_quota(run(f"CUDA_VISIBLE_DEVICES=0,1 {GREEDY}"), 29)
    with pytest.raises(Refused):
        run(f"CUDA_VISIBLE_DEVICES={cluster.uuids()[0]} {GREEDY}")

    spec = json.loads(run("cd /work; mkdir rootfs; cp -a /bin /lib /lib64 rootfs; runc spec; cat config.json"))

    def job(script, *variables):
        process = {**spec["process"], "terminal": False, "args": ["sh", "-c", script], "env": ["PATH=/bin", *variables]}
        return run("cat >/work/config.json; nvidia-container-runtime run --no-new-keyring --bundle /work job", input=json.dumps({**spec, "process": process}))
    output = job(f"finder; ls /dev/nvidia?; {GREEDY}", f"NVIDIA_VISIBLE_DEVICES={uuid}")
    assert output.split()[:4] == [uuid, "1", "3712", "/dev/nvidia1"]
    assert_quota(output, 29)
    assert "No such file" in job("ls /dev/nvidia? 2>&1; true", "NVIDIA_VISIBLE_DEVICES=void")
    run("(sleep 9999 | gpuslice probe hold 1024) >/held 2>&1 & until [ -s /held ]; do sleep 0.1; done")
    assert '"held_mib":2432' in job(GREEDY, "NVIDIA_VISIBLE_DEVICES=0")
    tenant, = cluster.status()["tenants"]
    assert not tenant["bypassing_pids"]


def test_a_privileged_container_with_a_whole_card_uses_only_that_and_passes_it_on(cluster):
    uuid = cluster.uuids()[1]
    cluster.create(pod("whole", container({GPUS: 1}, "sleep 9999 | gpuslice probe hold 1000", volumeMounts=[{"name": "work", "mountPath": "/work"}], **PRIVILEGED),
                       annotations=on(uuid), volumes=[{"name": "work", "emptyDir": {}}]))
    cluster.log("whole", "true")
    used = lambda: [card["memory_used_bytes"] > 1000 << 20 for card in cluster.status()["cards"]]
    assert eventually("it is measured", lambda: any(now := used()) and now) == [False, True]
    run = lambda script, **options: cluster.kubectl("exec -i whole -- sh -c", script, **options)
    spec = json.loads(run("cd /work; mkdir rootfs; cp -a /bin /lib /lib64 rootfs; runc spec; cat config.json"))
    spec["process"].update(terminal=False, args=["finder"], env=["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"])
    in_job = run("cat >/work/config.json; nvidia-container-runtime run --no-new-keyring --bundle /work job", input=json.dumps(spec))
    assert run("finder").strip() == in_job.strip() == f"{uuid} 1 14866"
    lines = json.loads(cluster.gpuslice("usage --cluster --by workload --json"))
    assert [line["whole_cards"] for line in lines if line["workload"] == "pod/whole" and line["memory_peak_bytes"]] == [True]
