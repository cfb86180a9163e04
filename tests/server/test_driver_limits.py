"""The memory limit of driver 615, which needs root's cgroups."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from conftest import HERE, SETTINGS

ROUTES = re.findall(r'name: "(\w+)"', (HERE / "../../crates/selftest/src/routes.rs").read_text())
MARGIN_MIB = 64


def use_cards(server, cards):
    server.eventually("all have ended", lambda: not server.status()["tenants"])
    server.stop_daemon()
    server.write("/etc/gpuslice/config.toml", SETTINGS.replace("h100,h100", cards))
    server.start_daemon()


@pytest.fixture(scope="module")
def new_driver(machine):
    use_cards(machine, "h100@615")
    machine.eventually("the trial has passed", lambda: machine.status()["cards"][0]["has_driver_limits"])
    yield
    use_cards(machine, "h100,h100")


class Puppet:
    def __init__(self, server, options):
        self.server = server
        line = f"gpuslice run --name puppet {options} -- gpuslice probe puppet"
        self.process = server.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def take(self, route):
        print("take", route, file=self.process.stdin, flush=True)
        return json.loads(self.server.line_of(self.process))[0]

    def fill(self, route):
        """Whether it is refused before it has taken far more than any quota here."""
        return any(not self.take(route) for _ in range(64))

    def end(self):
        self.process.stdin.close()
        self.process.wait(60)
        self.server.eventually("its slice has ended", lambda: not self.server.status()["tenants"])


def test_each_route_is_held_without_the_shim(new_driver, server):
    assert "shim and driver" in server.sh("gpuslice status")
    unheld = []
    for route in ROUTES:
        puppet = Puppet(server, "--memory 2Gi --without-shim")
        assert puppet.take(route), route
        if not puppet.fill(route):
            unheld.append(route)
        puppet.end()
    # NVIDIA says that its limit does not count this one.
    assert unheld == ["managed"] and len(ROUTES) >= 18


def test_the_limit_follows_a_resize_and_a_restart(new_driver, server):
    def limit_mib():
        return (server.status()["tenants"][0]["slices"][0]["memory_driver_limit_bytes"] or 0) >> 20

    puppet = Puppet(server, "--memory 2Gi --without-shim")
    assert puppet.fill("plain") and limit_mib() == 2048 + MARGIN_MIB
    server.stop_daemon()
    assert not puppet.take("plain")
    server.start_daemon()
    server.sh("gpuslice resize puppet --memory 4Gi")
    server.eventually("the limit has risen", lambda: limit_mib() == 4096 + MARGIN_MIB)
    assert puppet.take("plain") and puppet.fill("plain")
    cgroup = Path(Path(f"/proc/{puppet.process.pid}/cgroup").read_text().split("0::")[1].strip()).name
    puppet.end()
    server.eventually("its cgroup has gone", lambda: not server.sh(f"find /sys/fs/cgroup -name {cgroup}"))


def test_a_slice_grows_past_the_limit_that_it_began_with(new_driver, server):
    grower = server.start("gpuslice run --memory 2Gi --memory-limit 8Gi -- gpuslice probe hold 6000", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert server.line_of(grower) == "true"
    assert server.status()["tenants"][0]["slices"][0]["memory_driver_limit_bytes"] >> 20 > 6000


def test_selftest_finds_the_limit(new_driver, server):
    report = server.sh("gpuslice selftest --simulate h100@615 --only modes --report /run/report.md")
    assert "| The driver's memory limit | ok:" in report, report
