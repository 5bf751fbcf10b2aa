"""Split rules: TOML that says how each tensor is shared among tensor-parallel ranks, and which stage holds it."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import PathLike, locate
from ..errors import DamagedError, UsageError, unknown_choice
from .recognition import recognise

_SHIPPED = Path(__file__).with_name("split_rules")
_BY_MODEL = {("llama", "hf"): "llama", ("gpt2", "hf"): "gpt2", ("llama", "meta"): "meta-llama3"}
_TOP_KEYS = {"layers": str, "local_layer_numbers": bool, "files": str, "pp": int, "tensor": list}
_TENSOR_KEYS = {"match": str | list, "split": int, "parts": list, "units": str | int, "pad": bool, "stage": str}


class TensorRule(NamedTuple):
    match: Sequence[str]
    split: int | None = None
    """The axis to cut. Without one, every rank holds a copy."""
    parts: Sequence[int | str] = (1,)
    units: int | str | None = None
    """How many things, such as heads, lie along the axis and must not be cut."""
    pad: bool = False
    stage: str | None = None


class SplitRules(NamedTuple):
    name: str
    tensors: Sequence[TensorRule] = ()
    layers: str | None = None
    local_layer_numbers: bool = False
    files: str = "*"
    pp: int = 1

    def to_tree(self) -> dict[str, Any]:
        return {**self._asdict(), "name": Path(self.name).name, "tensors": [rule._asdict() for rule in self.tensors]}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> SplitRules:
        return cls(**{**tree, "tensors": [TensorRule(**rule) for rule in tree["tensors"]]})

    def rule_for(self, name: str) -> TensorRule | None:
        return next((rule for rule in self.tensors if any(fnmatchcase(name, glob) for glob in rule.match)), None)

    def layer_in(self, name: str) -> re.Match[str] | None:
        """The layer's number is group 1."""
        if self.layers is None:
            return None
        before, _, after = self.layers.partition("{layer}")
        return re.search(f"(?:^|(?<=\\.)){re.escape(before)}([0-9]{{1,9}}){re.escape(after)}", name)

    def renumbered(self, name: str, layer: int) -> str:
        match = self.layer_in(name)
        return name[: match.start(1)] + str(layer) + name[match.end(1) :] if match else name


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def rules_for(checkpoint: Checkpoint, given: PathLike | None) -> SplitRules:
    """The user's rules, else the shipped ones for the model's family, else none."""
    if given is not None:
        return load_rules(given)
    found = recognise(checkpoint)
    name = _BY_MODEL.get((found.family.name, found.naming), found.naming) if found else None
    return load_rules(name) if name is not None and name in shipped_names() else SplitRules("the shipped rules")


def load_rules(given: PathLike) -> SplitRules:
    """`given` is a TOML file, or the name of shipped rules."""
    path = locate(given)
    if not path.is_file():
        if str(given) not in shipped_names():
            raise UsageError(
                "there is no such rules file",
                file=given,
                remedy=f"The shipped rules are: {', '.join(shipped_names())}.",
            )
        path = locate(_SHIPPED / f"{given}.toml")
    try:
        top = _checked(tomllib.loads(path.read_text()), _TOP_KEYS)
        rules = SplitRules(str(given), [_tensor_rule(entry) for entry in top.pop("tensor", [])], **top)
        if not rules.tensors or (rules.layers is not None and "{layer}" not in rules.layers) or rules.pp < 1:
            raise ValueError("expected [[tensor]] entries, {layer} in `layers`, and a positive `pp`")
    except (UsageError, DamagedError) as error:
        raise UsageError(error.message, file=given, remedy=error.remedy) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the rules are not valid: {error}", file=given) from error
    return rules


def _checked(table: object, kinds: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table, found {table!r}")
    for key, value in table.items():
        if key not in kinds:
            raise unknown_choice("key", key, kinds)
        if not isinstance(value, kinds[key]) or (isinstance(value, bool) and kinds[key] is not bool):
            raise ValueError(f"{key} = {value!r} has the wrong type")
    return table


def _tensor_rule(entry: object) -> TensorRule:
    fields = _checked(entry, _TENSOR_KEYS)
    if "stage" in fields:
        fields["stage"] = fields["stage"].strip().lower()
    match = fields.pop("match", [])
    rule = TensorRule([match] if isinstance(match, str) else match, **fields)
    if not rule.match or not all(isinstance(glob, str) for glob in rule.match):
        raise ValueError("each [[tensor]] needs `match`: a glob or a list of globs")
    counts = [*rule.parts, 1 if rule.units is None else rule.units]
    if not rule.parts or not all(isinstance(count, str) or (type(count) is int and count > 0) for count in counts):
        raise ValueError(f"`parts` and `units` of {rule.match[0]} must be positive numbers or config keys")
    if rule.pad and (len(rule.parts) > 1 or rule.units is not None):
        raise ValueError(f"{rule.match[0]} cannot have `pad` together with `parts` or `units`")
    if rule.stage not in (None, "first", "last"):
        raise unknown_choice("stage", rule.stage or "", ("first", "last"))
    return rule
