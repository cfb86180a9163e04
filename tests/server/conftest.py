import json
import re
import select
import subprocess
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MANUAL = (HERE / "../../docs/shared-server.md").read_text()
SETTINGS = """
simulate = "h100,h100"
[everyone]
default_memory = "4Gi"
[group.students]
default_memory = "2Gi"
max_slices = 1
"""


class Server:
    """Its users are `staff1` and `student1`, and `train` is a CUDA program."""

    def __init__(self):
        self.started = []
        self.daemon = None

    def attempt(self, line):
        return subprocess.run(line, shell=True, check=False, capture_output=True, text=True, timeout=120, cwd="/")

    def sh(self, line):
        outcome = self.attempt(line)
        assert outcome.returncode == 0, f"{line}\n{outcome.stdout}{outcome.stderr}"
        return outcome.stdout.strip()

    def start(self, line, **options):
        self.started.append(subprocess.Popen(f"exec {line}", shell=True, text=True, cwd="/", **options))
        return self.started[-1]

    def start_as(self, user, line):
        prefix = f"setpriv --reuid {user} --regid {user} --init-groups"
        return self.start(f"{prefix} {line}", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def line_of(self, process):
        assert select.select([process.stdout], [], [], 60)[0], "no line came for a minute"
        return process.stdout.readline().strip()

    def eventually(self, what, holds):
        deadline = time.monotonic() + 60
        while not (value := holds()):
            assert time.monotonic() < deadline, f"never happened: {what}"
            time.sleep(0.1)
        return value

    def start_daemon(self):
        self.daemon = subprocess.Popen(["gpuslice", "daemon"])
        self.eventually("the daemon answers", lambda: self.attempt("gpuslice status").returncode == 0)

    def stop_daemon(self):
        self.daemon.terminate()
        self.daemon.wait()

    def status(self):
        return json.loads(self.sh("gpuslice status --json"))

    def write(self, path, text, mode=0o644):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
        Path(path).chmod(mode)

    def recipe(self, path):
        """The manual's block for that file."""
        return next(block for block in re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL) if f"# {path}" in block)


@pytest.fixture(scope="session")
def machine():
    if not re.search(r"^server /etc overlay", Path("/proc/mounts").read_text(), re.MULTILINE):
        pytest.exit("these tests write in /etc, so only tests/server/run may start them")
    server = Server()
    server.sh("groupadd students && mkdir /var/home")
    server.sh("useradd -b /var/home -m -s /bin/bash -p '*' staff1")
    server.sh("useradd -b /var/home -m -s /bin/bash -p '*' -G students student1")
    server.write("/usr/bin/train", f"#!/usr/bin/python3\n{(HERE / 'train.py').read_text()}", 0o755)
    server.write("/etc/gpuslice/config.toml", SETTINGS)
    server.start_daemon()
    # The loader then finds the simulator as it would find a driver.
    server.write("/etc/ld.so.conf.d/driver.conf", server.status()["simulator"])
    server.sh("ldconfig")
    return server


@pytest.fixture
def server(machine):
    yield machine
    while machine.started:
        process = machine.started.pop()
        process.terminate()
        process.wait(60)
    if machine.daemon.poll() is not None:
        machine.start_daemon()
    machine.sh("gpuslice auto off && gpuslice stop --user staff1 && gpuslice stop --user student1")
