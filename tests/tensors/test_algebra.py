"""Any chain of layout operations must agree with numpy, read directly and through the engine."""

import os
import pickle
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ckpttool import DamagedError
from ckpttool.adapter import (
    MemorySource,
    Split,
    assemble,
    cast,
    concat,
    dtypes,
    from_numpy,
    interleave,
    locate,
    stage_layers,
    stored,
    striped,
)
from ckpttool.engine.crc import Crc32
from ckpttool.engine.jobs import Job
from ckpttool.engine.output import stream
from ckpttool.engine.runner import Resources, run
from ckpttool.tensors.build import sources_of
from ckpttool.tensors.source import Source


class Counting(Source):
    """Bytes that must be fetched, as a file's are."""

    max_gap = 8

    def __init__(self, data):
        self.data, self.size, self.name, self.fetched = data, len(data), "counting", 0

    def read_into(self, offset, buffer):
        self.fetched += len(buffer)
        buffer[:] = self.data[offset : offset + len(buffer)]


shapes = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6]), min_size=1, max_size=4).map(tuple)


@st.composite
def factorisations(draw, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return (*shape, count)


@st.composite
def recipes(draw, array, depth=2):
    """One of the many ways in which files might hold `array`."""
    how = draw(st.sampled_from(["leaf", "boxes", "flat", "cyclic", "striped"] if depth and array.size else ["leaf"]))
    axis = draw(st.integers(0, array.ndim - 1))
    if how == "leaf":
        order = draw(st.permutations(range(array.ndim)))
        big = draw(st.booleans())
        laid = array.transpose(order).astype(">i4" if big else "<i4", order="C")
        source = draw(st.sampled_from([Counting, MemorySource]))(b"pad" + laid.tobytes())
        return stored(source, 3, dtypes.INT32, laid.shape, big_endian=big).permute(*np.argsort(order).tolist())
    if how == "cyclic":
        count = draw(st.integers(2, 4))
        parts = [array.take(range(k, array.shape[axis], count), axis) for k in range(count)]
        return interleave([draw(recipes(part, depth - 1)) for part in parts], axis)
    if how == "striped":
        count = draw(st.integers(1, 7))
        width = -(-array.size // count)
        shares = np.pad(np.resize(array, (count, width)), [(0, 0), (2, 1)])
        return striped([draw(recipes(share, 0)) for share in shares], 2, width, array.shape)
    whole, axis = (array.reshape(-1), 0) if how == "flat" else (array, axis)
    cuts = sorted(draw(st.lists(st.integers(0, whole.shape[axis]), max_size=3)))
    return concat([draw(recipes(part, depth - 1)) for part in np.split(whole, cuts, axis)], axis).reshape(*array.shape)


@pytest.fixture(params=[2, 32], ids=["deferred", "direct"])
def many_parts(request, monkeypatch):
    monkeypatch.setattr("ckpttool.tensors.tensor.MANY_PARTS", request.param)
    monkeypatch.setattr("ckpttool.tensors.striped._FEW_RANKS", request.param - 1)


@settings(max_examples=1000, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(shapes, st.data())
def test_chains_of_operations_agree_with_numpy(many_parts, shape, data):
    array = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
    tensor = data.draw(recipes(array))
    for operation in data.draw(st.lists(st.sampled_from(["take", "permute", "reshape", "pad"]), max_size=6)):
        axis = data.draw(st.integers(0, array.ndim - 1))
        if operation == "take":
            start = data.draw(st.integers(0, array.shape[axis] - 1))
            picked = range(start, data.draw(st.integers(start + 1, array.shape[axis])), data.draw(st.integers(1, 3)))
            array, tensor = array.take(picked, axis), tensor.take(axis, picked)
        elif operation == "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            array, tensor = array.transpose(order), tensor.permute(*order)
        elif operation == "reshape":
            new = data.draw(factorisations(array.size))
            array, tensor = array.reshape(new), tensor.reshape(*new)
        else:
            array = np.pad(array, [(0, 2 * (a == axis)) for a in range(array.ndim)])
            tensor = tensor.pad(axis, array.shape[axis])
    tensor = pickle.loads(pickle.dumps(tensor))
    assert tensor.shape == array.shape
    assert sources_of([tensor]) >= {view.source for view in tensor.views()}
    assert tensor.tobytes() == array.tobytes()
    assert b"".join(stream([tensor], block_bytes=data.draw(st.sampled_from([4, 24, 100])))) == array.tobytes()
    assert run([Job(Crc32(), [tensor])], Resources(1, 1)).values[0].crc32 == zlib.crc32(array.tobytes())


@given(st.integers(2, 9), st.integers(2, 9), st.data())
def test_rows_of_flat_shards_touch_only_their_bytes(rows, columns, data):
    array = np.arange(rows * columns, dtype=np.int32)
    cuts = sorted(data.draw(st.lists(st.integers(0, array.size), max_size=4)))
    sources = [Counting(part.tobytes()) for part in np.split(array, cuts)]
    tensor = concat([stored(source, 0, dtypes.INT32, [source.size // 4]) for source in sources]).reshape(rows, columns)
    row = data.draw(st.integers(0, rows - 1))
    assert tensor[row].numpy().tolist() == array.reshape(rows, columns)[row].tolist()
    assert sum(source.fetched for source in sources) == columns * 4


def test_column_shards_read_their_source_once():
    array = np.arange(4096 * 1000, dtype=np.int32).reshape(4096, 1000)
    source = Counting(array.tobytes())
    shards = Split(1).shards(stored(source, 0, dtypes.INT32, array.shape), 4)
    results = run([Job(Crc32(), [shard]) for shard in shards], Resources(1, "8MiB")).values
    assert [result.crc32 for result in results] == [zlib.crc32(part.tobytes()) for part in np.split(array, 4, 1)]
    assert source.fetched == array.nbytes


@pytest.mark.parametrize("ranks", [3, 200])
def test_column_shards_of_flat_shares_read_them_about_once(ranks):
    array = np.arange(2047 * 1000, dtype=np.int32).reshape(2047, 1000)
    width = -(-array.size // ranks)
    sources = [Counting(share.tobytes()) for share in np.resize(array, (ranks, width))]
    tensor = striped([stored(source, 0, dtypes.INT32, [width]) for source in sources], 0, width, array.shape)
    results = run([Job(Crc32(), [shard]) for shard in Split(1).shards(tensor, 8)], Resources(1, "2MiB")).values
    assert [result.crc32 for result in results] == [zlib.crc32(part.tobytes()) for part in np.split(array, 8, 1)]
    assert sum(source.fetched for source in sources) < 1.05 * array.nbytes


@pytest.mark.parametrize("grid", [1, 2])
def test_a_transposed_matrix_is_read_once_in_runs_as_long_as_memory_allows(tmp_path, monkeypatch, grid):
    array = np.random.default_rng(0).random((4096, 600), np.float32)

    def block(row, column):
        path, held = tmp_path / f"{row}-{column}", array[row::grid, column::grid]
        path.write_bytes(held.T.tobytes())
        return stored(locate(path).source(), 0, dtypes.FLOAT32, held.shape[::-1]).transposed()

    tensor = interleave([interleave([block(r, c) for c in range(grid)], 1) for r in range(grid)])
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    assert run([Job(Crc32(), [tensor])], Resources(1, "4MiB")).values[0].crc32 == zlib.crc32(array.tobytes())
    assert sum(counts) == array.nbytes
    assert len(counts) <= 4 * 600 * grid
    assert cast(tensor, dtypes.FLOAT16, "w").tobytes() == array.astype(np.float16).tobytes()


def pinwheel(array):
    boxes = [(0, 1, 0, 2), (0, 2, 2, 3), (2, 3, 1, 3), (1, 3, 0, 1), (1, 2, 1, 2)]
    return [((top, left), from_numpy(array[top:bottom, left:right])) for top, bottom, left, right in boxes]


def test_boxes_assemble_in_any_arrangement():
    array = np.arange(9, dtype=np.int32).reshape(3, 3)
    assert assemble(dtypes.INT32, (3, 3), pinwheel(array), "w").tobytes() == array.tobytes()


def test_a_gap_or_overlap_says_where():
    boxes = pinwheel(np.arange(9, dtype=np.int32).reshape(3, 3))
    with pytest.raises(DamagedError, match=r"no chunk covers \[1:2, 1:2\]"):
        assemble(dtypes.INT32, (3, 3), boxes[:-1], "w")
    with pytest.raises(DamagedError, match=r"2 chunks overlap at \[1:2, 1:2\]"):
        assemble(dtypes.INT32, (3, 3), [*boxes, boxes[-1]], "w")


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 4), st.integers(0, 1))
def test_each_part_of_a_fused_tensor_is_split_alone(parts, degree, axis):
    array = np.arange(sum(parts) * degree * 5, dtype=np.int32).reshape(-1, 5).swapaxes(0, axis)
    shards = Split(axis, parts).shards(from_numpy(array), degree)
    pieces = np.split(array, np.cumsum(parts)[:-1] * degree, axis)
    for rank, shard in enumerate(shards):
        assert shard.tobytes() == np.concatenate([np.split(p, degree, axis)[rank] for p in pieces], axis).tobytes()
    assert Split(axis, parts).join(shards).tobytes() == array.tobytes()


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3))
def test_every_layer_lands_once_and_chunks_are_dealt_in_turn(layers, pp, vpp):
    stages = stage_layers(layers, pp, vpp)
    assert [layer for chunk in range(vpp) for stage in stages for layer in stage[chunk]] == list(range(layers))
