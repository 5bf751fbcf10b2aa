"""The files beside a model's weights: which of them it needs, and how they reach a folder through other formats."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import Location
from ..report import Report
from ..tensors.build import bytes_of, from_bytes
from ..tensors.tensor import Tensor
from ..text import shorten

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.spm"),
    *("*.tiktoken", "tekken.json", "bpe.codes", "normalizer.json"),
)
_INFERENCE_FILES = (GENERATION_CONFIG, "*processor_config.json", "chat_template*", "additional_chat_templates")
MODEL_FILES = (
    *TOKENIZER_FILES,
    *_INFERENCE_FILES,
    *("*config.json", "config_*.json", "modules.json", "[0-9]_[A-Z]*"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py"),
    *("README.md", "LICENSE*", "NOTICE*", "USE_POLICY*", ".gitattributes"),
)
"""What the libraries save with a model."""
LOGS = (
    *(".*", "__pycache__", "runs", "wandb", "logs", "*.log", "log.txt", "*.out", "*.err", "events.out.*"),
    *("SHA256SUMS", "*.sha256"),
)
"""What tells of one folder's history, and so does not go into another."""
_BOOKKEEPING = (
    *(*LOGS, "README*", "LICENSE*", "NOTICE*", "USE_POLICY*", "notes*", "*.md", "*.png"),
    *("*_results.json", "trainer_log.jsonl", "trainer_state.json", "training_args.bin"),
)


def matches(path: str, patterns: Sequence[str]) -> bool:
    return _matches(path.partition("/")[0], *patterns)


@lru_cache(maxsize=1 << 10)
def _matches(name: str, *patterns: str) -> bool:
    """The saves of a run have the same few names."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_bookkeeping(path: str) -> bool:
    """Whether the file is a record for people, on which neither the model nor a resume depends."""
    return any(matches(part, _BOOKKEEPING) for part in path.split("/"))


def may_hold_state(path: str) -> bool:
    """Whether a resume may need the file: it is neither a model's, nor code, nor bookkeeping."""
    return not (matches(path, (*MODEL_FILES, "*.py", "*.sh")) or is_bookkeeping(path))


def files_in(folder: Location, names: Iterable[str]) -> dict[str, Tensor]:
    """These entries of a folder, and all below them, as bytes by relative path."""
    return {
        name + str(file).removeprefix(str(entry)): bytes_of(file.source())
        for name, entry in ((name, folder / name) for name in names)
        for file in entry.files()
    }


def with_files_beside(checkpoint: Checkpoint, config_file: Location, report: Report) -> Checkpoint:
    """Add what the checkpoint lacks from the model folder that a given config.json lies in."""
    folder = config_file.parent
    # A tokenizer's files belong together, so they never come from two places.
    has_tokenizer = any(matches(name, TOKENIZER_FILES) for name in checkpoint.files)
    patterns = [*_INFERENCE_FILES, *(() if has_tokenizer else TOKENIZER_FILES)]
    configs = (config_file, *folder.glob("tokenizer_config.json"), *folder.glob("*processor_config.json"))
    if any("auto_map" in file.read_json() for file in configs):
        patterns.append("*.py")
    found = files_in(folder, (name for name in folder.names() if matches(name, patterns)))
    added = {name: data for name, data in found.items() if name not in checkpoint.files}
    if added:
        report.add("note", f"{shorten(added, 6)} come from {folder}, beside --config")
    return replace(checkpoint, files=checkpoint.files | added)


def leave_behind(paths: Collection[str], why: str, report: Report, *, resumes: bool) -> None:
    """Account for files that a write does not keep. If the output `resumes`, one that may hold state is a loss."""
    if needed := [path for path in paths if resumes and may_hold_state(path)]:
        report.lose(
            f"a resume may need {shorten(needed, 6)}, {why}", "Pass --weights-only if only the model is wanted."
        )
    if others := [path for path in paths if path not in needed]:
        report.add("dropped", f"{shorten(others, 6)}, {why}")


def drop_files(checkpoint: Checkpoint, report: Report, *, resumes: bool) -> Checkpoint:
    """The generation config holds the stop tokens, so it goes on inside the config, which most formats keep."""
    config = dict(checkpoint.config)
    if config and GENERATION_CONFIG in checkpoint.files:
        with suppress(ValueError):
            config["generation_config"] = json.loads(checkpoint.files[GENERATION_CONFIG].tobytes())
    leave_behind(checkpoint.files, "for which this output has no place", report, resumes=resumes)
    return replace(checkpoint, config=config, files={})


def restore_generation_config(checkpoint: Checkpoint) -> None:
    """Undo what `drop_files` did to the config."""
    if isinstance(settings := checkpoint.config.get("generation_config"), dict):
        del checkpoint.config["generation_config"]
        checkpoint.files.setdefault(GENERATION_CONFIG, from_bytes(json.dumps(settings, indent=2).encode()))
