"""What the daemon does only with the machine's own folders and cgroups."""

import json
import os
from pathlib import Path

import pytest

# As after `sudo` and a fork: no shim, no variable that names the slice, and no ancestor in the job.
ORPHAN = """
import os, sys
if not os.fork():
    os.setsid()
    if not os.fork():
        os.execve("/usr/bin/sudo-like", ["sudo-like", "-c", "echo $$; " + sys.argv[1]], {})
    os._exit(0)
os.wait()
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


@pytest.mark.parametrize("options", ["--name job", "--in job"])
def test_an_orphan_without_any_mark_keeps_its_slice_and_ends_with_it(server, options):
    # The loader drops the shim for a setuid program.
    server.sh("install -m 4755 /bin/dash /usr/bin/sudo-like")
    server.write("/run/orphan.py", ORPHAN)
    if "--in" in options:
        server.sh("gpuslice create job --user staff1")
    script = "unset LD_PRELOAD; GPUSLICE_TENANT=/stale exec sleep 600"
    job = server.start_as("staff1", f"gpuslice run {options} -- python3 /run/orphan.py '{script}'")
    orphan = server.line_of(job)
    job.wait()
    server.eventually("it sleeps", lambda: Path(f"/proc/{orphan}/comm").read_text() == "sleep\n")
    assert b"/run/gpuslice" not in Path(f"/proc/{orphan}/environ").read_bytes()
    own, its = (Path(Path(f"/proc/{pid}/cgroup").read_text().split("0::")[1].strip()) for pid in ["self", orphan])
    assert its.parent == own
    server.stop_daemon()
    server.start_daemon()
    assert [tenant["name"] for tenant in server.status()["tenants"]] == ["job"]
    server.sh("su staff1 -c 'gpuslice stop job'")
    assert not is_running(orphan)
    if "--in" in options:
        server.sh("gpuslice delete job")
    assert not server.sh(f"find /sys/fs/cgroup -name {its.name}")


def test_a_daemon_that_a_job_starts_does_not_keep_that_jobs_slice(server):
    server.sh("rm -f /run/go")
    line = "until [ -e /run/go ]; do sleep 0.1; done; gpuslice run --name inner -- true"
    job = server.start(f"gpuslice run --name outer -- sh -c '{line}'")
    server.eventually("it runs", lambda: server.status()["tenants"])
    server.stop_daemon()
    server.sh("rm /var/lib/gpuslice/last-seen && touch /run/go")
    assert job.wait() == 0
    daemon = int(Path("/var/lib/gpuslice/daemon.lock").read_text())
    try:
        server.eventually("both have ended", lambda: not server.status()["tenants"])
    finally:
        os.kill(daemon, 15)
        server.eventually("it has ended", lambda: not is_running(daemon))


def test_a_user_is_told_why_only_root_may_start_a_daemon(server):
    server.stop_daemon()
    refusal = server.attempt("su staff1 -c 'gpuslice daemon --simulate h100'").stderr
    server.start_daemon()
    assert 'root can undo that by removing "/var/lib/gpuslice/last-seen"' in refusal


def test_roots_daemon_keeps_tenants_files_in_run(server):
    assert server.sh("su staff1 -c 'gpuslice run -- printenv GPUSLICE_TENANT'").startswith("/run/gpuslice/tenants/")


def test_a_users_own_history_moves_out_of_tmp_and_outlasts_it(server):
    temporary = f"/tmp/gpuslice-{server.sh('id -u staff1')}"
    as_user = lambda line: server.sh(f"su - staff1 -c '{line}'")
    names = lambda: sorted(line["tenant"] for line in json.loads(as_user("gpuslice usage --by tenant --json")))

    def run_and_end_daemon(name, home):
        as_user(f"GPUSLICE_HOME={home} gpuslice run --name {name} -- train; GPUSLICE_HOME={home} gpuslice usage")
        daemon = int(Path(f"{home}/daemon.lock").read_text())
        os.kill(daemon, 15)
        server.eventually("it has ended", lambda: not is_running(daemon))

    server.stop_daemon()
    server.sh("rm /var/lib/gpuslice/last-seen && mount -t tmpfs tmpfs /tmp")
    try:
        # A release wrote the history into the state folder, as a daemon with another folder still does.
        for name in ["first", "second"]:
            run_and_end_daemon(name, "/tmp/earlier")
            server.sh(f"rm -rf {temporary} && mv /tmp/earlier {temporary}")
            run_and_end_daemon(f"after-{name}", temporary)
        server.sh(f"rm -r {temporary}")
        assert names() == ["after-first", "after-second", "first", "second"]
    finally:
        server.sh("umount -l /tmp")
