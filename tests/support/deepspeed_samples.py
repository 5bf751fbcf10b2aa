"""The DeepSpeed fixtures, and ways to look into and alter their files."""

import json

from ckpttool.adapter import Layout, Report, WriteRequest, locate, stream
from ckpttool.formats.torch.container import load_file, save
from support import FIXTURES

SAMPLES = FIXTURES / "deepspeed"
ZERO1, ZERO2, ZERO3, PIPELINE, REWARD, OLD_REWARD = (
    SAMPLES / name / "checkpoint"
    for name in (
        "zero1_gpt2_bf16_dp2",
        "zero2_gpt2_fp32_dp4",
        "zero3_llama_fp32_dp2",
        "pipe_gpt2_zero1_bf16_pp2_dp2",
        "chat_reward_llama",
        "chat_reward_opt_old_prefix",
    )
)


def truth(sample):
    return json.loads((sample.parent / "truth.json").read_text())


def tree_of(path):
    return load_file(locate(path)).tree


def edit(path, change):
    """Rewrite a torch file after `change` has altered its tree in place."""
    tree = tree_of(path)
    change(tree)
    path.write_bytes(b"".join(stream(save(tree, WriteRequest("", Layout(), True, Report(), {})))))
