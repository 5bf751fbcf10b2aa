"""An optimizer that PyTorch has no class for."""

import numpy as np
import pytest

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
