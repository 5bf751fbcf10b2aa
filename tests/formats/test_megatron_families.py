"""The families with experts and latents: what is refused, and the layouts that no loader here can judge."""

import json

import numpy as np
import pytest
from support import contents
from support.megatron import rank_file, set_args
from support.torch_files import load_tree

import ckpttool
from ckpttool.adapter import from_numpy

pytestmark = pytest.mark.oracle
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 4}
ENGINE = {"transformer_impl": "transformer_engine"}


def saved(folder, model_type, **changes):
    from support import models

    return models.saved(folder / "hf", model_type, num_hidden_layers=2, **changes)


def native(folder, model_type, **args):
    """As Megatron saves it, with no record of a config."""
    ckpttool.convert(saved(folder, model_type), folder / "run", to="megatron", sync=False)
    set_args(folder / "run", ckpttool_config={}, **args)
    return folder / "run"


@pytest.mark.parametrize(
    ("model_type", "changes", "complaint"),
    [
        ("deepseek_v3", {"num_experts_per_tok": 1}, "norm_topk_prob=True"),
        ("deepseek_v3", {"n_routed_experts": 8, "num_experts_per_tok": 3}, "3 experts from 1 groups"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek_v3", {"rms_norm_eps": 1e-5}, "latent norms"),
        ("deepseek_v3", {"rope_parameters": {**YARN, "mscale": 0.7}}, "rope_parameters"),
        ("deepseek_v3", {"rope_parameters": {**YARN, "truncate": False}}, "truncate"),
        ("deepseek_v3", {"attention_bias": True}, "bias to every linear layer"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "2 experts from 1 groups"),
        ("glm4_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("glm4_moe", {"rope_parameters": YARN}, "yarn"),
        ("qwen3_moe", {"rope_parameters": {**YARN, "attention_factor": 2.0}}, "attention_factor"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, "sliding_window=4"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused(tmp_path, model_type, changes, complaint):
    with pytest.raises(ckpttool.RefusedError, match=f"(?s)(?=.*{model_type} model).*{complaint}"):
        ckpttool.convert(saved(tmp_path, model_type, **changes), tmp_path / "out", to="megatron")


@pytest.mark.parametrize(
    ("model_type", "args", "complaint"),
    [
        ("deepseek_v3", {"moe_router_score_function": "softmax"}, "moe_router_score_function=softmax"),
        ("deepseek_v3", {"moe_router_topk": 3}, "3 experts from 1 groups"),
        ("deepseek_v3", {"moe_shared_expert_intermediate_size": 13}, "moe_shared_expert_intermediate_size=13"),
        ("deepseek_v3", {"rotary_scaling_factor": 40, "mscale_all_dim": 1.0}, "without YaRN"),
        ("deepseek_v2", {"moe_router_pre_softmax": False}, "moe_router_pre_softmax=False"),
        ("qwen3_moe", {"moe_router_topk_scaling_factor": 2.0}, "moe_router_topk_scaling_factor=2.0"),
        ("gpt_oss", {"window_size": (3, 3)}, "window_size"),
        ("gpt_oss", {"yarn_mscale": 2.0}, "rotary scaling"),
        ("gemma", {}, "layernorm_zero_centered_gamma=True"),
    ],
)
def test_what_transformers_would_compute_otherwise_is_refused(tmp_path, model_type, args, complaint):
    with pytest.raises(ckpttool.RefusedError, match=complaint):
        ckpttool.convert(native(tmp_path, model_type, **args), tmp_path / "out", to="hf", assume={"vocab_size": 50})


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_moe", "gpt_oss", "gemma3_text", "glm4_moe"])
def test_the_models_own_config_agrees_with_its_args(tmp_path, model_type):
    ckpttool.convert(native(tmp_path, model_type), tmp_path / "out", to="hf", config=tmp_path / "hf", sync=False)
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(tmp_path / "hf"))


def test_a_config_with_other_routing_than_the_args_is_refused(tmp_path):
    source, config = native(tmp_path, "deepseek_v3"), json.loads((tmp_path / "hf/config.json").read_text())
    for change in ({"routed_scaling_factor": 1.0}, {"first_k_dense_replace": 0}, {"norm_topk_prob": False}):
        with pytest.raises(ckpttool.CkptError, match=next(iter(change))):
            ckpttool.convert(source, tmp_path / "out", to="hf", config=config | change)


def test_transformer_engine_fuses_the_latent_norms_and_keeps_the_down_projections_whole(tmp_path):
    source = saved(tmp_path, "deepseek_v3")
    ckpttool.reshard(source, tmp_path / "run", to="megatron", tp=2, sync=False, **ENGINE)
    start, model = "decoder.layers.0.", load_tree(rank_file(tmp_path / "run"))["model"]
    shapes = [(k.removeprefix(start), v.shape) for k, v in model.items() if k.startswith(start) and v is not None]
    assert shapes[:9] == [
        ("input_layernorm.weight", (48,)),
        ("self_attention.linear_proj.weight", (48, 24)),
        ("self_attention.linear_q_down_proj.weight", (14, 48)),
        ("self_attention.linear_q_up_proj.layer_norm_weight", (14,)),
        ("self_attention.linear_q_up_proj.weight", (48, 14)),
        ("self_attention.linear_kv_down_proj.weight", (14, 48)),
        ("self_attention.linear_kv_up_proj.layer_norm_weight", (10,)),
        ("self_attention.linear_kv_up_proj.weight", (56, 10)),
        ("mlp.linear_fc1.layer_norm_weight", (48,)),
    ]
    ckpttool.reshard(tmp_path / "run", tmp_path / "dist", to="megatron-dist", pp=2, sync=False)
    ckpttool.convert(tmp_path / "dist", tmp_path / "back", to="hf", sync=False)
    assert contents(ckpttool.open(tmp_path / "back")) == contents(ckpttool.open(source))


def test_the_routers_bias_is_written_in_float32(tmp_path):
    model, name = ckpttool.open(saved(tmp_path, "glm4_moe")), "model.layers.1.mlp.gate.e_score_correction_bias"
    model.weights[name] = from_numpy(np.arange(4, dtype=np.float16))
    ckpttool.convert(model, tmp_path / "run", to="megatron-dist", sync=False)
    bias = ckpttool.open(tmp_path / "run")["decoder.layers.1.mlp.router.expert_bias"]
    assert (bias.dtype.name, bias.numpy().tolist()) == ("float32", [0, 1, 2, 3])


def test_a_layer_for_multi_token_prediction_never_becomes_a_layer_of_the_model(tmp_path):
    model = ckpttool.open(saved(tmp_path, "deepseek_v3"))
    model.weights |= {n.replace("layers.1.", "layers.2."): w for n, w in model.weights.items() if "layers.1." in n}
    with pytest.raises(ckpttool.RefusedError, match=r"no place for model\.layers\.2\."):
        ckpttool.convert(model, tmp_path / "run", to="megatron")
    ckpttool.convert(model, tmp_path / "run", to="megatron", allow_loss=True, sync=False)
    assert ckpttool.open(tmp_path / "run").native["megatron"]["args"]["num_layers"] == 2


def test_a_published_layer_for_multi_token_prediction_is_left_behind(tmp_path):
    model = ckpttool.open(saved(tmp_path, "deepseek_v3"))
    model.weights |= {n.replace("layers.1.", "layers.2."): w for n, w in model.weights.items() if "layers.1." in n}
    model.weights["model.layers.2.eh_proj.weight"] = model.weights["lm_head.weight"]
    result = ckpttool.convert(model, tmp_path / "run", to="megatron", sync=False)
    assert any(kind == "dropped" and "model.layers.2.*" in text for kind, text in result.report)
    assert ckpttool.open(tmp_path / "run").native["megatron"]["args"]["num_layers"] == 2


def test_a_published_model_with_code_of_its_own_comes_back(tmp_path):
    model = ckpttool.open(saved(tmp_path / "plain", "deepseek_v3"))
    model.weights["model.layers.2.eh_proj.weight"] = model.weights["lm_head.weight"][1:]
    model.weights |= {n.replace("layers.1.", "layers.2."): w for n, w in model.weights.items() if "layers.1." in n}
    model.config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.Own"}
    published = tmp_path / "published"
    ckpttool.convert(model, published, to="hf", allow_loss=True, sync=False)
    (published / "modeling_own.py").write_text("pass")
    ckpttool.convert(published, tmp_path / "run", to="megatron", sync=False)
    ckpttool.convert(tmp_path / "run", tmp_path / "back", to="hf", config=published, sync=False)
    assert set(ckpttool.open(tmp_path / "back")) == {name for name in model if "layers.2." not in name}


def test_a_lost_expert_is_not_stacked_over(tmp_path):
    with pytest.raises(ckpttool.RefusedError, match=r"local_experts\.1\.linear_fc2\.weight"):
        ckpttool.convert(
            native(tmp_path, "gpt_oss"),
            tmp_path / "out",
            to="hf",
            exclude=["*experts.1.linear_fc2.weight"],
            assume={"vocab_size": 50},
        )
