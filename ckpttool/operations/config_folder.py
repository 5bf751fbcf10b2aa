"""The model folder around a --config file, which can also supply tensor names and tokenizer files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import Location, locate
from ..errors import CkptError
from .facts import as_read
from .opening import open_sound


def config_file(config: object) -> Location | None:
    """The path of --config if it is a model folder's config.json, and otherwise None."""
    if not isinstance(config, str | os.PathLike | Location):
        return None
    path = locate(config)
    return path / "config.json" if path.is_dir() else path if path.name == "config.json" else None


def saved_with_config(sources: Iterable[Checkpoint], file: Location | None) -> Iterator[Checkpoint]:
    """The models whose weights were saved together with their config: the sources, and the one beside --config.

    A quantized one also shows the names and shapes of its real values.
    """
    from ..quantization import real_values

    def saved() -> Iterator[Checkpoint]:
        yield from map(as_read, sources)
        if file:
            with suppress(CkptError):
                yield open_sound(file.parent, metadata_only=True).checkpoint

    for model in saved():
        yield model
        with suppress(CkptError):
            if (real := real_values(model)) is not model:
                yield real
