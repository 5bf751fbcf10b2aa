"""`trainer_state.json`, which is often not JSON. Like InfiniTrain's own reader, this one looks for quoted keys."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpttool.adapter import Location, faults, limits

GENERATIONS = ("seed-early", "seed", "master", "lr-scheduler")
DIMENSIONS = ("n_layer", "n_head", "n_kv_head", "n_embd", "vocab_size")
DEGREES = ("ddp_size", "tp_size", "sp_size", "pp_size")
COUNTERS = ("data_batch_idx", "consumed_batches", "consumed_batches ")
"""Some commits write `consumed_batches` with a trailing space, and read only that spelling."""
NOTE = "ckpttool"
"""Facts that the format has no place for, as one string. InfiniTrain skips the key, and leaves it out of its saves."""
NOTED_FACTS = {
    "vpp": int,
    "grad_accum": int,
    "global_batch_size": int,
    "vocab_size": int,
    "num_attention_heads": int,
    "max_position_embeddings": int,
    "rope_theta": float,
    "rms_norm_eps": float,
    "tied": int,
    "extra_steps": int,
    "repeated_layers": int,
}
_SEED_KEYS = ("data_batch_idx", "data_batch_stride", "best_loss", "last_lr", "optimizer_type", "checkpoint_format")
KEYS = {
    "seed-early": ("global_step", *_SEED_KEYS, *DEGREES),
    "seed": ("global_step", *_SEED_KEYS, *DEGREES),
    "master": (*DIMENSIONS, "global_step", "consumed_batches", "last_lr", *DEGREES),
    "lr-scheduler": (*DIMENSIONS, "global_step", "consumed_batches", *DEGREES),
}
_COUNTS = ("global_step", "data_batch_stride", "cp_size", *COUNTERS, *DEGREES, *DIMENSIONS)
_ENTRY = re.compile(r'"([^"\n]{1,200})"\s*:\s*("[^"\n]{0,1000}"|[^\s,}"]{1,100})')
_LARGEST_FILE = 1 << 16


class State(NamedTuple):
    values: dict[str, Any]
    """In file order."""

    @property
    def step(self) -> int:
        return int(self.values["global_step"])

    @property
    def counter(self) -> int | None:
        return next((self.values[key] for key in COUNTERS if key in self.values), None)

    @property
    def generation(self) -> str:
        """The two seed generations differ only in their tensor files."""
        if "data_batch_idx" in self.values:
            return "seed"
        return "master" if "last_lr" in self.values else "lr-scheduler"

    def degree(self, axis: str) -> int:
        return int(self.values.get(f"{axis}_size", 1))

    def number(self, key: str) -> float | None:
        value = self.values.get(key)
        return float(value) if isinstance(value, int | float) else None

    def noted(self) -> dict[str, Any]:
        pairs = re.findall(r"(\w+)=(\S+)", str(self.values.get(NOTE, "")))
        return {key: NOTED_FACTS[key](text) for key, text in pairs if key in NOTED_FACTS}


def load(path: Location) -> State:
    limits.check(path.open().size, _LARGEST_FILE, "the file's size", path)
    text = path.read_text()
    if "}" not in text:
        raise faults.TRUNCATED.error("it has no closing brace; it looks cut short", file=path)
    values = {key: _value(word) for key, word in _ENTRY.findall(text)}
    if absent := [key for key in ("global_step", "ddp_size", "tp_size", "pp_size") if key not in values]:
        raise faults.MALFORMED.error(f"it lacks {', '.join(absent)}", file=path)
    for key in _COUNTS:
        value, lowest = values.get(key, 1), int(key in (*DEGREES, "cp_size"))
        if type(value) is not int or not lowest <= value < 1 << 63:
            raise faults.MALFORMED.error(f"{key} must be a whole number from {lowest}, not {value!r}", file=path)
    state = State(values)
    try:
        state.noted()
    except ValueError:
        raise faults.MALFORMED.error(f"expected numbers in {NOTE}, found {values[NOTE]!r}", file=path) from None
    return state


def _value(word: str) -> Any:
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            pass
    return {"true": True, "false": False}.get(word, word.strip('"'))


def note_of(facts: Mapping[str, Any]) -> dict[str, str]:
    text = " ".join(f"{key}={NOTED_FACTS[key](value)}" for key, value in facts.items() if value is not None)
    return {NOTE: text} if text else {}


def save(values: Mapping[str, Any]) -> bytes:
    """Valid JSON, but for the bare `inf` that the seed generations have before any loss."""
    lines = (f'  "{key}": {value if type(value) is float else json.dumps(value)}' for key, value in values.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
