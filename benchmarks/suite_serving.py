"""From training to serving: merging LoRA, averaging, dequantizing, GGUF. Scale 1 is 1.1 GB here, and 9 is 10 GB."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import llama
from harness import Case, Peer, ckpttool, measure, python, remove

MAKE_ADAPTER = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(model, config).save_pretrained(sys.argv[2])
"""
MERGE = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
DEQUANTIZE = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
model.save_pretrained(sys.argv[2], save_original_format=False)
"""
QUANTIZE = """
import sys, gguf, safetensors
file, writer = safetensors.safe_open(f"{sys.argv[1]}/model.safetensors", "pt"), gguf.GGUFWriter(sys.argv[2], "llama")
for name in file.keys():
    values = file.get_tensor(name).float().numpy()
    kind = gguf.GGMLQuantizationType["Q8_0" if values.ndim > 1 else "F32"]
    writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""
MEAN = """
import sys, safetensors, safetensors.torch as st
files = [safetensors.safe_open(f"{folder}/model.safetensors", "pt") for folder in sys.argv[2:]]
st.save_file({n: (sum(f.get_tensor(n).float() for f in files) / 3).bfloat16() for n in files[0].keys()}, sys.argv[1])
"""


def write_tokenizer(model: Path) -> None:
    """Byte-level BPE with a token for each row of the embedding."""
    letters = [chr(code) for code in range(0x100, 0x200)]
    merges = [[first, second] for first in letters for second in letters]
    del merges[json.loads((model / "config.json").read_text())["vocab_size"] - len(letters) :]
    vocabulary = {token: number for number, token in enumerate([*letters, *map("".join, merges)])}
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    content = {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}, "pre_tokenizer": splitter}
    (model / "tokenizer.json").write_text(json.dumps(content))


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, out = llama.write_folder(folder / "model", scale / 2), folder / "out"
    measure(python(MAKE_ADAPTER, model, folder / "lora"))
    ours = ckpttool("convert", folder / "lora", out, "--merge-lora", "--no-sync")
    yield Case("merge LoRA of rank 16", ours, {"PEFT": Peer(python(MERGE, model, folder / "lora", out), faster=5)}, out)

    write_tokenizer(model)
    export = ("convert", model, out, "--to", "gguf", "--no-sync")
    copy = ["cp", model / "model.safetensors", out]
    yield Case("GGUF in bf16", ckpttool(*export), {"`cp`": Peer(copy, at_most=1.3)}, out)
    # llama.cpp's converter takes only published tokenizers, so its quantizer stands in for it.
    peers = {"the gguf package": Peer(python(QUANTIZE, model, out), faster=5)}
    yield Case("GGUF in q8_0", ckpttool(*export, "--quantize", "q8_0"), peers, out)
    remove(model / "tokenizer.json")

    measure(ckpttool("convert", model, folder / "fp8", "--quantize", "fp8", "--no-sync"))
    peers = {"transformers": Peer(python(DEQUANTIZE, folder / "fp8", out), faster=3)}
    yield Case("dequantize FP8", ckpttool("convert", folder / "fp8", out, "--dequantize", "--no-sync"), peers, out)
    remove(folder / "fp8")

    models = [model, *(shutil.copytree(model, folder / name) for name in ("second", "third"))]
    peers = {"a torch script": Peer(python(MEAN, out, *models), faster=2)}
    # mergekit is no dependency of the tests.
    if mergekit := shutil.which("mergekit-yaml"):
        recipe = {"models": [{"model": str(path), "parameters": {"weight": 1}} for path in models]}
        (folder / "mean.yml").write_text(json.dumps(recipe | {"merge_method": "linear", "out_dtype": "bfloat16"}))
        peers["mergekit"] = Peer([mergekit, folder / "mean.yml", out, "--no-copy-tokenizer"], faster=5)
    yield Case("mean of three", ckpttool("average", *models, "--out", out, "--no-sync"), peers, out)
