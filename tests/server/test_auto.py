"""`gpuslice auto`: plain programs get a slice, however their user came in."""

import signal
import time
from pathlib import Path

PRELOADS = Path("/etc/ld.so.preload")


def owners(server):
    return [(tenant["user"], tenant["slices"][0]["memory_quota_bytes"] >> 20) for tenant in server.status()["tenants"]]


def test_programs_from_su_ssh_cron_and_an_older_tmux_get_their_users_slice(server):
    tmux = "su - staff1 -c 'tmux -S ~/tmux {}'"
    server.sh(tmux.format("new-session -d"))
    server.sh("mkdir -p /run/sshd && ssh-keygen -q -N '' -f /run/key")
    server.sh("install -D -m644 /run/key.pub ~staff1/.ssh/authorized_keys")
    server.sh("gpuslice auto on")
    server.start("/usr/sbin/sshd -D -o ListenAddress=127.0.0.1")
    # Each minute would take up to one.
    server.write("/etc/cron.d/train", "@reboot student1 train hold\n")
    server.start("/usr/sbin/cron -f")
    server.sh(tmux.format('send-keys "train hold" Enter'))
    server.eventually("cron and tmux have theirs", lambda: sorted(owners(server)) == [("staff1", 4096), ("student1", 2048)])
    assert all("train" in tenant["command"] for tenant in server.status()["tenants"])
    assert server.sh("su - staff1 -c train") == "4096"
    assert server.sh("ssh -i /run/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null staff1@127.0.0.1 train") == "4096"
    server.sh(tmux.format("kill-server"))


def test_off_undoes_on_and_keeps_other_preloads(server):
    PRELOADS.write_text("# ours\nlibm.so.6\n")
    server.sh("gpuslice auto on && gpuslice auto on")
    assert (server.sh("gpuslice auto"), server.sh("train")) == ("on", "4096")
    assert "root" in server.attempt("su staff1 -c 'gpuslice auto off'").stderr
    server.sh("gpuslice auto off")
    assert PRELOADS.read_text() == "# ours\nlibm.so.6\n" and int(server.sh("train")) > 80_000
    PRELOADS.unlink()


def test_without_the_daemon_or_the_shim_logins_work(server):
    server.sh("gpuslice auto on")
    server.stop_daemon()
    login = server.attempt("su - staff1 -c 'echo in'")
    assert (login.stdout, login.stderr) == ("in\n", "")
    refused = server.attempt("su - staff1 -c train")
    assert refused.returncode != 0 and "daemon does not answer" in refused.stderr
    Path("/usr/lib/gpuslice/libgpuslice-auto.so").unlink()
    assert server.sh("su - staff1 -c 'echo in'") == "in"
    server.start_daemon()
    server.eventually("the shim is back", lambda: server.sh("su - staff1 -c train") == "4096")


def test_a_program_at_its_users_limit_waits_and_heeds_ctrl_c(server):
    server.sh("gpuslice auto on")
    first = server.start_as("student1", "train hold")
    assert server.line_of(first) == "2048"
    impatient, patient = (server.start_as("student1", "train") for _ in range(2))
    assert all("waiting in the queue: user student1" in server.line_of(job) for job in (impatient, patient))
    # Python only notes a signal that comes between the message and the wait and goes on, so it is sent again.
    server.eventually("it has ended", lambda: impatient.send_signal(signal.SIGINT) or impatient.poll() is not None)
    assert impatient.wait(30) != 0 and len(server.status()["waiting"]) == 1
    server.stop_daemon()
    server.start_daemon()
    first.kill()
    assert server.line_of(patient) == "2048"


def test_run_and_a_choice_of_cards_work_as_before(server):
    server.sh("gpuslice auto on")
    assert server.sh("su staff1 -c 'gpuslice run --memory 7Gi -- train'") == "7168"
    assert int(server.sh("gpuslice run --memory 7Gi --without-shim -- train")) > 80_000
    assert server.line_of(server.start_as("staff1", "env CUDA_VISIBLE_DEVICES=1 train hold")) == "4096"
    assert [[own["card"] for own in tenant["slices"]] for tenant in server.status()["tenants"]] == [[1]]
    assert server.sh("su staff1 -c 'GPUSLICE_LEFT=none GPUSLICE_TENANT=/nowhere train'") == "4096"


def test_a_removed_shim_is_put_back_by_the_running_daemon(server):
    server.sh("gpuslice auto on")
    Path("/usr/lib/gpuslice/libgpuslice-auto.so").unlink()
    server.eventually("the shim is back", lambda: server.sh("su - staff1 -c train") == "4096")


def test_no_user_gets_round_roots_daemon_with_their_own(server):
    private = server.attempt("su - staff1 -c 'GPUSLICE_HOME=~/own gpuslice run --memory 100% -- true'")
    assert private.returncode == 125 and "root's gpuslice daemon gives out" in private.stderr
    server.stop_daemon()
    # Longer than a restart takes.
    time.sleep(9)
    assert "root starts it" in server.attempt("su - staff1 -c 'gpuslice status'").stderr
    assert server.attempt("su - staff1 -c 'timeout 30 gpuslice run --wait=1s -- true'").returncode == 125
    job = server.start_as("staff1", "gpuslice run -- train")
    assert "waiting for the machine's daemon" in server.line_of(job)
    server.start_daemon()
    assert server.line_of(job) == "4096"


def test_the_entry_of_an_earlier_release_is_renewed_by_the_next_daemon(server):
    server.sh("gpuslice auto on")
    renewed = PRELOADS.read_text()
    server.stop_daemon()
    PRELOADS.write_text("/usr/lib/gpuslice/libgpuslice-auto.so\n")
    server.start_daemon()
    server.eventually("it is renewed", lambda: PRELOADS.read_text() == renewed)
    assert server.sh("su - staff1 -c train") == "4096"
    server.sh("gpuslice auto off")
    assert not PRELOADS.exists() and not Path("/usr/lib/gpuslice").exists()
