"""Which format and layout a write has, and whether that format takes the flags."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .. import limits, registry
from ..checkpoint.checkpoint import Layout
from ..engine.location import Location
from ..errors import RefusedError, UnsupportedError, UsageError
from ..format import Format
from .opening import Opened


def by_extension(destination: Location) -> Format | None:
    name = destination.name.lower()
    return next((adapter for adapter in registry.formats().values() if name.endswith(tuple(adapter.extensions))), None)


def default_target(opened: Opened, destination: Location, layout: Layout | None, with_state: bool | None) -> Format:
    if layout is None:
        is_model = with_state is False or not (with_state or opened.checkpoint.has_state)
        # A model's name may end like a version, as in llama-3.1-8b, but no extension has a dash or starts with a digit.
        model = next(a for a in registry.formats().values() if a.is_model_folder and a.state == "never")
        if is_model and not re.search(r"\.[A-Za-z]\w*$", destination.name):
            return model
        usual = f"The source has training state: --to {model.name} exports only the model. " * (not is_model)
        writable = ", ".join(name for name, adapter in registry.formats().items() if adapter.can_write)
        raise UsageError(
            "its name does not say which format to write",
            file=destination,
            remedy=f"{usual}Pass --to with one of: {writable}.",
        )
    own = set(opened.adapter.axes)
    beyond_data_parallel = any(degree > 1 for axis, degree in layout.known().items() if axis != "dp")
    general = next(adapter for adapter in registry.formats().values() if adapter.shards_any_model)
    if own and opened.adapter is not general and not (own == {"dp"} and beyond_data_parallel):
        return opened.adapter
    return by_extension(destination) or general


def require_supported(
    target: Format, with_state: bool | None, has_template: bool, names: str | None, options: Mapping[str, Any]
) -> None:
    if not target.can_write:
        raise UnsupportedError(
            f"{target.name} can only be read", remedy="`ckpttool formats` lists what can be written."
        )
    if with_state and target.state == "never":
        raise UsageError(
            f"{target.name} holds only weights", remedy="Leave out --with-state, or choose another format."
        )
    if has_template and not target.takes_template:
        able = ", ".join(name for name, adapter in registry.formats().items() if adapter.takes_template)
        raise UsageError(f"--template is not for {target.name}", remedy=f"It applies to {able}.")
    variant_of = [adapter.naming for adapter in registry.formats().values() if names in adapter.namings]
    if names and not target.is_container and target.naming not in (None, names, *variant_of):
        raise UsageError(f"{target.name} has its own names", remedy="--names is for containers such as safetensors.")
    for name in options:
        users = registry.users_of(name)
        if registry.options()[name].when == "write" and target.name not in users:
            flag = name.replace("_", "-")
            raise UsageError(f"--{flag} is not for {target.name}", remedy=f"It applies to {', '.join(users)}.")


def layout_to_write(opened: Opened, target: Format, asked: Layout | None) -> Layout:
    given = asked.known() if asked else {}
    for axis, degree in given.items():
        lowest, highest = (0, 3) if axis == "zero" else (1, limits.RANKS)
        if not lowest <= degree <= highest:
            raise UsageError(f"--{axis} must be between {lowest} and {highest}, not {degree}")
        if axis not in target.axes and degree != lowest:
            able = [adapter.name for adapter in registry.formats().values() if axis in adapter.axes]
            raise RefusedError(
                f"{target.name} cannot be written with --{axis} {degree}",
                remedy=f"Pass --to with one of: {', '.join(able)}.",
            )
    kept = opened.checkpoint.layout.known() if asked is not None or target is opened.adapter else {}
    if target is not opened.adapter:
        kept = {axis: degree for axis, degree in kept.items() if axis not in target.opt_in_axes}
    if given.get("pp") == 1:
        kept.pop("vpp", None)
    return Layout(**{axis: degree for axis, degree in {**kept, **given}.items() if axis in target.axes})
