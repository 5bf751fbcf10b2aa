"""From training to serving: merging LoRA, averaging and dequantizing. Scale 1 is 1.1 GB here, and scale 9 is 10 GB."""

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
MEAN = """
import sys, safetensors, safetensors.torch as st
files = [safetensors.safe_open(f"{folder}/model.safetensors", "pt") for folder in sys.argv[2:]]
st.save_file({n: (sum(f.get_tensor(n).float() for f in files) / 3).bfloat16() for n in files[0].keys()}, sys.argv[1])
"""


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, out = llama.write_folder(folder / "model", scale / 2), folder / "out"
    measure(python(MAKE_ADAPTER, model, folder / "lora"))
    ours = ckpttool("convert", folder / "lora", out, "--merge-lora", "--no-sync")
    yield Case("merge LoRA of rank 16", ours, {"PEFT": Peer(python(MERGE, model, folder / "lora", out), faster=5)}, out)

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
