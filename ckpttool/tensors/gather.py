"""Reading a strided view with few requests and a small buffer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .shapes import with_axis
from .source import Reader

if TYPE_CHECKING:
    from .tensor import View

_STAGING_BYTES = 2 << 20
_MOST_RUNS = 4096
_TILE = 128


def gather(view: View, out: NDArray[Any], reader: Reader) -> None:
    extent = view.extent
    window = reader.window(view.source, view.offset, view.offset + extent)
    if window is not None:
        _copy(view, window, view.strides, out)
    elif out.flags.c_contiguous and view.is_contiguous and not view.big_endian:
        view.source.read_into(view.offset, out.reshape(-1).view(np.uint8).data)
    elif extent <= view.source.max_gap or view.numel == 1:
        _copy(view, view.source.read(view.offset, extent), view.strides, out)
    else:
        _gather_by_outermost_axis(view, out, reader)


def _gather_by_outermost_axis(view: View, out: NDArray[Any], reader: Reader) -> None:
    axis = max(range(view.ndim), key=lambda a: view.strides[a] if view.shape[a] > 1 else -1)
    length, pitch = view.shape[axis], view.strides[axis]
    run = view.extent - (length - 1) * pitch
    before = (slice(None),) * axis
    if run > _STAGING_BYTES:
        for index in range(length):
            view.narrow(axis, index, index + 1).fill(out[(*before, slice(index, index + 1))], reader)
        return
    skip_gaps = pitch - run > view.source.max_gap
    staged_pitch = run if skip_gaps else pitch
    step = max(1, max(_STAGING_BYTES, view.source.max_gap) // max(staged_pitch, 1))
    step = min(step, _MOST_RUNS) if skip_gaps else step
    staging = np.empty((min(step, length) - 1) * staged_pitch + run, np.uint8).data
    runs = [staging[start : start + run] for start in range(0, len(staging), run)] if skip_gaps else []
    for start in range(0, length, step):
        count = min(step, length - start)
        filled = staging[: (count - 1) * staged_pitch + run]
        if skip_gaps:
            offsets = range(view.offset + start * pitch, view.offset + (start + count) * pitch, pitch)
            view.source.read_runs(offsets, runs[:count])
        else:
            view.source.read_into(view.offset + start * pitch, filled)
        _copy(view, filled, with_axis(view.strides, axis, staged_pitch), out[(*before, slice(start, start + count))])


def _copy(view: View, data: bytes | memoryview, strides: tuple[int, ...], out: NDArray[Any]) -> None:
    found = np.ndarray(out.shape, out.dtype, data, 0, strides)
    if view.big_endian and view.dtype.kind == "complex":
        half = view.dtype.itemsize // 2
        found, out = found[..., None].view(f">u{half}"), out[..., None].view(f"<u{half}")
    elif view.big_endian:
        found = found.view(out.dtype.newbyteorder(">"))
    if out.ndim == 2 and found.strides[0] < found.strides[1] and min(out.shape) > _TILE:
        # A transpose touches one cache line per element unless it goes a few source rows at a time.
        for start in range(0, out.shape[1], _TILE):
            out[:, start : start + _TILE] = found[:, start : start + _TILE]
    else:
        out[...] = found
