"""The names of weight files in transformers, diffusers and PEFT. A variant is another set of them, such as `fp16`."""

from __future__ import annotations

import re

from ckpttool.adapter import Location

from ..codecs.model_folder import ADAPTER_FILES, DIFFUSERS_FILES, LORA_FILES

SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
ALL_FILES = (*SINGLE_FILES, *ADAPTER_FILES, *DIFFUSERS_FILES, *LORA_FILES)

_VARIANT = r"(?:\.(?!index\.)([A-Za-z]\w*))?"
_NAME = re.compile(
    rf"([a-z_]+){_VARIANT}(?:-[0-9]+-of-[0-9]+)?{_VARIANT}\.(safetensors|bin)(?:{_VARIANT}\.index{_VARIANT}\.json)?"
)


def _parse(name: str) -> tuple[str, str] | None:
    if (match := _NAME.fullmatch(name)) and f"{match[1]}.{match[4]}" in ALL_FILES:
        return match[1], match[2] or match[3] or match[5] or match[6] or ""
    return None


def stem_of(name: str) -> str | None:
    """Of a weight file, a shard or an index."""
    return parsed[0] if (parsed := _parse(name)) else None


def weight_sets(folder: Location) -> dict[str, list[str]]:
    """A folder's weight files by variant. The plain ones are under the empty name."""
    sets: dict[str, list[str]] = {}
    for name in folder.names():
        if parsed := _parse(name):
            sets.setdefault(parsed[1], []).append(name)
    return sets


def with_variant(name: str, variant: str) -> str:
    stem, _, extension = name.rpartition(".")
    return f"{stem}.{variant}.{extension}" if variant else name


def index_names(plain: str, variant: str) -> list[str]:
    """Today's, and then that of older diffusers."""
    return [with_variant(f"{plain}.index.json", variant), *[f"{plain}.{variant}.index.json"] * bool(variant)]
