"""A family's modules under each naming. How they are split follows from the Hugging Face modules that they hold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from ...errors import UsageError, unknown_choice
from ..steps import Step
from .spec import Module, Naming, Row, Spec

HF = "hf"
NUMBER = re.compile(r"\{(layer|expert)\}")


@cache
def pattern(template: str) -> re.Pattern[str]:
    """Matches a tensor of this name, or the weight and bias of a module of this name."""
    name = re.sub(r"\\\{(layer|expert)\\\}", r"(?P<\1>[0-9]{1,9})", re.escape(template))
    return re.compile(name + r"(?P<leaf>\.weight|\.bias|)")


class Mapping(NamedTuple):
    """A framework's module, the Hugging Face modules that it holds, and the steps from the latter to the former."""

    name: str
    hf_names: Sequence[str]
    steps: Sequence[Step]
    module: Module
    bare: bool = False
    """The framework's name for the weight lacks `.weight`."""

    @property
    def has_experts(self) -> bool:
        return self.module.stacked or "{expert}" in self.name


class Family:
    def __init__(self, model_type: str, base: str, spec: Spec) -> None:
        """`base` is the type that it is a variant of, or its own."""
        self.model_type, self.base, self.spec = model_type, base, spec
        self.namings = {HF: Naming(spec.layer_prefix, rules={base: {}} if spec.lends_names else {}), **spec.namings}
        self._modules = {**spec.modules, **{spec.layer_prefix + name: module for name, module in spec.layer.items()}}
        self.mappings = {name: list(self._mappings(name, naming)) for name, naming in spec.namings.items()}
        self.mappings[HF] = [Mapping(name, (name,), (), module) for name, module in self._modules.items()]
        for name, mappings in self.mappings.items():
            roles = {mapping.module.role for mapping in mappings}
            attention = () if roles & {"qkv", "latent"} else ("key", "attention_output")
            needed = ("embedding", "head", "mlp_output", *attention)
            if absent := [role for role in needed if role not in roles]:
                raise UsageError(f"its {name} names need a module with the role {absent[0]}")

    def hf_name(self, role: str) -> str:
        return next(name for name, module in self._modules.items() if module.role == role)

    def is_derived(self, name: str) -> bool:
        """Whether it is a buffer that the model computes for itself."""
        return any(fnmatchcase(name, glob) for glob in self.spec.derived)

    def _mappings(self, title: str, naming: Naming) -> Iterator[Mapping]:
        used: Counter[str] = Counter()
        tables = (("", "", naming.modules), (naming.layer_prefix, self.spec.layer_prefix, naming.layer))
        for prefix, hf_prefix, rows in tables:
            for name, given in rows.items():
                row, where = Row([given]) if isinstance(given, str) else given, f"{title}'s {name}"
                used.update(hf_names := [hf_prefix + hf_name for hf_name in row.hf])
                for hf_name in hf_names:
                    if hf_name not in self._modules:
                        raise unknown_choice(f"module for {where}", hf_name, self._modules)
                    theirs = NUMBER.findall(hf_name) + ["expert"] * self._modules[hf_name].stacked
                    if used[hf_name] > 1:
                        raise UsageError(f"{where} holds {hf_name}, which another row holds too")
                    if theirs != NUMBER.findall(prefix + name) + ["expert"] * row.stacked:
                        raise UsageError(f"{where} must have the same {{layer}} and {{expert}} numbers as {hf_name}")
                module = _combine([self._modules[hf_name] for hf_name in hf_names], row, where)
                yield Mapping(prefix + name, hf_names, row.steps, module, row.bare)


def _combine(sources: list[Module], row: Row, where: str) -> Module:
    if len({(source.split, source.transposed) for source in sources}) != 1:
        raise UsageError(f"{where} must hold modules that are split alike")
    module, count = sources[-1], len(sources)
    for step in row.steps:
        if step.transpose:
            module = replace(module, transposed=not module.transposed)
        elif step.pile:
            module = replace(module, piled=True, split=None)
        elif step.unfuse:
            count *= len(step.unfuse)
        elif step.fuse:
            if count != len(step.fuse):
                raise UsageError(f"{where} has {count} tensors for a `fuse` of {len(step.fuse)} parts")
            module, count = replace(module, parts=(1,) if step.groups else step.fuse), 1
    if count != 1:
        raise UsageError(f"{where} has {count} tensors, so it needs a `fuse` step with {count} parts")
    role = next((source.role for source in sources if source.role), None)
    holds = sum(source.holds for source in sources)
    return replace(module, role=role, pad=module.pad and row.pad, stacked=row.stacked, holds=holds)
