"""Headerless bytes, described by a JSON manifest that a user can type. docs/own-formats.md specifies it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    DamagedError,
    Format,
    Location,
    Match,
    OutputFile,
    ReadRequest,
    Rule,
    Segment,
    Source,
    Tensor,
    UsageError,
    WriteRequest,
    check_shape,
    dtypes,
    expect,
    faults,
    json_file,
    stored,
    unknown_choice,
)

from .codecs.magic import is_safetensors_file, is_torch_file

VERSION = 1
COVERAGE = Rule(
    "raw-coverage",
    "warning",
    "A raw manifest leaves the end of its data unexplained, or its tensors overlap.",
    "Check the dtypes, shapes and offsets in the manifest.",
)
_MANIFEST, _DATA = "manifest.json", "tensors.bin"
_ALIGNMENT = 64
_BIG_ENDIAN = {"little": False, "<": False, "le": False, "big": True, ">": True, "be": True}
_COLUMN_MAJOR = {"row": False, "c": False, "column": True, "col": True, "f": True, "fortran": True}
_SHARED_KEYS = ("dtype", "byte_order", "order")
_OTHER_SPELLINGS = {
    "byteorder": "byte_order",
    "endian": "byte_order",
    "endianness": "byte_order",
    "layout": "order",
    "file": "data",
}


def _is_manifest(path: Location) -> bool:
    text = path.head().replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    # Accept a leading comment too, so that the user gets a JSON error and not "unknown format".
    return text.startswith((b"{", b"/", b"#", b"`")) and b'"tensors"' in text


def _manifest_of(path: Location) -> Location | None:
    """PATH may be the manifest, the data beside it, or a folder with both."""
    if path.is_dir():
        candidates = [path / _MANIFEST] if _MANIFEST in path.names() else []
    elif is_torch_file(path) or is_safetensors_file(path):
        candidates = []
    else:
        candidates = [path, *(path.parent / f"{stem}.json" for stem in (_stem(path.name), path.name))]
    return next(filter(_is_manifest, candidates), None)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


class Raw(Format):
    name = "raw"
    summary = "one headerless .bin, plus a JSON manifest that can be typed by hand"
    extensions = (".raw", ".json")
    state = "on request"
    keeps = ("optimizer", "scheduler", "rng", "extras", "files", "native")
    is_container = True
    member_patterns = (_MANIFEST, _DATA)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        manifest = _manifest_of(path)
        if manifest is None or path.is_dir() or manifest == path:
            return Match.CONTAINER if manifest or _DATA in path.names() else Match.NO
        try:
            return Match.MODEL if _data_name(_fields(manifest.read_json()), manifest) == path.name else Match.NO
        except DamagedError:
            return Match.WEAK

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .codecs.flat import require_version, unflatten

        manifest = _manifest_of(path) or (
            path / _MANIFEST if path.is_dir() else path.parent / f"{_stem(path.name)}.json"
        )
        try:
            top = _fields(manifest.read_json(), ("version", "data", "tensors", "checkpoint", "comment", *_SHARED_KEYS))
            require_version({"version": VERSION, **top}, manifest, VERSION)
            data = manifest.parent / _data_name(top, manifest)
            tensors, ranges = _tensors(top, data.source() if "checkpoint" in top and not data.head() else data.open())
        except UsageError as error:
            raise faults.MALFORMED.error(
                error.message, file=manifest, tensor=error.tensor, remedy=error.remedy or "Mend the manifest."
            ) from None
        except DamagedError as error:
            if error.code in (faults.MALFORMED.code, faults.TRUNCATED.code):
                error.remedy = (
                    "Check the manifest's shapes, dtypes and offsets; if they are right, copy the data again."
                )
            raise
        checkpoint = unflatten(tensors, top.get("checkpoint"), manifest)
        if (end := max((stop for _, stop, _ in ranges), default=0)) < data.source().size:
            checkpoint.findings.append(
                COVERAGE.finding(f"the tensors end at byte {end:,} of {data.source().size:,}", file=data)
            )
        for (_, stop, first), (start, _, second) in pairwise(sorted(ranges)):
            if start < stop:
                checkpoint.findings.append(COVERAGE.finding(f"it overlaps {first}", file=manifest, tensor=second))
        return checkpoint

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .codecs.flat import flatten

        tensors, description = flatten(checkpoint, request.with_state)
        segments: list[Segment] = []
        entries, offset = [], 0
        for name, tensor in tensors.items():
            padding = -offset % _ALIGNMENT if tensor.nbytes else 0
            place = {"offset": offset + padding, "byte_order": "little", "order": "row"}
            entries.append({"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape, **place})
            segments += [bytes(padding), tensor]
            offset += padding + tensor.nbytes
        name, stem = request.name, _stem(request.name)
        if name.endswith(".json"):
            data, manifest, data_name = OutputFile(f"{stem}.bin", segments, beside=True), "", f"{stem}.bin"
        elif name.endswith((".bin", ".raw")):
            data, manifest, data_name = OutputFile("", segments), f"{stem}.json", name
        else:
            data, manifest, data_name = OutputFile(_DATA, segments), _MANIFEST, _DATA
        document = {"version": VERSION, "data": data_name, "tensors": entries, "checkpoint": description}
        return [data, json_file(manifest, document)._replace(beside=not data.path)]

    def rules(self) -> list[Rule]:
        return [COVERAGE]


def _fields(entry: object, known: tuple[str, ...] = ()) -> dict[str, Any]:
    """An unknown key is an error: ignoring a misspelt byte order would give wrong values that look right."""
    if not isinstance(entry, dict):
        raise UsageError(f"expected an object, found {entry!r:.40}")
    fields = {_OTHER_SPELLINGS.get(key, str(key)): _floats_to_ints(value) for key, value in entry.items()}
    if known and (unknown := [key for key in fields if key not in known]):
        raise unknown_choice("key", unknown[0], known)
    return fields


def _floats_to_ints(value: Any) -> Any:
    """Tools that know only floats write 4 as 4.0."""
    if isinstance(value, list) and not any(isinstance(part, list) for part in value):
        return [_floats_to_ints(part) for part in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _data_name(top: Mapping[str, Any], manifest: Location) -> str:
    stem = _stem(manifest.name)
    return str(top.get("data") or (stem if stem.endswith(".bin") else f"{stem}.bin"))


def _choice(entry: Mapping[str, Any], key: str, meanings: Mapping[str, bool]) -> bool:
    given = str(entry.get(key, next(iter(meanings))))
    word = given.strip().lower().replace("_", "-").removesuffix("-endian").removesuffix("-major")
    if word not in meanings:
        raise unknown_choice(key, given, meanings)
    return meanings[word]


def _tensors(top: Mapping[str, Any], source: Source) -> tuple[dict[str, Tensor], list[tuple[int, int, str]]]:
    listed = expect(top, {"tensors": list | dict})["tensors"]
    entries = (
        [{"name": name, **_fields(entry)} for name, entry in listed.items()] if isinstance(listed, dict) else listed
    )
    tensors, ranges, offset = {}, [], 0
    for given in entries:
        entry = {key: top[key] for key in _SHARED_KEYS if key in top} | _fields(
            given, ("name", "shape", "offset", "comment", *_SHARED_KEYS)
        )
        name = entry.get("name")
        if not (isinstance(name, str) and isinstance(entry.get("dtype"), str) and isinstance(entry.get("shape"), list)):
            raise UsageError(f"each tensor needs a name, a dtype and a shape (a list); found {given!r:.100}")
        offset = entry.get("offset", offset)
        if name in tensors or type(offset) is not int:
            raise UsageError(
                "it is listed twice" if name in tensors else f"its offset {offset!r} is no whole number", tensor=name
            )
        shape, by_column = check_shape(entry["shape"], name), _choice(entry, "order", _COLUMN_MAJOR)
        big_endian = _choice(entry, "byte_order", _BIG_ENDIAN)
        dtype = dtypes.parse(entry["dtype"])
        tensor = stored(source, offset, dtype, shape[::-1] if by_column else shape, big_endian=big_endian, name=name)
        tensors[name] = tensor.transposed() if by_column else tensor
        if tensor.nbytes:
            ranges.append((offset, offset + tensor.nbytes, name))
        offset += tensor.nbytes
    return tensors, ranges
