"""Dividing a pipeline's layers among stages, as PipelineModule will when the run resumes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from ckpttool.adapter import Ordered, OutputFile, RefusedError, UsageError, even_sizes, limits, require_names, shorten

from ..torch.container import save
from .layer_names import TIED, prefix_of, state_dict_name
from .pipeline import Members
from .target import Target

_PARTITION_REMEDY = (
    "Pass --partition with the new run's boundaries, such as 0,5,9: PipelineModule keeps them in `parts`."
)
_MAX_LAYERS = 2048


def partition_uniform(sizes: Sequence[int], stages: int) -> list[int]:
    return [0, *accumulate(even_sizes(len(sizes), stages))]


def partition_balanced(sizes: Sequence[int], stages: int) -> list[int]:
    """The boundaries that DeepSpeed's `parameters` method picks.

    It narrows the spread between the largest and smallest stage one stage at a time, and prefers later cuts.
    """
    if len(sizes) <= stages:
        return partition_uniform(sizes, stages)
    sums = [0, *accumulate(sizes)]
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, float("inf"), [0])}
    for stage in range(1, stages + 1):
        earlier, best = best, {}
        for stop in range(stage, len(sums)):
            options = [
                (max(high, sums[stop] - sums[start]), min(low, sums[stop] - sums[start]), bounds)
                for start, (high, low, bounds) in reversed(earlier.items())
                if start < stop
            ]
            high, low, bounds = min(options, key=lambda option: option[0] - option[1])
            best[stop] = (high, low, [*bounds, stop])
    return best[len(sizes)][2]


_METHODS = {"parameters": partition_balanced, "uniform": partition_uniform}


def _numbers(text: object, flag: str) -> list[int]:
    parts = text if isinstance(text, list | tuple) else str(text).split(",")
    if not all(str(part).strip().isdecimal() for part in parts):
        raise UsageError(f"{flag} takes layer numbers with commas between them, not {text!r}")
    return [limits.check(int(part), _MAX_LAYERS, "a layer's number") for part in parts]


class Layers:
    """A pipeline's layers, as known from the layer files and the options."""

    def __init__(self, target: Target) -> None:
        self.target, self.report = target, target.request.report
        stored = target.native["pipeline"]
        self.members: Members = stored["members"]
        self.files: dict[int, str] = dict(stored["files"])
        self.uses: dict[str, list[int]] = {}
        """The layers at which each prefix is used."""
        for layer, prefix in self.files.items():
            self.uses.setdefault(prefix, []).append(layer)
        self.prefixes = list(dict.fromkeys(map(prefix_of, target.checkpoint.weights)))
        self.uses |= {p: [int(p[:-1])] for p in self.prefixes if p not in self.uses and not p.startswith(TIED)}
        self.stage_prefixes = [{prefix_of(name) for _, names in stage for name in names} for stage in self.members]
        self.tied = {
            p for p in self.prefixes if p.startswith(TIED) or sum(p in held for held in self.stage_prefixes) > 1
        }
        self.given: set[str] = set()
        for text in target.request.options.get("tied_layers", ()):
            self._tie(sorted(_numbers(text, "--tied-layers")))

    def _tie(self, layers: list[int]) -> None:
        known = {self.files[layer] for layer in layers if layer in self.files}
        # A universal checkpoint has no layer files, so its ties are given in the order of their names.
        prefixes = known or [prefix for prefix in self.prefixes if prefix not in self.uses][:1]
        if len(prefixes) != 1 or len(layers) < 2:
            raise UsageError(f"--tied-layers {','.join(map(str, layers))} are not the uses of one layer's weights")
        (prefix,) = prefixes
        self.uses[prefix] = layers
        self.tied.add(prefix)
        self.given.add(prefix)

    def _require_places(self) -> None:
        if unplaced := [prefix for prefix in self.prefixes if prefix not in self.uses]:
            raise RefusedError(
                f"nothing says which layers use {shorten(unplaced)}", remedy="Pass --tied-layers, like 0,8."
            )

    def stage_members(self) -> Members:
        """The source's stages if they still apply, and otherwise new ones."""
        target, groups = self.target, self.target.optimizer.groups
        listed = {name for stage in self.members for _, names in stage for name in names}
        is_same = listed == target.trained
        if is_same and target.stages == len(self.members) and "partition" not in target.request.options:
            return self.members
        if not groups:
            return [[] for _ in range(target.stages)]
        require_names(target.checkpoint, "to divide a pipeline into other stages")
        bounds = self._boundaries()
        members: Members = []
        for start, stop in pairwise(bounds):
            inside = {p: [layer for layer in layers if start <= layer < stop] for p, layers in self.uses.items()}
            # A module lists its tied layers before the others.
            places = {prefix: (prefix not in self.tied, layers[0]) for prefix, layers in inside.items() if layers}
            own = [[name for name in group.params if prefix_of(name) in places] for group in groups]
            members.append(
                [(n, sorted(names, key=lambda x: places[prefix_of(x)])) for n, names in enumerate(own) if names]
            )
            if not members[-1]:
                raise RefusedError(
                    f"the stage of layers {start} to {stop - 1} would have nothing to train", remedy=_PARTITION_REMEDY
                )
        return members

    def _boundaries(self) -> list[int]:
        self._require_places()
        stages, asked = self.target.stages, self.target.request.options.get("partition")
        count = 1 + max(layer for layers in self.uses.values() for layer in layers)
        if stages == 1 and asked in (None, *_METHODS):
            return [0, count]
        bounds = None if asked in (None, *_METHODS) else _numbers(asked, "--partition")
        if bounds and (len(bounds) != stages + 1 or bounds[0] or bounds[-1] < count or bounds != sorted(set(bounds))):
            raise UsageError(f"--partition needs {stages + 1} rising numbers, from 0 to the count of layers ({count}+)")
        count = self._with_last_use(limits.check(count, _MAX_LAYERS, "the number of layers"), bounds)
        if bounds:
            return bounds
        sizes = [0] * count
        for name in self.target.trained:
            for layer in self.uses[prefix_of(name)]:
                sizes[layer] += self.target.checkpoint.weights[name].numel
        method = asked or next((name for name, cut in _METHODS.items() if self._matches_source(cut, sizes)), None)
        if method is None:
            raise RefusedError(
                "the source's stages follow none of DeepSpeed's usual partition methods", remedy=_PARTITION_REMEDY
            )
        bounds = _METHODS[method](sizes, stages)
        how = f"partition_method={method} on {count} layers"
        self.report.add(
            "assumed", f"stage boundaries {','.join(map(str, bounds))}, from {how}; --partition changes them"
        )
        return bounds

    def _with_last_use(self, count: int, bounds: list[int] | None) -> int:
        """The layer count, with a tied head added. A tie used through `forward_fn` has no layer file."""
        hidden = [
            p for p in self.tied - self.given if len(self.uses[p]) < max(sum(p in h for h in self.stage_prefixes), 2)
        ]
        if not hidden:
            return count
        (prefix, *others) = hidden
        on_stages = sum(prefix in held for held in self.stage_prefixes)
        if others or prefix not in self.stage_prefixes[-1] or on_stages > len(self.uses[prefix]) + 1:
            message = f"nothing says at which layers {shorten(sorted(hidden))} is used again"
            raise RefusedError(message, remedy="Pass --tied-layers for each tie, like 0,8.")
        last = bounds[-1] - 1 if bounds else count
        self.uses[prefix] = [*self.uses[prefix], last]
        self.report.add("assumed", f"{prefix[:-1]} is used again as the last layer, {last}; --tied-layers changes that")
        return last + 1

    def _matches_source(self, cut: Callable[[Sequence[int], int], list[int]], sizes: list[int]) -> bool:
        bounds = cut(sizes, len(self.stage_prefixes))
        return all(
            {bisect_right(bounds, layer) - 1 for layer in layers}
            == {n for n, h in enumerate(self.stage_prefixes) if prefix in h}
            for prefix, layers in self.uses.items()
            if any(prefix in held for held in self.stage_prefixes)
        )

    def layer_files(self) -> Iterator[OutputFile]:
        self._require_places()
        target = self.target
        contents: dict[str, Ordered] = {}
        for name, value in {**target.checkpoint.with_aliases(), **target.native["extra_state"]}.items():
            contents.setdefault(prefix_of(name), Ordered())[state_dict_name(name.removeprefix(prefix_of(name)))] = value
        files = dict(self.files)
        if not files:
            # A module needs a file even if it has no weights, and DeepSpeed ignores the files of other layers.
            files = {layer: prefix for prefix, layers in self.uses.items() for layer in layers}
            files = {
                layer: files.get(layer, "") for layer in range(limits.check(max(files), _MAX_LAYERS, "layers") + 1)
            }
        for layer, prefix in files.items():
            name = f"layer_{layer:02d}{target.native['pipeline']['infix']}-model_states.pt"
            yield OutputFile(name, save(contents.get(prefix, Ordered()), target.request))
