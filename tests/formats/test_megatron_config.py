"""A config from Megatron's args, and args from a config. What would compute differently is refused."""

import json

import pytest
from support import run, writable_copy
from support.megatron import (
    LLAMA,
    MOE,
    TRUE_SIZE,
    hf_folder,
    set_args,
)

import ckpttool


def test_an_export_has_the_config_that_args_describe(tmp_path):
    source = writable_copy(MOE, tmp_path / "source")
    set_args(source, rotary_base=5000, layernorm_epsilon=1e-3, use_rope_scaling=True, moe_router_topk=3)
    ckpttool.convert(source, tmp_path / "hf", to="hf", **TRUE_SIZE)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    expected = {"model_type": "mixtral", "rope_theta": 5000, "rms_norm_eps": 1e-3, "num_experts_per_tok": 3}
    assert config.items() >= {**expected, "num_local_experts": 4, "tie_word_embeddings": False}.items()
    assert config["rope_scaling"]["rope_type"] == "llama3"


@pytest.mark.parametrize(
    "args",
    [
        {"rotary_interleaved": True},
        {"layernorm_zero_centered_gamma": True},
        {"rotary_percent": 0.5},
        {"position_embedding_type": "none"},
        {"moe_router_pre_softmax": True},
        {"moe_router_load_balancing_type": "sinkhorn"},
    ],
    ids=str,
)
def test_an_export_that_would_compute_differently_is_refused(tmp_path, args):
    source = writable_copy(MOE, tmp_path / "source")
    set_args(source, **args)
    run("convert", source, tmp_path / "weights.safetensors")
    for path in (source, tmp_path / "weights.safetensors"):
        result = run("convert", path, tmp_path / "hf", "--to", "hf", "--assume", "vocab_size=64", status=2)
        assert next(iter(args)) in result.err
    run("reshard", source, tmp_path / "out", "--ep", 1)


@pytest.mark.parametrize(
    "changes",
    [{"hidden_act": "gelu"}, {"sliding_window": 8}, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}],
    ids=lambda changes: next(iter(changes)),
)
def test_an_import_that_would_compute_differently_is_refused(tmp_path, changes):
    source = hf_folder(tmp_path / "hf", **changes)
    assert next(iter(changes)) in run("convert", source, tmp_path / "out", "--to", "megatron", status=2).err
    run("convert", source, tmp_path / "out", "--to", "megatron", "--allow-loss")
    assert not ckpttool.open(tmp_path / "out").config.keys() & changes.keys()


def test_a_rotary_base_that_the_args_lack_is_asked_for_only_by_an_export(tmp_path):
    source = writable_copy(LLAMA, tmp_path / "in")
    set_args(source, rotary_base=None)
    run("reshard", source, tmp_path / "stages", "--pp", 2)
    command = ("convert", source, tmp_path / "hf", "--to", "hf", "--assume", "vocab_size=64")
    assert "--assume rope_theta=" in run(*command, status=2).err
    run(*command, "--assume", "rope_theta=77")
    assert ckpttool.open(tmp_path / "hf").config["rope_theta"] == 77
