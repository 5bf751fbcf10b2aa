"""Checkpoints of several models: choosing one with --part, and carrying the others beside the main one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, Option, ReadRequest, RefusedError, Report, shorten, unknown_choice

PART = Option("part", "The one model to read from a checkpoint of several, such as `critic`.", "NAME", "read")
_CHECKED = ("model/", "optim/", "extra/")


def chosen_part(names: Collection[str], request: ReadRequest) -> str | None:
    """The part that --part names, if it is given."""
    name = request.options.get("part")
    if name is not None and name not in names:
        raise unknown_choice("part", name, names)
    return None if name is None else str(name)


def attach_part(main: Checkpoint, name: str, part: Checkpoint) -> dict[str, Any]:
    """Add a model's tensors to `main.extras`, where they are checked and compared. Returns what `detach_part` needs."""
    from .flat import flatten

    tensors, description = flatten(part, with_state=True)
    shown = {key: tensor for key, tensor in tensors.items() if key.startswith(_CHECKED)}
    main.extras |= {f"{name}/{key}": tensor for key, tensor in shown.items()}
    main.replicas += [copies._replace(key=f"extra/{name}/{copies.key}") for copies in part.replicas]
    main.checksums += part.checksums
    main.findings += part.findings
    return {
        "description": description,
        "keys": list(shown),
        "others": {key: tensor for key, tensor in tensors.items() if key not in shown},
    }


def detach_part(main: Checkpoint, name: str, record: Mapping[str, Any]) -> Checkpoint:
    """The model that `attach_part` added."""
    from .flat import unflatten

    if absent := [key for key in record["keys"] if f"{name}/{key}" not in main.extras]:
        raise RefusedError(f"{name} would lack {shorten(absent)}", remedy="Leave out --include and --exclude.")
    shown = {key: main.extras[f"{name}/{key}"] for key in record["keys"]}
    return unflatten({**shown, **record["others"]}, record["description"], main.path)


def require_only_parts(main: Checkpoint, prefixes: Collection[str], report: Report) -> None:
    """For a format whose only extras are those that its reader made."""
    if others := [name for name in main.extras if not name.startswith(tuple(prefixes))]:
        report.lose(f"there is no place for the tensors {shorten(others)}", "Leave them out with --exclude.")
