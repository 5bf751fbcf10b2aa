"""The mean of models is that of torch in float32, whatever their formats."""

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, run
from support.models import logits, tiny, train, trained

import ckpttool

pytestmark = pytest.mark.oracle


def saves(folder, count=3, dtype=torch.bfloat16, model_type="llama", **config):
    model = tiny(model_type, **config)
    optimizer = trained(model)
    for step in range(1, count + 1):
        train(model, optimizer, 1)
        model.save_pretrained(
            folder / f"step_{step}0", state_dict={n: t.to(dtype) for n, t in model.state_dict().items()}
        )
    return [folder / f"step_{step}0" for step in range(1, count + 1)]


def assert_mean(out, sources, weights, dtype):
    states = [load_file(path / "model.safetensors") for path in sources]
    mean = {
        n: (sum(s[n].float() * w for s, w in zip(states, weights, strict=True)) / sum(weights)).to(dtype)
        for n in states[0]
    }
    torch.testing.assert_close(load_file(out / "model.safetensors"), mean, atol=0, rtol=0)
    assert logits(out).isfinite().all()


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.bfloat16), (["--dtype", "fp32"], torch.float32)])
def test_it_is_rounded_once(tmp_path, flags, dtype):
    sources = saves(tmp_path)
    run("average", *sources, "--out", tmp_path / "soup-1.5b", *flags)
    assert_mean(tmp_path / "soup-1.5b", sources, [1, 1, 1], dtype)


def test_the_last_complete_saves_of_a_run(tmp_path):
    sources = saves(tmp_path / "run", 4)
    (sources[2] / "model.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="step_30"):
        run("average", tmp_path / "run", "--last", 2, "--weights", "1, 3", "--out", tmp_path / "out")
    assert_mean(tmp_path / "out", sources[1::2], [1, 3], torch.bfloat16)


def test_across_formats_and_layouts(tmp_path):
    sources = saves(tmp_path, model_type="mixtral", num_local_experts=2, num_hidden_layers=2)
    run("reshard", sources[0], tmp_path / "megatron", "--to", "megatron", "--tp", 2, "--ep", 2)
    run("reshard", sources[1], tmp_path / "dcp", "--to", "dcp", "--dp", 3)
    run("average", tmp_path / "megatron", tmp_path / "dcp", sources[2], "--out", tmp_path / "out")
    assert_mean(tmp_path / "out", sources, [1, 1, 1], torch.bfloat16)


def test_masters_are_used(tmp_path):
    run("convert", FIXTURES / "hf-trainer/llama-ddp2", tmp_path / "zero", "--to", "deepspeed", "--dtype", "bf16")
    run("average", tmp_path / "zero", tmp_path / "zero", "--out", tmp_path / "out.safetensors", "--dtype", "fp32")
    run("diff", FIXTURES / "hf-trainer/llama-ddp2", tmp_path / "out.safetensors", "--weights-only")


def test_integers_come_from_the_last(tmp_path):
    for n in (1, 2):
        torch.save({"w": torch.full((3,), float(n)), "count": torch.tensor(n)}, tmp_path / f"{n}.pt")
    ckpttool.average(tmp_path / "1.pt", tmp_path / "2.pt", out=tmp_path / "mean.pt")
    torch.testing.assert_close(
        dict(torch.load(tmp_path / "mean.pt")), {"w": torch.full((3,), 1.5), "count": torch.tensor(2)}
    )
    torch.save({"w": torch.full((3,), torch.nan), "count": torch.tensor(0)}, tmp_path / "nan.pt")
    assert "NaN" in run("average", tmp_path / "nan.pt", tmp_path / "2.pt", "--out", tmp_path / "x.pt", status=2).err


@pytest.mark.parametrize(
    "config", [{"num_hidden_layers": 4}, {"vocab_size": 51}, {"hidden_act": "relu"}, {"rope_theta": 5e5}]
)
def test_other_models_are_refused(tmp_path, config):
    sources = [*saves(tmp_path / "a", 1), *saves(tmp_path / "b", 1, **config)]
    assert "one model" in run("average", *sources, "--out", tmp_path / "out", status=2).err


def test_no_source_is_replaced(tmp_path):
    sources = saves(tmp_path, 2)
    assert "source" in run("average", *sources, "--out", sources[0], "--force", status=2).err
    assert "--weights" in run("average", *sources, "--out", tmp_path / "out", "--weights", "1", status=2).err
