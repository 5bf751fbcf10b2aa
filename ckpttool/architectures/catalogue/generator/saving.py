"""Observing the names under which transformers saves a model, where they are not those that it has in memory."""

from __future__ import annotations

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from ..entry import NUMBER, SavedAs, template_of

_EXPERTS = 3


def observe_saving(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> list[SavedAs]:
    """What becomes of each of these tensors. `model` only supplies the class and its config."""
    if transformers.__version__.startswith("4."):
        return list(_renames_of_version_4(model, shapes))
    from transformers import conversion_mapping

    found = list(_conversions(model, shapes))
    model._weight_conversions = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    return found + [row._replace(how="formerly") for row in _renames(model, shapes) if row not in found]


def _renames_of_version_4(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[SavedAs]:
    if getattr(model, "_checkpoint_conversion_mapping", None):
        names = list(shapes)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, state_dict={name: torch.tensor([n]) for n, name in enumerate(names)})
            saved = {names[int(n)]: name for name, n in load_file(Path(folder, "model.safetensors")).items()}
        yield from (SavedAs(live, [name], "renamed") for live, name in saved.items() if live != name)


def _revert(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def _passed_through(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The saved name of each tensor that is saved as it is."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    names = {id(tensor): name for name, tensor in tensors.items()}
    return {names[id(tensor)]: name for name, tensor in _revert(model, tensors).items() if id(tensor) in names}


def _renames(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[SavedAs]:
    return (SavedAs(live, [name], "renamed") for live, name in _passed_through(model, shapes).items() if live != name)


def _conversions(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[SavedAs]:
    plain = _passed_through(model, shapes)
    rows = [SavedAs(live, [name], "renamed") for live, name in plain.items() if live != name]
    rows += [_trace(model, name, shape) for name, shape in shapes.items() if name not in plain]
    sharing: dict[str, list[SavedAs]] = defaultdict(list)
    for row in rows:
        for name in row.saved:
            sharing[name].append(row)
    for row in rows:
        group = max((sharing[name] for name in row.saved), key=len, default=[row])
        if len(group) == 1:
            yield row
        elif row.saved[0] in shapes or not (
            parts := _equal_parts(model, {each.live: shapes[each.live] for each in group})
        ):
            yield row._replace(how="other")
        elif row is group[0]:
            yield from (SavedAs(live, row.saved, "part") for live in parts)


def _equal_parts(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The order in which these tensors' rows are saved as one. Empty unless loading cuts that into equal parts."""
    from transformers import conversion_mapping

    # Parts may be equal by chance under one config, so the operation itself must say so.
    if not any(
        [(type(step).__name__, vars(step).get("dim")) for step in getattr(each, "operations", ())] == [("Chunk", 0)]
        and all(any(re.search(target, name) for target in each.target_patterns) for name in shapes)
        for each in conversion_mapping.get_model_conversion_mapping(model)
    ):
        return []
    small = (12, 5)[: len(next(iter(shapes.values())))]
    numbered = dict(zip(shapes, _numbered((len(shapes), *small)), strict=True))
    saved, *others = _revert(model, dict(numbered)).values()
    pieces = [] if others else saved.chunk(len(shapes))
    order = [name for piece in pieces for name, tensor in numbered.items() if torch.equal(piece, tensor)]
    return order if sorted(order) == sorted(shapes) else []


def _numbered(shape: tuple[int, ...]) -> Any:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def _trace(model: Any, name: str, shape: tuple[int, ...]) -> SavedAs:
    """Follow numbered elements through the conversion. Some conversions look at the shape, so it is also tried."""
    real = _revert(model, {name: torch.empty(shape, device="meta")})
    small = (_EXPERTS, 12, 5)[-len(shape) :] if len(shape) > 1 else (12,)
    numbered = _numbered(small)
    try:
        saved = _revert(model, {name: numbered})
    except Exception:  # It depends on the config's sizes, as a permutation for each head does.
        saved = {}
    pieces = sorted(saved, key=lambda key: float(saved[key].min()))
    in_order = bool(pieces) and torch.equal(torch.cat([saved[key].flatten() for key in pieces]), numbered.flatten())
    if in_order and len(shape) <= 3 and len({tensor.shape for tensor in real.values()}) == 1:
        piece = next(iter(real.values())).shape
        if len(shape) == 3 and piece[1:] == shape[2:]:
            return SavedAs(name, _any_expert(name, pieces), "experts")
        if piece[1:] == shape[1:]:
            return SavedAs(name, pieces, "split" if len(pieces) > 1 else "renamed")
    sizes = [tuple(tensor.shape) for tensor in real.values()]
    # Under its own name, nothing would show which way round a tensor is stored.
    is_turned = len(shape) == 2 and sizes == [shape[::-1]] and name not in real
    if is_turned and pieces and torch.equal(saved[pieces[0]], numbered.T):
        return SavedAs(name, pieces, "transposed")
    return SavedAs(name, _any_expert(name, list(real)), "other")


def _any_expert(live: str, names: list[str]) -> list[str]:
    """The names with `*` for the last number, if that is one more than the live name has."""
    depth = len(NUMBER.findall(live))
    if any(len(NUMBER.findall(name)) != depth + 1 for name in names) or len(names) < 2:
        return names
    last = [list(NUMBER.finditer(name))[-1] for name in names]
    return list(dict.fromkeys(f"{match.string[: match.start()]}*{match.string[match.end() :]}" for match in last))


def generalise(rows: list[SavedAs]) -> list[SavedAs]:
    """Rows for single tensors, with `#` for each number that is the same on both sides throughout a list."""
    groups: dict[tuple[str, ...], list[SavedAs]] = defaultdict(list)
    for row in rows:
        groups[template_of(row.live), row.how, *map(template_of, row.saved)].append(row)
    general: list[SavedAs] = []
    for group in groups.values():
        live = list(zip(*(NUMBER.findall(row.live) for row in group), strict=True))
        saved = list(zip(*(NUMBER.findall(row.saved[0]) for row in group if row.saved), strict=True))
        pairs: dict[int, int] = {}
        for place, numbers in enumerate(live):
            if numbers in saved[(start := max(pairs.values(), default=-1) + 1) :]:
                pairs[place] = saved.index(numbers, start)
        for row in group:
            names = [_with_marks(name, set(pairs.values())) for name in row.saved]
            if (result := SavedAs(_with_marks(row.live, set(pairs)), names, row.how)) not in general:
                general.append(result)
    return general


def _with_marks(name: str, places: set[int]) -> str:
    counter = count()
    return NUMBER.sub(lambda match: "#" if next(counter) in places else match[0], name)
