"""The names in Orbax's folders, and the steps of a CheckpointManager's run."""

from __future__ import annotations

import re
from typing import Any

from ckpttool.adapter import DamagedError, Location, Save, expect

STEP_METADATA, TREE_METADATA, MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
COMMITTED, V1_MARKER, TEMPORARY = "commit_success.txt", "orbax.checkpoint", ".orbax-checkpoint-tmp"
_STEP = rf"(?:(.+)_)?([0-9]{{1,18}})({re.escape(TEMPORARY)}.*)?"
_USUAL_ITEMS = ("default", "items", "state")


def is_tree(folder: Location) -> bool:
    """Any of these will do, so that a tree that has lost the others is still called damaged."""
    return not {TREE_METADATA, MANIFEST, "_sharding", "array_metadatas"}.isdisjoint(folder.names())


def is_checkpoint(path: Location) -> bool:
    names = path.names()
    if STEP_METADATA in names or V1_MARKER in names or is_tree(path) or (TEMPORARY in path.name and path.is_dir()):
        return True
    # Older releases wrote nothing beside the items.
    is_step = COMMITTED in names or path.name.isdigit()
    return is_step and any(is_tree(path / name) for name in names if COMMITTED in names or name in _USUAL_ITEMS)


def step_metadata(folder: Location) -> dict[str, Any]:
    if STEP_METADATA not in folder.names():
        return {}
    file = folder / STEP_METADATA
    metadata: dict[str, Any] = expect(file.read_json(), {"item_handlers?": dict | str}, file=file)
    return metadata


def step_in_name(folder: Location) -> int | None:
    """The step of a folder that a CheckpointManager named."""
    match = re.fullmatch(_STEP, folder.name)
    return int(match[2]) if match and _counts_steps(match[1]) else None


def _counts_steps(prefix: str | None) -> bool:
    return prefix is None or prefix.lower().endswith(("checkpoint", "ckpt", "step"))


def saves(folder: Location) -> list[Save]:
    numbered = [(match, path) for match, path in folder.matches(_STEP) if path.is_dir()]
    ours = [(match, path) for match, path in numbered if is_checkpoint(path)]
    prefixes = {match[1] for match, _ in ours}
    # `seed_1` and `seed_2` are no steps, and two prefixes may be two runs. The rules for scripts judge those.
    if len(prefixes) != 1 or not (_counts_steps(*prefixes) or any(match[3] for match, _ in ours)):
        return []
    steps = sorted(((int(m[2]), bool(m[3]), path) for m, path in numbered if m[1] in prefixes), key=lambda s: s[:2])
    best, series = _best([path for _, is_temporary, path in steps if not is_temporary]), f"{folder}/orbax"
    unfinished = "Orbax has not finished writing it"
    return [
        Save(step, path, pinned=best.get(path), problem=unfinished if is_temporary else None, series=series)
        for step, is_temporary, path in steps
    ]


def _metrics(step: Location) -> dict[str, Any]:
    try:
        item = step / "metrics" / "metrics"
        metrics = step_metadata(step).get("metrics") or (item.read_json() if item.is_file() else {})
    except DamagedError:
        return {}
    return metrics if isinstance(metrics, dict) else {}


def _best(steps: list[Location]) -> dict[Location, str]:
    """The files do not say which metric the manager ranks by, or which way, unless it is called a loss."""
    scores: dict[str, list[tuple[float, int]]] = {}
    for number, step in enumerate(steps):
        for name, value in _metrics(step).items():
            if isinstance(value, int | float) and value == value:
                scores.setdefault(name, []).append((value, number))
    return {
        steps[extreme(found)[1]]: f"it may have the best {name}"
        for name, found in scores.items()
        if min(found)[0] < max(found)[0]
        for extreme in ((min,) if "loss" in name.lower() else (min, max))
    }
