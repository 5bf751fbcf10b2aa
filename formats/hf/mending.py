"""Writing a model folder's index again from its shards."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckpttool.adapter import Changes, Checkpoint, DamagedError, Location, MendRequest, Segment, faults, json_file

from .file_names import index_names, stem_of, weight_sets, with_variant
from .folder import read_weight_file, weight_map
from .parts import find_parts

_SHARD = re.compile(r"-([0-9]{1,9})-of-([0-9]{1,9})\.")


def mend_indexes(top: Location, request: MendRequest) -> Changes:
    changes: dict[Location, list[Segment] | None] = {}
    if not any(finding.severity == "error" for finding in request.findings):
        return changes
    for folder in dict.fromkeys([top, *(top / place.folder for place in find_parts(top).values() if place.folder)]):
        for plain, variant, names in _sets(folder):
            indexes = [folder / name for name in index_names(plain, variant)]
            index = next((each for each in indexes if each.exists()), indexes[0])
            shards, listed = [name for name in names if _SHARD.search(name)], _listed(index)
            if with_variant(plain, variant) in names:
                if index.exists() and not shards and set(listed.values()) != {with_variant(plain, variant)}:
                    request.report.add("dropped", f"{index.name}, which is left from a save in shards")
                    changes[index] = None
            elif _is_whole_set(shards) and (document := _index(folder, shards, listed)):
                request.report.add("changed", f"{index} is made again from its {len(shards)} shards")
                changes[index] = list(json_file(index.name, document, sort_keys=True).segments)
    return changes


def _sets(folder: Location) -> Iterator[tuple[str, str, list[str]]]:
    for variant, names in weight_sets(folder).items():
        kinds: dict[str, list[str]] = {}
        for name in names:
            kinds.setdefault(f"{stem_of(name)}.{'safetensors' if '.safetensors' in name else 'bin'}", []).append(name)
        yield from ((plain, variant, found) for plain, found in kinds.items())


def _listed(index: Location) -> dict[str, str]:
    try:
        return weight_map(index)
    except DamagedError:
        return {}


def _is_whole_set(shards: list[str]) -> bool:
    """With the shards of two saves in the folder, nothing says which are the newer."""
    numbers = sorted((int(match[1]), int(match[2])) for name in shards if (match := _SHARD.search(name)))
    return bool(shards) and numbers == [(number + 1, len(shards)) for number in range(len(shards))]


def _index(folder: Location, shards: list[str], listed: dict[str, str]) -> dict[str, object] | None:
    """None if the index is right, or if it shows that the shards are not."""
    found, files = Checkpoint(), dict[str, str]()
    for shard in shards:
        for name in read_weight_file(folder / shard, found):
            if files.setdefault(name, shard) != shard:
                message = f"it is also in {files[name]}, so the shards are from different saves"
                raise faults.INDEX_CONFLICT.error(message, file=folder / shard, tensor=name, remedy=faults.COPY_AGAIN)
    is_right = set(listed.values()) == set(shards) and listed.items() <= files.items()
    if is_right or (listed.keys() - files.keys() and set(listed.values()) & set(shards)):
        return None
    return {"metadata": {"total_size": sum(tensor.nbytes for tensor in found.weights.values())}, "weight_map": files}
