"""A model folder loads with no missing key and computes the source's logits, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FIXTURES, run, writable_copy
from support.models import logits, saved, tiny

import ckpttool

pytestmark = pytest.mark.oracle
TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def export(source, out, *flags, status=0):
    result = run("convert", source, out, "--to", "hf", *flags, status=status)
    assert out.exists() == (status == 0)
    return result


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def state_dict_file(path, model, rename=str):
    torch.save({rename(name): tensor for name, tensor in model.state_dict().items()}, path)
    return path


@pytest.mark.parametrize("flags", [[], ["--allow-loss"]])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "opt"])
def test_names_that_the_configs_model_lacks_are_refused(tmp_path, model_type, flags):
    folder = saved(tmp_path / "in", model_type)
    source = state_dict_file(tmp_path / "in.pt", tiny(model_type), lambda name: name.replace("model.", "net."))
    assert "has no place for net." in export(source, tmp_path / "out", "--config", folder, *flags, status=2).err
    export(source, tmp_path / "out", "--config", folder, "--rename", r"^net\.=model.")
    assert torch.equal(logits(tmp_path / "out"), logits(folder))


def test_the_names_of_a_live_peft_model_are_refused_and_fail_validation(tmp_path):
    import peft

    folder = saved(tmp_path / "in")
    wrapped = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    for model in wrapped, wrapped.base_model.model:
        source = state_dict_file(tmp_path / "in.pt", model)
        assert "PEFT" in export(source, tmp_path / "out", "--config", folder, "--allow-loss", status=2).err
        save_file(model.state_dict(), folder / "model.safetensors")
        assert "tensor-missing" in run("validate", folder, status=1).out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_bias": False}, "has no place for model.decoder.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 1}, "has no place for model.decoder.layers.1."),
        ({"num_hidden_layers": 9}, "which the checkpoint lacks"),
        ({"vocab_size": 1000}, "but vocab_size is 1000"),
        ({"architectures": ["OPTForQuestionAnswering"]}, "They fit OPTForCausalLM"),
    ],
)
def test_a_config_of_another_size_or_switch_is_refused(tmp_path, change, message):
    (tmp_path / "other.json").write_text(json.dumps(config_of(saved(tmp_path / "in", "opt")) | change))
    source = state_dict_file(tmp_path / "in.pt", tiny("opt"))
    assert message in export(source, tmp_path / "out", "--config", tmp_path / "other.json", status=2).err


def test_an_excluded_weight_is_a_loss(tmp_path):
    source, flags = saved(tmp_path / "in", "gemma2"), ["--exclude", "*.1.mlp.up_proj.weight"]
    assert "needs model.layers.1.mlp.up_proj.weight" in export(source, tmp_path / "out", *flags, status=2).err
    export(source, tmp_path / "out", *flags, "--allow-loss")
    assert "tensor-missing" in run("validate", tmp_path / "out", status=1).out


def test_a_model_that_the_catalogue_lacks_needs_a_folder_that_has_its_tensors(tmp_path):
    folder = saved(tmp_path / "in")
    (folder / "config.json").write_text(json.dumps(config_of(folder) | {"model_type": "new", "architectures": ["New"]}))
    (tmp_path / "alone.json").write_text((folder / "config.json").read_text())
    source = state_dict_file(tmp_path / "in.pt", tiny("llama"))
    assert "nothing shows" in export(source, tmp_path / "out", "--config", tmp_path / "alone.json", status=2).err
    export(folder, tmp_path / "out", "--rename", "norm=scale", status=2)
    export(folder, tmp_path / "same")
    export(source, tmp_path / "out", "--config", folder)


def test_untying_writes_the_head(tmp_path):
    source = saved(tmp_path / "in", tie_word_embeddings=True)
    export(source, tmp_path / "out", "--assume", "tie_word_embeddings=false")
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert "lm_head.weight" in load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(logits(tmp_path / "out"), logits(source))


def test_fp8_without_scales_is_refused(tmp_path):
    result = export(saved(tmp_path / "in"), tmp_path / "out", "--dtype", "fp8", "--allow-loss", status=2)
    assert "quantization_config" in result.err


def test_metas_names_do_not_make_qwen3_a_llama(tmp_path):
    run("convert", saved(tmp_path / "llama"), tmp_path / "meta.safetensors", "--names", "meta")
    weights, folder = load_file(tmp_path / "meta.safetensors"), saved(tmp_path / "qwen3", "qwen3", head_dim=6)
    weights |= {f"layers.{n}.attention.{x}_norm.weight": torch.ones(6) for n in range(5) for x in "qk"}
    save_file(weights, tmp_path / "titan.safetensors")
    (tmp_path / "llama.json").write_text(json.dumps(config_of(tmp_path / "llama")))
    for facts, message in (
        (["--config", tmp_path / "llama.json"], "under meta names is not known"),
        (["--assume", "vocab_size=" + str(config_of(folder)["vocab_size"])], "model_type"),
    ):
        assert message in export(tmp_path / "titan.safetensors", tmp_path / "out", *facts, "--allow-loss", status=2).err


def deepseek():
    torch.manual_seed(0)
    sizes = {
        "moe_intermediate_size": 8,
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    ranks = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    config = transformers.DeepseekV3Config(**TEXT, **sizes, **ranks, num_key_value_heads=4, first_k_dense_replace=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(5 + 0.1 * torch.rand(16))
    return model


def test_a_cast_keeps_in_float32_what_the_model_does(tmp_path):
    deepseek().save_pretrained(tmp_path / "in")
    assert "e_score_correction_bias" in export(tmp_path / "in", tmp_path / "out", "--dtype", "bf16").out
    load, rows = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(64).reshape(2, 32)
    want, got = (load(tmp_path / name, dtype=torch.bfloat16)(rows).logits for name in ("in", "out"))
    assert torch.equal(want, got)
    # With no config, the bias is known by its name.
    run("convert", state_dict_file(tmp_path / "in.pt", deepseek()), tmp_path / "out.safetensors", "--dtype", "bf16")
    kept = [name for name, t in load_file(tmp_path / "out.safetensors").items() if t.dtype == torch.float32]
    assert kept == ["model.layers.1.mlp.gate.e_score_correction_bias"]


@pytest.mark.parametrize(("dtype", "kept"), [("fp16", 2), ("bf16", 0)])
def test_t5_keeps_its_output_projections_only_under_fp16(tmp_path, dtype, kept):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_ff=24, d_kv=4, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    export(tmp_path / "in", tmp_path / "out", "--dtype", dtype)
    wide = [name for name, t in load_file(tmp_path / "out/model.safetensors").items() if t.dtype == torch.float32]
    assert [name.endswith("wo.weight") for name in wide] == [True] * kept


LINEAR = {"rope_type": "linear", "factor": 2.0}
BY_LAYER = {
    "full_attention": LINEAR | {"rope_theta": 7e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 7e3},
}


@pytest.mark.parametrize(
    ("model_type", "settings", "older"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, {"rope_theta": 5e5}),
        ("llama", {"rope_parameters": LINEAR | {"rope_theta": 5e5}}, {"rope_theta": 5e5, "rope_scaling": LINEAR}),
        (
            "gpt_neox",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 3e4, "partial_rotary_factor": 0.5}},
            {"rotary_emb_base": 3e4, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            {"rope_parameters": BY_LAYER, "layer_types": ["sliding_attention", "full_attention"]},
            {"rope_theta": 7e5, "rope_local_base_freq": 7e3, "rope_scaling": LINEAR},
        ),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, {"num_experts": 4}),
    ],
)
def test_the_config_also_has_the_keys_that_transformers_4_reads(tmp_path, model_type, settings, older):
    config = transformers.AutoConfig.for_model(model_type, **TEXT, num_key_value_heads=4, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "in")
    assert not older.keys() & config_of(tmp_path / "in").keys()
    export(tmp_path / "in", tmp_path / "out")
    assert (older | {"torch_dtype": "float32"}).items() <= config_of(tmp_path / "out").items()
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "in"))
    run("diff", tmp_path / "in", tmp_path / "out")


def test_remote_code_keeps_its_helpers_and_the_folder_can_be_replaced(tmp_path):
    source = saved(tmp_path / "in")
    files = ["modeling_mine.py", "rotary.py", "kernels/fused.py", "qwen.vocab", "2_Dense/model.safetensors"]
    for name in (*files, ".env", "runs/events.out.1", "tf_model.h5"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert "tf_model.h5" in export(source, tmp_path / "out").out
    export(source, tmp_path / "out", "--force")
    written = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert written == {*files, "config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize("through", ["megatron", "dcp", "deepspeed", "torch", "ranks"])
def test_a_round_trip_keeps_the_stop_tokens(tmp_path, through):
    source = saved(tmp_path / "in")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    run("convert", source, tmp_path / "there", "--to", through)
    export(tmp_path / "there", tmp_path / "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [7, 9]


def test_no_stop_token_is_made_up(tmp_path):
    facts = ["num_attention_heads=8", "rope_theta=10000", "rms_norm_eps=1e-6"]
    source = state_dict_file(tmp_path / "in.pt", tiny("llama"))
    assert "no end-of-text token" in export(source, tmp_path / "out", *(f"--assume={fact}" for fact in facts)).out
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").eos_token_id is None


@pytest.mark.parametrize("config", ["", "config.json"])
def test_a_config_in_a_model_folder_brings_its_tokenizer(tmp_path, config):
    folder = saved(tmp_path / "in")
    for name in "tokenizer.json", "chat_template.jinja", "train.py":
        (folder / name).write_text("{}")
    export(state_dict_file(tmp_path / "in.pt", tiny("llama")), tmp_path / "out", "--config", folder / config)
    brought = ["chat_template.jinja", "generation_config.json", "tokenizer.json"]
    assert sorted(ckpttool.open(tmp_path / "out").files) == brought


def test_lightnings_meta_file_is_a_loss_for_a_resume_as_plain_dcp(tmp_path):
    source = writable_copy(FIXTURES / "dcp/fsdp2-tied", tmp_path / "in")
    (source / "train.log").write_text("loss 2.3")
    run("reshard", source, tmp_path / "fine", "--dp", "1")
    torch.save({"global_step": 3}, source / "meta.pt")
    as_dcp = ["reshard", source, tmp_path / "out", "--dp", "1", "--from", "dcp"]
    assert "a resume may need meta.pt" in run(*as_dcp, status=2).err
    run(*as_dcp, "--allow-loss")
    run("convert", source, tmp_path / "weights.safetensors")


def test_a_scheduler_that_lags_accelerates_optimizer_is_not_scaled(tmp_path):
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), tiny("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))
    model(torch.arange(8)[None]).logits.sum().backward()
    optimizer.step()
    accelerator.save_state(tmp_path / "in")
    assert "scheduler.bin" in run("reshard", tmp_path / "in", tmp_path / "out", "--dp", "2", status=2).err
    run("convert", tmp_path / "in", tmp_path / "weights.safetensors")


def llava(text_type):
    torch.manual_seed(0)
    vision = TEXT | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    text = TEXT | {"model_type": text_type, "num_key_value_heads": 4}
    return transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)
    )


def train(model, folder, steps, resume=None):
    rows = [{"input_ids": torch.arange(n, n + 8), "labels": torch.arange(n, n + 8)} for n in range(16)]
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=2, per_device_train_batch_size=2, learning_rate=0.01, **quiet
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("build", [deepseek, lambda: llava("llama"), lambda: llava("qwen2")])
def test_a_save_that_trainer_would_not_load_fails_and_its_remedy_resumes(tmp_path, build):
    losses, save = train(build(), tmp_path / "run", 6), tmp_path / "run/checkpoint-2"
    (finding,) = [f for f in ckpttool.validate(save).findings if f.severity == "error"]
    assert finding.code == "trainer-not-loaded"
    run(*finding.remedy.split("`")[1].replace("DST", str(tmp_path / "mended")).split()[1:])
    run("validate", tmp_path / "mended")
    assert train(build(), tmp_path / "again", 6, tmp_path / "mended") == losses
    assert train(build(), tmp_path / "unmended", 6, save) != losses
    assert run("latest", tmp_path / "run", "--check").out.strip().endswith("checkpoint-6")
    run("prune", tmp_path / "run", "--keep", "2", "--yes")
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["checkpoint-4", "checkpoint-6"]


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))
    return folder


def test_an_adapter_under_live_names_fails_and_the_remedy_mends_it(tmp_path):
    import peft

    wrapped = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    wrapped.save_pretrained(tmp_path / "right")
    source = writable_copy(tmp_path / "right", tmp_path / "in")
    save_file(wrapped.state_dict(), source / "adapter_model.safetensors")
    assert "adapter-not-loaded" in run("validate", source, status=1).out
    export(source, tmp_path / "out", "--allow-loss", status=2)
    export(source, tmp_path / "out", "--include", "*.lora_*", "--rename", r"\.default\b=")
    run("diff", tmp_path / "right", tmp_path / "out")


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]},
    ],
)
def test_a_config_does_not_change_what_the_stored_one_computes(tmp_path, change):
    source = saved(tmp_path / "in")
    given = with_config(writable_copy(source, tmp_path / "given"), eos_token_id=9, attention_dropout=0.5)
    export(source, tmp_path / "fine", "--config", given)
    (given / "model.safetensors").unlink()
    export(source, tmp_path / "out", "--config", with_config(given, **change), status=2)


def test_the_config_of_a_quantized_model_does_not_call_plain_weights_quantized(tmp_path):
    source = saved(tmp_path / "in")
    given = with_config(writable_copy(source, tmp_path / "given"), quantization_config={"quant_method": "fp8"})
    for number, each in enumerate((source, source / "model.safetensors")):
        export(each, tmp_path / str(number), "--config", given)
        assert "quantization_config" not in config_of(tmp_path / str(number))
        assert torch.equal(logits(tmp_path / str(number)), logits(source))


def test_remote_code_that_a_round_trip_left_behind_is_asked_for(tmp_path):
    source = with_config(saved(tmp_path / "in"), model_type="mine", auto_map={"AutoModel": "mine.Model"})
    (source / "mine.py").write_text("")
    run("convert", source, tmp_path / "between.pt")
    assert "mine.py" in export(tmp_path / "between.pt", tmp_path / "out", status=2).err
    export(tmp_path / "between.pt", tmp_path / "out", "--config", source)
    assert (tmp_path / "out/mine.py").exists()


def test_a_folder_from_timm_is_cast_as_it_is(tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    save_file({"fc.weight": torch.ones(2, 2)}, source / "model.safetensors")
    export(source, tmp_path / "out", "--dtype", "bf16")
    assert config_of(tmp_path / "out")["architecture"] == "resnet18"


def test_wav2vec2_is_whole_without_the_vector_that_masks_in_training(tmp_path):
    sizes = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 4}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**TEXT, **sizes)).save_pretrained(source := tmp_path / "in")
    weights = load_file(source / "model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    save_file(weights, source / "model.safetensors")
    run("validate", source)
    export(source, tmp_path / "out")


def test_phi3s_scaling_has_only_the_three_keys_that_transformers_4_accepts(tmp_path):
    factors = {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 77.0, **factors}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 4}
    config = transformers.Phi3Config(**TEXT, **lengths, rope_parameters=rope, pad_token_id=0, eos_token_id=1)
    transformers.Phi3ForCausalLM(config).save_pretrained(tmp_path / "in")
    export(tmp_path / "in", tmp_path / "out")
    assert config_of(tmp_path / "out")["rope_scaling"] == {"type": "longrope", **factors}
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "in"))
    run("diff", tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("has_own_head", [True, False])
@pytest.mark.parametrize("model_type", ["t5", "mt5"])
def test_flan_t5_keeps_its_head_though_the_saved_config_ties_it(tmp_path, model_type, has_own_head):
    sizes = {"vocab_size": 64, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, tie_word_embeddings=False, decoder_start_token_id=0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if has_own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(64, 16))
    train(model, tmp_path / "run", 2)
    run("validate", tmp_path / "run")
    assert not ckpttool.open(tmp_path / "run").optimizers[0].unnamed
    run("convert", tmp_path / "run", tmp_path / "again", "--to", "hf-trainer")
    export(tmp_path / "run", tmp_path / "out")
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert "lm_head.weight" in load_file(tmp_path / "out/model.safetensors")
    run("diff", tmp_path / "run", tmp_path / "out", "--weights-only")
    loaded, rows = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out"), torch.arange(8)[None]
    assert torch.equal(loaded(rows, labels=rows).logits, model.eval()(rows, labels=rows).logits)


def test_a_base_models_config_does_not_round_wider_weights(tmp_path):
    source = saved(tmp_path / "in")
    given = with_config(writable_copy(source, tmp_path / "given"), dtype="bfloat16")
    export(source / "model.safetensors", tmp_path / "out", "--config", given)
    assert logits(tmp_path / "out").equal(logits(source))
