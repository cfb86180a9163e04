#!/usr/bin/env python3
"""shared_server.py GPUSLICE [fairness|handover|waiters|crowd|frozen|history|growth]...: measures a daemon with simulated cards.

It needs root, to act as several users and to mount a disk.
"""

import contextlib
import json
import os
import random
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

USERS = range(61_020, 61_024)
DAY = 86_400


class Machine:
    def __init__(self, home: Path, options: str) -> None:
        self.home, self.options = home, options
        self.binary = str(shutil.copy(sys.argv[1], home))
        self.environment = {"GPUSLICE_HOME": str(home), "PATH": os.defpath}
        self.started: list[subprocess.Popen[bytes]] = []
        self.daemon = self.start_daemon()

    def start(self, words: str, *more: str, **options: Any) -> subprocess.Popen[bytes]:
        command = [self.binary, *words.split(), *more]
        self.started.append(subprocess.Popen(command, env=self.environment, stderr=subprocess.DEVNULL, **options))
        return self.started[-1]

    def start_daemon(self) -> subprocess.Popen[bytes]:
        daemon = self.start(f"daemon {self.options}")
        while self.start("status", stdout=subprocess.DEVNULL).wait():
            time.sleep(0.01)
        return daemon

    def ask(self, words: str) -> Any:
        return json.loads(self.start(f"{words} --json", stdout=subprocess.PIPE).communicate()[0])

    def waiting(self) -> list[int]:
        return [user["waiting"] for user in self.ask("status")["users"]]

    def await_waiting(self, count: int) -> None:
        while sum(self.waiting()) < count:
            time.sleep(0.02)


@contextlib.contextmanager
def machine(cards: str, disk: str | None = None) -> Iterator[Machine]:
    """Its runtime folder is on a tmpfs, as that of root's daemon is."""
    with tempfile.TemporaryDirectory(dir=disk) as home, tempfile.TemporaryDirectory(dir="/dev/shm") as runtime:
        os.chmod(home, 0o755)
        os.chmod(runtime, 0o755)
        own = Machine(Path(home), f"--simulate {cards} --runtime-folder {runtime}")
        try:
            yield own
        finally:
            for process in own.started:
                process.kill()
                process.wait()


def fairness() -> None:
    """200 jobs of four users, each user's with its own size and length. The daemon is killed midway."""
    with machine("h100,h100,h100,h100") as node:
        gate = node.start("run --cards 4 --memory 100% -- sleep 600")
        while not node.ask("status")["tenants"]:
            time.sleep(0.02)
        kinds = zip(USERS, [(50, 2.5), (25, 5), (50, 4), (30, 5)], strict=True)
        jobs = [
            node.start(f"run --wait --memory {percent}% -- sleep {seconds}", user=user, cwd="/")
            for user, (percent, seconds) in kinds
            for _ in range(50)
        ]
        node.await_waiting(200)
        gate.kill()
        is_killed, fullest = False, 0.0
        while min(waiting := node.waiting()[1 - is_killed :]) > 0:
            cards = node.ask("status")["cards"]
            fullest = max(fullest, *(card["memory_booked_bytes"] / card["memory_bookable_bytes"] for card in cards))
            if not is_killed and sum(waiting) < 120:
                node.daemon.kill()
                node.daemon.wait()
                node.daemon, is_killed = node.start_daemon(), True
            time.sleep(0.1)
        hours = [line["gib_hours_booked"] for line in node.ask("usage") if line["user"] != "root"]
        failed = sum(job.wait() != 0 for job in jobs)
        ran = len(node.ask("usage --by tenant")) - 4
        print(f"fairness: {ran} ran, {failed} failed, the fullest card at {fullest:.0%}")
        print(f"fairness: while all waited, the most that a user booked was {max(hours) / min(hours):.3f} of the least")


def handover() -> None:
    """From a job's last instruction to the next one's first."""
    with machine("h100") as node:
        script, out = "date +%s%N; sleep 0.2; exec date +%s%N", node.home / "times"
        with out.open("ab") as times:
            for job in [node.start("run --wait --memory 100% -- sh -c", script, stdout=times) for _ in range(60)]:
                job.wait()
        stamps = [int(line) / 1e6 for line in out.read_text().split()]
        gaps = sorted(start - end for end, start in zip(stamps[1::2], stamps[2::2], strict=False))
        print(f"handover: median {statistics.median(gaps):.1f} ms, longest {gaps[-1]:.1f} ms")


def waiters() -> None:
    with machine("h100") as node:
        node.start("run --memory 100% -- sleep 3600")
        while not node.ask("status")["tenants"]:
            time.sleep(0.02)
        daemon, queued = Path(f"/proc/{node.daemon.pid}"), 0

        def busy() -> int:
            return sum(int(thread.read_text().split()[0]) for thread in daemon.glob("task/*/schedstat"))

        for count in 0, 1000, 5000, 10_000:
            while queued < count:
                for _ in range(250):
                    node.start("run --wait --memory 1Gi -- true")
                node.await_waiting(queued := queued + 250)
            before = busy()
            time.sleep(20)
            resident = int((daemon / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
            print(f"waiters: {count} take {(busy() - before) / 20e9:.2%} of a core, and the daemon {resident:.1f} MiB")
        for _ in range(3):
            began = time.monotonic()
            code = node.start("run --wait --memory 1Gi -- true").wait()
            print(f"waiters: one more exits with {code} in {(time.monotonic() - began) * 1e3:.0f} ms")


def time_status(node: Machine) -> str:
    times = []
    for _ in range(100):
        began = time.monotonic()
        node.start("status", stdout=subprocess.DEVNULL).wait()
        times.append((time.monotonic() - began) * 1e3)
        time.sleep(0.05)
    return f"median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms"


def crowd() -> None:
    """Twenty tenants on each of 16 cards, each with a context."""
    with machine(",".join(["h100"] * 16)) as node:
        for _ in range(16):
            words = f"run --memory 2Gi --core 5 -- {node.binary} probe hold 1"
            for job in [node.start(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(20)]:
                assert job.stdout and job.stdout.readline()
        time.sleep(5)
        print(f"crowd: status with {len(node.ask('status')['tenants'])} tenants: {time_status(node)}")


def frozen() -> None:
    """The state folder is on a file system that takes no write."""
    with tempfile.TemporaryDirectory() as disk, tempfile.NamedTemporaryFile() as image, machine("h100") as driver:
        image.truncate(1 << 30)
        subprocess.run(["mkfs.ext4", "-q", image.name], check=True)
        subprocess.run(["mount", "-o", "loop", image.name, disk], check=True)
        with contextlib.ExitStack() as stack:
            stack.callback(subprocess.run, ["umount", "-l", disk])
            node = stack.enter_context(machine("h100", disk))
            # A simulator of its own would freeze with the disk.
            node.daemon.terminate()
            node.daemon.wait()
            node.environment["LD_LIBRARY_PATH"] = driver.ask("status")["simulator"]
            node.options = node.options.removeprefix("--simulate h100")
            node.daemon = node.start_daemon()
            subprocess.run(["fsfreeze", "--freeze", disk], check=True)
            stack.callback(subprocess.run, ["fsfreeze", "--unfreeze", disk])
            began = time.monotonic()
            node.start(f"run --core 20 --time 6s -- {node.binary} worker load mid", stdout=subprocess.DEVNULL).wait(60)
            print(f"frozen: a busy job with a limit of 6 s ends after {time.monotonic() - began:.2f} s")
            print(f"frozen: status: {time_status(node)}")


def history() -> None:
    """A made-up year: a million tenants, and 50 users on 8 cards in every hour."""
    with machine("h100") as node:
        node.start("run -- true").wait()
        node.ask("usage")
        now, chance = int(time.time()), random.Random(1)
        with contextlib.closing(sqlite3.connect(node.home / "history.db")) as database, database:
            ends = ((number, chance.randrange(50), now - chance.randrange(365 * DAY)) for number in range(1_000_000))
            database.executemany(
                "INSERT INTO slices VALUES (?, 'job', ?, ?, 0, 'python', ?, ?, 1, 1, 1, 1, 1, 1, 1, 1)",
                ((number, uid, f"user{uid}", end - 600, end) for number, uid, end in ends),
            )
            for width, kept in (60, 2 * DAY), (3600, 365 * DAY), (DAY, 365 * DAY):
                starts = range((now - kept) // width * width, now, width)
                database.executemany(
                    "INSERT INTO spans VALUES (?, ?, ?, ?, ?, 1, 1, 1, 1, 1, 1, 1)",
                    ((width, at, uid, f"user{uid}", card) for at in starts for uid in range(1, 51) for card in range(8)),
                )
        for by in "user", "card", "tenant":
            began = time.monotonic()
            node.ask(f"usage --since 365d --by {by}")
            print(f"history: a year by {by} in {time.monotonic() - began:.2f} s")


def growth() -> None:
    """One allocation of a block at a time: within a booking, within one that may grow, and beyond it."""
    with machine("h100") as node:
        source, program = Path(__file__).parent / "../tests/e2e/programs/grower.c", str(node.home / "grower")
        subprocess.run(["cc", "-O1", "-std=gnu17", source, "-o", program, "-ldl"], check=True)
        for options in "--memory 60Gi", "--memory 60Gi --memory-limit 70Gi", "--memory 1Gi --memory-limit 70Gi":
            job = node.start(f"run {options} --", program, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            answers = [json.loads(line) for line in job.communicate(b"1024\n" + b"128\n" * 400)[0].splitlines()[1:]]
            assert not any(code for code, _, _ in answers)
            micros = sorted(figure for _, _, figure in answers)
            print(f"growth: {options}: median {micros[200]} us, 99th percentile {micros[395]} us, longest {micros[-1]} us")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (fairness, handover, waiters, crowd, frozen, history, growth)}
    for name in sys.argv[2:] or measures:
        measures[name]()
