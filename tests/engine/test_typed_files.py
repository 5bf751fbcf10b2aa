"""Files that people type mean the same however an editor saved them."""

import pytest
from support import FIXTURES, contents, run, writable_copy

import ckpttool

SAVED_AS = {
    "bom and crlf": lambda text: b"\xef\xbb\xbf" + (text + "\n").replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n{text}  \n\n".encode(),
}
FILES = [
    ("hf/llama", "config.json"),
    ("own-v1/ranks", "ranks.json"),
    ("hf-trainer/llama-ddp2", "checkpoint-5/trainer_state.json"),
    ("infinitrain/gpt2_seed_bin_sgd", "checkpoint_step_000003/trainer_state.json"),
    ("deepspeed/zero1_gpt2_bf16_dp2/checkpoint", "latest"),
    ("megatron/llama_legacy_distopt_tp2_dp2", "latest_checkpointed_iteration.txt"),
]


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize(("sample", "name"), FILES)
def test_checkpoints(tmp_path, sample, name, how):
    copy = writable_copy(FIXTURES / sample, tmp_path / "copy")
    (copy / name).write_bytes(SAVED_AS[how]((copy / name).read_text()))
    if how == "utf-16" and "infinitrain" in sample:
        # The framework could not read it either.
        assert name in run("inspect", copy, status=2).err
        return
    original, saved = ckpttool.open(FIXTURES / sample), ckpttool.open(copy)
    assert (contents(saved), saved.config, saved.trainer.step) == (
        contents(original),
        original.config,
        original.trainer.step,
    )


@pytest.mark.parametrize("how", SAVED_AS)
def test_manifests_and_rules(tmp_path, how):
    (tmp_path / "dump.bin").write_bytes(bytes(range(32)))
    (tmp_path / "dump.json").write_bytes(
        SAVED_AS[how]('{"tensors": [\n{"name": "é", "dtype": "U8", "shape": [4.0, 8]}]}')
    )
    (tmp_path / "rules.toml").write_bytes(SAVED_AS[how]('[[tensor]]\nmatch = "é"\nsplit = 1\nstage = "First"'))
    command = ("reshard", tmp_path / "dump.bin", tmp_path / "out", "--tp", "2", "--rules", tmp_path / "rules.toml")
    if how == "utf-16":
        assert "Save the file as UTF-8" in run(*command, status=2).err
        (tmp_path / "rules.toml").write_text((tmp_path / "rules.toml").read_text("utf-16"), "utf-8")
    run(*command)
    assert ckpttool.open(tmp_path / "out" / "rank_000001")["é"][0].numpy().tolist() == [4, 5, 6, 7]
