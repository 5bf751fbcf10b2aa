"""Resuming in a framework's own loader, on local ranks. Only this module and `launcher` import without torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..checkpoint.layout import Layout


class NativeLoader(NamedTuple):
    """What `Format.native_loader` offers."""

    module: str
    """Each rank calls its `resume(job)`, which takes a `rank.Job` and returns a `rank.Resumed`."""
    title: str
    """The loader, as messages call it."""
    layout: Layout
    packages: tuple[str, ...] = ()
    """What it imports besides torch."""
    settings: Mapping[str, Any] = {}
    """What the job's script would know, such as its config. It becomes `job.settings`."""
