"""`--native`: real loaders on real ranks. Each launch imports a framework, so there are few."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, corpus, models, run

import ckpttool
from ckpttool.operations.verification import native_run

TRAINER = FIXTURES / "hf-trainer/llama-ddp2"
CONFIG = TRAINER / "checkpoint-5/config.json"
SMALL = ("--seq-len", 8, "--steps", 2, "--config", CONFIG)
TARGETS = {
    "hf-trainer": {"dp": 2, "fsdp": "sharded"},
    "dcp": {"dp": 2, "tp": 2},
    "deepspeed": {"dp": 2, "zero": 2},
    "ranks": {"dp": 1, "tp": 2, "pp": 2},
}
GATE, UP = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))


def written(folder, target, source=TRAINER, **options):
    ckpttool.reshard(source, folder, to=target, sync=False, **{**TARGETS[target], **options})
    return folder


@pytest.fixture
def no_launch(monkeypatch):
    monkeypatch.setattr(native_run, "run_ranks", lambda *_, **__: pytest.fail("ranks were started"))


@pytest.mark.oracle
@pytest.mark.parametrize("target", TARGETS)
def test_resharded_output_resumes_in_its_framework(tmp_path, target):
    result = ckpttool.reshard(TRAINER, tmp_path / "out", to=target, native=True, sync=False, **TARGETS[target])
    assert re.search("on [24] ranks restores every tensor and trains the same", result.report[-1].message)


@pytest.mark.oracle
def test_experts_run_on_their_own_ranks(tmp_path):
    source = models.saved(tmp_path / "in", "mixtral", num_local_experts=4, num_hidden_layers=1)
    ckpttool.reshard(source, tmp_path / "out", ep=2, sync=False)
    result = run("verify", tmp_path / "out", "--native", "--seq-len", 8, "--json").json
    assert [step["loss"] for step in result["native_steps"]] == pytest.approx(result["losses"], abs=1e-5)
    assert len(result["losses"]) == 3


@pytest.mark.oracle
def test_a_weight_that_trainer_skips_fails_even_if_validate_misses_it(monkeypatch):
    monkeypatch.setattr(native_run.NativeRun, "require_valid", lambda _: None)
    result = ckpttool.verify(FIXTURES / "hf-trainer/olmoe-fused-experts", native=True, steps=1, seq_len=8)
    assert re.match(r"Trainer on 1 rank did not load model\.layers\.0\.mlp\.experts", result.reason)


def test_a_weight_under_another_name_fails(tmp_path, no_launch):
    folder = written(tmp_path / "out", "hf-trainer", fsdp="none")
    weights = load_file(folder / "model.safetensors")
    weights["norm.weight"] = weights.pop("model.norm.weight")
    save_file(weights, folder / "model.safetensors")
    output = run("verify", folder, "--native", *SMALL, status=1).text
    assert "norm.weight" in output


@pytest.mark.parametrize("against", [(), ("--against", TRAINER)])
@pytest.mark.parametrize("target", TARGETS)
def test_exchanged_moments_fail(tmp_path, no_launch, target, against):
    checkpoint = ckpttool.open(TRAINER)
    state = checkpoint.optimizers[0].state
    state[GATE]["exp_avg"], state[UP]["exp_avg"] = state[UP]["exp_avg"], state[GATE]["exp_avg"]
    folder = written(tmp_path / "out", target, checkpoint)
    assert re.search("(gate|up)_proj", run("verify", folder, "--native", *against, *SMALL, status=1).text)


@pytest.mark.parametrize(
    ("target", "files"),
    [
        ("hf-trainer", "optimizer_0/*.distcp"),
        ("hf-trainer", "*fsdp_0/*.distcp"),
        ("dcp", "*.distcp"),
        ("deepspeed", "**/*optim_states.pt"),
        ("ranks", "*/optimizer.safetensors"),
    ],
)
def test_exchanged_files_fail(tmp_path, no_launch, target, files):
    first, second = sorted(written(tmp_path / "out", target).glob(files))[:2]
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    try:
        assert not ckpttool.verify(tmp_path / "out", native=True, config=CONFIG, seq_len=8)
    except ckpttool.DamagedError:
        assert not ckpttool.validate(tmp_path / "out")


class Unknown:
    def __reduce__(self):
        return re.escape, ("harmless",)


@pytest.mark.parametrize("file", ["optimizer.pt", "rng_state_1.pth", "scheduler.pt"])
def test_a_pickle_with_an_unknown_call_is_never_loaded(tmp_path, no_launch, file):
    path = written(tmp_path / "out", "hf-trainer", fsdp="none") / file
    torch.save({**torch.load(path, weights_only=False), "call": Unknown()}, path)
    assert "unpickle" in run("verify", tmp_path / "out", "--native", status=2).err


def test_what_cannot_be_run_is_refused_before_anything_is_written(tmp_path, no_launch):
    assert (
        "loader of megatron" in run("convert", TRAINER, tmp_path / "out", "--to", "megatron", "--native", status=2).err
    )
    assert not list(tmp_path.iterdir())
    pipeline = FIXTURES / "deepspeed/pipe_gpt2_zero1_bf16_pp2_dp2/checkpoint"
    assert "pipeline" in run("verify", pipeline, "--native", status=2).err
    assert "memory" in run("verify", TRAINER, "--native", "--memory", "100MB", status=2).err


@pytest.mark.oracle
@pytest.mark.corpus
def test_the_stage_3_universal_loader_is_named_for_its_own_fault():
    sample = corpus("deepspeed/universal_from_zero3_llama_fp32_dp2")
    result = ckpttool.verify(sample / "checkpoint", config=sample / "config.json", native=True, steps=1)
    assert "gives every group the first one's settings, so group 1 gets weight_decay 0.1" in result.reason
