#!/usr/bin/env python3
"""shared_server.py GPUSLICE [fairness|handover|waiters|history]...: measures the queue and the history on simulated cards.

It needs root, to act as several users.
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
    def __init__(self, home: Path, cards: str) -> None:
        self.home, self.cards = home, cards
        self.binary = str(shutil.copy(sys.argv[1], home))
        self.environment = {"GPUSLICE_HOME": str(home), "PATH": os.defpath}
        self.started: list[subprocess.Popen[bytes]] = []
        self.daemon = self.start_daemon()

    def start(self, words: str, *more: str, **options: Any) -> subprocess.Popen[bytes]:
        command = [self.binary, *words.split(), *more]
        self.started.append(subprocess.Popen(command, env=self.environment, stderr=subprocess.DEVNULL, **options))
        return self.started[-1]

    def start_daemon(self) -> subprocess.Popen[bytes]:
        daemon = self.start(f"daemon --simulate {self.cards}")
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
def machine(cards: str) -> Iterator[Machine]:
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        own = Machine(Path(home), cards)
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
        began = time.monotonic()
        code = node.start("run --wait --memory 1Gi -- true").wait()
        print(f"waiters: one more exits with {code} in {(time.monotonic() - began) * 1e3:.0f} ms")


def history() -> None:
    """A made-up year: a million tenants, and 50 users on 8 cards in every hour."""
    with machine("h100") as node:
        node.start("run -- true").wait()
        node.ask("usage")
        now, chance = int(time.time()), random.Random(1)
        with contextlib.closing(sqlite3.connect(node.home / "history.db")) as database, database:
            ends = ((number, chance.randrange(50), now - chance.randrange(365 * DAY)) for number in range(1_000_000))
            database.executemany(
                "INSERT INTO slices VALUES (?, 'job', ?, ?, 0, 'python', ?, ?, 1, 1, 1, 1, 1, 1)",
                ((number, uid, f"user{uid}", end - 600, end) for number, uid, end in ends),
            )
            for width, kept in (60, 2 * DAY), (3600, 365 * DAY), (DAY, 365 * DAY):
                starts = range((now - kept) // width * width, now, width)
                database.executemany(
                    "INSERT INTO spans VALUES (?, ?, ?, ?, ?, 1, 1, 1, 1, 1, 1)",
                    ((width, at, uid, f"user{uid}", card) for at in starts for uid in range(1, 51) for card in range(8)),
                )
        for by in "user", "card", "tenant":
            began = time.monotonic()
            node.ask(f"usage --since 365d --by {by}")
            print(f"history: a year by {by} in {time.monotonic() - began:.2f} s")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (fairness, handover, waiters, history)}
    for name in sys.argv[2:] or measures:
        measures[name]()
