"""Running a script's functions on several gloo ranks, on loopback.

    first, second = run_ranks(ORACLES / "fsdp.py", Call("save", 2, folder), Call("load", 3, folder))

It is the launcher of `verify --native`. A function runs with the process group ready, gets its arguments as JSON (paths
as text) and returns JSON. Each call's result is a list by rank. With 0 ranks it runs in one process with no group.
"""

import json
from pathlib import Path

from ckpttool.native import launcher

ORACLES = Path(__file__).parent.parent / "oracles"


class Call:
    def __init__(self, function, ranks, *arguments, **keywords):
        self.function, self.ranks, self.arguments, self.keywords = function, ranks, arguments, keywords


def run_ranks(script, *calls, timeout=900):
    plain = [launcher.Call(**call) for call in json.loads(json.dumps([vars(call) for call in calls], default=str))]
    try:
        results = launcher.run_ranks(Path(script).stem, plain, timeout=timeout, folder=str(Path(script).parent))
    except launcher.RankError as error:
        raise AssertionError(error.log) from error
    return json.loads(json.dumps(results))
