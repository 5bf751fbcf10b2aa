"""Finding the model that a PEFT adapter was trained on. Only this machine's disk is searched."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import Location, locate
from ..errors import CkptError

ADAPTER_CONFIG = "adapter_config.json"
_LARGEST_CONFIG = 16 << 20
_PART = r"\w[\w.-]*"


def adapter_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The content of adapter_config.json. Empty if it is absent or unreadable."""
    file = checkpoint.files.get(ADAPTER_CONFIG)
    if file is not None and file.nbytes <= _LARGEST_CONFIG:
        with suppress(ValueError, RecursionError):
            return settings if isinstance(settings := json.loads(file.tobytes()), dict) else {}
    return {}


def base_folder(checkpoint: Checkpoint) -> Location | None:
    """The local or cached hub model that the adapter names, if its config.json is there. Its weights may not be."""
    settings = adapter_settings(checkpoint)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision") or "main"
    if isinstance(name, str) and name:
        with suppress(OSError, ValueError):
            for folder in _places(name, str(revision)):
                if (folder / "config.json").is_file():
                    return locate(folder.absolute())
    return None


def base_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's own config, which includes --config, or else that of `base_folder`. Empty if there is none."""
    if "model_type" in checkpoint.config:
        return checkpoint.config
    if folder := base_folder(checkpoint):
        with suppress(CkptError):
            # The release that saved the base need not be the one that trained the adapter.
            return {k: v for k, v in (folder / "config.json").read_json().items() if k != "transformers_version"}
    return {}


def _places(name: str, revision: str) -> Iterator[Path]:
    """As `from_pretrained` looks: a path first, then the hub's cache."""
    yield Path(name)
    if re.fullmatch(f"{_PART}(/{_PART})?", name) and re.fullmatch(f"{_PART}(/{_PART})*", revision):
        repository = _hub_cache() / f"models--{name.replace('/', '--')}"
        ref = repository / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        if re.fullmatch("[0-9a-f]{40}", commit):
            yield repository / "snapshots" / commit


def _hub_cache() -> Path:
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expanduser(cache))
