"""The DeepSpeed fixtures, and ways to look into and alter their files."""

import json

import ckpttool
from ckpttool.adapter import Instance, Tensor, walk
from support import FIXTURES
from support.torch_files import load_tree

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


def leaves(path):
    found = {}
    for where, node in walk(load_tree(path)):
        if isinstance(node, Tensor):
            found[where] = (node.dtype, node.shape, node.tobytes())
        elif not isinstance(node, dict | list | Instance):
            found[where] = node
    return found


def assert_as_deepspeed_wrote(written, original, skipped=()):
    names = sorted(path.relative_to(original) for path in original.rglob("*") if path.is_file())
    names = [name for name in names if name.suffix != ".py"]
    assert sorted(path.relative_to(written) for path in written.rglob("*") if path.is_file()) == names
    for name in (name for name in names if name.suffix == ".pt"):
        ours, theirs = leaves(written / name), leaves(original / name)
        wrong = [key for key in theirs if not set(key) & set(skipped) and ours.get(key) != theirs[key]]
        assert not wrong, (name, wrong)


def there_and_back(sample, tmp_path):
    """Through the flat form, and through another number of ranks."""
    flat, ranks = tmp_path / "flat.safetensors", ckpttool.open(sample).layout.dp
    ckpttool.convert(sample, flat, with_state=True)
    ckpttool.reshard(flat, tmp_path / "other", dp=ranks * 2 if ranks == 3 else 3, to="deepspeed")
    ckpttool.reshard(tmp_path / "other", tmp_path / "back", dp=ranks)
    return tmp_path / "back"
