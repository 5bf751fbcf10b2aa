"""Files of DCP's `HuggingFaceStorageWriter`, each of which holds one rank's pieces under the whole tensors' names."""

from __future__ import annotations

from collections.abc import Mapping

from ckpttool.adapter import Location, UnsupportedError, expect, tree_json

from . import DCP_RANK_FILES

MARK = "DCP_SHARDING_INFO"
"""The metadata with each piece's offsets. The whole shapes are stored nowhere."""
_INDEX = "model.safetensors.index.json"
_SAVE_AGAIN = "save with save_distributed=True and enable_consolidation=True."
_JOIN = (
    "Join the folder of all ranks' files with consolidate_safetensors_files from "
    f"torch.distributed.checkpoint._consolidate_hf_safetensors, or {_SAVE_AGAIN}"
)


def _not_consolidated(path: Location, why: str, remedy: str = _JOIN) -> UnsupportedError:
    return UnsupportedError(f"it was written by DCP's HuggingFaceStorageWriter, and {why}", file=path, remedy=remedy)


def require_consolidated(folder: Location) -> None:
    if folder.glob(DCP_RANK_FILES):
        raise _not_consolidated(folder, "has a file for each rank")


def require_whole_tensors(path: Location, metadata: Mapping[str, str], *, in_folder: bool = False) -> None:
    """Refuse a file of partial tensors. Rank 0's shards look whole, so compare sizes with the index's `total_size`.

    With `in_folder` all files of the index are being read, so only the first makes that comparison.
    """
    if MARK not in metadata:
        return
    for name, piece in tree_json.parse(metadata[MARK], {str: {"saved_offsets": [int]}}, path).items():
        if any(piece["saved_offsets"]):
            raise _not_consolidated(path, f"holds only the part of {name} that starts at {piece['saved_offsets']}")
    index = (path.parent / _INDEX).read_json() if _INDEX in path.parent.names() else {}
    expect(index, {"weight_map?": {str: str}, "metadata?": dict}, file=path.parent / _INDEX)
    files = sorted(set((index.get("weight_map") or {}).values()))
    if path.name not in files:
        raise _not_consolidated(path, f"may hold only the first rank's part of each tensor, as no {_INDEX} lists it")
    if not in_folder or path.name == files[0]:
        found = sum(_data_size(path.parent / file) for file in files)
        total = (index.get("metadata") or {}).get("total_size")
        if found != total:
            why = f"its folder has {found:,} bytes of the {total} that all ranks saved"
            raise _not_consolidated(path, why, f"The ranks wrote over one another: {_SAVE_AGAIN}")


def _data_size(path: Location) -> int:
    source = path.open()
    return source.size - 8 - int.from_bytes(source.read(0, 8, "its header"), "little")
