"""The items of an Orbax checkpoint as one tree."""

from __future__ import annotations

from sys import intern
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    DamagedError,
    Location,
    ReadRequest,
    UnsupportedError,
    bytes_of,
    expect,
    faults,
    item,
    limits,
    shorten,
)
from ckpttool.architectures import matches

from . import folders
from .folders import COMMITTED, MANIFEST, STEP_METADATA, TEMPORARY, TREE_METADATA, V1_MARKER
from .optax import is_optimizer_key
from .stores import Ocdbt, folder_store
from .train_state import interpret
from .trees import Path, Tree
from .zarr import read_array

_OWN_FILES = (STEP_METADATA, COMMITTED, V1_MARKER, "descriptor")
_TREE_FILES = (TREE_METADATA, MANIFEST, "d", "ocdbt.process_*", "_sharding", "array_metadatas", "_strings.json")
_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler")
_EMPTY = ("None", "Dict", "List", "Tuple", "NamedTuple")
_LEAF = {"key_metadata": [{"key": str | int}], "value_metadata": {"value_type": str, "skip_deserialize?": bool}}
_LARGEST_JSON = 1 << 20


def read_checkpoint(path: Location, request: ReadRequest) -> Checkpoint:
    metadata = folders.step_metadata(path)
    _require_finished(path, metadata)
    trees: Tree = {}
    others: Tree = {}
    random_keys: set[Path] = set()
    items = _items(path, metadata)
    # An item's name says nothing if it is the only tree.
    is_named = sum(is_tree for _, is_tree in items.values()) > 1
    for name, (folder, is_tree) in items.items():
        if request.weights_only and (not is_tree or (is_named and is_optimizer_key(name))):
            continue
        if name and not folder.names():
            raise faults.FILE_MISSING.error("this item of the checkpoint is missing or empty", file=folder)
        if not is_tree:
            others[name] = _other_item(folder)
            continue
        tree, keys = _read_tree(folder, request.weights_only)
        is_kept = is_named or is_optimizer_key(name)
        trees |= {name: tree} if is_kept else tree
        random_keys |= {(name, *key) if is_kept else key for key in keys}
    if not trees:
        message = f"it holds no tree of arrays, only {shorten(items) or 'metadata'}"
        raise faults.FILE_MISSING.error(message, file=path)
    checkpoint = interpret(trees, "orbax", path, request, random_keys, items if is_named else ())
    kept = {key: metadata[key] for key in ("metrics", "custom_metadata") if metadata.get(key)}
    if others or kept:
        checkpoint.native.setdefault("orbax", {}).update(kept, **({"items": others} if others else {}))
    if checkpoint.trainer.step is None and "step" not in request.facts:
        checkpoint.trainer.step = folders.step_in_name(path)
    checkpoint.is_numbered_freely = True
    checkpoint.details["items"] = ", ".join(items) or None
    return checkpoint


def _require_finished(path: Location, metadata: dict[str, Any]) -> None:
    # Where a folder cannot be renamed, as on object stores, only the commit shows that a save is whole.
    is_uncommitted = metadata.get("commit_timestamp_nsecs", 0) is None and COMMITTED not in path.names()
    if is_uncommitted or any(TEMPORARY in name for name in (path.name, path.parent.name, *path.names())):
        raise faults.UNFINISHED.error("Orbax has not finished writing it", file=path)


def _items(path: Location, metadata: dict[str, Any]) -> dict[str, tuple[Location, bool]]:
    """Each item's folder, and whether it is a tree of arrays."""
    handlers = metadata.get("item_handlers")
    if folders.is_tree(path) or isinstance(handlers, str):
        return {"": (path, True)}
    handlers = handlers or {}
    present = (name for name in path.names() if name not in _OWN_FILES and (path / name).is_dir())
    found = {name: path / name for name in sorted({*present, *handlers})}
    return {
        name: (folder, folders.is_tree(folder) or str(handlers.get(name)).endswith(_TREE_HANDLERS))
        for name, folder in found.items()
        if name in handlers or not handlers or name == "metrics" or folders.is_tree(folder)
    }


def unexpected_files(path: Location) -> list[str]:
    try:
        items = _items(path, folders.step_metadata(path))
        known = {*items, *_OWN_FILES}
        if "" in items:
            known |= {".".join(keys).partition("/")[0] for keys in _leaves(path)[1]}
    except DamagedError:
        known = {*_OWN_FILES, *(name for name in path.names() if folders.is_tree(path / name))}
    return [name for name in path.names() if name not in known and not matches(name, _TREE_FILES)]


def _other_item(folder: Location) -> Tree:
    """A JSON item's content, the parts of an item such as a PRNG key, or else the bytes of its files."""
    parts = [folder / name for name in folder.names() if name not in _OWN_FILES]
    if any(map(folders.is_tree, parts)) and all(part.is_dir() for part in parts):
        return {part.name: _read_tree(part, False)[0] if folders.is_tree(part) else _other_item(part) for part in parts}
    files = {file.path[len(folder.path) + 1 :]: file for file in folder.files() if file.name != COMMITTED}
    if not files:
        raise faults.FILE_MISSING.error("this item has no files", file=folder)
    for name, file in files.items():
        is_json = name in ("metadata", "metrics") and file.open().size < _LARGEST_JSON and file.head()[:1] == b"{"
        if is_json and len(files) == 1:
            return file.read_json()
    return {name: bytes_of(file.source()) for name, file in files.items()}


def _leaves(folder: Location) -> tuple[dict[str, Any], dict[Path, tuple[str, bool]]]:
    """The settings of a tree, and each leaf's type and whether it is left unstored."""
    file = folder / TREE_METADATA
    if not file.exists() and "checkpoint" in folder.names():
        raise _too_old(folder)
    flags = dict.fromkeys(("use_ocdbt?", "use_zarr3?", "store_array_data_equal_to_fill_value?"), bool)
    metadata = expect(file.read_json(), {"tree_metadata": {str: _LEAF}, **flags}, file=file)
    entries, leaves = metadata.pop("tree_metadata").values(), {}
    for entry in entries:
        # Nothing of the parsed JSON is kept, as it takes kilobytes for each array.
        keys, value = tuple(intern(str(part["key"])) for part in entry["key_metadata"]), entry["value_metadata"]
        leaves[keys] = intern(value["value_type"]), bool(value.get("skip_deserialize"))
    if len({".".join(keys) for keys in leaves}) < len(entries) or () in leaves:
        raise faults.MALFORMED.error("two of its arrays have one name, or one has none", file=file)
    return metadata, leaves


def _too_old(folder: Location) -> UnsupportedError:
    message = "an early Orbax wrote it, which kept part of the tree in the file `checkpoint`"
    return UnsupportedError(message, file=folder, remedy="Restore it with Orbax, and save it with a current release.")


def _read_tree(folder: Location, weights_only: bool) -> tuple[Tree, list[Path]]:
    """The tree, and the paths of its typed PRNG keys."""
    metadata, leaves = _leaves(folder)
    is_ocdbt = metadata.get("use_ocdbt", MANIFEST in folder.names())
    store = Ocdbt(folder) if is_ocdbt else folder_store(folder)
    # Without this key, plain zarr cannot tell a lost chunk from an omitted one. OCDBT's index is checksummed.
    stores_fill = metadata.get("store_array_data_equal_to_fill_value")
    omits_fill = stores_fill is False or (stores_fill is None and bool(is_ocdbt))
    texts = (folder / "_strings.json").read_json() if any(kind == "string" for kind, _ in leaves.values()) else {}
    tree: Tree = {}
    for keys, (kind, is_unstored) in leaves.items():
        name, value = ".".join(keys), None
        if weights_only and "opt_state" in keys:
            continue
        try:
            if kind == "string":
                value = expect(texts.get(name), str, name, folder / "_strings.json")
            elif not is_unstored:
                array = read_array(store, name, bool(metadata.get("use_zarr3")), omits_fill, folder)
                value = item(array) if kind == "scalar" and not array.ndim else array
            elif kind not in _EMPTY:
                raise _too_old(folder)
        except (DamagedError, UnsupportedError) as error:
            error.file, error.tensor = error.file or str(folder), name
            raise
        _insert(tree, keys, value, folder)
    typed = _typed_keys(folder)
    return tree, [keys for keys in leaves if ".".join(keys) in typed]


def _insert(tree: Tree, keys: Path, value: object, folder: Location) -> None:
    limits.check(len(keys), limits.NESTING // 2, "the depth of its tree", folder)
    node: Any = tree
    for key in keys[:-1]:
        node = node.setdefault(key, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict) or keys[-1] in node:
        raise faults.MALFORMED.error("it is listed as a leaf and as a branch", file=folder, tensor=".".join(keys))
    node[keys[-1]] = value


def _typed_keys(folder: Location) -> set[str]:
    schema = {"array_metadatas": [{"array_metadata": {"param_name": str, "ext_metadata?": dict}}]}
    return {
        entry["array_metadata"]["param_name"]
        for file in (folder / "array_metadatas").glob("process_0")
        for entry in expect(file.read_json(), schema, file=file)["array_metadatas"]
        if "random_key_impl" in (entry["array_metadata"].get("ext_metadata") or ())
    }
