"""The scaling of rotary frequencies, to and from Megatron's args, by the family's `scalings`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.architectures import Naming, holds

from .arg_values import arg_value, config_value, stored_value

PLAIN = "default"


def scaling_args(table: Naming, scaling: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if Megatron has no such scaling."""
    if not table.scalings:
        return {}
    if (kind := table.scalings.get(scaling.get("rope_type", PLAIN))) is None:
        return None
    own = {each: arg_value(arg, scaling) for name, arg in kind.args.items() for each in (name, *arg.also)}
    if None in own.values() or not kind.built_in.items() <= scaling.items() or not holds(kind.requires, scaling):
        return None
    off = dict.fromkeys(name for other in table.scalings.values() if not other.when for name in other.args)
    return {**off, **table.scalings[PLAIN].when, **kind.when, **own}


def scalings_in(table: Naming, args: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each scaling that the args turn on: by its switch, or by a factor if it has no switch."""
    found = []
    for name, kind in table.scalings.items():
        values = {str(arg.key): config_value(arg, stored_value(each, arg, args), {}) for each, arg in kind.args.items()}
        if name != PLAIN and (kind.when.items() <= args.items() if kind.when else values["factor"] not in (None, 1)):
            values |= {"factor": float(values["factor"] or 1), **kind.built_in}
            found.append({"rope_type": name, **{key: value for key, value in values.items() if value is not None}})
    return found
