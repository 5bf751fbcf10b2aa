"""Optimizers whose update the target does not have."""

import numpy as np
import pytest
from support import FIXTURES
from support.llmc import hf_llama, with_adam

import ckpttool
from ckpttool.adapter import Checkpoint, Group, Optimizer, RefusedError, from_numpy


def test_it_is_not_written_as_if_pytorch_could_load_it(tmp_path):
    weight = from_numpy(np.ones(4, np.float32))
    optimizer = Optimizer(None, [Group(["w"], {})], {"w": {"acc_grads": weight, "mu": weight}})
    checkpoint = Checkpoint({"w": weight}, optimizers=[optimizer])
    with pytest.raises(RefusedError, match="such as lr"):
        ckpttool.convert(checkpoint, tmp_path / "out.pt", with_state=True)
    ckpttool.convert(checkpoint, tmp_path / "out.safetensors", with_state=True)
    assert "acc_grads" in ckpttool.open(tmp_path / "out.safetensors").optimizers[0].state["w"]


@pytest.mark.parametrize(
    ("target", "setting", "words"),
    [
        *(
            (target, {key: False}, "no bias correction")
            for target in ("hf-trainer", "lbann", "megatron", "torchtitan")
            for key in ("bias_correction", "correct_bias")
        ),
        ("megatron", {"maximize": True}, "maximizes"),
    ],
)
def test_a_variant_of_adam_is_not_changed_in_silence(tmp_path, target, setting, words):
    source = FIXTURES / "lbann/distributed_2r_adam" if target == "lbann" else with_adam(hf_llama(tmp_path / "model"))
    checkpoint = ckpttool.open(source)
    ckpttool.convert(checkpoint, tmp_path / "out", to=target, dry_run=True)
    checkpoint.optimizers[0].groups[0].settings.update(setting)
    with pytest.raises(RefusedError, match=words):
        ckpttool.convert(checkpoint, tmp_path / "out", to=target, dry_run=True)
