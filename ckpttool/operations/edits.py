"""The transforms that the flags of a write ask for, where they change the model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from .. import registry
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.facts import check_facts, is_about_model
from ..engine.location import PathLike, locate
from ..engine.output import OutputFile
from ..errors import CkptError, RefusedError, UsageError
from ..format import Format
from ..report import Report
from ..text import shorten
from ..transforms import Transform
from .facts import outline
from .opening import Openable, open_model

_STEP_IN_NAME = re.compile(r"(?:checkpoint|step|iter)[-_=]?([0-9]{1,18})(\.\w+)?$")


def real_weights(
    source: Checkpoint,
    dequantize: bool | None,
    merge_lora: bool | None,
    base: Openable | None,
    adapter_config: PathLike | None,
    *,
    unrounded: bool,
    keeps_parts: bool = True,
) -> list[Transform]:
    """What gives a model's plain weights. With `unrounded` they stay in float32, for a cast to round once."""
    if merge_lora:
        from ..transforms.lora import MergeLora

        config = None if adapter_config is None else locate(adapter_config)
        return [replace(MergeLora.of(source, base, config, _open_base, unrounded), keeps_parts=keeps_parts)]
    if base is not None or adapter_config is not None:
        raise UsageError("--base and --adapter-config are for merging an adapter", remedy="Pass --merge-lora too.")
    if dequantize:
        from ..transforms.quantizing import Dequantize

        return [Dequantize(unrounded)]
    return []


def model_edits(reset_optimizer: bool, resize_vocab: int | None, layers: str | Iterable[int] | None) -> list[Transform]:
    edits: list[Transform] = []
    if reset_optimizer:
        from ..transforms.editing.optimizer import ResetOptimizer

        edits.append(ResetOptimizer())
    if resize_vocab is not None:
        from ..transforms.editing.vocabulary import ResizeVocabulary

        edits += [ResizeVocabulary(resize_vocab), _FitsTokenizer()]
    if layers is not None:
        from ..transforms.editing.layers import ChooseLayers, parse_layers

        edits.append(ChooseLayers(parse_layers(layers)))
    return edits


def value_edits(
    given: Mapping[str, Any] | None, target: Format, with_state: bool, name: str, options: Mapping[str, Any]
) -> list[Transform]:
    """A step comes after the peak, from which its rate follows, and before a data position that overrides its own."""
    if not given:
        return []
    from ..transforms.editing.values import SetValue

    values = check_facts(given, "--set")
    if unset := [key for key, value in given.items() if value is None and not is_about_model(key)]:
        raise UsageError(f"--set {unset[0]} needs a value, not null")
    if not with_state and (of_run := [key for key in values if not is_about_model(key)]):
        remedy = (
            "Pass --to with a format that stores training state, such as torch."
            if target.state == "never"
            else "Pass --with-state."
        )
        raise UsageError(f"--set {of_run[0]} is for an output with training state", remedy=remedy)
    if (rate := values.pop("current_rate", None)) is not None and "step" not in values:
        raise UsageError(
            "--set current_rate gives the learning rate at a new step, so it needs --set step",
            remedy="To change the rate alone, pass --set learning_rate=RATE.",
        )
    if (named := _STEP_IN_NAME.search(name)) and values.get("step") not in (None, int(named[1])):
        raise UsageError(f"the name {name} says another step than {values['step']}", remedy="Rename the output.")
    keys = sorted(values, key=lambda key: (key == "samples", key == "step"))
    return [SetValue(key, values[key], target.name, options, rate if key == "step" else None) for key in keys]


def require_config_placed(
    steps: Sequence[Transform],
    files: Sequence[OutputFile],
    lay_out: Callable[[Sequence[Transform]], Sequence[OutputFile]],
    report: Report,
) -> None:
    """Refuse a changed key of the config that makes no difference to the files."""
    from ..transforms.editing.values import SetValue

    def has_no_effect(step: SetValue) -> bool:
        with suppress(CkptError):
            return outline(lay_out([other for other in steps if other is not step])) == outline(files)
        return False

    changed = {message.partition(" ")[0] for kind, message in report.entries if kind == "changed"}
    for step in steps:
        if isinstance(step, SetValue) and is_about_model(step.key) and step.key in changed and has_no_effect(step):
            message = f"{step.key} cannot be set: this {step.format} output has no place for it"
            remedy = "Change it where the model is built, or write a model folder with --to hf."
            raise RefusedError(message, remedy=remedy)


def report_new_config(old: Checkpoint, new: Checkpoint, report: Report) -> None:
    """A script builds its model before it loads a checkpoint, whatever config that holds."""
    changed = [f"{key}={value!r:.60}" for key, value in new.config.items() if value != old.config.get(key)]
    if new.is_edited and changed:
        report.add(
            "note",
            f"if the training script builds the model from its own settings, change them to {shorten(changed, 8)}",
        )


@dataclass(frozen=True)
class _FitsTokenizer(Transform):
    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        from .validation.rules import TOKENIZER_TOO_LARGE
        from .validation.tokenizer import tokenizer_findings

        for finding in tokenizer_findings(checkpoint):
            if finding.code == TOKENIZER_TOO_LARGE.code:
                report.lose(f"the tokenizer would not fit: {finding.message}", "Choose a larger --resize-vocab.")
        return checkpoint


def quantization(scheme: str | None, target: Format) -> list[Transform]:
    """Nothing for a scheme that the target's writer applies itself."""
    if scheme is None or scheme in target.quantizations:
        return []
    if scheme == "fp8" and target.is_model_folder:
        from ..transforms.quantizing import QuantizeFp8

        return [QuantizeFp8()]
    own = (f"{', '.join(a.quantizations)} with --to {a.name}" for a in registry.formats().values() if a.quantizations)
    remedy = f"--quantize takes {'; '.join(['fp8 for a model folder', *own])}. For other schemes, use their own tools."
    raise UsageError(f"{target.name} cannot be written with --quantize {scheme}", remedy=remedy)


def _open_base(base: Openable) -> Checkpoint:
    return open_model(base).checkpoint
