"""A verdict claims no more than was checked."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, run, writable_copy

import ckpttool
from ckpttool.operations.verification.results import Verification

MODEL = FIXTURES / "hf/llama"
LORA = FIXTURES / "hf-trainer/llama-lora/checkpoint-5"


@pytest.mark.parametrize("hollow", [False, True], ids=["no tensors", "size 0"])
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_empty_adapter_is_an_error(tmp_path, hollow, name):
    folder = writable_copy(LORA, tmp_path / "checkpoint-5")
    tensors = {key: torch.empty(0) for key in load_file(folder / "adapter_model.safetensors") if hollow}
    (folder / "adapter_model.safetensors").unlink()
    (torch.save if name.endswith("bin") else save_file)(tensors, folder / name)
    assert "[empty-weight]" in run("validate", folder, status=1).out
    for file in folder.iterdir():
        if not file.name.startswith("adapter"):
            file.unlink()
    for path in folder, folder / name:
        assert "[empty-weight]" in run("validate", path, status=1).out


def test_the_verdict_names_the_checks_that_were_skipped(tmp_path):
    assert "Not checked" not in run("validate", MODEL).out
    arguments = ("validate", MODEL, "--quick", "--ignore", "non-finite")
    skipped = ["checksums, copies and values, with --quick", "non-finite, with --ignore"]
    assert run(*arguments, "--junit", tmp_path / "r.xml").out.rstrip().endswith(f"Not checked: {'; '.join(skipped)}")
    assert run(*arguments, "--json").json["checkpoints"][0]["skipped"] == skipped
    assert f"not checked: {skipped[0]}" in (tmp_path / "r.xml").read_text()
    save_file({"w": torch.ones(2)}, tmp_path / "own.safetensors")
    assert "Not checked: whether a weight is missing" in run("validate", tmp_path / "own.safetensors").out


def test_a_failed_result_is_false(tmp_path):
    save_file({"w": torch.tensor([torch.nan])}, tmp_path / "nan.safetensors")
    failed = ckpttool.validate(tmp_path / "nan.safetensors")
    assert [bool(result) for result in (failed, failed.verdicts[0], ckpttool.validate(MODEL))] == [False, False, True]
    assert [bool(Verification("path", "hf", None, ok)) for ok in (False, True)] == [False, True]
