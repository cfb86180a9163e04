"""The manual's first walks on one machine."""

import os
import subprocess

from conftest import HERE
from walks import follow


def run(line, **options):
    return subprocess.run(line, shell=True, check=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120, **options).stdout


def test_your_own_gpu(server, tmp_path):
    programs = (HERE / "../../target/fetched/programs/bin").resolve()
    assert programs.exists(), "run tests/fetch"
    own = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(tmp_path), "GPUSLICE_HOME": str(tmp_path / "state")}

    def run_here(line):
        if not line.endswith("&"):
            return run(line, cwd=tmp_path, env=own).replace(" root ", " you ")
        server.started.append(subprocess.Popen(f"exec {line[:-1]}", shell=True, cwd=tmp_path, env=own))
        return ""

    follow("first-gpu.md", run_here)
    assert run_here("DEV=CUDA:PTX gpuslice run --memory 5Gi -- python3 greedy.py; echo $?") == "0\n"


def test_a_labs_server(server):
    follow("first-server.md", run)
