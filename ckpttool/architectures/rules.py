"""Split rules: TOML that says how each tensor is shared among tensor-parallel ranks, and which stage holds it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from math import gcd
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from ..engine.location import PathLike, locate
from ..engine.tables import Table, parse_table, read_toml
from ..errors import RefusedError, UsageError
from ..text import shorten
from .families import HF, Family, shipped_families
from .families.family import NUMBER


class TensorRule(Table):
    match: str | Sequence[str]
    split: int | None = None
    """The axis to cut. Without one, every rank holds a copy."""
    parts: Sequence[int | str] = (1,)
    units: int | str | None = None
    """How many things, such as heads, lie along the axis and must not be cut."""
    pad: bool = False
    stage: str | None = None
    copy: bool = False
    """Where there are more ranks than `units`, several ranks hold the same one."""

    def __post_init__(self) -> None:
        self.match = [self.match] if isinstance(self.match, str) else self.match
        self.stage = self.stage and self.stage.strip().lower()
        if not self.match:
            raise ValueError("each [[tensor]] needs `match`: a glob or a list of globs")
        if not self.parts or any(isinstance(count, int) and count < 1 for count in (*self.parts, self.units)):
            raise ValueError(f"`parts` and `units` of {self.match[0]} must be positive numbers or config keys")
        if self.pad and (len(self.parts) > 1 or self.units is not None):
            raise ValueError(f"{self.match[0]} cannot have `pad` together with `parts` or `units`")
        if self.copy and (len(self.parts) > 1 or self.units is None):
            raise ValueError(f"`copy` of {self.match[0]} needs `units`, and cannot have `parts`")
        if self.stage not in (None, "first", "last"):
            raise ValueError(f"`stage` is first or last, not {self.stage!r}")


class SplitRules(Table):
    name: str
    tensors: Sequence[TensorRule] = ()
    layers: str | None = None
    local_layer_numbers: bool = False
    files: str = "*"
    pp: int = 1

    def to_tree(self) -> dict[str, Any]:
        return {**asdict(self), "name": Path(self.name).name, "tensors": list(map(asdict, self.tensors))}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "SplitRules":
        return parse_table(tree, cls, None)

    def rule_for(self, name: str) -> TensorRule | None:
        return next((rule for rule in self.tensors if any(fnmatchcase(name, glob) for glob in rule.match)), None)

    def why_uncovered(self, names: Sequence[str]) -> str:
        if self.tensors:
            return f"no rule in {self.name} covers {shorten(names)}"
        add = "`ckpttool catalogue` adds a model that transformers can build"
        return f"ckpttool has no rules for splitting {self.name}, with tensors like {shorten(names, 2)} ({add})"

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
    return sorted({name for family in shipped_families() for each in family.namings.values() for name in each.rules})


def refusal(reason: str, degrees: str) -> RefusedError:
    """For a tensor that the rules do not place. `degrees` are those at which that does not matter."""
    rules = f"Otherwise pass --rules with a TOML file that covers it, or one of: {', '.join(shipped_names())}."
    return RefusedError(reason, remedy=f"{degrees} would work. {rules}")


def require_divisor(axis: str, degree: int, counts: Mapping[str, int], copied: Mapping[str, int] = {}) -> None:
    """The degree must divide each count, by what it counts. One that may be `copied` may also divide the degree."""

    def culprits(degree: int) -> Iterator[str]:
        yield from (what for what, count in copied.items() if count % degree and degree % count)
        yield from (what for what, count in counts.items() if count % degree)

    if culprit := next(culprits(degree), None):
        common = gcd(*counts.values()) or gcd(*copied.values())
        possible = [each for each in range(1, min(common, 4096) + 1) if not common % each and not any(culprits(each))]
        remedy = f"These degrees would work: {shorten(possible, 12)}."
        raise RefusedError(f"--{axis} {degree} does not divide {culprit}", remedy=remedy)


def family_rules(family: Family, naming: str, name: str) -> SplitRules:
    base = family.spec.base_prefix if naming == HF else ""
    copied = [*family.spec.derived, *family.namings[naming].foreign]
    rules = [TensorRule(copied, stage="first")] if copied else []
    for mapping in family.mappings[naming]:
        template, module = mapping.name, mapping.module
        style = family.namings[naming].rules[name].get(template, module.split)
        globs = [NUMBER.sub("*", each) for each in dict.fromkeys([template, template.removeprefix(base)])]
        output, inputs = (-1, 0) if module.transposed else (0, 1)
        axis = {"column": output, "row": inputs, None: None}[style]
        # A tensor that is fused with queries cannot be copied as a whole.
        copy = (
            bool(module.units) and len(mapping.hf_names) == 1 and mapping.hf_names[0].endswith((".k_proj", ".v_proj"))
        )
        rule = TensorRule(globs, axis, module.parts, module.units, module.pad, module.stage, copy)
        # The bias lies along the outputs, so it is whole where the inputs are split.
        bias = rule if style == "column" else TensorRule(globs, stage=module.stage)
        rules.append(replace(rule, match=[*globs, *(f"{glob}.weight" for glob in globs)]))
        rules.append(replace(bias, match=[f"{glob}.bias" for glob in globs]))
    return SplitRules(name, rules, family.namings[naming].layer_prefix.removeprefix(base))


@cache
def shipped_rules(name: str) -> SplitRules:
    """Those of all families that have rules of this name. Where two differ, the later family's is the more general."""
    each = [family_rules(f, n, name) for f in shipped_families() for n in f.namings if name in f.namings[n].rules]
    return replace(each[0], tensors=list({repr(rule): rule for rules in each[::-1] for rule in rules.tensors}.values()))


def load_rules(given: PathLike) -> SplitRules:
    """`given` is a TOML file, or the name of shipped rules."""
    if not (path := locate(given)).is_file():
        if str(given) in shipped_names():
            return shipped_rules(str(given))
        remedy = f"The shipped rules are: {', '.join(shipped_names())}."
        raise UsageError("there is no such rules file", file=given, remedy=remedy)
    table = {"tensors" if key == "tensor" else key: value for key, value in read_toml(path).items()}
    rules = parse_table({**table, "name": str(given)}, SplitRules, given)
    if not rules.tensors or (rules.layers is not None and "{layer}" not in rules.layers) or rules.pp < 1:
        raise UsageError("expected [[tensor]] entries, {layer} in `layers`, and a positive `pp`", file=given)
    return rules
