"""Compressed bytes are decoded once, in whatever order they are read."""

import random
import zlib
from collections import Counter

import h5py
import numpy as np
import pytest

import ckpttool
from ckpttool.adapter import Checkpoint, DamagedError, MemorySource, concat, dtypes, stored
from ckpttool.engine import decoding
from ckpttool.formats.codecs import compressed
from ckpttool.formats.hdf5 import container

VALUES = np.random.default_rng(0).normal(size=(256, 256)).astype("f4")


@pytest.fixture(autouse=True)
def decodings(monkeypatch):
    """Small pages and blocks, so that these inputs reach the temporary file."""
    counts, blocks = Counter(), decoding.Decoded.blocks
    monkeypatch.setattr(decoding.Decoded, "blocks", lambda self: counts.update([self]) or blocks(self))
    decoding.release_decoded()
    monkeypatch.setattr(decoding, "_PAGE", 1000)
    monkeypatch.setattr(compressed, "_BLOCK", 3000)
    yield counts
    decoding.release_decoded()


def source_of(data, size=None):
    packed = zlib.compress(data, 1)
    return compressed.Zlib(MemorySource(packed), 0, len(packed), size or len(data), "the chunk")


def test_reads_in_any_order(decodings):
    data = VALUES.tobytes()
    source, starts = source_of(data), list(range(0, len(data), 4096))
    random.Random(0).shuffle(starts)
    assert all(source.read(start, 4096) == data[start : start + 4096] for start in starts)
    assert decodings[source] == 1


@pytest.mark.parametrize(("shards", "transposed", "most"), [(1, False, 1), (1, True, 1), (4, False, 1), (32, False, 2)])
def test_threads_share_one_decoding(tmp_path, decodings, shards, transposed, most):
    """Beyond a dozen chunks side by side, the first block of each is decoded again."""
    parts = [stored(source_of(part.tobytes()), 0, dtypes.FLOAT32, part.shape) for part in np.hsplit(VALUES, shards)]
    tensor = concat(parts, 1).transposed() if transposed else concat(parts, 1)
    ckpttool.convert(Checkpoint({"w": tensor}), tmp_path / "out.safetensors", jobs=3, memory="150KiB")
    assert np.array_equal(ckpttool.open(tmp_path / "out.safetensors")["w"].numpy(), VALUES.T if transposed else VALUES)
    assert max(decodings.values()) <= most


@pytest.mark.parametrize(("size", "message"), [(9000, "more than"), (11000, "shorter")])
def test_another_length_than_declared_is_damage(size, message):
    source = source_of(bytes(10000), size)
    for offset in 0, 8000, 8000:
        with pytest.raises(DamagedError, match=message):
            source.read(offset, size - offset)


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True},
        {"compression": "lzf"},
        {"fletcher32": True},
    ],
    ids=str,
)
def test_large_hdf5_chunks(tmp_path, monkeypatch, decodings, filters):
    monkeypatch.setattr(container, "_CHUNK_CACHE_BYTES", 1000)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("w", (300, 256), ">f4", chunks=(130, 100), fillvalue=2, **filters)
        dataset[:256] = VALUES
        expected = dataset[...]
    ckpttool.convert(tmp_path / "in.h5", tmp_path / "out.safetensors", jobs=2, memory="100KiB")
    assert np.array_equal(ckpttool.open(tmp_path / "out.safetensors")["w"].numpy(), expected)
    assert set(decodings.values()) == {1}
