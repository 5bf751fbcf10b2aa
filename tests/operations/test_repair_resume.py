"""The real Trainer and DeepSpeed resume from repaired saves."""

import pytest
from support.ranks import ORACLES, Call, run_ranks

pytestmark = pytest.mark.oracle


def test_the_losses_are_the_uninterrupted_ones_or_those_of_a_fresh_optimizer(tmp_path):
    calls = {
        "Trainer": Call("with_trainer", 0, tmp_path / "trainer"),
        "ZeRO 2": Call("with_deepspeed", 2, tmp_path / "zero2", 2),
        "ZeRO 3": Call("with_deepspeed", 2, tmp_path / "zero3", 3),
    }
    for loader, (results, *_) in zip(calls, run_ranks(ORACLES / "repairs.py", *calls.values()), strict=True):
        assert len(results) >= 2
        for damage, (resumed, right) in results.items():
            assert len(resumed) == 6
            assert resumed == pytest.approx(right, rel=2e-5), (loader, damage)
