"""accelerate's names for the generators' states, and those that a checkpoint has."""

from __future__ import annotations

import re
from typing import Any

from ckpttool.adapter import Location, Tensor, expect

_STORED = {"python": "random_state", "numpy": "numpy_random_seed", "cpu": "torch_manual_seed", "xla": "xm_seed"}
_OURS = {stored: ours for ours, stored in _STORED.items()}


def from_stored(tree: dict[str, Any], file: Location) -> dict[str, Any]:
    expect(tree, {"random_state": object, "numpy_random_seed": object, "torch_manual_seed": Tensor}, file=file)
    states = {str(key): value for key, value in tree.items() if key != "step"}
    return {_OURS.get(key) or re.sub(r"^torch_|_manual_seed$", "", key): value for key, value in states.items()}


def to_stored(state: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """`like` shows whether a kind of device has one state, or a list for all."""
    stored = {}
    for key, value in state.items():
        is_list = isinstance(like.get(key), list)
        if key not in _STORED and is_list != isinstance(value, list):
            stored[f"torch_{key}_manual_seed"] = [value] if is_list else value[0]
        else:
            stored[_STORED.get(key, f"torch_{key}_manual_seed")] = value
    return stored
