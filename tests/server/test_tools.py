"""The manual's recipes for Slurm, JupyterHub and Apptainer."""

import json
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
from conftest import SETTINGS
from jupyter_client import BlockingKernelClient

SLURM = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=localhost CPUs=8 Gres=gpu:2,shard:40
PartitionName=all Nodes=localhost Default=yes
"""
GRES = """
Name=gpu File=/run/nvidia[0-1]
Name=shard Count=20 File=/run/nvidia0
Name=shard Count=20 File=/run/nvidia1
"""
HUB = """
from jupyterhub.proxy import Proxy

class NoProxy(Proxy):
    should_start = False
    async def add_route(self, routespec, target, data): pass
    async def delete_route(self, routespec): pass
    async def get_all_routes(self): return {}

c.JupyterHub.proxy_class = NoProxy
c.JupyterHub.db_url, c.JupyterHub.cookie_secret_file = "sqlite://", "/run/hub-secret"
c.JupyterHub.services = [{"name": "test", "api_token": "only-for-this-test"}]
c.JupyterHub.load_roles = [{"name": "test", "services": ["test"], "scopes": ["admin:servers", "access:servers"]}]
c.Authenticator.allowed_users = {"staff1"}
c.Spawner.port, c.Spawner.http_timeout = 8888, 90
"""


@pytest.mark.parametrize("kind", ["shard", "mps"])
def test_a_slurm_job_is_held_to_its_part_of_its_card(server, kind):
    server.write("/etc/slurm/slurm.conf", (SLURM + server.recipe("/etc/slurm/slurm.conf")).replace("shard", kind))
    server.write("/etc/slurm/gpuslice-prolog", server.recipe("/etc/slurm/gpuslice-prolog"), 0o755)
    server.write("/etc/slurm/gres.conf", GRES.replace("shard", kind))
    server.sh("rm -rf /run/slurm-* /run/nvidia? ~staff1/load && install -d -o munge /run/munge")
    server.sh("mknod /run/nvidia0 c 1 3 && mknod /run/nvidia1 c 1 5")
    server.start_as("munge", "munged --foreground")
    server.eventually("munged answers", lambda: server.attempt("munge -n").returncode == 0)
    server.start("slurmctld -D")
    server.start("slurmd -D")
    server.eventually("the node is up", lambda: server.attempt("sinfo -h -o %t").stdout == "idle\n")
    card = server.status()["cards"][1]["memory_bookable_bytes"] >> 20

    def seen(options):
        return [int(mib) for mib in server.sh(f"su staff1 -c 'srun {options} train'").split()]

    assert seen(f"--gres={kind}:4 -n 2") == [pytest.approx(card / 5, abs=2)] * 2
    assert seen("--gres=gpu:1")[0] >= card

    steps = server.sh(f"su staff1 -c 'salloc -Q --gres={kind}:8 srun --gres={kind}:2 train'")
    assert int(steps) == pytest.approx(card * 2 / 5, abs=2)

    # Each job is submitted from one with a fifth of a card, which has ended by the time that it starts.
    for options, part in ("--gres=gpu:1", 1), (f"--gres={kind}:10", 1 / 2):
        chained = Path("/var/home/staff1/chained")
        chained.unlink(missing_ok=True)
        server.write("/run/chain", f"sbatch -d $SLURM_JOB_ID -o {chained} {options} --wrap train")
        server.sh(f"su staff1 -c 'srun --gres={kind}:4 sh /run/chain'")
        printed = server.eventually("it has run", lambda file=chained: file.exists() and file.read_text())
        assert int(printed) == pytest.approx(card * part, rel=0.02)

    server.write("/etc/gpuslice/config.toml", SETTINGS + "[user.staff1]\nmax_memory = '1Gi'")
    server.daemon.send_signal(signal.SIGHUP)
    server.eventually("it is read", lambda: "1 GiB" in server.sh("gpuslice me --user staff1"))
    refused = server.attempt(f"su staff1 -c 'srun --gres={kind}:4 train'")
    server.write("/etc/gpuslice/config.toml", SETTINGS)
    server.daemon.send_signal(signal.SIGHUP)
    assert refused.returncode != 0 and "gpuslice: user staff1 may hold 1 GiB" in refused.stdout

    server.sh("mv /usr/bin/gpuslice /usr/bin/elsewhere")
    without = server.attempt(f"su staff1 -c 'srun --gres={kind}:4 echo ran'")
    server.sh("mv /usr/bin/elsewhere /usr/bin/gpuslice")
    assert without.stdout == "ran\n"

    # Slurm gives out mps on only one card at a time.
    other_card = kind == "shard"
    if other_card:
        server.sh("sbatch --gres=gpu:1 -o /dev/null --wrap 'sleep 600'")
    server.sh(f"su staff1 -c 'sbatch --gres={kind}:4 -o ~/load --wrap \"srun gpuslice worker load mid\"'")
    load = Path("/var/home/staff1/load")
    server.eventually("it has computed", lambda: load.exists() and len(load.read_text().splitlines()) > 1)
    [tenant] = server.status()["tenants"]
    assert (tenant["user"], [(own["card"], own["core_percent"]) for own in tenant["slices"]]) == ("staff1", [(int(other_card), 20)])

    def over_three_seconds():
        reports = [json.loads(line) for line in load.read_text().split("\n")[:-1]]
        last = reports[-1]
        # A slice begins with a burst, on what it has saved while its job started.
        first = next((report for report in reports if report["at"] > reports[0]["at"] + 2e9), last)
        # The simulated card does 15 rounds in a microsecond.
        return last["at"] - first["at"] > 3e9 and (last["work"] - first["work"]) / 15 * 1e5 / (last["at"] - first["at"])

    assert 10 < server.eventually("it has run for a while", over_three_seconds) < 27
    server.sh("scancel --partition all")
    server.eventually("its slice is free", lambda: not server.status()["tenants"] and not server.sh("squeue -h"))


def post(address):
    request = urllib.request.Request(address, b"{}", {"Authorization": "token only-for-this-test"})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).read() or b"done"
    except OSError:
        return None


def test_a_jupyterhub_users_kernel_runs_in_their_servers_slice(server):
    settings = "/etc/jupyterhub/jupyterhub_config.py"
    server.write(settings, HUB + server.recipe(settings))
    server.start(f"jupyterhub -f {settings}")
    server.eventually("the hub spawns", lambda: post("http://127.0.0.1:8081/hub/api/users/staff1/server"))
    kernel = json.loads(server.eventually("a kernel starts", lambda: post("http://127.0.0.1:8888/user/staff1/api/kernels")))
    client, printed = BlockingKernelClient(), []
    client.load_connection_file(f"/var/home/staff1/.local/share/jupyter/runtime/kernel-{kernel['id']}.json")
    client.start_channels()
    client.wait_for_ready(60)
    client.execute_interactive("%run /usr/bin/train", timeout=60, output_hook=lambda message: printed.append(message["content"].get("text", "")))
    client.stop_channels()
    assert "".join(printed).strip() == "10240"
    assert [tenant["user"] for tenant in server.status()["tenants"]] == ["staff1"]


@pytest.mark.parametrize("options", ["--nv", "--nv --cleanenv --containall"])
def test_a_program_in_apptainer_keeps_its_limits(server, options):
    image = Path("/run/image")
    if not image.exists():
        libraries = subprocess.getoutput("ldd /usr/bin/gpuslice /bin/sh | grep -o '/[^ :]*'").split()
        libraries += Path("/lib/x86_64-linux-gnu").glob("lib[dpr][lt]*.so.[0-2]")
        server.sh(f"mkdir -p {image}/dev {image}/tmp {image}/var/tmp {image}/proc {image}/sys {image}/root && cp --parents -L {' '.join(map(str, set(libraries)))} {image}")
    inside = f"gpuslice run --memory 3Gi -- apptainer exec --userns {options} {image} /usr/bin/gpuslice probe hold"
    assert [server.sh(f"{inside} {mib} </dev/null") for mib in (2000, 4000)] == ["true", "false"]
