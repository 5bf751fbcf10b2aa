"""Running functions on local ranks, on loopback.

One supervisor imports the functions' module once, and forks the ranks of each call in turn. They all hold a pipe from
the caller, and end when it closes, so that none outlives even a caller that is killed.
"""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..errors import CkptError, UnsupportedError

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
_POLL_SECONDS = 0.02
_START = "import sys; from ckpttool.native.launcher import supervise; supervise(sys.argv[1])"
_activity_file: Path | None = None


class Call(NamedTuple):
    function: str
    ranks: int
    """With 0 it runs in one process that has no process group."""
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = {}


class RankError(CkptError):
    """A rank raised an exception, died or hung."""

    def __init__(self, rank: int, doing: str, what: str, *, raised: bool = False, log: str = "") -> None:
        super().__init__(f"rank {rank} {what}" if raised else f"rank {rank} {what} while {doing}")
        self.doing, self.raised, self.log = doing, raised, log


class _Launch(NamedTuple):
    module: str
    preload: Sequence[str]
    path: list[str]
    timeout: float
    backend: str
    calls: list[tuple[str, int]]


def run_ranks(
    module: str,
    calls: Sequence[Call],
    *,
    timeout: float,
    preload: Sequence[str] = (),
    folder: str | None = None,
    backend: str = "gloo",
) -> list[list[Any]]:
    """Each call's results by rank. `timeout` is for the time between two calls of `announce` on any of the ranks.

    `folder` is searched for `module` first. The modules in `preload` are imported once for all ranks too.
    """
    if not hasattr(os, "fork"):
        raise UnsupportedError("local ranks need Linux or macOS")
    with tempfile.TemporaryDirectory(prefix="ckpttool-ranks-") as name:
        scratch, path = Path(name), [*filter(None, [folder]), *sys.path]
        _write(scratch / "launch", _Launch(module, preload, path, timeout, backend, [call[:2] for call in calls]))
        for number, call in enumerate(calls):
            _write(scratch / f"{number}.call", (call.arguments, dict(call.keywords)))
        with open(scratch / "log", "wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, name],
                env={**os.environ, **_ENVIRONMENT, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        with process:
            try:
                process.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            output = (scratch / "log").read_text(errors="replace")[-8000:]
            if (scratch / "failure").exists():
                rank, doing, what, raised = _read(scratch / "failure")
                raise RankError(rank, doing, what, raised=raised, log=output)
            last = output.strip().rpartition("\n")[2]
            raise CkptError(f"the process that starts the ranks {_ending(process.returncode)}: {last[:400]}")
        return [[_read(scratch / f"{n}-{r}.result") for r in range(call.ranks or 1)] for n, call in enumerate(calls)]


def announce(doing: str) -> None:
    """Say what this rank is starting on. It shows that the rank is alive, and completes "... while"."""
    if _activity_file is not None:
        _activity_file.write_text(doing)


def supervise(name: str) -> None:
    scratch = Path(name)
    _end_with_caller(scratch)
    launch: _Launch = _read(scratch / "launch")
    sys.path[:] = launch.path
    # A process that has touched CUDA cannot fork, and importing a framework may touch it.
    if launch.backend == "gloo":
        for module in ("torch.distributed", launch.module, *launch.preload):
            import_module(module)
    for number, (function, count) in enumerate(launch.calls):
        stem, ranks = scratch / str(number), {}
        for rank in range(count or 1):
            Path(f"{stem}-{rank}.doing").write_text("starting")
            ranks[os.fork() or _run_rank(launch, function, stem, rank, count)] = rank
        if failure := _first_failure(ranks, stem, launch.timeout):
            _write(scratch / "failure", failure)
            for pid in ranks:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            os._exit(1)
    os._exit(0)


def _end_with_caller(scratch: Path) -> None:
    def watch() -> None:
        os.read(0, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _first_failure(ranks: dict[int, int], stem: Path, timeout: float) -> tuple[int, str, str, bool] | None:
    """Wait for the ranks, and take each that ends out of `ranks`."""

    def file(rank: int, kind: str) -> Path:
        return Path(f"{stem}-{rank}.{kind}")

    everyone = list(ranks.values())
    while ranks:
        time.sleep(_POLL_SECONDS)
        ended = {pid: status for pid, status in (os.waitpid(pid, os.WNOHANG) for pid in ranks) if pid}
        codes = {ranks.pop(pid): os.waitstatus_to_exitcode(status) for pid, status in ended.items()}
        # The others fail too when they lose a rank, so the cause is one that died silently, or the first to raise.
        for rank, code in codes.items():
            if not file(rank, "error").exists() and (code or not file(rank, "result").exists()):
                return rank, file(rank, "doing").read_text(), _ending(code), False
        if any(codes.values()):
            errors = [(*_read(file(rank, "error")), rank) for rank in everyone if file(rank, "error").exists()]
            _, error, rank = min(errors)
            return rank, file(rank, "doing").read_text(), f"raised {error}", True
        heard = {rank: file(rank, "doing").stat().st_mtime for rank in ranks.values()}
        if heard and time.time() - max(heard.values()) > timeout:
            rank = min(heard, key=heard.__getitem__)
            return rank, file(rank, "doing").read_text(), f"made no progress for {timeout:g} s", False
    return None


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was ended by {signal.Signals(-code).name}" + " (the usual cause is lack of memory)" * (code == -9)


def _run_rank(launch: _Launch, function: str, stem: Path, rank: int, count: int) -> NoReturn:
    global _activity_file
    _activity_file, status = Path(f"{stem}-{rank}.doing"), 1
    try:
        _end_with_caller(stem.parent)
        dist = import_module("torch.distributed")
        if count:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
            patience, store = timedelta(seconds=2 * launch.timeout), f"file://{stem}.store"
            dist.init_process_group(launch.backend, init_method=store, rank=rank, world_size=count, timeout=patience)
        arguments, keywords = _read(Path(f"{stem}.call"))
        _write(Path(f"{stem}-{rank}.result"), getattr(import_module(launch.module), function)(*arguments, **keywords))
        announce("finishing")
        if count and dist.is_initialized():
            dist.barrier()
        status = 0
    except BaseException as error:
        traceback.print_exc()
        # torch.distributed.checkpoint wraps each rank's exception, with its whole traceback.
        cause = next((pair[0] for pair in getattr(error, "failures", {}).values()), error)
        message = f"{type(cause).__name__}: {' '.join(str(cause).split())[:400]}"
        _write(Path(f"{stem}-{rank}.error"), (time.time(), message))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _write(path: Path, value: Any) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with open(partial, "wb") as file:
        pickle.dump(value, file)
    partial.rename(path)


def _read(path: Path) -> Any:
    """Only what `_write` wrote, in a folder that is this user's alone."""
    with open(path, "rb") as file:
        return pickle.load(file)
