"""An edited checkpoint trains as the same edit of the live model and optimizer does."""

import copy

import pytest
import torch
import transformers
from support import FIXTURES, run
from support.models import TOKENS, logits, saved, tiny, train, trained

import ckpttool

pytestmark = pytest.mark.oracle
EXPERTS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MLA = {"num_key_value_heads": 8, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 6, "first_k_dense_replace": 2}


def resumed(folder, *flags, model_type="llama", **config):
    """The live model and optimizer, and those that torch loads from the edited file."""
    model = tiny(model_type, **config)
    optimizer = trained(model, 3)
    model.config.save_pretrained(folder)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 3}, folder / "in.pt")
    run("convert", folder / "in.pt", folder / "out.pt", "--config", folder, *flags)
    run("convert", folder / "in.pt", folder / "hf", "--to", "hf-trainer", "--config", folder, *flags)
    run("validate", folder / "out.pt", folder / "hf")
    state = torch.load(folder / "out.pt")
    other = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder / "hf")).eval()
    other.load_state_dict(state["model"])
    loaded = torch.optim.AdamW(other.named_parameters())
    loaded.load_state_dict(state["optimizer"])
    assert state["step"] == 3
    return model, optimizer, other, loaded


def test_a_reset_optimizer_is_a_new_one(tmp_path):
    model, _, other, loaded = resumed(tmp_path, "--reset-optimizer")
    assert train(other, loaded, 3) == train(model, torch.optim.AdamW(model.parameters(), lr=1e-2), 3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gptj"])
@pytest.mark.parametrize("size", [57, 50])
def test_a_larger_vocabulary(tmp_path, model_type, size):
    model, optimizer, other, loaded = resumed(
        tmp_path, "--resize-vocab", size, model_type=model_type, vocab_size=53, rotary_dim=2
    )

    def resized(tensor, value=None):
        new = tensor.mean(0, keepdim=True) if value is None else torch.full_like(tensor[:1], value)
        return torch.cat([tensor, *[new] * 4])[:size]

    for parameter in (parameter for parameter in model.parameters() if len(parameter) == 53):
        state, parameter.grad = optimizer.state[parameter], None
        parameter.data = resized(parameter.data)
        state.update(exp_avg=resized(state["exp_avg"], 0), exp_avg_sq=resized(state["exp_avg_sq"]))
    model.config.vocab_size = size
    assert train(other, loaded, 3) == pytest.approx(train(model, optimizer, 3), rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config", "layers"),
    [
        ("llama", {}, [3, 0, 1, 1]),
        ("gemma2", {"sliding_window": 2}, [1, 1, 4]),
        ("deepseek_v3", EXPERTS | MLA, [1, 4, 2, 2]),
    ],
)
def test_chosen_layers(tmp_path, model_type, config, layers):
    model, optimizer, other, loaded = resumed(
        tmp_path, "--layers", ",".join(map(str, layers)), model_type=model_type, **config
    )
    old, model.config.use_cache = model.model.layers, False
    model.model.layers = torch.nn.ModuleList(copy.deepcopy(old[layer]) for layer in layers)
    if hasattr(model.config, "layer_types"):
        model.config.layer_types = [model.config.layer_types[layer] for layer in layers]
    edited = torch.optim.AdamW(model.parameters(), lr=1e-2)
    edited.state.update(optimizer.state)
    for new, layer in zip(model.model.layers, layers, strict=True):
        for ours, theirs in zip(new.parameters(), old[layer].parameters(), strict=True):
            edited.state[ours] = copy.deepcopy(optimizer.state[theirs])
    assert train(other, loaded, 3) == pytest.approx(train(model, edited, 3), rel=1e-5)


def test_a_layer_that_its_config_cannot_place_is_refused(tmp_path):
    source = saved(tmp_path / "in", "deepseek_v3", **EXPERTS | MLA)
    assert "first_k_dense_replace" in run("convert", source, tmp_path / "out", "--layers", "3,0", status=2).err
    assert "0 to 4" in run("convert", source, tmp_path / "out", "--layers", "0-5", status=2).err
    assert "0-5,8" in run("convert", source, tmp_path / "out", "--layers", "0..2", status=2).err


def test_only_the_language_model_of_several_towers(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 6}
    config = transformers.LlavaConfig(text_config=tiny("llama").config, vision_config=vision | {"intermediate_size": 8})
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    run("convert", tmp_path / "in", tmp_path / "out", "--layers", "0-1,4", "--resize-vocab", 64)
    model, loading = transformers.LlavaForConditionalGeneration.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(loading.values())
    assert (len(model.model.language_model.layers), model(TOKENS).logits.shape[-1]) == (3, 64)


@pytest.mark.parametrize(
    "layout",
    [
        ["megatron", "--tp", 2],
        ["megatron-dist"],
        ["deepspeed", "--dp", 2, "--zero", 3],
        ["dcp", "--dp", 2],
        ["ranks", "--tp", 2],
    ],
)
def test_in_place_of_any_layout(tmp_path, layout):
    source, flags = (
        FIXTURES / "hf-trainer/llama-ddp2",
        ["--layers", "1,0,1", "--resize-vocab", 300, "--reset-optimizer"],
    )
    config = ["--config", ckpttool.latest(source)]
    run("reshard", source, tmp_path / "before", "--to", *layout)
    run("reshard", tmp_path / "before", tmp_path / "after", *config, *flags)
    run("validate", tmp_path / "after")
    run("convert", source, tmp_path / "expected", "--to", "hf-trainer", *flags)
    run("convert", tmp_path / "after", tmp_path / "found", "--to", "hf", "--config", tmp_path / "expected")
    assert logits(tmp_path / "found").equal(logits(tmp_path / "expected"))
    after = ckpttool.open(tmp_path / "after")
    assert (after.trainer.step, after.optimizers[0].step) == (ckpttool.open(source).trainer.step, 0)
