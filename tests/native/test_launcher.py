"""A rank that raises, dies or hangs is named, and no process is left."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ckpttool.native.launcher import Call, RankError, run_ranks

SCRIPT = """
import os, signal, time
from pathlib import Path
from ckpttool.native.launcher import announce

def work(folder, fault):
    rank = os.environ["RANK"]
    announce("working")
    Path(folder, f"{os.getpid()}.pid").touch()
    while len(list(Path(folder).glob("*.pid"))) < 2:
        time.sleep(0.01)
    if rank == "1" and fault == "raise":
        raise KeyError("absent")
    if rank == "1" and fault == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == "0":
        time.sleep(0.05)
        announce("waiting")
    time.sleep(600)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "faulty_ranks.py").write_text(SCRIPT)
    return tmp_path


def living(folder):
    pids = [file.stem for file in folder.glob("*.pid")]
    assert len(pids) == 2
    return [pid for pid in pids if Path("/proc", pid).exists() and ") Z " not in read_stat(pid)]


def read_stat(pid):
    try:
        return Path("/proc", pid, "stat").read_text()
    except OSError:
        return ") Z "


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        ("raise", 120, "rank 1 raised KeyError: 'absent'"),
        ("die", 120, "rank 1 was ended by SIGKILL .* while working"),
        ("hang", 3, "rank 1 made no progress for 3 s while working"),
    ],
)
def test_the_rank_at_fault_is_named(folder, fault, timeout, message):
    with pytest.raises(RankError, match=message):
        run_ranks("faulty_ranks", [Call("work", 2, (str(folder), fault))], timeout=timeout, folder=str(folder))
    assert not living(folder)


def test_ranks_end_with_a_caller_that_is_killed(folder):
    call = (
        f"run_ranks('faulty_ranks', [Call('work', 2, ({str(folder)!r}, 'hang'))], timeout=600, folder={str(folder)!r})"
    )
    (scratch := folder / "scratch").mkdir()
    code = f"from ckpttool.native.launcher import *; {call}"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(scratch)}) as caller:
        try:
            wait_until(lambda: len(list(folder.glob("*.pid"))) == 2)
        finally:
            caller.kill()
    wait_until(lambda: not living(folder))
    assert not list(scratch.glob("ckpttool-*"))
