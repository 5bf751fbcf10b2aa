"""What a PipelineModule calls its weights: `<layer>.<key>`, or `tied_modules.<tie>.<key>`."""

from __future__ import annotations

import re

TIED = "tied_modules."
_PREFIX = re.compile(r"(?:tied_modules\.[^.]+|([0-9]{1,9}))\.")


def state_dict_name(name: str) -> str:
    """The name as `state_dict()` gives it, without the part that `checkpoint_wrapper` adds."""
    return name.replace("_checkpoint_wrapped_module.", "")


def prefix_of(name: str) -> str:
    """The layer or tie that a weight belongs to; empty if the name is not a pipeline's."""
    match = _PREFIX.match(name)
    return match[0] if match else ""


def layer_of(name: str) -> int | None:
    """The layer number in a name. A tied weight's name has none."""
    match = _PREFIX.match(name)
    return int(match[1]) if match and match[1] else None
