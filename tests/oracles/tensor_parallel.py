"""transformers' own tensor and expert parallelism, run on the tensors in rank folders."""

import re
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

TOKENS = torch.tensor([[3, 49, 17, 8, 21, 30], [5, 1, 44, 12, 9, 27]])
EXPERT = re.compile(r"(.*)\.(?:mlp|block_sparse_moe)\.experts\.(\d+)\.(\w+)\.weight")


def in_memory(saved):
    """Stack a rank's experts as the loader does."""
    live, experts = {}, {}
    for name, tensor in saved.items():
        if match := EXPERT.fullmatch(name):
            role = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[3], match[3])
            experts.setdefault(match[1], {}).setdefault(int(match[2]), {})[role] = tensor
        else:
            live[name.replace("block_sparse_moe", "mlp")] = tensor
    for layer, numbered in experts.items():
        own = [numbered[number] for number in sorted(numbered)]
        live[f"{layer}.mlp.experts.gate_up_proj"] = torch.stack(
            [torch.cat([e["gate_proj"], e["up_proj"]]) for e in own]
        )
        live[f"{layer}.mlp.experts.down_proj"] = torch.stack([e["down_proj"] for e in own])
    return live


@torch.no_grad()
def run_shards(source, shards, **degrees):
    """How many tensors transformers splits, those that differ from its own, and the error of the logits."""
    transformers.logging.disable_progress_bar()
    whole = AutoModelForCausalLM.from_pretrained(source).eval()(TOKENS).logits
    model = AutoModelForCausalLM.from_pretrained(source, distributed_config=DistributedConfig(**degrees)).eval()
    held = in_memory(load_file(Path(shards, f"rank_{dist.get_rank():06d}", "model.safetensors")))
    state = model.state_dict()
    assert held.keys() == state.keys(), held.keys() ^ state.keys()
    differing = []
    for name, tensor in state.items():
        local, ours = tensor.to_local() if isinstance(tensor, DTensor) else tensor, held[name]
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            assert not ours[len(local) :].any()
            ours = ours[: len(local)]
        if not torch.equal(local, ours):
            differing.append(name)
        local.copy_(ours)
    split = sum(isinstance(tensor, DTensor) for tensor in state.values())
    return {"split": split, "differing": differing, "error": (model(TOKENS).logits - whole).abs().max().item()}
