"""An edited checkpoint trains as the same edit of the live model and optimizer does."""

import copy

import pytest
import torch
import transformers
from support import FIXTURES, run
from support.models import TOKENS, logits, saved, tiny, train, trained

import ckpttool
from ckpttool.adapter import dtypes, schedules
from ckpttool.formats.hf_trainer.arguments import schedule_of
from ckpttool.tensors.tensor import zeros

pytestmark = pytest.mark.oracle
TRAINER = FIXTURES / "hf-trainer/llama-ddp2"
EXPERTS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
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


@pytest.mark.parametrize(
    ("model_type", "wrong", "right"), [("modernbert-decoder", "1-4", "0,2,3"), ("gpt_neox_japanese", "0-2", "1,0,4")]
)
def test_a_first_or_last_layer_of_its_own_kind_keeps_its_place(tmp_path, model_type, wrong, right):
    source = saved(tmp_path / "in", model_type, pad_token_id=0)
    assert "and only there" in run("convert", source, tmp_path / "out", "--layers", wrong, status=2).err
    run("convert", source, tmp_path / "out", "--layers", right)
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())


def test_a_period_gives_way_to_its_list(tmp_path):
    source = saved(tmp_path / "in", "smollm3", pad_token_id=0)
    run("convert", source, tmp_path / "out", "--layers", "3,0")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert [layer.self_attn.use_rope for layer in model.model.layers] == [0, 1]


def test_a_hybrid_keeps_an_attention_layer(tmp_path):
    kinds = [f"{kind}_attention" for kind in ("linear", "linear", "full", "linear", "linear")]
    source = saved(tmp_path / "in", "minimax", num_local_experts=2, layer_types=kinds)
    assert "no attention layer" in run("convert", source, tmp_path / "out", "--layers", "0-1", status=2).err
    run("convert", source, tmp_path / "out", "--layers", "1-2")
    assert logits(tmp_path / "out").isfinite().all()


def test_a_vocabulary_with_two_settings_is_refused(tmp_path):
    stacks = {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.MarianConfig(vocab_size=20, d_model=8, pad_token_id=1, decoder_start_token_id=1, **stacks)
    transformers.MarianMTModel(config).save_pretrained(tmp_path / "in")
    assert "vocabulary axis" in run("convert", tmp_path / "in", tmp_path / "out", "--resize-vocab", 30, status=2).err


def test_a_vocabulary_that_cannot_grow_whole_is_refused(tmp_path):
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 8}
    config = transformers.MusicgenDecoderConfig(**sizes, pad_token_id=1, bos_token_id=1)
    transformers.MusicgenForCausalLM(config).save_pretrained(tmp_path / "in")
    assert "vocabulary axis" in run("convert", tmp_path / "in", tmp_path / "out", "--resize-vocab", 30, status=2).err
    with ckpttool.open(saved(tmp_path / "llama")) as checkpoint:
        checkpoint.weights["lm_head.weight"] = zeros(dtypes.parse("int64"), checkpoint["lm_head.weight"].shape)
        with pytest.raises(ckpttool.RefusedError, match="no mean"):
            ckpttool.convert(checkpoint, tmp_path / "out", resize_vocab=99)


@pytest.mark.parametrize("target", ["torch", "dcp", "verl"])
def test_the_step_counts_of_an_edited_run_raise_no_doubt(tmp_path, target):
    source = next((FIXTURES / "verl/run").glob("global_step_*/actor")) if target == "verl" else TRAINER
    edits = [{"set": {"step": 7}}, {"reset_optimizer": True}, {"set": {"step": 11}}]
    for number, edit in enumerate(edits):
        ckpttool.convert(source, source := tmp_path / "abc"[number], to=target, allow_loss=True, **edit)
        codes = {finding.code for finding in ckpttool.validate(source).findings}
        assert not {code for code in codes if "step" in code or "behind" in code}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("polynomial", {"power": 2.0, "lr_end": 1e-3}),
        ("inverse_sqrt", {}),
        ("cosine_with_min_lr", {"min_lr": 1e-3}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("warmup_stable_decay", {"num_decay_steps": 9, "min_lr_ratio": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 5, "num_stable_steps": 6, "decay_type": "1-sqrt"}),
    ],
)
def test_trainers_other_schedules_give_the_rate_at_any_step(kind, settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    scheduler = transformers.get_scheduler(kind, optimizer, 3, 20, dict(settings))
    given = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": settings, "warmup_steps": 3, "learning_rate": 0.01}
    schedule = schedule_of(given, scheduler.state_dict(), 20)
    rates = [0.01 * scheduler.lr_lambdas[0](step) for step in range(21)]
    assert [schedules.rate(schedule, step) for step in range(21)] == pytest.approx(rates)
    assert schedule_of(given | {"lr_scheduler_kwargs": settings | {"other": 1}}, scheduler.state_dict(), 20) is None


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv", "conv", "conv"]}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba", "mamba", "mamba"], **MAMBA}),
        ("bamba", {"attn_layer_indices": [1], **MAMBA}),
    ],
)
def test_hybrids_whose_default_config_has_one_kind_of_layer(tmp_path, model_type, config):
    source = saved(tmp_path / "in", model_type, **config)
    run("validate", source)
    run("verify", source, "--steps", 1, "--seq-len", 4)
    run("convert", source, tmp_path / "out", "--layers", "1-2")
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())


def test_a_repeated_layer_gets_its_own_factored_moments(tmp_path):
    model = tiny("llama")
    train(model, optimizer := torch.optim.Adafactor(model.named_parameters()), 2)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    ckpttool.convert(tmp_path / "in.pt", tmp_path / "out.pt", config=model.config.to_dict(), layers="1,1")
    stored = torch.load(tmp_path / "out.pt")["optimizer"]
    names = stored["param_groups"][0]["param_names"]
    rows = [stored["state"][names.index(f"model.layers.{n}.mlp.up_proj.weight")]["row_var"] for n in (0, 1)]
    assert all(torch.equal(row, optimizer.state[model.model.layers[1].mlp.up_proj.weight]["row_var"]) for row in rows)
    assert rows[0].data_ptr() != rows[1].data_ptr()


def test_a_tie_that_cannot_be_made_is_not_reported_as_made(tmp_path):
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).save_pretrained(tmp_path / "t5")
    untied = ckpttool.open(tmp_path / "t5")
    untied.weights["lm_head.weight"] = zeros(dtypes.FLOAT32, (20, 8))
    untied.ties = {"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"}
    untied.config["tie_word_embeddings"] = False
    with pytest.raises(ckpttool.RefusedError, match="the head is a tensor of its own"):
        ckpttool.convert(untied, tmp_path / "out", to="hf", set={"tie_word_embeddings": True})
    with pytest.raises(ckpttool.UsageError, match="true or false"):
        ckpttool.convert(tmp_path / "t5", tmp_path / "out", to="hf", set={"tie_word_embeddings": None})
