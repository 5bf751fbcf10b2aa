import pickle

import pytest

from ckpttool import DamagedError
from ckpttool.formats.codecs.pickles.reader import loads
from ckpttool.formats.codecs.pickles.writer import Filled, Streamed, dumps


@pytest.mark.parametrize("protocol", range(6))
def test_what_is_shared_stays_shared_in_a_long_pickle(protocol):
    lists = [[str(n)] for n in range(2000)]
    first, again = loads(pickle.dumps([lists, lists[::7]], protocol), "a file")[0]
    assert first == lists
    assert all(a is b for a, b in zip(first[::7], again, strict=True))


def test_a_text_opcode_cannot_fetch_what_the_memo_let_go():
    data = pickle.dumps([[n] for n in range(400)], 2)[:-1] + b"g300\n."
    with pytest.raises(DamagedError, match="mixes"):
        loads(data, "a file")


def test_forms_and_streams_load_as_the_trees_they_stand_for():
    def form(name, number):
        return {"number": [number, 1.5], "name": (name, "number"), "again": number}

    rows = [(f"name {n % 150}", n**4) for n in range(400)]
    stream = Streamed(dict, ["rows", Streamed(list, (Filled(form, row) for row in rows)), 0, Streamed(tuple, ())])
    loaded = pickle.loads(dumps(stream))
    assert loaded == {"rows": [form(*row) for row in rows], 0: ()}
    assert len({id(row["number"]) for row in loaded["rows"]}) == len(rows)


def test_a_form_may_hold_other_forms():
    def inner(number):
        return [number, "inner"]

    def outer(number):
        return {"fixed": Filled(inner, (7,)), "number": number}

    loaded = pickle.loads(dumps([Filled(outer, (n,)) for n in range(4)]))
    assert loaded == [{"fixed": [7, "inner"], "number": n} for n in range(4)]
