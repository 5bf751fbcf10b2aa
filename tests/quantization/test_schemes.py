"""Dequantized weights equal each library's own, however they are sliced."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import FIXTURES, run, writable_copy
from support.models import logits, raw_bytes, saved, tiny

import ckpttool
from ckpttool.adapter import cast, dtypes, from_numpy
from ckpttool.quantization import real_values
from ckpttool.quantization.codes import LEVELS_OF_TYPE, scaled, unpack

SAMPLES = FIXTURES / "quantized"
TRUTH = json.loads((SAMPLES / "truth.json").read_text())
BLOCKS = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("scheme", TRUTH)
def test_the_librarys_own_values(tmp_path, scheme):
    run("convert", SAMPLES / scheme, tmp_path / "plain", "--dequantize")
    plain = ckpttool.open(tmp_path / "plain")
    assert {
        name: hashlib.sha256(raw_bytes(plain[name].torch() + 0)).hexdigest()[:16] for name in TRUTH[scheme]
    } == TRUTH[scheme]
    assert not any(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", output_loading_info=True)[1].values()
    )
    lazy = real_values(ckpttool.open(SAMPLES / scheme))
    for name in TRUTH[scheme]:
        assert lazy[name][5:31:3, 7:50].transposed().tobytes() == plain[name][5:31:3, 7:50].transposed().tobytes()


@pytest.mark.parametrize("scheme", TRUTH)
def test_every_command_sees_real_values(tmp_path, scheme):
    source = SAMPLES / scheme
    run("convert", source, tmp_path / "plain", "--dequantize")
    assert run("validate", source, "--json").json["checkpoints"][0]["skipped"] == []
    shown, plain = (run("inspect", path, "--stats", "--json").json for path in (source, tmp_path / "plain"))
    assert shown["parameters"] == plain["parameters"] == run("inspect", source, "--json").json["parameters"]
    assert {t["name"]: t for t in shown["tensors"]} == {t["name"]: t for t in plain["tensors"]}
    run("reshard", source, tmp_path / "shards", "--dequantize", "--pp", 1, "--dp", 2, "--to", "dcp")
    run("diff", source, tmp_path / "shards", "--weights-only")


@pytest.mark.parametrize(
    ("scheme", "part"),
    [
        ("awq", "qzeros"),
        ("gptq-4", "qweight"),
        ("bnb-nf4-nested", "weight.absmax"),
        ("bnb-int8", "SCB"),
        ("compressed-int4", "weight_zero_point"),
        ("compressed-fp8-block", "weight_scale"),
        ("compressed-nvfp4", "weight_global_scale"),
        ("compressed-int8-channel", "weight_scale"),
    ],
)
def test_a_lost_part_is_damage(tmp_path, scheme, part):
    folder = writable_copy(SAMPLES / scheme, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{Q}.{part}"]
    save_file(tensors, folder / "model.safetensors")
    assert Q in run("validate", folder, status=1).text
    assert Q in run("convert", folder, tmp_path / "out.safetensors", "--dequantize", status=2).err


@pytest.mark.parametrize(
    "change", [{"quant_method": "hqq"}, {"version": "gemv"}, {"group_size": 16}, {"group_size": "x"}]
)
def test_an_unknown_setting_is_refused(tmp_path, change):
    folder = writable_copy(SAMPLES / "awq", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    run("convert", folder, tmp_path / "out.safetensors", "--dequantize", status=2)


@pytest.mark.parametrize("name", LEVELS_OF_TYPE)
def test_the_tables_are_torchs(name):
    theirs = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    torch.testing.assert_close(torch.tensor(LEVELS_OF_TYPE[name]).float(), theirs, atol=0, rtol=0, equal_nan=True)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 5), st.integers(1, 7), st.integers(2, 8), st.data())
def test_any_box_of_any_blocks(rows, columns, high, wide, bits, data):
    random = np.random.default_rng(0)
    codes = random.integers(1 << bits, size=(rows, columns), dtype=np.uint8)
    stream = np.unpackbits(codes[..., None], axis=2, count=bits, bitorder="little").reshape(rows, -1)
    words = np.packbits(np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)]), axis=1, bitorder="little").view(np.int32)
    scales = random.random((-(-rows // high), -(-columns // wide)), np.float32)
    lazy = scaled(unpack(from_numpy(words), bits, columns), tuple(range(256)), from_numpy(scales), (high, wide), "w")
    box = tuple(
        slice(data.draw(st.integers(0, n)), data.draw(st.integers(0, n)), data.draw(st.integers(1, 3)))
        for n in lazy.shape
    )
    whole = codes * scales.repeat(high, 0).repeat(wide, 1)[:rows, :columns]
    assert np.array_equal(lazy[box].numpy(), whole[box])
    assert np.array_equal(lazy.transposed()[box[::-1]].numpy(), whole[box].T)


def test_gptq_groups_in_any_order(tmp_path):
    """Swapping two words of inputs with their groups swaps those columns."""
    folder = writable_copy(SAMPLES / "gptq-4", tmp_path / "model")
    tensors, words = load_file(folder / "model.safetensors"), torch.tensor([7, 1, 2, 3, 4, 5, 6, 0])
    columns = (words[:, None] * 8 + torch.arange(8)).flatten()
    tensors |= {f"{Q}.qweight": tensors[f"{Q}.qweight"][words], f"{Q}.g_idx": (columns // 32).int()}
    save_file(tensors, folder / "model.safetensors")
    ordered, swapped = (
        real_values(ckpttool.open(path))[f"{Q}.weight"].torch() for path in (SAMPLES / "gptq-4", folder)
    )
    assert swapped.equal(ordered[:, columns])


@pytest.mark.oracle
def test_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny("gpt_oss", hidden_size=64, intermediate_size=96, num_local_experts=3, num_experts_per_tok=2).bfloat16()
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(tmp_path / "packed")
    tensors, real = load_file(tmp_path / "packed/model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(115, 125, blocks.shape[:3], dtype=torch.uint8)
        real[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, tmp_path / "packed/model.safetensors")
    run("convert", tmp_path / "packed", tmp_path / "plain", "--dequantize")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict()
    torch.testing.assert_close({name: plain[name] for name in real}, real, atol=0, rtol=0)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("model_type", "more"),
    [("llama", {}), ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128})],
)
def test_fp8_as_transformers_writes_and_reads_it(tmp_path, model_type, more):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    tiny(model_type, **BLOCKS, **more).bfloat16().save_pretrained(tmp_path / "model")
    run("convert", tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8", "--memory", "1MiB")
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config()))
    theirs = load_file(tmp_path / "model/model.safetensors")
    theirs |= quantizer.convert({name: tensor for name, tensor in theirs.items() if "_proj" in name})
    torch.testing.assert_close(load_file(tmp_path / "fp8/model.safetensors"), theirs, atol=0, rtol=0)
    run("convert", tmp_path / "fp8", tmp_path / "plain", "--dequantize")
    assert logits(tmp_path / "plain").equal(logits(tmp_path / "fp8"))
    assert "quantized by fp8" in run("diff", tmp_path / "model", tmp_path / "fp8", status=1).out
    run("reshard", tmp_path / "fp8", tmp_path / "shards", "--dequantize", "--tp", 2)
    run("diff", tmp_path / "plain", tmp_path / "shards", "--weights-only")


@pytest.mark.oracle
def test_fp8_names_what_it_leaves(tmp_path):
    """On a GPU, transformers takes every other Linear for quantized."""
    from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

    saved(tmp_path / "model", **BLOCKS | {"num_key_value_heads": 2})
    run("convert", tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8")
    written = ckpttool.open(tmp_path / "fp8")
    settings = transformers.FineGrainedFP8Config(**written.config["quantization_config"])
    model = replace_with_fp8_linear(tiny("llama", **BLOCKS), settings.modules_to_not_convert, settings)
    expected = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, FP8Linear)}
    assert {name for name, tensor in written.weights.items() if tensor.dtype.itemsize == 1} == expected
    assert f"{Q}.weight" not in expected
    assert "blocks of 128" in run("convert", saved(tmp_path / "odd"), tmp_path / "x", "--quantize", "fp8", status=2).err


@pytest.mark.oracle
def test_a_quantized_model_with_code_of_its_own(tmp_path):
    saved(tmp_path / "model", **BLOCKS)
    run("convert", tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8")
    config = json.loads((file := tmp_path / "fp8/config.json").read_text())
    file.write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}))
    for name in ("modeling_own.py", "zero_to_torch.py"):
        (tmp_path / "fp8" / name).write_text("pass")
    run("convert", tmp_path / "fp8", tmp_path / "plain", "--dequantize")
    run("diff", tmp_path / "fp8", tmp_path / "plain")
    assert [file.name for file in (tmp_path / "plain").glob("*.py")] == ["modeling_own.py"]
    run("convert", tmp_path / "fp8", tmp_path / "cut", "--dequantize", "--exclude", f"{Q}.*", status=2)


def test_short_edge_blocks_take_their_size_from_the_config():
    codes, scales = np.full((192, 128), 0x38, np.uint8).view(dtypes.parse("fp8").numpy()), np.float32([[2], [3]])
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    stored = ckpttool.Checkpoint(
        {"a.weight": from_numpy(codes), "a.weight_scale_inv": from_numpy(scales)}, config=config
    )
    assert real_values(stored)["a.weight"][:, 0].torch().tolist() == [2] * 128 + [3] * 64


def test_fp8_rounds_as_torch_does():
    halves = torch.arange(0x43E8, dtype=torch.int32) << 16
    values = torch.cat([halves, halves + 1, halves + 0xFFFF]).view(torch.float32)
    values = torch.cat([values, -values])
    assert cast(from_numpy(values.numpy()), dtypes.parse("fp8"), "w").tobytes() == raw_bytes(
        values.to(torch.float8_e4m3fn)
    )


@pytest.mark.oracle
def test_fp8_for_neox_and_not_where_transformers_would_skip_the_scales(tmp_path):
    from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 16}
    run("convert", saved(tmp_path / "neox", "gpt_neox", **sizes), tmp_path / "fp8", "--quantize", "fp8")
    written = ckpttool.open(tmp_path / "fp8")
    settings = transformers.FineGrainedFP8Config(**written.config["quantization_config"])
    model = replace_with_fp8_linear(tiny("gpt_neox", **sizes), settings.modules_to_not_convert, settings)
    expected = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, FP8Linear)}
    assert len(expected) == 4
    assert {name for name, tensor in written.weights.items() if tensor.dtype.itemsize == 1} == expected
    exact = logits(tmp_path / "neox")
    assert (logits(tmp_path / "fp8") - exact).norm() < 0.15 * exact.norm()
    saved(tmp_path / "gpt2", "gpt2", n_embd=128, n_layer=1)
    assert "nn.Linear" in run("convert", tmp_path / "gpt2", tmp_path / "x", "--quantize", "fp8", status=2).err
