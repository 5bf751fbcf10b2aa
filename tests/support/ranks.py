"""Running a script's functions on several gloo ranks, on loopback.

    first, second = run_ranks(ORACLES / "fsdp.py", Call("save", 2, folder), Call("load", 3, folder))

One subprocess imports torch and the script once, and forks the ranks of each call in turn. A function runs with the
process group ready, gets its arguments as JSON (paths as text) and returns JSON. Each call's result is a list by rank.
With 0 ranks the function runs in one process with no group.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

ORACLES = Path(__file__).parent.parent / "oracles"


class Call:
    def __init__(self, function, ranks, *arguments, **keywords):
        self.function, self.ranks, self.arguments, self.keywords = function, ranks, arguments, keywords


def run_ranks(script, *calls, timeout=900):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "calls.json").write_text(json.dumps([vars(call) for call in calls], default=str))
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(script), scratch],
            env={**os.environ, **loopback, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        assert process.returncode == 0, output[-8000:]
        return [
            [json.loads(Path(scratch, f"{number}-{rank}.json").read_text()) for rank in range(call.ranks or 1)]
            for number, call in enumerate(calls)
        ]


def _run_rank(function, call, rank, stem):
    import torch.distributed as dist

    if count := call["ranks"]:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        store = f"file://{stem}.store"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=timedelta(minutes=5))
    result = function(*call["arguments"], **call["keywords"])
    Path(f"{stem}-{rank}.json").write_text(json.dumps(result))
    if count and dist.is_initialized():
        dist.barrier()


def _fork(*arguments):
    if child := os.fork():
        return child
    status = 1
    try:
        _run_rank(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _main(script, scratch):
    import torch.distributed  # noqa: F401

    sys.path.insert(0, str(Path(script).parent))
    functions = vars(importlib.import_module(Path(script).stem))
    for number, call in enumerate(json.loads(Path(scratch, "calls.json").read_text())):
        stem = Path(scratch, str(number))
        children = {_fork(functions[call["function"]], call, rank, stem) for rank in range(call["ranks"] or 1)}
        while children:
            child, status = os.wait()
            if child in children:
                children.remove(child)
                if status:
                    for other in children:
                        os.kill(other, signal.SIGKILL)
                    sys.exit(f"call {number}, {call['function']} on {call['ranks']} ranks, failed")


if __name__ == "__main__":
    _main(*sys.argv[1:])
