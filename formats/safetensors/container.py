"""Reading and writing safetensors, with the same checks as the reference loader."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    RefusedError,
    Segment,
    Source,
    Tensor,
    UnsupportedError,
    check_shape,
    dtypes,
    expect,
    faults,
    limits,
    stored,
)

_MAX_HEADER_BYTES = 100_000_000
_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}
_DTYPES = {code: dtypes.BY_NAME[name] for name, code in _CODES.items()}


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name occurs twice")
    return entries


def load(source: Source) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in the header's order, and the metadata."""
    length = int.from_bytes(source.read(0, 8, "its header"), "little")
    limits.check(length, _MAX_HEADER_BYTES, "the header's size", source)
    try:
        header = json.loads(source.read(8, length, "its header").decode(), object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise faults.MALFORMED.error(f"its header is not valid: {error}", file=source) from None
    metadata = expect(header, {"__metadata__?": dict}, "header", source).pop("__metadata__", None) or {}
    entries: dict[str, Any] = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": code, "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
                entries[name] = code, shape, start, stop
            case _:
                message = f"its header is not valid: expected a dtype, a shape and two offsets, found {entry!r:.80}"
                raise faults.MALFORMED.error(message, file=source, tensor=name)
    ranges = sorted((start, stop, name) for name, (_, _, start, stop) in entries.items())
    body, position = 8 + length, 0
    for start, stop, name in ranges:
        if start != position or stop < start:
            message = f"its data is at {start:,} to {stop:,}, but the tensor before it ends at {position:,}"
            raise faults.MALFORMED.error(message, file=source, tensor=name)
        position = stop
    source.require(body, position, "its header")
    if body + position != source.size:
        raise faults.MALFORMED.error(
            f"the file has {source.size:,} bytes but its header accounts for {body + position:,}", file=source
        )
    tensors = {}
    for name, (code, shape, start, stop) in entries.items():
        if code in ("F6_E2M3", "F6_E3M2"):
            raise UnsupportedError(f"the dtype {code} cannot be read", file=source, tensor=name)
        if not isinstance(code, str) or code not in _DTYPES:
            raise faults.MALFORMED.error(f"its dtype {code!r} is unknown", file=source, tensor=name)
        if code == "F4" and check_shape(shape, name, source):
            shape[-1] //= 2
        tensors[name] = stored(source, body + start, _DTYPES[code], shape, name=name)
        if tensors[name].nbytes != stop - start:
            message = f"{code} {shape} takes {tensors[name].nbytes:,} bytes, but it has {stop - start:,}"
            raise faults.MALFORMED.error(message, file=source, tensor=name)
    return tensors, metadata


def save(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> list[Segment]:
    """The header keeps the tensors' order. The data has the widest types first, so that every tensor is aligned."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    for name, tensor in tensors.items():
        if tensor.dtype.name not in _CODES or name in header:
            problem = "reserves this name" if name in header else f"has no {tensor.dtype}"
            raise RefusedError(
                f"safetensors {problem}", tensor=name, remedy="Leave it out with --exclude, or write torch or raw."
            )
        code = _CODES[tensor.dtype.name]
        header[name] = {
            "dtype": code,
            "shape": [*tensor.shape[:-1], tensor.shape[-1] * 2] if code == "F4" else tensor.shape,
        }
    order, offset = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0
    for name in order:
        header[name]["data_offsets"] = [offset, offset := offset + tensors[name].nbytes]
    text = json.dumps(header, separators=(",", ":")).encode()
    # Page-aligned data is written faster; a small file is not worth the padding.
    text += b" " * (-(8 + len(text)) % (4096 if offset > 1 << 24 else 8))
    if len(text) > _MAX_HEADER_BYTES:
        raise RefusedError(
            f"the header would have {len(text):,} bytes, more than safetensors allows", remedy="Write raw or hdf5."
        )
    return [len(text).to_bytes(8, "little") + text, *(tensors[name] for name in order)]
