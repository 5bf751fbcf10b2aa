"""The names that a source stored, such as with a wrapper's prefix, for a model that an edit has given more layers."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckpttool.adapter import Checkpoint

_LAYER = re.compile(r"(?<![^.])[0-9]+(?=\.)")


def stored_names(stored: Mapping[str, str], checkpoint: Checkpoint) -> Mapping[str, str]:
    """`stored` has the source's spelling of each of our names. A new layer's is like that of the others."""
    if not (checkpoint.is_edited and stored):
        return stored
    like = {_LAYER.sub("#", ours, 1): theirs for ours, theirs in stored.items()}
    result = {}
    for name in checkpoint.with_aliases():
        if name in stored:
            result[name] = stored[name]
        elif (number := _LAYER.search(name)) and (other := like.get(_LAYER.sub("#", name, 1))):
            result[name] = _LAYER.sub(number[0], other, 1)
    return result
