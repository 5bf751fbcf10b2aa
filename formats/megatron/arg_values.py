"""One row of a family's `args` table, in both directions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.architectures import Arg, dimension

_KINDS = ("full_attention", "sliding_attention")


def arg_value(arg: Arg, settings: Mapping[str, Any]) -> Any:
    """From a model's settings. None if they do not say."""
    value = dimension(settings, arg.key) if arg.key and arg.only_with.items() <= settings.items() else None
    layers = range(dimension(settings, "num_hidden_layers") or 0)
    if arg.form == "windowed_layers":
        period = settings.get("sliding_window_pattern") or arg.period
        return [_KINDS.index(kind) for kind in value] if value else [int((n + 1) % period > 0) for n in layers]
    if arg.form == "dense_layers":
        step = settings.get("decoder_sparse_step") or 1
        return [int(n not in (value or ()) and (n + 1) % step == 0) for n in layers]
    if value is None:
        return arg.default
    match arg.form:
        case "whole":
            return int(value) if value == int(value) else value
        case "opposite":
            return not value
        case "inverse_root":
            return value**-0.5
        case "window":
            return (value - 1, 0) if value else None
        case "first_dense_layers":
            return [int(n >= value) for n in layers]
    if arg.times:
        return value * settings[arg.times] or None
    return arg.values.get(str(value), arg.default) if arg.values else value


def stored_value(name: str, arg: Arg, args: Mapping[str, Any]) -> Any:
    return next((args[each] for each in (name, *arg.also) if args.get(each) is not None), None)


def config_value(arg: Arg, value: Any, config: Mapping[str, Any]) -> Any:
    """From the arg's value, and the keys that earlier rows gave. A ValueError means that no config says it."""
    if value is None:
        return arg.unset
    match arg.form:
        case "whole":
            return float(value)
        case "opposite":
            return not value
        case "inverse_root":
            return round(value**-2) if abs(round(value**-2) * value**2 - 1) < 1e-9 else value**-2
        case "window":
            behind, ahead = value
            _require(behind >= 0 and ahead == 0)
            return behind + 1
        case "windowed_layers":
            return [_KINDS[bool(has_window)] for has_window in value]
        case "dense_layers":
            return [n for n, is_sparse in enumerate(value) if not is_sparse]
        case "first_dense_layers":
            _require(sorted(value) == list(value))
            return value.count(0)
    if arg.times:
        _require(bool(config.get(arg.times)) and value % config[arg.times] == 0)
        return value // config[arg.times]
    return next((ours for ours, theirs in arg.values.items() if theirs == value), None) if arg.values else value


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
