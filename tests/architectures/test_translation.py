"""Models that come to a framework under another's names, or with less than its model has."""

import json

import numpy as np
import pytest
from support import FIXTURES, run, writable_copy
from support.llmc import LLMC_RUN, hf_gpt2, hf_llama
from support.synthetic import llama

import ckpttool
from ckpttool.adapter import Checkpoint, Move, concat, from_numpy, rearrange
from ckpttool.architectures import recognise, tie

LLAMA_FACTS = {"n_heads": 8, "norm_eps": 1e-5, "rope_theta": 500000.0}


def bare(source, path, **options):
    """The tensors alone, as in a file that another program wrote."""
    ckpttool.convert(source, path, to="torch", sync=False, **options)
    written = ckpttool.open(path)
    return ckpttool.Checkpoint(written.weights, written.ties)


@pytest.mark.parametrize("target", ["hf", "megatron", "infinitrain", "llmc"])
def test_metas_flag_for_scaled_rope_is_never_ignored(tmp_path, target):
    source = bare(hf_llama(tmp_path / "hf"), tmp_path / "meta.pth", names="meta")
    with pytest.raises(ckpttool.CkptError, match="rope_scaling is needed because use_scaled_rope"):
        ckpttool.convert(source, tmp_path / "out", to=target, config={**LLAMA_FACTS, "use_scaled_rope": True})


def test_metas_scaling_is_taken_when_given(tmp_path):
    source = bare(hf_llama(tmp_path / "hf"), tmp_path / "meta.pth", names="meta")
    scaling = {"rope_type": "linear", "factor": 2.0}
    facts = {**LLAMA_FACTS, "use_scaled_rope": True, "rope_scaling": scaling}
    ckpttool.convert(source, tmp_path / "out", to="hf", config=facts)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["rope_scaling"] == scaling


@pytest.mark.oracle
def test_fused_experts_reach_megatron(tmp_path):
    import torch
    from support.models import tiny

    model = tiny("mixtral", num_local_experts=3, num_hidden_layers=2)
    model.save_pretrained(tmp_path / "hf")
    torch.save(model.state_dict(), tmp_path / "live.pt")
    ckpttool.convert(tmp_path / "live.pt", tmp_path / "out", to="megatron", config=tmp_path / "hf", sync=False)
    assert ckpttool.diff(tmp_path / "hf", tmp_path / "out").differences == []


@pytest.mark.parametrize("target", ["hf", "megatron", "infinitrain", "llmc"])
def test_a_nanogpt_without_biases_gets_zeros(tmp_path, target):
    whole = ckpttool.open(hf_gpt2(tmp_path / "hf"))
    source = bare(tmp_path / "hf", tmp_path / "nano.pt", names="nanogpt", exclude=["*.bias"])
    with pytest.raises(ckpttool.RefusedError, match="--assume activation_function="):
        ckpttool.convert(source, tmp_path / "out", to=target, assume={"n_head": 4})
    ckpttool.convert(source, tmp_path / "out", to=target, assume={"n_head": 4, "activation_function": "gelu_new"})
    ckpttool.convert(tmp_path / "out", tmp_path / "back", to="hf", sync=False)
    back = ckpttool.open(tmp_path / "back")
    for name, weight in whole.weights.items():
        assert back[name].tobytes() == (weight.tobytes() if name.endswith(".weight") else bytes(weight.nbytes)), name


def test_the_gelu_of_a_bare_nanogpt_is_asked_for(tmp_path):
    source = bare(hf_gpt2(tmp_path / "hf"), tmp_path / "nano.pt", names="nanogpt")
    with pytest.raises(ckpttool.RefusedError, match="--assume activation_function="):
        ckpttool.convert(source, tmp_path / "out", to="hf", assume={"n_head": 4})
    ckpttool.convert(source, tmp_path / "out", to="hf", assume={"n_head": 4, "activation_function": "gelu"})
    assert ckpttool.open(tmp_path / "out").config["activation_function"] == "gelu"


def test_biases_that_qwen3_would_ignore_are_refused(tmp_path):
    model = ckpttool.open(hf_llama(tmp_path / "hf", layers=1))
    for name, length in {"q_norm.weight": 4, "k_norm.weight": 4, "q_proj.bias": 32}.items():
        model.weights[f"model.layers.0.self_attn.{name}"] = model["model.norm.weight"].narrow(0, 0, length)
    model.config = dict(LLAMA_FACTS)
    with pytest.raises(ckpttool.UnsupportedError, match="would ignore this model's biases"):
        ckpttool.convert(model, tmp_path / "out", to="hf")


def test_megatron_goes_on_from_the_batches_read_rather_than_the_step(tmp_path):
    source = ckpttool.open(LLMC_RUN)
    source.trainer.batches = source.trainer.step + 2
    facts = {"global_batch_size": 4, "learning_rate": 0.1, "weight_decay": 0}
    ckpttool.convert(source, tmp_path / "out", to="megatron", assume=facts, sync=False)
    assert ckpttool.open(tmp_path / "out").trainer.samples == 4 * source.trainer.batches


def test_excluding_a_llamas_biases_is_not_advised(tmp_path):
    model = ckpttool.open(hf_llama(tmp_path / "hf", layers=1))
    model.weights["model.layers.0.self_attn.o_proj.bias"] = model["model.norm.weight"]
    with pytest.raises(ckpttool.RefusedError, match="would compute another model") as refusal:
        ckpttool.convert(model, tmp_path / "out", to="llmc")
    assert "--exclude" not in str(refusal.value)


def test_a_window_that_megatron_lost_does_not_come_back_as_a_default(tmp_path):
    source = hf_llama(tmp_path / "hf", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=2)
    ckpttool.convert(source, tmp_path / "out", to="megatron", allow_loss=True, sync=False)
    ckpttool.convert(tmp_path / "out", tmp_path / "back", to="hf", sync=False)
    assert json.loads((tmp_path / "back" / "config.json").read_text())["sliding_window"] is None


def test_a_model_with_dense_and_sparse_layers_is_no_llama(tmp_path):
    rename = {"layers.1.mlp.": "layers.1.mlp.experts.0."}
    ckpttool.convert(hf_llama(tmp_path / "hf"), tmp_path / "mixed", to="hf", rename=rename, allow_loss=True)
    assert recognise(ckpttool.open(tmp_path / "hf"))
    assert recognise(ckpttool.open(tmp_path / "mixed")) is None


def test_a_tie_that_the_weights_contradict_names_the_way_out(tmp_path):
    model = ckpttool.open(hf_llama(tmp_path / "hf"))
    with pytest.raises(ckpttool.RefusedError, match="--assume tie_word_embeddings=false"):
        ckpttool.convert(model, tmp_path / "out", to="megatron", assume={"tie_word_embeddings": True})


def test_the_data_position_survives_infinitrain(tmp_path):
    ckpttool.convert(LLMC_RUN, tmp_path / "step", to="infinitrain", assume={"global_batch_size": 4}, allow_loss=True)
    ckpttool.convert(tmp_path / "step", tmp_path / "out", to="megatron", assume={"learning_rate": 0.1}, sync=False)
    assert ckpttool.open(tmp_path / "out").trainer.samples == 12


def fused_twice(**ties):
    return Checkpoint({"a.qkv": from_numpy(np.arange(6.0)), "b.k": from_numpy(np.ones(2))}, ties)


def thirds(layer):
    return Move([f"{layer}.qkv"], [f"{layer}.{part}" for part in "QKV"], lambda tensors: tensors[0].chunk(3))


def test_each_part_of_a_tied_fused_weight_is_tied_to_its_own_part():
    split = rearrange(fused_twice(**{"c.qkv": "a.qkv"}), [thirds("a"), thirds("c")])
    assert split.ties == {"c.Q": "a.Q", "c.K": "a.K", "c.V": "a.V"}
    fusions = [Move(thirds(layer).targets, [f"{layer}.qkv"], lambda parts: [concat(parts)]) for layer in "ac"]
    assert rearrange(split, fusions).ties == {"c.qkv": "a.qkv"}


@pytest.mark.parametrize("move", [thirds("a"), Move(["b.q", "b.k"], ["b.qk"], lambda parts: [concat(parts)])])
def test_a_tie_that_only_one_end_could_keep_is_refused(move):
    with pytest.raises(ckpttool.RefusedError, match="are tied"):
        rearrange(fused_twice(**{"b.q": "a.qkv"}), [move])


def test_a_config_may_leave_the_vocabulary_to_the_tokenizer():
    assert ckpttool.open(LLMC_RUN, config={"vocab_size": -1}).config == ckpttool.open(LLMC_RUN).config


def test_a_template_is_refused_by_a_format_that_would_ignore_it(tmp_path):
    with pytest.raises(ckpttool.UsageError, match="--template is not for safetensors"):
        ckpttool.convert(LLMC_RUN, tmp_path / "out.safetensors", template=LLMC_RUN)


@pytest.mark.parametrize("between", ["dcp", "torch"])
def test_optimizer_groups_take_the_order_of_the_new_names(tmp_path, between):
    ckpttool.convert(llama(with_optimizer=True), tmp_path / "megatron", to="megatron", allow_loss=True)
    ckpttool.convert(tmp_path / "megatron", tmp_path / "between", to=between, names="hf", allow_loss=True)
    order = list(llama().weights)
    for group in ckpttool.open(tmp_path / "between").optimizers[0].groups:
        assert group.params == sorted(group.params, key=order.index)


def test_an_untied_head_that_is_left_out_does_not_become_the_embedding(tmp_path):
    ckpttool.convert(llama(), tmp_path / "meta.safetensors", names="meta", with_state=True)
    ckpttool.convert(
        tmp_path / "meta.safetensors", tmp_path / "out", to="hf", exclude=["output.weight"], allow_loss=True
    )
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] is False


def test_flags_that_cannot_name_fused_experts_are_not_advised(tmp_path):
    source = writable_copy(FIXTURES / "hf-trainer" / "olmoe-fused-experts" / "checkpoint-5", tmp_path / "checkpoint-5")
    (source / "config.json").unlink()
    message = run("convert", source, tmp_path / "out", "--to", "hf-trainer", "--transformers", "4", status=2).err
    assert "--assume model_type=" in message
    assert "--frozen" not in run("convert", source, tmp_path / "out", "--to", "deepspeed", status=2).err


def test_tying_a_weight_takes_its_own_aliases_along():
    weights = {"a": from_numpy(np.ones(2)), "b": from_numpy(np.ones(2))}
    assert tie(Checkpoint(weights, {"c": "b"}), "b", "a").ties == {"b": "a", "c": "a"}


@pytest.mark.parametrize("behind", [0, 1])
def test_fusing_weights_at_different_steps_is_reported(tmp_path, behind):
    checkpoint = llama(with_optimizer=True)
    for name, slots in checkpoint.optimizers[0].state.items():
        slots["step"] = from_numpy(np.array(3 - behind * ("0.self_attn.k_proj" in name), np.float32))
    report = ckpttool.convert(checkpoint, tmp_path / "out.pt", names="megatron").report
    assert sum("linear_qkv.weight/step" in entry.message for entry in report) == behind
