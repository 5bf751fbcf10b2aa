"""What the name of a save says: which of its numbers count steps or epochs, and which series it belongs to."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from ..format import Save

_NUMBER = re.compile(r"(?<![0-9])(?:(?P<score>[0-9]+\.[0-9]+(?:e[-+]?[0-9]+)?|(?<=[-_=])(?:nan|inf)\b)|[0-9]+)")
_ENDING = re.compile(r"(\.[a-z][a-z0-9]*)*$")


def _label(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{words})[-_=.]{{0,2}}$")


_STEP = _label("(global)?step|iter|iteration|update|ba")
_EPOCH = _label("epoch|ep|(?<![0-9])e")
_POSITION = _label("consumed_samples")
_SAVE = _label("ckpt|chkpt|checkpoint|cp|snapshot")
_MODEL = _label("model|weights?|net|network|params|state|dict|save|^")
_SCORE = _label(
    "(val|valid|test|train|eval|best|m|v)?(loss|acc|accuracy|auc|auroc|ap|iou|dice|bleu|rouge|wer|cer|ppl|perplexity"
    "|psnr|ssim|fid|mse|mae|rmse|err|error|score|metric|reward|precision|recall|top|f(?=1))[0-9]{0,2}"
    "|(val|valid|eval)(_[a-z]+[0-9]{0,2}){0,2}"
)
_NO_COUNTER = _label("fold|split|seed|trial|run|exp|version|v|layer|block|expert|stage")


class SaveName(NamedTuple):
    series: str
    """The name with `*` for its step, epoch and scores."""
    step: int
    epoch: int
    label: Literal["step", "checkpoint", "model", "other", "name"]
    """What stands before the number: `step` or `epoch`; `checkpoint`; `model` or nothing; another word; or a word
    that the number may be part of, as in `resnet50`."""


@lru_cache(maxsize=4096)
def parse(name: str) -> SaveName | None:
    """None if no number in it can be a step."""
    text = name.lower()
    stem = _ENDING.sub("", text)
    numbers = [(found, text[: found.start()]) for found in _NUMBER.finditer(stem) if len(found[0]) <= 18]
    whole = [(found, before) for found, before in numbers if not found["score"]]
    steps, epochs, saves = ([n for n in whole if label.search(n[1])] for label in (_STEP, _EPOCH, _SAVE))
    free = [n for n in whole if not (_NO_COUNTER.search(n[1]) or _SCORE.search(n[1] + n[0][0]))]
    counters = [*epochs[-1:], *steps[-1:]] or saves[-1:] or free[-1:]
    if not counters:
        return None
    series, end = "", 0
    for found, before in numbers:
        between = name[end : found.start()]
        is_score = found["score"] and (_SCORE.search(before) or (end and not between.strip("-_=")))
        if (found, before) in counters or is_score or _POSITION.search(before):
            # A score's sign may change too.
            series, end = f"{series}{between.rstrip('-') if is_score else between}*", found.end()
    last, before = counters[-1]
    result = SaveName(series + name[end:], int(last[0]), int(epochs[-1][0][0]) if epochs else 0, "step")
    if steps or epochs:
        return result
    if saves or _MODEL.search(before):
        return result._replace(label="checkpoint" if saves else "model")
    return result._replace(label="name" if before[-1].isalpha() else "other")


def series_of(save: Save) -> str:
    """A key that the saves of one run share: their folder, and their name without the step, epoch and scores."""
    if save.series:
        return save.series
    name = parse(save.path.name)
    # Some frameworks name a save after the step that comes next.
    is_counted = name and (name.label == "step" or name.step - save.step in (0, 1))
    return f"{save.path.parent}/{name.series if name and is_counted else save.path.name}"
