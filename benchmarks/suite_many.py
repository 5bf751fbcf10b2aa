"""What costs by the tensor or by the save: a model of many small experts, and a run of many saves."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import Case, Peer, ckpttool, measure, python
from safetensors.numpy import save_file

LOAD = """
import glob, sys, numpy as np, safetensors, safetensors.numpy as st
files = sorted(glob.glob(sys.argv[1] + "/*.safetensors"))
"""
JOIN = LOAD + "st.save_file({name: t for file in files for name, t in st.load_file(file).items()}, sys.argv[2])"
LIST = (
    LOAD
    + """
opened = [safetensors.safe_open(file, "np") for file in files]
print(sum(int(np.prod(file.get_slice(name).get_shape())) for file in opened for name in file.keys()))
"""
)
COMPARE = (
    LOAD
    + """
other = st.load_file(sys.argv[2])
assert all(np.array_equal(t, other[name]) for file in files for name, t in st.load_file(file).items())
"""
)
FINITE = LOAD + "assert all(np.isfinite(t).all() for file in files for t in st.load_file(file).values())"
WITH_ADAM = """
import glob, sys, torch, safetensors.torch as st
model = {name: t for file in glob.glob(sys.argv[1] + "/*.safetensors") for name, t in st.load_file(file).items()}
optimizer = torch.optim.AdamW([(name, torch.nn.Parameter(t)) for name, t in model.items()])
for p in optimizer.param_groups[0]["params"]:
    optimizer.state[p] = {"step": torch.tensor(9.0), "exp_avg": p.data / 16, "exp_avg_sq": p.data**2}
torch.save({"model": model, "optimizer": optimizer.state_dict(), "step": 9}, sys.argv[2])
"""
OPEN = "import sys, torch\ntorch.load(sys.argv[1], mmap=True)"
OPEN_SAVES = """
import glob, json, sys, torch, safetensors
for save in glob.glob(sys.argv[1] + "/*"):
    json.load(open(f"{save}/trainer_state.json")), safetensors.safe_open(f"{save}/model.safetensors", "pt")
    for file in (*glob.glob(f"{save}/*.pt*"), f"{save}/training_args.bin"):
        torch.load(file, mmap=True, weights_only=False)
"""
SAVE = Path(__file__).parent.parent / "fixtures/hf-trainer/llama-ddp2/checkpoint-5"


def write_experts(folder: Path, layers: int, experts: int = 256, shards: int = 163) -> Path:
    """A Qwen3-MoE whose experts are 8 KB each."""
    width, inner = 64, 32
    shapes = {"model.embed_tokens": (512, width), "model.norm": (width,), "lm_head": (512, width)}
    for layer in range(layers):
        own = {f"self_attn.{x}_proj": (width, width) for x in "qkvo"} | {f"self_attn.{x}_norm": (16,) for x in "qk"}
        own |= {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.gate": (experts, width)}
        for expert in range(experts):
            sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
            own |= {f"mlp.experts.{expert}.{x}_proj": shape for x, shape in sizes.items()}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    folder.mkdir()
    names, random, index = [f"{name}.weight" for name in shapes], np.random.default_rng(0), {}
    for number, part in enumerate(np.array_split(names, shards), 1):
        file = f"model-{number:05d}-of-{shards:05d}.safetensors"
        values = {str(n): random.standard_normal(shapes[n.removesuffix(".weight")], np.float32) for n in part}
        save_file(values, folder / file, {"format": "pt"})
        index |= dict.fromkeys(values, file)
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": layers}
    config |= {"hidden_size": width, "moe_intermediate_size": inner, "num_experts": experts, "vocab_size": 512}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, out = write_experts(folder / "model", max(round(61 * scale), 1)), folder / "out"
    title, one = f"{round(47 * scale)},000 tensors", folder / "one.safetensors"
    measure(ckpttool("convert", model, one, "--no-sync"))

    def script(text: str, *arguments: object) -> dict[str, Peer]:
        return {"`safetensors.numpy`": Peer(python(text, model, *arguments), at_most=1)}

    ours = ckpttool("convert", model, out, "--to", "safetensors", "--no-sync")
    yield Case(f"{title}: `convert` to one file", ours, script(JOIN, out), out, memory_mib=100)
    yield Case(f"{title}: `inspect`", ckpttool("inspect", model), script(LIST))
    yield Case(f"{title}: `diff`", ckpttool("diff", model, one), script(COMPARE, one))
    yield Case(f"{title}: `validate`", ckpttool("validate", model), script(FINITE))

    trained, title = folder / "trained.pt", f"{round(19 * scale)},000 parameters with Adam"
    measure(python(WITH_ADAM, write_experts(folder / "fewer", max(round(25 * scale), 1)), trained))
    for name, flags in {"ZeRO-3 on 8": ["deepspeed", "--zero", 3, "--dp", 8], "DCP on 4": ["dcp", "--dp", 4]}.items():
        ours = ckpttool("reshard", trained, out, "--no-sync", "--to", *flags)
        yield Case(
            f"{title} to {name} ranks", ours, {"`torch.load(mmap=True)` alone": Peer(python(OPEN, trained))}, out
        )

    count, state = round(3000 * scale), json.loads((SAVE / "trainer_state.json").read_text())
    for step in range(1, count + 1):
        save = shutil.copytree(SAVE, folder / f"run/checkpoint-{step}", copy_function=shutil.copyfile)
        (save / "trainer_state.json").write_text(json.dumps(state | {"global_step": step}))
    peers = {"`torch.load` of the same files": Peer(python(OPEN_SAVES, folder / "run"))}
    yield Case(f"`list` of {count:,} Trainer saves", ckpttool("list", folder / "run"), peers)
