"""Which names in a pickle are known to be safe to call, and which are known to be dangerous."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from typing import Any

from ckpttool.adapter import Finding, Global, Instance, Report, Tensor, faults, map_tree, nodes_in, shorten, walk

_DANGEROUS_MODULES = re.compile(
    r"""os|posix|nt|subprocess|_posixsubprocess|popen2|pty|shutil|tempfile|sys|_?ctypes
    |runpy|importlib|imp|pkgutil|zipimport|_?pickle|marshal|shelve|pip|venv|ensurepip
    |code|codeop|pdb|bdb|cProfile|profile|timeit|trace|pydoc|webbrowser|__builtins__
    |_?socket|socketserver|ssl|urllib3?|http|xmlrpc|requests|aiohttp|httpx|ftplib|smtplib|telnetlib|asyncio""",
    re.VERBOSE,
)
_DANGEROUS_NAMES = re.compile(
    r"""builtins\.(eval|exec|execfile|compile|open|file|__import__|breakpoint|input|apply|globals|locals|vars|exit|quit)
    |_?io\.(open|FileIO)|codecs\.open|_?operator\.methodcaller|numpy\.(load|testing\._private\.utils\.runstring)
    |torch\.(load|serialization\.load|hub\.load|hub\.download_url_to_file|utils\.collect_env\.run)""",
    re.VERBOSE,
)
_SAFE_CALLS = re.compile(
    r"""builtins\.(set|frozenset|list|tuple|dict|int|float|complex|bool|str|bytes|bytearray|slice|range|object)
    |collections\.(OrderedDict|Counter|defaultdict|deque)
    |datetime\.(datetime|date|time|timedelta|timezone)|decimal\.Decimal|fractions\.Fraction
    |pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path|types\.SimpleNamespace|argparse\.Namespace|signal\.Signals
    |numpy\.(dtype|ndarray)|numpy\._?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer)
    |random\.Random|array\.array|re\._compile|torch\.(_C\.)?Generator
    |torch\.(Size|device)|torch\.serialization\._get_layout|torch\._utils\._rebuild_\w+|torch\.jit\._pickle\.\w+
    |torch\.distributed\._?tensor\.(_dtensor_spec|placement_types)\.(TensorMeta|ShardOrderEntry)
    |torch\.torch_version\.TorchVersion|torch\.nn\.parameter\.Parameter""",
    re.VERBOSE,
)
_ENUMS = re.compile(
    r"""(transformers\.(trainer_utils|training_args|debug_utils|utils\.generic|utils\.quantization_config)
    |sentence_transformers\.(base\.sampler|training_args)
    |accelerate\.utils\.dataclasses|peft\.utils\.peft_types|megatron\.[\w.]*enums
    |deepspeed\.runtime\.zero\.(config|offload_config)|(pytorch_lightning|lightning\.pytorch)\.trainer\.states
    |torch\.distributed\.checkpoint\.(metadata|planner)|torch\.distributed\.fsdp\.api)\._?[A-Z]\w*""",
    re.VERBOSE,
)
_NUMPY_RANDOM = re.compile(
    r"""numpy\.random\.(_pickle\.__(generator|bit_generator|randomstate)_ctor
    |_?bit_generator\.(__pyx_unpickle_)?(Seedless)?SeedSequence
    |_?(mt19937|pcg64|philox|sfc64)\.(MT19937|PCG64|PCG64DXSM|Philox|SFC64))""",
    re.VERBOSE,
)
RECONSTRUCTOR = Global("copyreg", "_reconstructor")
FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")


@lru_cache(maxsize=256)
def require_harmless(name: Global) -> Global:
    # A dotted name reaches anything that the module imports, as in `torch.serialization` and `os.system`.
    reached = [name.module.partition(".")[0], *name.name.split(".")[:-1]]
    if _DANGEROUS_NAMES.fullmatch(str(name)) or any(map(_DANGEROUS_MODULES.fullmatch, reached)):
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
    if node.how == "new" and maker.module.partition(".")[0] not in sys.stdlib_module_names and _only_numbers(args):
        return True  # A namedtuple. With text, a `__new__` such as numpy.memmap's could be given a path.
    if _NUMPY_RANDOM.fullmatch(str(maker)):
        # These call their arguments.
        names = (arg.maker if isinstance(arg, Instance) else arg for arg in args)
        return all(isinstance(name, str | int | None) or _is_numpy_random(name) for name in names)
    if maker == RECONSTRUCTOR:
        return len(args) == 3 and isinstance(args[1], Global) and bool(_SAFE_CALLS.fullmatch(str(args[1])))
    if maker == FROM_TYPE:
        return len(args) == 4 and isinstance(args[0], Global) and bool(_SAFE_CALLS.fullmatch(str(args[0])))
    return bool(_SAFE_CALLS.fullmatch(str(maker)) or (len(args) == 1 and plain and _ENUMS.fullmatch(str(maker))))


def _is_numpy_random(name: object) -> bool:
    return isinstance(name, Global) and bool(_NUMPY_RANDOM.fullmatch(str(name)))


def _only_numbers(args: tuple[Any, ...]) -> bool:
    return all(type(node) in (tuple, list) or isinstance(node, int | float | Tensor | None) for _, node in walk(args))


def call_findings(objects: list[Instance], file: object) -> list[Finding]:
    names = sorted({node.class_name for node in objects if not is_safe(node)})
    return [faults.UNKNOWN_CALL.finding(f"loading its pickle would call {shorten(names)}", file=file)] if names else []


def drop_unsafe_calls(tree: Any, report: Report, keep_calls: bool, *, needed: bool) -> Any:
    """The tree with None in place of each call that is not known to be safe, which is a loss if it is `needed`."""
    unknown = [node for node in nodes_in(tree, Instance) if not is_safe(node)]
    if not unknown:
        return tree
    names = shorten(sorted({node.class_name for node in unknown}))
    if keep_calls:
        report.add("note", f"kept calls of {names}, which whoever loads the output will run")
        return tree
    message = f"objects made by {names} would become None, since those calls are not known to be safe"
    if needed:
        report.lose(message, "If you trust the source, --keep-calls keeps them.")
    else:
        report.add("dropped", f"{message}; --keep-calls keeps them")
    return map_tree(tree, lambda node: None if isinstance(node, Instance) and not is_safe(node) else node)
