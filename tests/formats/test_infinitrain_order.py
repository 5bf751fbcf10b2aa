"""The order of InfiniTrain's parameters, and how its ZeRO divides them."""

from hypothesis import given
from hypothesis import strategies as st

from ckpttool.formats.infinitrain.order import layer_order, murmur
from ckpttool.formats.infinitrain.sharding import Piece, zero_pieces


def test_the_hash_and_order_are_gccs():
    assert (murmur("0"), murmur("10")) == (0x1FE2F4E72B63D536, 0x24000D6FAE7D36AF)
    reported = (
        "2 3 1 0",
        "11 9 8 7 6 4 2 5 3 1 10 0",
        "14 15 13 10 3 5 2 4 6 7 8 0 1 9 11 12",
        "31 29 12 11 18 9 1 22 8 0 17 28 19 4 5 30 6 3 16 7 10 27 13 15 14 26 20 21 23 24 2 25",
    )
    for order in (tuple(map(int, text.split())) for text in reported):
        assert layer_order(len(order)) == order


def test_a_bucket_closes_at_a_million_elements_and_is_divided_alone():
    sizes = {"a": 64, "b": 640_000, "c": 384_000}
    assert zero_pieces([["a", "b", "c"]], sizes, 2) == [
        [Piece("c", 0, 384_000), Piece("b", 0, 128_000), Piece("a", 0, 64)],
        [Piece("b", 128_000, 640_000)],
    ]


@given(st.lists(st.integers(1, 12_000), min_size=1, max_size=12), st.integers(2, 12))
def test_zero_pieces_tile_every_parameter_in_rank_order(lengths, dp):
    sizes = {str(number): 64 * length for number, length in enumerate(lengths)}
    reached = dict.fromkeys(sizes, 0)
    for piece in (piece for pieces in zero_pieces([list(sizes)], sizes, dp) for piece in pieces):
        assert reached[piece.name] == piece.start < piece.stop
        reached[piece.name] = piece.stop
    assert reached == sizes
