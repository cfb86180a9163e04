"""Follows a first walk of the manual: runs each command of its `console` blocks, and compares the output."""

import re
import time
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
# What differs from run to run: pids, ages, the folder of a log, and a figure of use.
VARYING = [r"(?<=  )\d+(?= +normal)", r"\b\d+s\b", r'"/\S+\.log"', r"\d+%(?= of its)"]
# These can be repeated until what came before has taken effect.
REPEATABLE = ("gpuslice status", "gpuslice pool enable")


def steps(page):
    """Each command, with the output that the page shows for it."""
    blocks = re.findall(r"^```console\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    found = [step.partition("\n")[::2] for step in re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)[1:]]
    assert found, page
    return found


def steady(output):
    return re.sub("|".join(VARYING), "_", output).split()


def follow(page, run):
    """`run` takes a line for the shell, and returns its stdout and stderr together."""
    for command, shown in steps(page):
        deadline = time.monotonic() + 60
        output = run(command)
        while steady(output) != steady(shown) and command.startswith(REPEATABLE) and time.monotonic() < deadline:
            time.sleep(0.3)
            output = run(command)
        assert steady(output) == steady(shown), f"$ {command}\n{output}"
