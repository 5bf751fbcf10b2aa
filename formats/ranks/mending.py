"""Making a rank's files again from those of a data-parallel twin."""

from __future__ import annotations

import json
from itertools import product

from ckpttool.adapter import Changes, Location, MendRequest, Segment, expect, is_torn, limits, shorten

from ..codecs.rank_files import RANK_KEY
from ..safetensors import container as safetensors
from ..torch.container import load_file, save
from . import MANIFEST, rank_folder
from .reading import rank_stamp

_NEEDED = {
    "layout": dict.fromkeys(("dp", "tp", "pp", "ep?"), int | float),
    "rank_files": str,
    "checkpoint": {"trainer": dict},
}


def mend(folder: Location, request: MendRequest) -> Changes:
    if not request.findings or MANIFEST not in folder.names():
        return {}
    manifest = expect((folder / MANIFEST).read_json(), _NEEDED, file=folder / MANIFEST)
    dp, tp, pp, ep = (max(int(manifest["layout"].get(axis, 1)), 1) for axis in ("dp", "tp", "pp", "ep"))
    count = limits.check(dp * tp * pp, limits.RANKS, "the number of ranks", folder)
    is_torch = manifest["rank_files"] == "pt"
    files = {
        (rank, part): folder / f"{rank_folder(rank)}/{part}.{manifest['rank_files']}"
        for rank, part in product(range(count), ("model", "optimizer"))
    }
    twins: dict[tuple[object, ...], Location] = {}
    kinds = {(rank, part): (rank // (dp * tp), rank % tp, rank % ep, part) for rank, part in files}
    torn = [key for key, file in files.items() if is_torn(file, load_file if is_torch else _load)]
    for key in files.keys() - torn:
        twins.setdefault(kinds[key], files[key])
    changes: dict[Location, list[Segment]] = {}
    for key in (key for key in torn if kinds[key] in twins):
        twin, stamp = twins[kinds[key]], rank_stamp(key[0], manifest["checkpoint"]["trainer"].get("step"))
        if is_torch:
            changes[files[key]] = save(load_file(twin).tree, request.write, json.dumps({RANK_KEY: stamp}).encode())
        else:
            named, metadata = safetensors.load(twin.open())
            changes[files[key]] = safetensors.save(named, {**metadata, RANK_KEY: json.dumps(stamp)})
    if changes:
        names = (f"{file.parent.name}/{file.name}" for file in changes)
        request.report.add("changed", f"{shorten(names)} is made again from another data-parallel rank's")
    return changes


def _load(file: Location) -> object:
    return safetensors.load(file.open())
