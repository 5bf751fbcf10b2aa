"""GGUF, judged by the gguf package, by transformers' loader, and by llama.cpp where it is installed."""

import json
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES, contents, run, writable_copy
from support.models import logits, tiny
from support.tokenizers import TEMPLATE, TEXT, save_tokenizer
from tokenizers import Tokenizer

import ckpttool
from ckpttool.adapter import from_numpy
from ckpttool.formats.gguf.blocks import Stored, quantize_q8_0

SAMPLES = FIXTURES / "gguf"
SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 8}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.4, 2.0, 2.5, 3.0],
    "long_factor": [2.0] * 6,
    ORIGINAL: 512,
}
LONG |= {"partial_rotary_factor": 0.75}
MODELS = {
    "llama": ("llama", "llama-bpe", {"rope_scaling": LLAMA3, "max_position_embeddings": 16384, "head_dim": 32}),
    "biased": ("llama", "smollm", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", "tekken", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "mixtral": ("mixtral", "spaced pieces", {"num_local_experts": 4}),
    "qwen2": ("qwen2", "qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}}),
    "qwen3": ("qwen3", "dbrx", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"norm_topk_prob": True, "moe_intermediate_size": 32}),
    "gemma2": ("gemma2", "pieces", GEMMA),
    "gemma3": ("gemma3_text", "pieces", {**GEMMA, "num_hidden_layers": 7}),
    "phi3": ("phi3", "spaced pieces", {"rope_scaling": LONG, ORIGINAL: 512, "max_position_embeddings": 2048}),
    "gpt2": ("gpt2", "gpt-2", {}),
}
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not installed")


def model_folder(folder, name="llama", **changes):
    model_type, kind, further = MODELS[name]
    sizes = {"vocab_size": 320, "n_embd": 64, "n_layer": 2, "n_positions": 512} if name == "gpt2" else SIZES
    tiny(model_type, **json.loads(json.dumps({**sizes, **further, **changes}))).save_pretrained(folder)
    save_tokenizer(folder, kind)
    return folder


def llama_cpp(file, scratch):
    """The ids of TEXT, and the logits after it."""
    flags = ["--save-logits", "--logits-output-dir", scratch, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256"]
    done = subprocess.run(["llama-debug", "-m", file, "-p", TEXT, "-t", "1", *flags], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    stem = f"{scratch}/llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def without_own_config(file):
    """As llama.cpp's converter writes it."""
    file.write_bytes(file.read_bytes().replace(b"ckpttool.config", b"somebody.config"))


@pytest.fixture(scope="module", params=MODELS)
def written(request, tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("gguf") / "hf", request.param)
    run("convert", folder, folder.parent / "model.gguf", "--check")
    return folder, folder.parent / "model.gguf"


@pytest.mark.oracle
@needs_llama_cpp
def test_llama_cpp_gives_the_same_tokens_and_logits(written, tmp_path):
    folder, file = written
    ids, found = llama_cpp(file, tmp_path)
    assert ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    expected = model(torch.tensor([ids])).logits[0, -1].detach().numpy()
    # llama.cpp looks GELU up in a table of float16.
    assert np.abs(found - expected).max() < (
        5e-3 if "gemma" in str(type(model)) or "gpt2" in str(type(model)) else 1e-4
    )
    run("convert", folder, tmp_path / "q8.gguf", "--quantize", "q8_0")
    assert np.corrcoef(llama_cpp(tmp_path / "q8.gguf", tmp_path)[1], expected)[0, 1] > 0.99


def test_it_reads_back_as_the_model_with_or_without_our_config(written, tmp_path):
    folder, file = written
    run("diff", folder, file, *(["--atol", 1e-6] if "gemma" in (folder / "config.json").read_text() else []))
    run("validate", file)
    without_own_config(file := writable_copy(file, tmp_path / "model.gguf"))
    run("convert", file, tmp_path / "back", "--to", "hf")
    assert torch.allclose(logits(tmp_path / "back"), logits(folder), atol=1e-5)
    tokenizer, text = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "back"), f"{TEXT}<|turn|>the"
    assert tokenizer(text).input_ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert tokenizer.chat_template == TEMPLATE


def test_a_quantized_file_is_rewritten_as_it_is_or_dequantized(written, tmp_path):
    run("convert", written[0], tmp_path / "q8.gguf", "--quantize", "q8_0")
    run("convert", tmp_path / "q8.gguf", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "q8.gguf").read_bytes()
    for name in ("out.pt", "out.safetensors"):
        assert "--dequantize" in run("convert", tmp_path / "q8.gguf", tmp_path / name, status=2).err
    run("convert", tmp_path / "q8.gguf", tmp_path / "hf", "--dequantize")
    source = ckpttool.open(written[0])
    for name, tensor in ckpttool.open(tmp_path / "hf").weights.items():
        assert np.abs(tensor.numpy() - source[name].numpy()).max() < 0.005


@pytest.mark.oracle
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_transformers_loads_each_type(tmp_path, dtype):
    folder = model_folder(tmp_path / "hf", "llama", rope_scaling=None, head_dim=16)
    run("convert", folder, tmp_path / "model.gguf", "--dtype", dtype)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (dtype.upper(), "F32")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    source, narrow = ckpttool.open(folder), {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[dtype]
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, source[name].torch().to(narrow if tensor.ndim > 1 else torch.float32).float())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(0, 101), st.integers(1, 102), st.integers(1, 3))
def test_any_slice_of_q8_0_has_the_reference_bytes(seed, start, length, step):
    rng = np.random.default_rng(seed)
    values = (rng.integers(-254, 255, (3, 96)) / 2 if seed % 2 else rng.normal(size=(3, 96))).astype(np.float32)
    values[0, :32], values[1, 0] = 0, 127
    columns, expected = slice(start, start + length, step), gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(quantize_q8_0(from_numpy(values), "w").data[:, columns].numpy(), expected[:, columns])


@pytest.mark.parametrize("name", "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ2_S MXFP4".split())  # noqa: SIM905
def test_any_slice_of_each_type_has_the_reference_values(name):
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 100, (6, 512 // values * size), np.uint8)
    tensor = Stored(int(kind), (2, 3, 512), from_numpy(data)).values("w")
    expected = gguf.quants.dequantize(data, kind).reshape(2, 3, 512)
    for index in (np.s_[:], np.s_[1, 1:, 250:300:3], np.s_[:, 2, 31:33]):
        assert np.array_equal(tensor[index].numpy(), expected[index])


def test_a_series_that_llama_cpp_quantized_and_split(tmp_path):
    first, last = sorted((folder := writable_copy(SAMPLES / "split", tmp_path / "split")).iterdir())
    model = ckpttool.open(first)
    assert contents(model) == contents(ckpttool.open(last)) == contents(ckpttool.open(folder))
    source = ckpttool.open(SAMPLES / "llama.gguf")
    assert model.weights.keys() == source.weights.keys()
    assert model.packed["model.layers.0.self_attn.q_proj.weight"].kind == "quantized"
    for name, tensor in model.weights.items():
        assert np.abs(tensor.numpy() - source[name].numpy()).max() < 0.06
    last.unlink()
    assert last.name in run("validate", first, status=1).text


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8}}, "beta_fast=8"),
        ("mistral", {"sliding_window": 8}, "sliding_window=8"),
        ("phi3", {"sliding_window": 8}, "sliding_window=8"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no place for"),
        ("gemma2", {"query_pre_attn_scalar": 9}, "query_pre_attn_scalar=9"),
        ("gemma2", {"attn_logit_softcapping": None}, "soft cap"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "full attention in other layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"vocab_size": 300}, "the embedding has 300 rows"),
    ],
)
def test_what_the_file_cannot_express_is_refused(tmp_path, name, changes, message):
    folder = model_folder(tmp_path / "hf", name, **changes)
    assert message in run("convert", folder, tmp_path / "out.gguf", status=2).err


def test_a_tokenizer_or_tensor_that_llama_cpp_would_miss_is_refused(tmp_path):
    arguments = ("convert", folder := model_folder(tmp_path / "hf"), tmp_path / "out.gguf")
    assert "blk.1.ffn_norm" in run(*arguments, "--exclude", "*.1.post_attention*", status=2).err
    save_tokenizer(folder, "unknown")
    assert "pre-tokenizer" in run(*arguments, "--allow-loss", status=2).err
    (folder / "tokenizer.json").unlink()
    assert "--config" in run(*arguments, status=2).err


@pytest.mark.parametrize("form", ["megatron", "torchtitan", "torch"])
def test_any_source_gives_the_same_tensors(tmp_path, form):
    folder = model_folder(tmp_path / "hf", "qwen3_moe")
    run("convert", folder, tmp_path / "other", "--to", form)
    run("convert", tmp_path / "other", tmp_path / "out.gguf", "--config", folder)
    assert contents(ckpttool.open(tmp_path / "out.gguf")) == contents(ckpttool.open(folder))


@pytest.mark.parametrize(("old", "new"), [(b"llama", b"other"), (b"llama.vocab_size", b"llama.logit_gain")])
def test_a_model_that_no_family_accounts_for_keeps_its_names(tmp_path, old, new):
    (file := tmp_path / "model.gguf").write_bytes((SAMPLES / "llama.gguf").read_bytes().replace(old, new))
    assert "blk.0.attn_q.weight" in ckpttool.open(file).weights
    run("convert", file, tmp_path / "hf", "--to", "hf", status=2)
    run("convert", file, tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == file.read_bytes()


def test_norms_in_float32_are_no_difference_from_a_narrow_source(tmp_path):
    run("convert", folder := model_folder(tmp_path / "hf", "mixtral"), tmp_path / "narrow", "--dtype", "bf16")
    run("convert", tmp_path / "narrow", tmp_path / "model.gguf")
    run("diff", tmp_path / "narrow", tmp_path / "model.gguf")
    run("diff", folder, tmp_path / "model.gguf", status=1)


def test_a_tokenizer_that_cannot_be_rebuilt_is_reported_and_kept_in_gguf(tmp_path):
    (file := tmp_path / "model.gguf").write_bytes((SAMPLES / "llama.gguf").read_bytes().replace(b"smollm", b"future"))
    assert "gpt2/future" in run("convert", file, tmp_path / "hf").text
    run("convert", file, tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == file.read_bytes()


@pytest.mark.oracle
@pytest.mark.network
@needs_llama_cpp
def test_a_real_lora_run_goes_to_llama_cpp_in_one_command(tmp_path):
    import peft

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    ids = tokenizer(TEXT).input_ids
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, learning_rate=2e-3, report_to=[], use_cpu=True)
    data = [{"input_ids": ids[:8], "labels": ids[:8]}]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    run("convert", tmp_path / "checkpoint-2", tmp_path / "out.gguf", "--merge-lora", "--dtype", "f32", "--no-sync")
    found_ids, found = llama_cpp(tmp_path / "out.gguf", tmp_path)
    (tmp_path / "out.gguf").unlink()
    assert found_ids == ids
    assert np.abs(found - model.eval()(torch.tensor([ids])).logits[0, -1].detach().numpy()).max() < 1e-3


def test_a_huge_count_is_not_believed(tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0) + bytes(64))
    assert "truncated" in run("validate", tmp_path / "bad.gguf", status=1).text


@pytest.mark.parametrize("name", ["gemma2", "mixtral", "gpt2"])
def test_a_narrow_dtype_does_not_round_what_stays_float32(tmp_path, name):
    source = model_folder(tmp_path / "model", name)
    run("convert", source, tmp_path / "wide.gguf")
    run("convert", source, tmp_path / "narrow.gguf", "--dtype", "bf16")
    wide, narrow = (gguf.GGUFReader(tmp_path / f"{each}.gguf").tensors for each in ("wide", "narrow"))
    assert {tensor.tensor_type.name for tensor in narrow} == {"F32", "BF16"}
    assert all(np.array_equal(a.data, b.data) for a, b in zip(wide, narrow, strict=True) if b.tensor_type.name == "F32")
    assert "cannot be float8" in run("convert", source, tmp_path / "x.gguf", "--dtype", "fp8", status=2).err


def test_a_shape_that_llama_cpp_would_reject_is_refused(tmp_path):
    model = ckpttool.open(model_folder(tmp_path / "model"))
    model["lm_head.weight"] = model["lm_head.weight"][:300]
    with pytest.raises(ckpttool.RefusedError, match=r"lm_head\.weight"):
        ckpttool.convert(model, tmp_path / "out.gguf")


def test_validate_finds_a_tensor_that_a_quantized_file_lacks(tmp_path):
    run("convert", model_folder(tmp_path / "model"), tmp_path / "q8.gguf", "--quantize", "q8_0")
    assert "Not checked" not in run("validate", tmp_path / "q8.gguf", "--strict").out
    model = ckpttool.open(tmp_path / "q8.gguf")
    del model.weights[name := "model.layers.1.mlp.up_proj.weight"], model.packed[name]
    assert [finding.tensor for finding in ckpttool.validate(model).findings] == [f"model/{name}"]


def test_a_head_with_too_few_rows_is_not_padded(tmp_path, monkeypatch):
    model = ckpttool.open(model_folder(tmp_path / "model"))
    model["lm_head.weight"] = model["lm_head.weight"][:300]
    monkeypatch.setattr("ckpttool.formats.gguf.writing.best_fit", lambda *_: None)
    ckpttool.convert(model, tmp_path / "model.gguf")
    assert "output.weight 300" in run("validate", tmp_path / "model.gguf", status=1).out
