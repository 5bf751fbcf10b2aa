"""One layout, and one numbering of ranks, for every format."""

from itertools import product

from ckpttool import Layout


def test_ranks_count_tp_first_and_pp_last():
    mesh = Layout(dp=3, tp=2, pp=2, cp=2).mesh()
    for rank, (pp, dp, cp, tp) in enumerate(product(range(2), range(3), range(2), range(2))):
        assert mesh.coordinates(rank) == {"pp": pp, "dp": dp, "tp": tp}
        assert mesh.rank(pp=pp, dp=dp, tp=tp) == rank - 2 * cp
    assert (mesh.size, mesh.expert_tp) == (24, 2)


def test_json_has_the_rarer_degrees_only_where_they_apply():
    usual = {"dp": None, "tp": 2, "pp": None, "vpp": None, "ep": None, "zero": None}
    assert Layout(tp=2).to_json() == usual
    assert Layout(tp=2, cp=4).to_json() == {**usual, "cp": 4}
