"""`average`: choose the saves, make sure that they are of one model, and write their mean as `convert` would."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .. import registry
from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import PathLike
from ..errors import RefusedError, UsageError
from ..report import Report
from ..transforms import Transform, apply_transforms
from ..transforms.averaging import Average
from ..transforms.parts import choose_part
from .chronology import require_newest
from .convert import Conversion, convert
from .differences import Outcome
from .differences.configs import compare_configs
from .edits import real_weights
from .facts import MAY_VARY, given_facts
from .opening import Openable, open_model
from .runs import Run


def average(
    *sources: Openable,
    out: PathLike,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    **arguments: Any,
) -> Conversion:
    """Write the mean of the models, computed in float32. It takes the keywords of `convert`.

    With `last`, a lone run folder stands for its last complete saves. `weights` are divided by their sum.
    """
    arguments.pop("weights_only", None)
    if arguments.pop("with_state", None):
        raise UsageError("an average of models has no optimizer state", remedy="Leave out --with-state.")
    reading = {key: value for key, value in arguments.items() if key in registry.options()}
    source_format = arguments.pop("source_format", None)
    facts = given_facts(arguments.get("config"), arguments.get("assume"))
    chosen = (
        list(sources) if last is None else _last(sources, last, source_format=source_format, assume=facts, **reading)
    )
    if len(chosen) < 2:
        raise UsageError("averaging needs two models or more", remedy="Give more, or a run folder with --last N.")
    factors = [1.0] * len(chosen) if weights is None else [float(weight) for weight in weights]
    if len(factors) != len(chosen):
        raise UsageError(f"--weights needs a number for each of the {len(chosen)} models, and has {len(factors)}")
    if not (all(map(math.isfinite, factors)) and sum(factors) > 0):
        raise UsageError("--weights must be finite, and add up to more than 0")
    models = [open_model(each, source_format, None, facts, reading).checkpoint for each in chosen]
    for whole in (model for model in models if model.parts):
        raise UsageError(
            "it holds several models, and only one can be averaged at a time",
            file=whole.path,
            remedy=choose_part(whole),
        )
    flags = {key: arguments.pop(key, None) for key in ("dequantize", "merge_lora", "base", "adapter_config")}
    unrounded = bool(arguments.get("dtype"))
    prepared = [(model, real_weights(model, unrounded=unrounded, **flags)) for model in models]
    _require_one_model(prepared)
    steps = [*prepared[-1][1], Average(prepared[:-1], factors, unrounded)]
    return convert(chosen[-1], out, source_format=source_format, with_state=False, transforms=steps, **arguments)


def _last(sources: Sequence[Openable], count: int, **opening: Any) -> list[Any]:
    found: list[Any] = list(sources)
    if len(sources) == 1 and not isinstance(sources[0], Mapping):
        run = Run(sources[0], **opening)
        saves, found = run.one_series(), []
        for number, save in reversed(list(enumerate(saves))):
            if len(found) < count and (entry := run.entry(save)).state != "complete":
                warnings.warn(f"skipped {save.path}: {entry.problem}", stacklevel=1)
            elif len(found) < count:
                require_newest(save, saves[:number])
                found.insert(0, save.path)
    if not 0 < count <= len(found):
        raise UsageError(f"--last is {count}, but there are {len(found)} complete checkpoints")
    return found[-count:]


def _require_one_model(models: Sequence[tuple[Checkpoint, Sequence[Transform]]]) -> None:
    """Equal shapes do not show another rotary base or activation."""
    *others, last = (apply_transforms(model, steps, Report(allow_loss=True)) for model, steps in models)
    for other in others:
        compare_configs(other, last, outcome := Outcome(), weights_only=True, any_dtype=True)
        for found in outcome.differences:
            if not MAY_VARY.search(found.name.removeprefix("config ")):
                message = f"it is another model than {last.path}: {found.name} is {found.message}"
                raise RefusedError(message, file=other.path, remedy="Only saves of one model can be averaged.")
