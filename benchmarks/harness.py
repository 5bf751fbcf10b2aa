"""Timing commands side by side.

A suite is a module `suite_<name>.py` with `cases(folder, scale)`, which makes its input in `folder` and yields `Case`s.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

Command = Sequence[object]
OURS = "ckpttool"

# A child's peak memory starts at its parent's, so a bare interpreter forks each command and reports its usage.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[2], sys.argv[2:]), 0)
seconds = time.perf_counter() - start
read = open("/proc/self/io").read().split()[1] if os.path.exists("/proc/self/io") else 0
open(sys.argv[1], "w").write(f"{seconds} {usage.ru_maxrss} {read}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def ckpttool(*arguments: object) -> Command:
    return [Path(sys.executable).with_name("ckpttool"), *arguments]


def python(script: str, *arguments: object) -> Command:
    return [sys.executable, "-c", script, *arguments]


class Peer(NamedTuple):
    """The target is to take `at_most` times the peer's time, or to be `faster` times faster."""

    command: Command
    at_most: float | None = None
    faster: float | None = None


class Case(NamedTuple):
    title: str
    ours: Command
    peers: Mapping[str, Peer]
    output: Path | None = None
    """Removed before each run of any command."""
    memory_mib: int | None = 200
    before: Callable[[], None] | None = None
    """Called before each run, outside the timing."""


class Measure(NamedTuple):
    seconds: float
    mib: float
    bytes_read: float


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def measure(command: Command) -> Measure:
    with tempfile.NamedTemporaryFile("r") as result:
        launch = [sys.executable, "-SI", "-c", _LAUNCHER, result.name, *map(str, command)]
        done = subprocess.run(launch, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{list(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        seconds, peak, read = map(float, result.read().split())
    return Measure(seconds, peak / (1 << (20 if sys.platform == "darwin" else 10)), read)


def compare(case: Case, rounds: int) -> dict[str, Measure]:
    """The median time and the highest memory of each command, over interleaved rounds."""
    commands = {OURS: case.ours, **{name: peer.command for name, peer in case.peers.items()}}
    runs: dict[str, list[Measure]] = {name: [] for name in commands}
    os.sync()
    for _ in range(rounds):
        for name, command in commands.items():
            if case.before:
                case.before()
            runs[name].append(measure(command))
            if case.output:
                remove(case.output)
    return {
        name: Measure(median(run.seconds for run in found), max(run.mib for run in found), found[-1].bytes_read)
        for name, found in runs.items()
    }


def rows(case: Case, results: Mapping[str, Measure]) -> list[list[str]]:
    ours = results[OURS]
    is_over = case.memory_mib is not None and ours.mib >= case.memory_mib
    memory = f"{ours.mib:.0f} MiB" + f" (**over {case.memory_mib}**)" * is_over
    table = []
    for name, peer in case.peers.items():
        theirs, ratio = results[name], ours.seconds / results[name].seconds
        found = (
            f"{1 / ratio:.1f}x faster"
            if peer.faster or (ratio < 0.5 and not peer.at_most)
            else f"{ratio:.2f}x its time"
        )
        target = f"{peer.faster:g}x faster" if peer.faster else f"{peer.at_most:g}x or less" if peer.at_most else ""
        missed = ratio > (1 / peer.faster if peer.faster else peer.at_most or ratio)
        table.append([name, f"{theirs.seconds:.2f} s, {theirs.mib:.0f} MiB", found, target + " (**missed**)" * missed])
    first = [case.title, f"{ours.seconds:.2f} s, {memory}", f"{ours.bytes_read / 1e9:.2f}"]
    return [[*(first if index == 0 else [""] * 3), *row] for index, row in enumerate(table or [[""] * 4])]
