"""From training to serving: merging LoRA, averaging, dequantizing, GGUF. Scale 1 is 1.1 GB here, and 9 is 10 GB.

mergekit and llama.cpp's converter are no dependencies of the tests. They run if `mergekit-yaml` and
`convert_hf_to_gguf.py` are on the PATH.
"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import llama
from harness import Case, Command, Peer, ckpttool, measure, python, remove
from tokenizers import Tokenizer, decoders, models, normalizers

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


def write_tokenizer(model: Path) -> None:
    """BPE of Llama 2's kind, with a token for each row of the embedding. llama.cpp takes no unpublished other kind."""
    special, letters = ["<unk>", "<s>", "</s>"], ["▁", *map(chr, range(0x100, 0x1FF))]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    merges = [[first, second] for first in letters for second in letters[1:]]
    del merges[json.loads((model / "config.json").read_text())["vocab_size"] - len(tokens) :]
    vocabulary = {token: number for number, token in enumerate([*tokens, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, merges)), unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(model / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(config))


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, out = llama.write_folder(folder / "model", scale / 2), folder / "out"
    size = f"{(model / 'model.safetensors').stat().st_size / 1e9:.2g} GB"

    def peer(command: Command, faster: float) -> Peer:
        """On a small model, half of a peer's time is start-up."""
        return Peer(command, faster=faster if scale < 4 else 2)

    measure(python(MAKE_ADAPTER, model, folder / "lora"))
    ours = ckpttool("convert", folder / "lora", out, "--merge-lora", "--no-sync")
    yield Case(
        f"{size}: merge LoRA of rank 16", ours, {"PEFT": peer(python(MERGE, model, folder / "lora", out), 5)}, out
    )

    write_tokenizer(model)
    for kind, flags in {"bf16": (), "q8_0": ("--quantize", "q8_0")}.items():
        peers = {} if flags else {"`cp`": Peer(["cp", model / "model.safetensors", out], at_most=1.3)}
        if converter := shutil.which("convert_hf_to_gguf.py"):
            command = [sys.executable, converter, model, "--outfile", out, "--outtype", kind]
            peers["llama.cpp's converter"] = peer(command, 5)
        ours = ckpttool("convert", model, out, "--to", "gguf", "--no-sync", *flags)
        yield Case(f"{size}: GGUF in {kind}", ours, peers, out)
    for file in model.glob("tokenizer*"):
        remove(file)

    measure(ckpttool("convert", model, folder / "fp8", "--quantize", "fp8", "--no-sync"))
    peers = {"transformers": peer(python(DEQUANTIZE, folder / "fp8", out), 3)}
    ours = ckpttool("convert", folder / "fp8", out, "--dequantize", "--no-sync")
    yield Case(f"{size}: dequantize FP8", ours, peers, out)
    remove(folder / "fp8")

    three, peers = [model, *(shutil.copytree(model, folder / name) for name in ("second", "third"))], {}
    if mergekit := shutil.which("mergekit-yaml"):
        recipe = {"models": [{"model": str(path), "parameters": {"weight": 1}} for path in three]}
        (folder / "mean.yml").write_text(json.dumps(recipe | {"merge_method": "linear", "out_dtype": "bfloat16"}))
        peers["mergekit"] = peer([mergekit, folder / "mean.yml", out, "--no-copy-tokenizer"], 5)
    yield Case(f"{size}: mean of three", ckpttool("average", *three, "--out", out, "--no-sync"), peers, out)
