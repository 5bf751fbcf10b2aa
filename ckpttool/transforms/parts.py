"""What the transforms do with the further models in a model's folder."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace

from ..architectures.base_model import ADAPTER_CONFIG
from ..checkpoint.checkpoint import Checkpoint
from ..errors import UsageError
from ..report import Report
from ..tensors.build import from_bytes
from ..text import shorten


def choose_part(checkpoint: Checkpoint) -> str:
    return f"Choose one with --part: {shorten([*['default'] * bool(checkpoint.weights), *checkpoint.parts], 12)}."


def with_each_part(
    checkpoint: Checkpoint, change: Callable[[Checkpoint, Report], Checkpoint], report: Report
) -> Checkpoint:
    parts, files = {}, dict(checkpoint.files)
    for name, part in checkpoint.parts.items():
        model = change(part.model, own := Report(report.allow_loss))
        for kind, message in own.entries:
            report.add(kind, f"{name}: {message}")
        if model.config != part.model.config and part.folder:
            files[f"{part.folder}/config.json"] = from_bytes(json.dumps(model.config, indent=2).encode() + b"\n")
        parts[name] = part._replace(model=model)
    return replace(checkpoint, parts=parts, files=files)


def parts_as_files(checkpoint: Checkpoint) -> Checkpoint:
    """With the parts' weight files as they were read."""
    stored = {path: data for part in checkpoint.parts.values() for path, data in part.stored.items()}
    return replace(checkpoint, parts={}, files=checkpoint.files | stored)


def require_main_model(checkpoint: Checkpoint, flags: str, report: Report) -> None:
    """For an edit of one model. Among adapters or variants, none is the main one."""
    rivals = [part for part in checkpoint.parts.values() if not part.folder or ADAPTER_CONFIG in part.model.files]
    if rivals or not checkpoint.weights:
        message = f"it holds several models, and {flags} is for one"
        raise UsageError(message, file=checkpoint.path, remedy=choose_part(checkpoint))
    report.add("note", f"{flags} leaves {shorten(checkpoint.parts)} unchanged")
