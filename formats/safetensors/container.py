"""Reading and writing safetensors, with the same checks as the reference loader."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from ckpttool.adapter import (
    RefusedError,
    Segment,
    Source,
    Tensor,
    UnsupportedError,
    View,
    check_shape,
    dtypes,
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


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_MEMBERS, _ENTRY = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Decoder(_Entry)
_OFFSETS = re.compile(rb'"data_offsets"\s*:\s*\[')


def _header(source: Source, length: int) -> tuple[dict[str, _Entry], dict[str, str]]:
    text, name = source.read(8, length, "its header"), None
    try:
        members, entries = _MEMBERS.decode(text), {}
        metadata = msgspec.json.decode(members.pop("__metadata__", b"null"), type=dict[str, Any] | None)
        for name, member in members.items():
            entries[name] = _ENTRY.decode(member)
    except (ValueError, RecursionError) as error:
        raise faults.MALFORMED.error(f"its header is not valid: {error}", file=source, tensor=name) from None
    if len(_OFFSETS.findall(text)) > len(entries):
        raise faults.MALFORMED.error("its header is not valid: a name occurs twice", file=source)
    return entries, metadata or {}


def load(source: Source) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in the header's order, and the metadata."""
    length = int.from_bytes(source.read(0, 8, "its header"), "little")
    entries, metadata = _header(source, limits.check(length, _MAX_HEADER_BYTES, "the header's size", source))
    body, position = 8 + length, 0
    for (start, stop), name in sorted((entry.data_offsets, name) for name, entry in entries.items()):
        if start != position or stop < start:
            message = f"its data is at {start:,} to {stop:,}, but the tensor before it ends at {position:,}"
            raise faults.MALFORMED.error(message, file=source, tensor=name)
        position = stop
    source.require(body, position, "its header")
    if body + position != source.size:
        raise faults.MALFORMED.error(
            f"the file has {source.size:,} bytes but its header accounts for {body + position:,}", file=source
        )
    tensors: dict[str, Tensor] = {}
    # Most tensors are like an earlier one, which was checked, but for their place.
    checked: dict[tuple[str, tuple[int, ...], int], Any] = {}
    for name, entry in entries.items():
        start, stop = entry.data_offsets
        if start < stop and (like := checked.get((entry.dtype, entry.shape, stop - start))):
            tensors[name] = View(source, body + start, like.dtype, like.shape, like.strides)
        else:
            tensors[name] = checked[entry.dtype, entry.shape, stop - start] = _tensor(source, body, name, entry)
    return tensors, metadata


def _tensor(source: Source, body: int, name: str, entry: _Entry) -> Tensor:
    code, shape, (start, stop) = entry.dtype, list(entry.shape), entry.data_offsets
    if code in ("F6_E2M3", "F6_E3M2"):
        raise UnsupportedError(f"the dtype {code} cannot be read", file=source, tensor=name)
    if code not in _DTYPES:
        raise faults.MALFORMED.error(f"its dtype {code!r} is unknown", file=source, tensor=name)
    if code == "F4" and check_shape(shape, name, source):
        shape[-1] //= 2
    tensor = stored(source, body + start, _DTYPES[code], shape, name=name)
    if tensor.nbytes != stop - start:
        message = f"{code} {shape} takes {tensor.nbytes:,} bytes, but it has {stop - start:,}"
        raise faults.MALFORMED.error(message, file=source, tensor=name)
    return tensor


def save(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> list[Segment]:
    """The header keeps the tensors' order. The data has the widest types first, so that every tensor is aligned."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    for name, tensor in tensors.items():
        if tensor.dtype.name not in _CODES or name in header:
            problem = "reserves this name" if name in header else f"has no {tensor.dtype}"
            raise RefusedError(
                f"safetensors {problem}",
                tensor=name,
                remedy="Leave it out with --exclude, or pass --to torch or --to raw.",
            )
        code = _CODES[tensor.dtype.name]
        header[name] = _Entry(
            code, (*tensor.shape[:-1], tensor.shape[-1] * 2) if code == "F4" else tensor.shape, (0, 0)
        )
    order, offset = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0
    for name in order:
        header[name].data_offsets = (offset, offset := offset + tensors[name].nbytes)
    try:
        text = msgspec.json.encode(header)
    except UnicodeError as error:
        raise RefusedError(f"a name is not valid text: {error}", remedy="Change it with --rename.") from None
    # Page-aligned data is written faster; a small file is not worth the padding.
    text += b" " * (-(8 + len(text)) % (4096 if offset > 1 << 24 else 8))
    if len(text) > _MAX_HEADER_BYTES:
        raise RefusedError(
            f"the header would have {len(text):,} bytes, more than safetensors allows",
            remedy="Pass --to raw or --to hdf5.",
        )
    return [len(text).to_bytes(8, "little") + text, *(tensors[name] for name in order)]
