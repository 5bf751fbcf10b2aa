"""Where the keys of a zarr array are: files in a folder, or ranges of files that an OCDBT index lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from ckpttool.adapter import Location, MemorySource, Source, UnsupportedError, faults, limits

from .folders import MANIFEST


class Value(NamedTuple):
    source: Source
    start: int
    stop: int

    def read(self) -> bytes:
        size = limits.check(self.stop - self.start, limits.METADATA_BYTES, "the size of its metadata", self.source)
        return self.source.read(self.start, size)


Store = Callable[[str], Value | None]


def folder_store(folder: Location) -> Store:
    def get(key: str) -> Value | None:
        file = folder / key
        return Value(file.open(), 0, file.source().size) if file.is_file() else None

    return get


class Ocdbt:
    """tensorstore decodes the index from bytes that it is handed, and opens no file.

    The values are read like any other range, since tensorstore would hold each one in memory whole.
    """

    def __init__(self, folder: Location) -> None:
        try:
            import tensorstore
        except ImportError:
            message = "it is stored in Orbax's OCDBT format, and reading that needs tensorstore"
            raise UnsupportedError(message, file=folder, remedy="Run `pip install 'ckpttool[orbax]'`.") from None
        self._folder, self._dump = folder, tensorstore.ocdbt.dump
        self._memory = tensorstore.KvStore.open("memory://").result()
        self._entries: dict[bytes, Value | tuple[str, str]] = {}
        manifest = folder / MANIFEST
        versions = self._decode(manifest.read_bytes(), manifest, is_node=False).get("versions")
        if versions is None:
            raise UnsupportedError("its OCDBT manifests are numbered, which Orbax's are not", file=manifest)
        root = versions[-1]["root"].get("location") if versions else None
        if root:
            self._add_node(root, "", b"", versions[-1]["root_height"], set())

    def __call__(self, key: str) -> Value | None:
        entry = self._entries.get(key.encode(errors="replace"))
        return entry if entry is None or isinstance(entry, Value) else self._locate(*entry, key)[0]

    def _decode(self, data: bytes, file: object, is_node: bool) -> Any:
        self._memory["node" if is_node else MANIFEST] = data
        try:
            return self._dump(self._memory, f"btreenode::node:0:{len(data)}" if is_node else None).result()
        except ValueError as error:
            reason = str(error).partition(" [")[0]
            raise faults.MALFORMED.error(f"its OCDBT index is damaged: {reason}", file=file) from None

    def _locate(self, location: str, base: str, what: str) -> tuple[Value, str]:
        """The bytes, and the folder that the locations inside them are relative to."""
        _, folder, name, offset, length = location.split(":")
        base += unquote(folder)
        source = (self._folder / (base + unquote(name))).open()
        source.require(int(offset), int(length), what)
        return Value(source, int(offset), int(offset) + int(length)), base

    def _add_node(self, location: str, base: str, prefix: bytes, height: int, seen: set[Value]) -> None:
        value, base = self._locate(location, base, "the OCDBT index")
        node = self._decode(value.read(), value.source, is_node=True)
        if node["height"] != height or value in seen:
            raise faults.MALFORMED.error("its OCDBT index is not a tree", file=value.source)
        seen.add(value)
        for entry in node["entries"]:
            if height:
                self._add_node(entry["location"], base, prefix + entry["subtree_common_prefix"], height - 1, seen)
            elif (data := entry.get("inline_value")) is not None:
                self._entries[prefix + entry["key"]] = Value(MemorySource(data, value.source.name), 0, len(data))
            else:
                self._entries[prefix + entry["key"]] = entry["indirect_value"], base
