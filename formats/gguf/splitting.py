"""The ways of splitting text before BPE that llama.cpp has a name for, as a tokenizer.json spells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Step = dict[str, Any]
_ENDINGS, _BEFORE = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_IGNORED = ("trim_offsets",)


def byte_level(splits: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}


def _split(*patterns: str) -> list[Step]:
    steps = (
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in patterns
    )
    return [*steps, byte_level(False)]


def _words(digits: str, marks: str = "") -> list[Step]:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return _split(rf"{_ENDINGS}|{_BEFORE}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*{_SPACES}")


def _cased_words(digits: str, ending: str = "") -> list[Step]:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return _split(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}")


class Splitting(NamedTuple):
    steps: list[Step]
    whole_words: bool = False
    """A word that is a token is taken without merging: `ignore_merges`."""


SPLITTINGS = {
    "gpt-2": Splitting([byte_level(True)]),
    "smollm": Splitting([{"type": "Digits", "individual_digits": True}, byte_level(True)]),
    "llama-bpe": Splitting(_words(r"\p{N}{1,3}"), whole_words=True),
    "dbrx": Splitting(_words(r"\p{N}{1,3}")),
    "qwen2": Splitting(_words(r"\p{N}")),
    "qwen35": Splitting(_words(r"\p{N}", r"\p{M}")),
    "tekken": Splitting(_cased_words(r"\p{N}"), whole_words=True),
    "gpt-4o": Splitting(_cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?")),
}
SYNONYMS = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2", "starcoder": "smollm"}


def steps_of(part: Mapping[str, Any] | None) -> list[Step]:
    """A normalizer, pre-tokenizer or post-processor as a flat list, with one spelling for each step."""
    if part is None:
        return []
    if part["type"] == "Sequence":
        (inner,) = (value for key, value in part.items() if key != "type")
        return [step for each in inner for step in steps_of(each)]
    step = {key: value for key, value in part.items() if key not in _IGNORED}
    if step["type"] == "ByteLevel":
        step.setdefault("use_regex", True)
    if (step.get("behavior"), step.get("invert")) == ("Removed", True):
        # These patterns match all of a text, so keeping only the matches splits it alike.
        step |= {"behavior": "Isolated", "invert": False}
    return [step]


def name_of(steps: list[Step], whole_words: bool) -> str | None:
    return next((name for name, known in SPLITTINGS.items() if known == (steps, whole_words)), None)
