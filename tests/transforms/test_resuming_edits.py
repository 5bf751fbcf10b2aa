"""The real loaders resume from every kind of edit as the live run goes on after the same edit."""

import pytest
from support.ranks import ORACLES, Call, run_ranks

pytestmark = pytest.mark.oracle


def test_the_losses_and_rates_are_those_of_the_live_edit(tmp_path):
    calls = {
        "Trainer": Call("with_trainer", 0, tmp_path / "trainer"),
        "dcp.load": Call("with_dcp", 0, tmp_path / "dcp"),
        "ZeRO 2": Call("with_deepspeed", 2, tmp_path / "zero2", 2),
        "ZeRO 3": Call("with_deepspeed", 2, tmp_path / "zero3", 3),
    }
    for loader, (results, *_) in zip(calls, run_ranks(ORACLES / "edits.py", *calls.values()), strict=True):
        for edit, (resumed, live) in results.items():
            assert resumed == pytest.approx(live, rel=2e-5), (loader, edit)
        assert len({tuple(live) for _, live in results.values()}) == len(results) >= 7
