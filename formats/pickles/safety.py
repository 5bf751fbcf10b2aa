"""Which names in a pickle are known to be safe to call, and which are known to be dangerous."""

from __future__ import annotations

import re
from typing import Any

from ckpttool.adapter import Finding, Global, Instance, Report, faults, rebuilt, some, walk

_DANGEROUS_MODULES = frozenset(
    [
        "os",
        "posix",
        "nt",
        "subprocess",
        "_posixsubprocess",
        "commands",
        "popen2",
        "pty",
        "shutil",
        "socket",
        "_socket",
        "ssl",
        "sys",
        "runpy",
        "importlib",
        "imp",
        "pkgutil",
        "zipimport",
        "pickle",
        "_pickle",
        "marshal",
        "shelve",
        "ctypes",
        "_ctypes",
        "code",
        "codeop",
        "pdb",
        "bdb",
        "cProfile",
        "profile",
        "timeit",
        "trace",
        "pydoc",
        "webbrowser",
        "urllib",
        "urllib2",
        "urllib3",
        "http",
        "httplib",
        "requests",
        "aiohttp",
        "httpx",
        "ftplib",
        "smtplib",
        "telnetlib",
        "asyncio",
        "pip",
        "venv",
        "ensurepip",
        "tempfile",
    ]
)
_DANGEROUS_NAMES = frozenset(
    {
        *(
            f"builtins.{name}"
            for name in [
                "eval",
                "exec",
                "execfile",
                "compile",
                "open",
                "file",
                "__import__",
                "breakpoint",
                "input",
                "apply",
            ]
        ),
        *(f"builtins.{name}" for name in ["globals", "locals", "vars", "exit", "quit"]),
        *(
            "io.open",
            "_io.open",
            "_io.FileIO",
            "io.FileIO",
            "codecs.open",
            "operator.methodcaller",
            "_operator.methodcaller",
        ),
        *("numpy.load", "numpy.testing._private.utils.runstring", "torch.load", "torch.serialization.load"),
        *("torch.hub.load", "torch.hub.download_url_to_file", "torch.utils.collect_env.run"),
    }
)
_SAFE_CALLS = re.compile(
    r"""builtins\.(set|frozenset|list|tuple|dict|int|float|complex|bool|str|bytes|bytearray|slice|range|object)
    |collections\.(OrderedDict|Counter|defaultdict|deque)
    |datetime\.(datetime|date|time|timedelta|timezone)|decimal\.Decimal|fractions\.Fraction
    |pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path|types\.SimpleNamespace|argparse\.Namespace|signal\.Signals
    |numpy\.(dtype|ndarray)|numpy\._?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer)
    |torch\.(Size|device)|torch\.serialization\._get_layout|torch\._utils\._rebuild_\w+|torch\.jit\._pickle\.\w+
    |torch\.distributed\._?tensor\.(_dtensor_spec|placement_types)\.(TensorMeta|ShardOrderEntry)
    |torch\.torch_version\.TorchVersion|torch\.nn\.parameter\.Parameter""",
    re.VERBOSE,
)
_ENUMS = re.compile(
    r"""(transformers\.(trainer_utils|training_args|debug_utils|utils\.generic|utils\.quantization_config)
    |accelerate\.utils\.dataclasses|peft\.utils\.peft_types|megatron\.[\w.]*enums
    |deepspeed\.runtime\.zero\.(config|offload_config)|(pytorch_lightning|lightning\.pytorch)\.trainer\.states
    |torch\.distributed\.checkpoint\.(metadata|planner)|torch\.distributed\.fsdp\.api)\._?[A-Z]\w*""",
    re.VERBOSE,
)
RECONSTRUCTOR = Global("copyreg", "_reconstructor")
FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")


def require_harmless(name: Global) -> Global:
    # A dotted name reaches anything that the module imports, as in `torch.serialization` and `os.system`.
    reached = [name.module.partition(".")[0], *name.name.split(".")[:-1]]
    if str(name) in _DANGEROUS_NAMES or _DANGEROUS_MODULES.intersection(reached) or "__builtins__" in reached:
        raise faults.UNSAFE_PICKLE.error(f"its pickle is unsafe: loading it would call {name}")
    return name


def is_safe(node: Instance) -> bool:
    """Whether unpickling this object only makes data, as far as can be told without its class."""
    maker, args = node.maker, node.args
    if not isinstance(maker, Global):
        return False
    plain = all(isinstance(arg, str | int | float) or arg is None for arg in args)
    if node.how == "external" or (node.how == "new" and not args):
        return True
    if maker == RECONSTRUCTOR:
        return len(args) == 3 and isinstance(args[1], Global) and bool(_SAFE_CALLS.fullmatch(str(args[1])))
    if maker == FROM_TYPE:
        return len(args) == 4 and isinstance(args[0], Global) and bool(_SAFE_CALLS.fullmatch(str(args[0])))
    return bool(_SAFE_CALLS.fullmatch(str(maker)) or (len(args) == 1 and plain and _ENUMS.fullmatch(str(maker))))


def call_findings(objects: list[Instance], file: object) -> list[Finding]:
    names = sorted({node.class_name for node in objects if not is_safe(node)})
    return [faults.UNKNOWN_CALL.finding(f"loading its pickle would call {some(names)}", file=file)] if names else []


def fit_to_write(tree: Any, report: Report, keep_calls: bool) -> Any:
    """The tree with None in place of each call that is not known to be safe."""
    unknown = [node for _, node in walk(tree) if isinstance(node, Instance) and not is_safe(node)]
    if not unknown:
        return tree
    names = some(sorted({node.class_name for node in unknown}))
    if keep_calls:
        report.add("note", f"kept calls of {names}, which whoever loads the output will run")
        return tree
    report.add("dropped", f"calls of {names}, which are not known to be safe; --keep-calls keeps them")
    return rebuilt(tree, lambda node: None if isinstance(node, Instance) and not is_safe(node) else node)
