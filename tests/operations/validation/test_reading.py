"""The rules that fire while ranks, shards and sizes are read, and the nearest cases that are sound."""

import shutil

import pytest
from support import FIXTURES, writable_copy

import ckpttool
from ckpttool import limits
from ckpttool.errors import DamagedError
from ckpttool.tensors import dtypes
from ckpttool.tensors.build import assemble, check_shape
from ckpttool.tensors.sharding import require_ranks
from ckpttool.tensors.tensor import zeros


def code_of(function, *arguments):
    try:
        function(*arguments)
    except DamagedError as error:
        return error.code
    return None


@pytest.mark.parametrize(
    ("ranks", "count", "code"),
    [
        ([2, 0, 1], 3, None),
        ([0, 2], 3, "rank-missing"),
        ([0, 1], 3, "rank-missing"),
        ([0, 1, 1], 3, "rank-duplicate"),
        ([0, 1, 2, 1], 3, "rank-duplicate"),
        ([0], limits.RANKS, "rank-missing"),
        ([0], limits.RANKS + 1, "over-limit"),
    ],
)
def test_each_rank_is_there_once(ranks, count, code):
    assert code_of(require_ranks, ranks, count, "folder") == code


def test_a_rank_that_is_a_copy_of_another(tmp_path):
    folder = writable_copy(FIXTURES / "own-v1/ranks", tmp_path / "ranks")
    assert ckpttool.validate(folder).ok
    shutil.copytree(folder / "rank_000000", folder / "rank_000001", dirs_exist_ok=True)
    assert [finding.code for finding in ckpttool.validate(folder).findings] == ["rank-duplicate"]


@pytest.mark.parametrize(
    ("rows", "code"),
    [
        pytest.param([(3, 5), (0, 3), (3, 3)], None, id="uneven, unsorted and empty"),
        pytest.param([(0, 2), (3, 5)], "shard-tiling", id="a gap"),
        pytest.param([(0, 3), (2, 5)], "shard-tiling", id="an overlap"),
        pytest.param([(0, 3), (2, 4)], "shard-tiling", id="both, with the right total"),
        pytest.param([(0, 3), (3, 6)], "shard-tiling", id="past the end"),
    ],
)
def test_shards_tile_their_tensor(rows, code):
    boxes = [((start, 0), zeros(dtypes.FLOAT32, [stop - start, 2])) for start, stop in rows]
    assert code_of(assemble, dtypes.FLOAT32, [5, 2], boxes, "weight") == code


def test_a_limit_itself_is_allowed():
    assert code_of(check_shape, [1] * limits.DIMENSIONS, "the shape") is None
    assert code_of(check_shape, [1] * (limits.DIMENSIONS + 1), "the shape") == "over-limit"


@pytest.mark.parametrize(("stored", "largest"), [(4, limits.FREE_EXPANSION_BYTES), (1 << 20, limits.EXPANSION << 20)])
def test_a_tensor_may_outgrow_its_stored_bytes_only_so_far(stored, largest):
    assert code_of(limits.check_expansion, largest, stored, "weight") is None
    assert code_of(limits.check_expansion, largest + 1, stored, "weight") == "over-limit"
