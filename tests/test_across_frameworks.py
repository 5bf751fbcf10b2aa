"""Every framework to every other, with optimizer state. Each format's own tests judge it by its real loader."""

import itertools

import pytest
import torch
import transformers
from support import FIXTURES
from support.models import tiny, trained

import ckpttool

FRAMEWORKS = ["hf-trainer", "dcp", "deepspeed", "megatron", "megatron-dist", "infinitrain", "llmc"]
MODELS = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}, "rms_norm_eps": 1e-5},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
HOLDS = {"gpt2": FRAMEWORKS, "llama": FRAMEWORKS[:-1], "mixtral": ["hf-trainer", "megatron", "megatron-dist"]}


@pytest.fixture(scope="module", params=MODELS)
def start(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp(request.param), tiny(request.param, **MODELS[request.param])
    optimizer = trained(model, weight_decay=0)
    model.save_pretrained(folder / "checkpoint-2")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}
    torch.save(state, folder / "in.pt")
    return request.param, folder


@pytest.mark.oracle
def test_every_pair_of_frameworks_keeps_weights_and_moments(start, tmp_path):
    model_type, folder = start
    facts = {"config": folder / "checkpoint-2" / "config.json"}
    unstored = {"llmc": {"learning_rate": 0.01, "adam_beta2": 0.999, "weight_decay": 0}}
    for first in HOLDS[model_type]:
        ckpttool.convert(folder / "in.pt", tmp_path / first, to=first, sync=False, allow_loss=first == "llmc", **facts)
    for first, second in itertools.permutations(HOLDS[model_type], 2):
        out = tmp_path / f"{first} to {second}"
        assume = None if second in ("infinitrain", "llmc") else unstored.get(first)
        # Only llm.c has other betas.
        other_betas = second == "llmc" or (first, second) == ("llmc", "infinitrain")
        ckpttool.convert(tmp_path / first, out, to=second, assume=assume, sync=False, allow_loss=other_betas, **facts)
        differences = ckpttool.diff(tmp_path / "hf-trainer", out, **facts).differences
        assert [
            d for d in differences if d.name.startswith(("model/", "optim/")) and not d.name.endswith("/master")
        ] == [], out.name
        assert ckpttool.validate(out, **facts).ok, out.name


def test_deepspeed_gets_the_fused_experts_that_transformers_5_trains(tmp_path):
    source = FIXTURES / "hf-trainer" / "olmoe-fused-experts"
    ckpttool.reshard(source, tmp_path / "out", to="deepspeed", dp=2, zero=2)
    path = next((tmp_path / "out").glob("*/mp_rank_00_model_states.pt"))
    with torch.device("meta"):
        live = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(source / "checkpoint-5")
        )
    written = {
        name: shape for group in torch.load(path, weights_only=False)["param_shapes"] for name, shape in group.items()
    }
    assert written == {name: parameter.shape for name, parameter in live.named_parameters()}
