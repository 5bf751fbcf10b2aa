"""From Python: checkpoints as mappings, and tensors in hand in place of paths."""

import os

import numpy as np
import pytest
import torch
from support import FIXTURES
from support.models import logits, saved, tiny

import ckpttool

pytestmark = pytest.mark.oracle
TRAINER = FIXTURES / "hf-trainer/llama-ddp2"


def test_a_mapping_with_ties(tmp_path):
    model = tiny("gpt2")
    model.save_pretrained(tmp_path)
    with ckpttool.open(tmp_path) as checkpoint:
        assert checkpoint.keys() == model.state_dict().keys()
        assert "lm_head.weight" in checkpoint
        assert checkpoint.get("absent") is None
        state = checkpoint.state_dict()
    assert not [fd for fd in os.listdir("/dev/fd") if str(tmp_path) in os.path.realpath(f"/dev/fd/{fd}")]
    torch.testing.assert_close(state, dict(model.state_dict()), atol=0, rtol=0)
    assert state["lm_head.weight"] is state["transformer.wte.weight"]
    assert np.linalg.norm(checkpoint["lm_head.weight"]) == np.linalg.norm(state["lm_head.weight"].numpy())


def test_every_function_takes_a_dict_or_a_checkpoint(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "model")
    state, config = model.state_dict(), tmp_path / "model"
    for number, source in enumerate((state, ckpttool.open(config))):
        assert ckpttool.inspect(source, stats=True).parameters == model.num_parameters()
        assert ckpttool.validate(source, expect={"dtype": torch.float32})
        assert ckpttool.diff(source, config, weights_only=True)
        ckpttool.average(source, config, out=tmp_path / f"mean{number}", config=config)
        ckpttool.convert(source, tmp_path / f"out{number}", config=config, dtype=torch.float32)
        assert logits(tmp_path / f"out{number}").equal(logits(config))
    assert ckpttool.verify(ckpttool.open(TRAINER), steps=1)
    assert not ckpttool.validate({"w": np.float32([[1, np.nan]])})
    with pytest.raises(ckpttool.UsageError, match="files"):
        ckpttool.seal(state)
    with pytest.raises(ckpttool.UsageError, match="run folder"):
        ckpttool.latest(state)


def test_any_strides_and_types(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "t": base.T,
        "bf": base.bfloat16()[::2, 1],
        "one": torch.tensor(3),
        "none": base[:0],
        "wide": base[0, :1].expand(3),
    }
    arrays = {"big": np.arange(6, dtype=">i4")[::2], "scalar": np.float16(2)}
    ckpttool.convert(tensors | arrays, tmp_path / "out.pt")
    expected = tensors | {"big": torch.tensor([0, 2, 4]).int(), "scalar": torch.tensor(2).half()}
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), expected)
    with pytest.raises(ckpttool.UsageError, match="flat dict"):
        ckpttool.inspect({"model": tensors})


def test_a_replaced_weight_replaces_its_master(tmp_path):
    ckpttool.convert(TRAINER, tmp_path / "zero", to="deepspeed", dtype=torch.bfloat16)
    checkpoint, name = ckpttool.open(tmp_path / "zero"), "model.norm.weight"
    values = torch.linspace(1, 2, checkpoint[name].numel)
    checkpoint[name] = values
    checkpoint[f"optim/{name}/exp_avg"] = np.zeros(values.shape, np.float32)
    ckpttool.reshard(checkpoint, tmp_path / "out", dp=3)
    written = ckpttool.open(tmp_path / "out")
    assert written[f"optim/{name}/master"].torch().equal(values)
    assert written[name].torch().equal(values.bfloat16())
    assert not written[f"optim/{name}/exp_avg"].torch().any()
    with pytest.raises(ckpttool.UsageError, match="shape"):
        checkpoint[name] = values[1:]
    ckpttool.convert(checkpoint, tmp_path / "weights.pt", weights_only=True)
    assert not ckpttool.open(tmp_path / "weights.pt").optimizers


def test_a_first_launch(tmp_path):
    assert ckpttool.latest(tmp_path / "absent", default=None) is None
    (tmp_path / "train.log").write_text("starting")
    assert ckpttool.latest(tmp_path, default="fresh") == "fresh"
    torch.save({"w": torch.ones(2)}, tmp_path / "last.ckpt")
    with pytest.raises(ckpttool.UsageError):
        ckpttool.latest(tmp_path, default=None)
    (saved(tmp_path / "run/step_5") / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.latest(tmp_path / "run", default=None)
