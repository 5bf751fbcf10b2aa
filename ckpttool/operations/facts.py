"""Facts that the files lack, given by --config and --assume."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ..engine.location import PathLike, locate
from ..errors import DamagedError, UsageError
from ..model.checkpoint import Checkpoint


def given_facts(config: PathLike | Mapping[str, Any] | None, assume: Mapping[str, Any] | None) -> dict[str, Any]:
    _warn_of_typos(assume or {})
    stored = {} if config is None else config if isinstance(config, Mapping) else _read_config(config)
    facts = {**stored, **(assume or {})}
    # Meta's params.json leaves the vocabulary to the tokenizer with -1.
    return {key: value for key, value in facts.items() if (key, value) != ("vocab_size", -1)}


def _read_config(config: PathLike) -> dict[str, Any]:
    path = locate(config)
    try:
        return (path / "config.json" if path.is_dir() else path).read_json()
    except DamagedError as error:
        raise UsageError(error.message, file=error.file, remedy="--config takes a model's config.json.") from error


def _warn_of_typos(assume: Mapping[str, Any]) -> None:
    """Any config key is allowed, so a near miss of a common one can only be pointed out."""
    for key in assume:
        from difflib import get_close_matches

        from ..architectures.config import COUNTS, RUN_FACTS, SYNONYMS

        known = [*COUNTS, *RUN_FACTS, *SYNONYMS, *(name for names in SYNONYMS.values() for name in names), "rope_theta"]
        if key not in known and (close := get_close_matches(key, known, n=1, cutoff=0.88)):
            warnings.warn(f"--assume {key} is no key that ckpttool knows. Did you mean {close[0]}?", stacklevel=2)


def apply_facts(checkpoint: Checkpoint, facts: Mapping[str, Any]) -> None:
    """Add the facts to the checkpoint's config. One that the tensors contradict is an error."""
    if not facts:
        return
    from ..architectures.config import with_facts
    from ..architectures.recognition import contradictions

    checkpoint.config = with_facts(checkpoint.config, facts)
    for key, message in contradictions(checkpoint):
        if key in facts:
            raise UsageError(message, file=checkpoint.path, remedy="Check --config and --assume.")
