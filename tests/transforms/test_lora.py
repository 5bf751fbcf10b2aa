"""Merging is judged by PEFT: bit for bit by its own merge, and by the logits of the unmerged model."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import run
from support.models import TOKENS, tiny

import ckpttool
from ckpttool.tensors.build import from_numpy
from ckpttool.transforms.lora.arithmetic import add_product

pytestmark = pytest.mark.oracle
ATTENTION = ["q_proj", "v_proj", "o_proj"]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_hidden_layers": 2}
OSS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 48, "num_hidden_layers": 2}
TIED = {"tie_word_embeddings": True}
STACKS = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}
LIKE_PEFT = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "a usual rank": ("llama", {}, {"r": 16}),
    "patterns": (
        "llama",
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2, "1.self_attn.v_proj": 5},
            "alpha_pattern": {r"\d.self_attn.o_proj": 3},
        },
    ),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": [*ATTENTION, "embed_tokens"]}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "embeddings": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "tokens": ("llama", TIED, {"trainable_token_indices": [17, 3]}),
    "experts": ("qwen3_moe", EXPERTS, STACKS),
    "experts by name": ("qwen3_moe", EXPERTS, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "transposed experts": ("gpt_oss", OSS, STACKS),
}
ON_TIES = {
    "embedding alone": ("llama", TIED, {"target_modules": ["embed_tokens"]}, False),
    "head alone": ("gpt2", {}, {"target_modules": ["lm_head", "c_proj"]}, False),
    "both apart": ("gemma", TIED, {"target_modules": ["embed_tokens", "lm_head"]}, False),
    "both as one": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "copied head": ("llama", TIED, {"modules_to_save": ["lm_head"]}, False),
    "copied as one": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "neither": ("llama", TIED, {}, True),
}
ONE_SIDE = ["embedding alone", "head alone", "copied head", "neither"]


def tuned(
    folder,
    model_type="llama",
    config=None,
    lora=None,
    dtype=torch.float32,
    vocabulary=None,
    auto=transformers.AutoModelForCausalLM,
):
    tiny(model_type, **config or {}).to(dtype).save_pretrained(folder / "base")
    base = auto.from_pretrained(folder / "base")
    if vocabulary:
        base.resize_token_embeddings(vocabulary)
    model = peft.get_peft_model(
        base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, **(lora or {})})
    )
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            # With few bits, products are exact in whatever order a BLAS sums them.
            parameter.add_(torch.randn_like(parameter) * 0.1).mul_(1024).round_().div_(1024)
    model.save_pretrained(folder / "lora")
    return model.eval()


def merge(folder, source="lora", *flags, auto=transformers.AutoModelForCausalLM):
    run("convert", folder / source, folder / "merged", "--merge-lora", *flags)
    model, loading = auto.from_pretrained(folder / "merged", output_loading_info=True)
    assert not any(loading.values())
    return model.eval()


def assert_computes_the_same(ours, theirs):
    with torch.no_grad():
        torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", LIKE_PEFT)
def test_it_computes_what_the_adapter_did(tmp_path, case):
    model = tuned(tmp_path, *LIKE_PEFT[case])
    assert_computes_the_same(merge(tmp_path), model)


@pytest.mark.parametrize("case", LIKE_PEFT)
def test_it_equals_pefts_merge(tmp_path, case):
    tuned(tmp_path, *LIKE_PEFT[case], dtype=torch.bfloat16)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "lora").merge_and_unload().state_dict()
    torch.testing.assert_close(merge(tmp_path).state_dict(), theirs, atol=0, rtol=0)


@pytest.mark.parametrize("rank", [8, 16, 64, 200])
def test_a_merged_value_does_not_depend_on_the_box_that_is_read(rank):
    random = np.random.default_rng(rank)
    weight, a, b = (from_numpy(random.standard_normal(s, np.float32)) for s in ((131, 700), (rank, 700), (131, rank)))
    merged = add_product(weight, a, b, rank, 1.5, "w", transposed=False)
    whole = merged.numpy()
    for _ in range(40):
        box = tuple(slice(*sorted(random.choice(n + 1, 2, replace=False).tolist())) for n in whole.shape)
        np.testing.assert_array_equal(merged[box].numpy(), whole[box])
    np.testing.assert_array_equal(merged[5:6].numpy(), whole[5:6])
    np.testing.assert_array_equal(merged[:, 5:6].numpy(), whole[:, 5:6])


@pytest.mark.parametrize("case", ON_TIES)
def test_a_tie_lasts_only_if_both_uses_change_alike(tmp_path, case):
    model = tuned(tmp_path, *ON_TIES[case][:3])
    merged = merge(tmp_path)
    assert_computes_the_same(merged, model)
    assert merged.config.tie_word_embeddings == ON_TIES[case][3]


@pytest.mark.parametrize("config", [{}, TIED])
def test_a_resized_vocabulary(tmp_path, config):
    model = tuned(tmp_path, config=config, vocabulary=53)
    assert_computes_the_same(merge(tmp_path), model)


def test_a_classifier_on_a_language_model(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = tuned(tmp_path, config={"pad_token_id": 0}, lora={"task_type": "SEQ_CLS"}, auto=auto)
    assert_computes_the_same(merge(tmp_path, auto=auto), model)


@pytest.mark.parametrize("case", [LIKE_PEFT["dora"], LIKE_PEFT["tokens"], LIKE_PEFT["experts"], ON_TIES["copied head"]])
def test_a_save_of_the_whole_model_holds_its_base(tmp_path, case):
    model = tuned(tmp_path, *case[:3])
    torch.save(model.state_dict(), tmp_path / "live.pt")
    (tmp_path / "base/model.safetensors").unlink()
    assert "--adapter-config" in run("convert", tmp_path / "live.pt", tmp_path / "x", "--merge-lora", status=2).err
    flags = ["--adapter-config", tmp_path / "lora/adapter_config.json"]
    assert_computes_the_same(merge(tmp_path, "live.pt", *flags), model)


def test_a_base_without_its_head_and_a_sharded_output(tmp_path):
    model = tuned(tmp_path, "gpt2", {}, {"target_modules": ["c_attn", "c_proj"]})
    tiny("gpt2").transformer.save_pretrained(tmp_path / "headless")
    assert_computes_the_same(merge(tmp_path, "lora", "--base", tmp_path / "headless"), model)
    run("reshard", tmp_path / "lora", tmp_path / "shards", "--merge-lora", "--tp", 2, "--to", "ranks")
    run("diff", tmp_path / "merged", tmp_path / "shards", "--weights-only")


@pytest.mark.parametrize("case", ONE_SIDE)
@pytest.mark.parametrize("names_the_head", [True, False])
def test_a_base_that_was_published_without_its_prefix_and_tied_head(tmp_path, case, names_the_head):
    model = tuned(tmp_path, *ON_TIES[case][:3])
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.base_model.save_pretrained(tmp_path / "headless")
    if names_the_head:
        shutil.copy(tmp_path / "base/config.json", tmp_path / "headless")
    merged = merge(tmp_path, "lora", "--base", tmp_path / "headless")
    assert_computes_the_same(merged, model)
    assert merged.config.tie_word_embeddings == ON_TIES[case][3]
    assert load_file(tmp_path / "merged/model.safetensors").keys() <= merged.state_dict().keys()


def merge_state(folder, state):
    torch.save(state, folder / "live.pt")
    return merge(folder, "live.pt", "--adapter-config", folder / "lora/adapter_config.json")


@pytest.mark.parametrize("case", ONE_SIDE)
def test_a_whole_save_with_its_tied_weights_as_copies(tmp_path, case):
    model = tuned(tmp_path, *ON_TIES[case][:3])
    merged = merge_state(tmp_path, {name: tensor.clone() for name, tensor in model.state_dict().items()})
    assert_computes_the_same(merged, model)
    assert merged.config.tie_word_embeddings == ON_TIES[case][3]


def test_a_whole_save_without_its_tied_head(tmp_path):
    model = tuned(tmp_path, *ON_TIES["embedding alone"][:3])
    state = {name: tensor for name, tensor in model.state_dict().items() if "lm_head" not in name}
    assert_computes_the_same(merge_state(tmp_path, state), model)


def test_a_whole_save_whose_tied_copies_differ(tmp_path):
    state = tuned(tmp_path, *ON_TIES["embedding alone"][:3]).state_dict()
    state["base_model.model.lm_head.weight"] = state["base_model.model.lm_head.weight"] + 1
    torch.save(state, tmp_path / "live.pt")
    flags = ["--merge-lora", "--adapter-config", tmp_path / "lora/adapter_config.json"]
    assert "tie" in run("convert", tmp_path / "live.pt", tmp_path / "x", *flags, status=2).err


@pytest.mark.parametrize("config", [{}, TIED])
def test_a_whole_save_with_a_resized_vocabulary(tmp_path, config):
    model = tuned(tmp_path, config=config, vocabulary=53)
    assert_computes_the_same(merge_state(tmp_path, model.state_dict()), model)


def test_a_whole_save_of_a_module_that_holds_the_model(tmp_path):
    model = tuned(tmp_path)
    torch.save(torch.nn.ModuleDict({"net": model}).state_dict(), tmp_path / "live.pt")
    assert_computes_the_same(merge(tmp_path, "live.pt", "--adapter-config", tmp_path / "lora"), model)


def test_a_broken_adapter_config_is_named(tmp_path):
    tuned(tmp_path)
    (tmp_path / "lora/adapter_config.json").write_text('{"r": 4,}')
    message = run("convert", tmp_path / "lora", tmp_path / "out", "--merge-lora", status=2).err
    assert "adapter_config.json: it is not a valid JSON" in message


def test_a_whole_save_whose_one_adapter_has_another_name(tmp_path):
    model = tuned(tmp_path, lora={"use_dora": True, "modules_to_save": ["lm_head"]})
    state = {name.replace(".default", ".sft"): tensor for name, tensor in model.state_dict().items()}
    assert_computes_the_same(merge_state(tmp_path, state), model)
    torch.save(state | model.state_dict(), tmp_path / "two.pt")
    flags = ["--merge-lora", "--adapter-config", tmp_path / "lora/adapter_config.json"]
    assert "sft" in run("convert", tmp_path / "two.pt", tmp_path / "x", *flags, status=2).err


@pytest.mark.parametrize("case", ["plain", "embeddings", "tokens", "transposed experts"])
def test_a_wider_type_is_rounded_once(tmp_path, case):
    model = copy.deepcopy(tuned(tmp_path, *LIKE_PEFT[case], dtype=torch.bfloat16)).float()
    merged = merge(tmp_path, "lora", "--dtype", "fp32")
    assert_computes_the_same(merged, model)
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    "change",
    [{"init_lora_weights": "pissa"}, {"use_qalora": True}, {"new_switch": 1}, {"peft_type": "ADALORA"}, {"r": 8}],
)
def test_unknown_settings_are_refused(tmp_path, change):
    tuned(tmp_path)
    file = tmp_path / "lora/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    message = run("convert", tmp_path / "lora", tmp_path / "out", "--merge-lora", status=2).err
    assert next(iter(change)) in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("config", [{"num_hidden_layers": 4}, {"num_hidden_layers": 6}, {"num_key_value_heads": 2}])
def test_a_base_that_does_not_fit_is_refused(tmp_path, config):
    tuned(tmp_path)
    tiny("llama", **config).save_pretrained(tmp_path / "other")
    assert (
        "--base"
        in run(
            "convert", tmp_path / "lora", tmp_path / "out", "--merge-lora", "--base", tmp_path / "other", status=2
        ).err
    )


def test_the_base_is_never_replaced(tmp_path):
    tuned(tmp_path)
    before = load_file(tmp_path / "base/model.safetensors")
    with pytest.raises(ckpttool.CkptError, match="source"):
        ckpttool.convert(tmp_path / "lora", tmp_path / "base", merge_lora=True, force=True)
    torch.testing.assert_close(load_file(tmp_path / "base/model.safetensors"), before)
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "--base" in run("convert", tmp_path / "lora", tmp_path / "out", "--merge-lora", status=2).err


def test_a_resized_head_that_peft_did_not_save_is_asked_for(tmp_path):
    tuned(tmp_path, lora={"target_modules": ["embed_tokens"]}, vocabulary=56)
    result = run("convert", tmp_path / "lora", tmp_path / "out.safetensors", "--merge-lora", status=2)
    assert "does not hold lm_head.weight" in result.err
    run("convert", tmp_path / "base", tmp_path / "resized", "--resize-vocab", 56)
    run("convert", tmp_path / "lora", tmp_path / "out", "--merge-lora", "--base", tmp_path / "resized")


def test_a_base_of_another_type_with_the_same_shapes(tmp_path):
    tuned(tmp_path)
    tiny("qwen3").save_pretrained(tmp_path / "other")
    result = run("convert", tmp_path / "lora", tmp_path / "out", "--merge-lora", "--base", tmp_path / "other", status=2)
    assert "trained on a llama model" in result.err
