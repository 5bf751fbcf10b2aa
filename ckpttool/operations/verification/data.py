"""Data files, read a few rows at a time."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from ... import registry
from ...engine.location import Location, PathLike, locate
from ...errors import UnknownFormatError, UsageError
from ...tensors import dtypes
from ...tensors.build import bytes_of, from_numpy, stored
from ...tensors.source import Source
from ...tensors.tensor import Tensor, concat
from ..opening import open_sound
from .request import require_extra
from .task import Arrays, wrap_errors

_NPY_HEADER = 1 << 16
_TEXT_BYTES = 1 << 20


class DataFile:
    """Either one stream of tokens, or arrays with a row for each sample."""

    def __init__(self, path: PathLike, files: Mapping[str, Tensor], tokenizer: PathLike | None) -> None:
        """`files` are the checkpoint's, among which a tokenizer may be."""
        self.path = locate(path)
        if not self.path.is_file():
            raise UsageError("there is no such data file", file=self.path)
        arrays = _read_arrays(self.path)
        self.is_text = arrays is None
        self.arrays = {"input_ids": _tokenize(self.path, files, tokenizer)} if arrays is None else arrays
        shapes = [array.shape for array in self.arrays.values()]
        if len({shape[:1] for shape in shapes}) != 1 or not all(shape and 0 not in shape for shape in shapes):
            raise UsageError("its arrays must all have the same number of rows, and none may be empty", file=self.path)
        first = self.arrays.get("input_ids", next(iter(self.arrays.values())))
        self.length = first.shape[0]
        self.is_stream = len(shapes) == 1 and first.ndim == 1
        self.columns = first.shape[1] if first.ndim == 2 else None

    def rows(self, seq_len: int | None) -> int:
        if not self.is_stream:
            return self.length
        if seq_len is None or self.length <= seq_len:
            why = f"a row needs {seq_len + 1}" if seq_len else "the length of a row is not known; pass --seq-len"
            raise UsageError(f"it is a stream of {self.length} tokens, but {why}", file=self.path)
        return (self.length - 1) // seq_len

    def take(self, start: int, count: int, seq_len: int | None) -> Arrays:
        """Rows wrap round at the end. A row of a stream has one token more, which is its last target."""
        rows = [(start + row) % self.rows(seq_len) for row in range(count)]

        def row_of(array: Tensor, row: int) -> Tensor:
            if self.is_stream and seq_len:
                return array.narrow(0, row * seq_len, (row + 1) * seq_len + 1).reshape(1, -1)
            return array.narrow(0, row, row + 1)

        taken = {name: concat([row_of(array, row) for row in rows], 0).torch() for name, array in self.arrays.items()}
        unsigned = (torch.uint16, torch.uint32, torch.uint64)
        return {name: value.long() if value.dtype in unsigned else value for name, value in taken.items()}


def _read_arrays(path: Location) -> dict[str, Tensor] | None:
    """None for text."""
    source = path.open()
    head = source.head(1024)
    if head.startswith(b"\x93NUMPY"):
        return {"input_ids": _read_npy(source)}
    for adapter in registry.formats().values():
        if (tokens := adapter.read_tokens(path)) is not None:
            return {"input_ids": tokens}
    if b"\0" not in head:
        return None
    try:
        return open_sound(path).checkpoint.weights
    except UnknownFormatError as error:
        raise UsageError("it is not a framework's token file, .npy, safetensors or text", file=path) from error


def _read_npy(source: Source) -> Tensor:
    header = io.BytesIO(source.head(_NPY_HEADER))
    try:
        first = np.lib.format.read_magic(header) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(header)
    except ValueError as error:
        raise UsageError(f"its .npy header cannot be read: {error}", file=source) from error
    if dtype.name not in dtypes.BY_NAME:
        raise UsageError(f"it holds {dtype.name} values, not numbers", file=source)
    lengths, swapped = shape[::-1] if fortran_order else shape, dtype.byteorder == ">"
    array = stored(source, header.tell(), dtypes.parse(dtype.name), lengths, big_endian=swapped, name="the array")
    return array.transposed() if fortran_order else array


def _tokenize(path: Location, files: Mapping[str, Tensor], tokenizer: PathLike | None) -> Tensor:
    if tokenizer is not None:
        folder = locate(tokenizer)
        wanted = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*_tokens*.json", "config.json")
        files = {file.name: bytes_of(file.source()) for glob in wanted for file in folder.glob(glob) if file.is_file()}
    if not any(name.startswith(("tokenizer.", "vocab")) or name.endswith(".model") for name in files):
        if tokenizer is not None:
            raise UsageError("--tokenizer must be a folder with a tokenizer's files", file=locate(tokenizer))
        remedy = "Pass --tokenizer with a folder that holds one, or give tokens."
        raise UsageError("it is text, but there is no tokenizer to read it with", file=path, remedy=remedy)
    require_extra("transformers")
    from transformers import AutoTokenizer

    from .transformers_model import silence_warnings

    text = path.source().head(_TEXT_BYTES).decode(errors="ignore")
    with tempfile.TemporaryDirectory() as copy, silence_warnings(), wrap_errors("the tokenizer"):
        for name, content in files.items():
            Path(copy, PurePosixPath(name).name).write_bytes(content.tobytes())
        encode = AutoTokenizer.from_pretrained(copy, trust_remote_code=False, local_files_only=True)
        return from_numpy(np.array(encode(text)["input_ids"], np.int64))
