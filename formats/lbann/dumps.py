"""The weights-only files: save_model's, and dump_weights' binary, distributed_binary and text."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    DType,
    Location,
    Source,
    Tensor,
    dtypes,
    faults,
    file_of,
    missing_fact,
    require_ranks,
    shorten,
    stored,
    zeros,
)

from . import rules
from .folders import SAVED_WEIGHTS
from .grid import HEIGHT_FACT, Blocks, Grid, all_grids, default_grid
from .layers import plain_shape

HEADER = "<qq"
_HEADER_BYTES = struct.calcsize(HEADER)
_BY_SIZE = {2: dtypes.FLOAT16, 4: dtypes.FLOAT32, 8: dtypes.FLOAT64}
_MODEL_PARALLEL = ("MC", "MR")
_TEXT_BYTES = 1 << 18


def read_dump(folder: Location, facts: Mapping[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint(naming="lbann")
    if found := folder.matches(SAVED_WEIGHTS):
        form, matrices = "save_model", _read_save_model(found)
        if others := [name for name in folder.names() if name.startswith("train")]:
            checkpoint.findings.append(rules.OLD_LAYOUT.finding(f"{shorten(others)} are not read", file=folder))
    elif (found := folder.matches(r"(.+)_rank(\d{1,9})\.bin")) and len(found) == len(folder.glob("*.bin")):
        form, matrices = "dump_weights, distributed_binary", _read_distributed(found, folder, facts)
    elif found := folder.matches(r"(.+)\.bin"):
        form, matrices = "dump_weights, binary", {match[1]: _read_binary(file.open()) for match, file in found}
    elif found := folder.matches(r"(.+)\.txt"):
        form, matrices = "dump_weights, text", {match[1]: _read_text(file.open()) for match, file in found}
        message = "text has no element type, so it is taken from the number of digits; the last bit may differ"
        checkpoint.findings.append(faults.ASSUMED.finding(message, file=folder))
    else:
        raise faults.FILE_MISSING.error("it holds no model.bin and no dumped weights", file=folder)
    _require_one_type(matrices, facts)
    checkpoint.weights = {name: matrix.reshape(*plain_shape(*matrix.shape)) for name, matrix in matrices.items()}
    checkpoint.details["written by"] = f"{form}: weights only, as plain matrices"
    return checkpoint


def _read_binary(source: Source) -> Tensor:
    """The element type is not stored, so it follows from the file's size."""
    height, width = struct.unpack(HEADER, source.read(0, _HEADER_BYTES, "the matrix's size"))
    size, rest = divmod(source.size - _HEADER_BYTES, height * width or 1)
    if min(height, width) < 0 or rest or (size not in _BY_SIZE if height * width else size):
        message = f"it ends at offset {source.size:,}, which fits no {height} x {width} matrix of floats"
        raise faults.TRUNCATED.error(message, file=source)
    return stored(source, _HEADER_BYTES, _BY_SIZE.get(size, dtypes.FLOAT32), (width, height)).transposed()


def _require_one_type(matrices: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    """A file truncated to exactly half its values would be misread as a narrower dtype."""
    filled = {name: matrix for name, matrix in matrices.items() if matrix.numel}
    widest = max((matrix.dtype.itemsize for matrix in filled.values()), default=0)
    for name, matrix in filled.items():
        is_text = isinstance(next(matrix.views()).source, _TextValues)
        if matrix.dtype.itemsize < widest and not is_text and not facts.get("mixed_dtypes"):
            raise faults.TRUNCATED.error(
                f"it has {matrix.dtype.itemsize} bytes for each value, and other files {widest}; it looks cut short",
                file=file_of(matrix),
                tensor=name,
                remedy="If the model really mixes types, pass --assume mixed_dtypes=true.",
            )


def _read_save_model(found: list[tuple[re.Match[str], Location]]) -> dict[str, Tensor]:
    matrices: dict[str, Tensor] = {}
    for match, file in found:
        matrix = _read_binary(file.open())
        if matrix.shape != (int(match[2]), int(match[3])) or match[1] in matrices:
            message = f"it holds a {matrix.shape[0]} x {matrix.shape[1]} matrix, against its name or another file's"
            raise faults.MALFORMED.error(message, file=file, tensor=match[1])
        matrices[match[1]] = matrix
    return matrices


def _read_distributed(
    found: list[tuple[re.Match[str], Location]], folder: Location, facts: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Join each weight's blocks. A vector has a block for each row of the grid, and a matrix one for each rank."""
    by_rank: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for match, file in found:
        by_rank[match[1]][int(match[2])] = _read_binary(file.open())
    parts = {}
    for name, blocks in by_rank.items():
        require_ranks(blocks, max(blocks) + 1, folder, f"{name}: block")
        if len({block.dtype for block in blocks.values() if block.numel}) > 1:
            raise faults.TRUNCATED.error("its blocks differ in bytes per value", file=folder, tensor=name)
        dtype = blocks[0].dtype
        parts[name] = [b if b.numel else zeros(dtype, b.shape) for _, b in sorted(blocks.items())]
    vectors = {name for name, blocks in parts.items() if all(block.shape[1] == 1 for block in blocks)}
    counts = {len(parts[name]) for name in vectors} - {1}
    matrices = {}
    for name, listed in parts.items():
        grids = [Grid(len(listed), 1)] if name in vectors else all_grids(len(listed))
        grids = [grid for grid in grids if _fits(listed, grid)]
        if name not in vectors and len(listed) > 1:
            grids = _choose_grids(grids, counts, facts)
        if not grids or (name in vectors and len(counts) > 1 and len(listed) > 1):
            message = f"its {len(listed)} blocks do not fit the grid of the other weights; some are missing"
            raise faults.RANK_MISSING.error(message, file=folder, tensor=name)
        matrices[name] = grids[0].join(_MODEL_PARALLEL, listed)
    return matrices


def _fits(blocks: list[Tensor], grid: Grid) -> bool:
    height = sum(block.shape[0] for block in blocks[: grid.height])
    width = sum(block.shape[1] for block in blocks[:: grid.height])
    sizes = tuple((block.shape[0], block.shape[1]) for block in blocks)
    return Blocks(_MODEL_PARALLEL, (height, width), sizes).fits(grid)


def _choose_grids(grids: list[Grid], vector_blocks: set[int], facts: Mapping[str, Any]) -> list[Grid]:
    if HEIGHT_FACT in facts:
        return [grid for grid in grids if str(grid.height) == str(facts[HEIGHT_FACT])]
    matching = [grid for grid in grids if grid.height in vector_blocks]
    # Sharded weights look like a one-column grid, with a block on every rank, but are split by columns.
    ambiguous = len(grids) > 1 and all(grid.width == 1 and grid != default_grid(grid.ranks) for grid in matching)
    if ambiguous:
        raise missing_fact(HEIGHT_FACT, f"to choose between the grids {shorten(grids)}")
    return matching or [grid for grid in grids if vector_blocks <= {grid.ranks}]


class _TextValues(Source):
    """The numbers of a text file as binary. Each is followed by a space, so counting spaces indexes them."""

    def __init__(self, text: Source) -> None:
        self.text, self.name = text, text.name
        self.offsets, self.counts, self.rows = [0], [0], 0
        self.dtype: DType = dtypes.FLOAT32
        self.columns, in_row = -1, 0
        while (start := self.offsets[-1]) < text.size:
            data = text.read(start, min(_TEXT_BYTES, text.size - start))
            data = data[: data.rfind(b" ") + 1 or None] if start + len(data) < text.size else data
            *lines, rest = data.split(b"\n")
            for line in lines:
                self._end_row(in_row + line.count(b" "), start)
                in_row = 0
            in_row += rest.count(b" ")
            if not start and re.search(rb"[1-9]\.?(\d\.?){10}", data):
                self.dtype = dtypes.FLOAT64
            self.offsets.append(start + len(data))
            self.counts.append(self.counts[-1] + data.count(b" "))
        if text.read(max(text.size - 2, 0), min(text.size, 2)) != b"\n\n":
            raise faults.TRUNCATED.error(f"it ends at offset {text.size:,} without its empty last line", file=text)
        self.size = self.counts[-1] * self.dtype.itemsize

    def _end_row(self, count: int, near: int) -> None:
        if count and self.columns not in (-1, count):
            message = f"after offset {near:,}, line {self.rows + 1:,} has {count:,} numbers, not {self.columns:,}"
            raise faults.MALFORMED.error(message, file=self.text)
        if count:
            self.rows, self.columns = self.rows + 1, count

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy as np

        size, done = self.dtype.itemsize, 0
        while done < len(buffer):
            index = bisect_right(self.counts, (offset + done) // size) - 1
            start, stop = self.offsets[index : index + 2]
            try:
                values = np.array(list(map(float, self.text.read(start, stop - start).split())), self.dtype.numpy())
                values = values.reshape(self.counts[index + 1] - self.counts[index])
            except ValueError as error:
                message = f"between offsets {start:,} and {stop:,}, not everything is a number ({str(error)[:80]})"
                raise faults.MALFORMED.error(message, file=self.text) from None
            data = values.tobytes()[offset + done - self.counts[index] * size :][: len(buffer) - done]
            buffer[done : done + len(data)] = data
            done += len(data)

    def require_unchanged(self) -> None:
        self.text.require_unchanged()


def _read_text(source: Source) -> Tensor:
    values = _TextValues(source)
    return stored(values, 0, values.dtype, (values.rows, max(values.columns, 0)))
