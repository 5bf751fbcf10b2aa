"""Folders of several models: pipelines, sentence-transformers' modules and named adapters."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import FIXTURES, run, writable_copy
from support.models import logits, saved, tiny

import ckpttool

PARTS, WEIGHTS = FIXTURES / "parts", "diffusion_pytorch_model.safetensors"


def tensors(folder, pattern="*.safetensors"):
    return {key: value for file in folder.glob(pattern) for key, value in load_file(file).items()}


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def assert_cast(found, original):
    torch.testing.assert_close(found, {key: value.bfloat16() for key, value in original.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("sample", ["pipeline", "pipeline/unet", "sentence", "wan"])
def test_a_copy_is_identical(sample, tmp_path):
    run("validate", PARTS / sample)
    for _ in range(2):
        run("convert", PARTS / sample, tmp_path / "out", "--to", "hf", "--check", "--force")
    run("diff", PARTS / sample, tmp_path / "out")


def test_a_pipeline_is_counted_and_cast_under_its_own_names(tmp_path):
    unet = load_file(PARTS / "pipeline/unet" / WEIGHTS)
    count, result = sum(t.numel() for t in unet.values()), ckpttool.inspect(PARTS / "pipeline")
    assert {part["name"]: part["parameters"] for part in result.parts()} == {"unet": count, "unet.ema": count}
    assert result.parameters == 2 * count
    run("convert", PARTS / "pipeline", tmp_path / "out", "--dtype", "bf16")
    ema = "unet/diffusion_pytorch_model.ema.safetensors"
    others = {"model_index.json", "scheduler/scheduler_config.json", "unet/config.json"}
    assert names(tmp_path / "out") == {f"unet/{WEIGHTS}", ema, *others}
    assert_cast(load_file(tmp_path / "out/unet" / WEIGHTS), unet)
    assert_cast(load_file(tmp_path / "out" / ema), tensors(PARTS / "pipeline/unet", "*.ema-*"))
    assert "part/unet/" in run("diff", PARTS / "pipeline", tmp_path / "out", "--json", status=1).text
    run("diff", PARTS / "pipeline", tmp_path / "out", "--rtol", "0.01")


def test_one_part_is_chosen_or_the_choice_is_asked_for(tmp_path):
    for flags in (["--to", "dcp"], ["--exclude", "conv_in.*"]):
        assert "--part: unet, unet.ema" in run("convert", PARTS / "pipeline", tmp_path / "out", *flags, status=2).text
    assert "--part: default, 2_Dense" in run("convert", PARTS / "sentence", tmp_path / "a.pt", status=2).text
    run("convert", PARTS / "pipeline", tmp_path / "out", "--part", "vae", status=2)
    run("average", PARTS / "sentence", PARTS / "sentence", "--out", tmp_path / "out", status=2)
    run("convert", PARTS / "pipeline", tmp_path / "out", "--part", "unet.ema")
    assert names(tmp_path / "out") == {"config.json", WEIGHTS}
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(PARTS / "pipeline/unet", "*.ema-*"), rtol=0, atol=0)


def test_a_cast_keeps_what_diffusers_keeps_in_float32(tmp_path):
    run("convert", PARTS / "wan", tmp_path / "out", "--dtype", "bf16")
    found = tensors(tmp_path / "out")
    assert (found["scale_shift_table"].dtype, found["proj_out.weight"].dtype) == (torch.float32, torch.bfloat16)


def test_other_tensors_are_not_written_as_a_diffusers_model(tmp_path):
    run("convert", PARTS / "wan", tmp_path / "out", "--exclude", "proj_out.bias", status=2)


@pytest.mark.parametrize(
    "lost",
    [
        *("pipeline/scheduler", "pipeline/unet", "pipeline/unet/config.json", "sentence/1_Pooling"),
        *("sentence/2_Dense/model.safetensors", "pipeline/unet/diffusion_pytorch_model.safetensors.index.ema.json"),
    ],
)
def test_a_lost_part_is_an_error(lost, tmp_path):
    sample, _, path = lost.partition("/")
    writable_copy(PARTS / sample, tmp_path / "in")
    shutil.move(tmp_path / "in" / path, tmp_path / "gone")
    assert path.partition("/")[0] in run("validate", tmp_path / "in", status=1).text
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.convert(tmp_path / "in", tmp_path / "out")


def test_a_module_is_checked_cast_and_never_sharded(tmp_path):
    writable_copy(PARTS / "sentence", source := tmp_path / "in")
    shutil.rmtree(source / "3_Normalize")
    run("convert", source, tmp_path / "out", "--dtype", "bf16", "--max-shard-size", "8")
    assert_cast(load_file(tmp_path / "out/2_Dense/model.safetensors"), dense := tensors(source / "2_Dense"))
    save_file(dense | {"linear.bias": torch.full((3,), torch.nan)}, source / "2_Dense/model.safetensors")
    assert "part/2_Dense/linear.bias" in run("validate", source, status=1).text
    assert "2_Dense" in run("convert", source, tmp_path / "nan", "--dtype", "bf16", status=2).text
    (source / "modules.json").write_text(json.dumps([{"path": "../out", "type": "Dense"}]))
    assert "not inside" in run("validate", source, status=1).text


def test_a_merge_keeps_the_modules_of_its_base(tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    module = "encoder.layer.0.attention.self.query"
    factors = {"lora_A": torch.ones(2, 4), "lora_B": torch.ones(4, 2)}
    factors = {f"base_model.model.{module}.{name}.weight": value for name, value in factors.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    flags = "--merge-lora", "--base", PARTS / "sentence"
    run("convert", adapter, tmp_path / "out", *flags, "--dtype", "bf16")
    run("validate", tmp_path / "out")
    assert_cast(tensors(tmp_path / "out/2_Dense"), tensors(PARTS / "sentence/2_Dense"))
    assert "2_Dense" in run("convert", adapter, tmp_path / "a.safetensors", *flags, status=2).text
    run("convert", adapter, tmp_path / "a.safetensors", *flags, "--allow-loss")


def test_a_diffusers_adapter_keeps_its_alpha(tmp_path):
    (tmp_path / "in").mkdir()
    name, metadata = "pytorch_lora_weights.safetensors", {"format": "pt", "lora_adapter_metadata": '{"unet.r": 2}'}
    save_file({"unet.to_q.lora_A.weight": torch.rand(2, 4)}, tmp_path / "in" / name, metadata)
    run("convert", tmp_path / "in", tmp_path / "out", "--dtype", "bf16")
    assert safe_open(tmp_path / "out" / name, "pt").metadata() == metadata


@pytest.mark.oracle
@pytest.mark.parametrize("first", ["default", "chat"])
def test_named_adapters_are_merged_one_at_a_time(first, tmp_path):
    import peft

    saved(tmp_path / "base")
    base = type(tiny("llama")).from_pretrained(tmp_path / "base")
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings), adapter_name=first)
    model.add_adapter("code", peft.LoraConfig(**settings, lora_alpha=5))
    model.save_pretrained(source := tmp_path / "adapters")
    run("validate", source)
    run("convert", source, tmp_path / "cast", "--dtype", "bf16")
    assert names(tmp_path / "cast") == names(source)
    assert_cast(tensors(tmp_path / "cast/code"), tensors(source / "code"))
    assert f"--part: {first}, code" in run("convert", source, tmp_path / "out", "--merge-lora", status=2).text
    for name in (first, "code"):
        run("convert", source, tmp_path / name, "--merge-lora", "--part", name)
    model.merge_and_unload(adapter_names=["code"]).save_pretrained(tmp_path / "expected")
    torch.testing.assert_close(logits(tmp_path / "code"), logits(tmp_path / "expected"))
    assert not torch.allclose(logits(tmp_path / first), logits(tmp_path / "expected"))
