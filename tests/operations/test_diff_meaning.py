"""What changes the model or the resume is a difference. Bookkeeping is not."""

import json

import pytest
import torch
from support import FIXTURES, run, writable_copy

import ckpttool

MODEL = FIXTURES / "hf/llama"
TRAINER = FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5"
LORA = FIXTURES / "hf-trainer/llama-lora/checkpoint-5"


def copies(source, tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    return [writable_copy(source, tmp_path / side / source.name) for side in "ab"]


def edit(file, *removed, **changes):
    document = {key: value for key, value in json.loads(file.read_text()).items() if key not in removed}
    file.write_text(json.dumps(dict(reversed({**document, **changes}.items()))))


def names(a, b, **options):
    result = ckpttool.diff(a, b, **options)
    assert bool(result) == (not result.differences)
    return [difference.name for difference in result.differences]


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(
    ("file", "changes", "found"),
    [
        ("config.json", {"eos_token_id": 7}, ["config eos_token_id"]),
        ("config.json", {"rope_scaling": {"factor": 2}}, ["config rope_parameters.factor"]),
        ("config.json", {"rope_theta": 5}, ["config rope_scaling.rope_theta"]),
        ("generation_config.json", {"eos_token_id": [2, 7]}, ["generation_config.json eos_token_id"]),
        ("config.json", {"transformers_version": "9.9", "_name_or_path": "/elsewhere", "rope_scaling": None}, []),
        ("generation_config.json", {"transformers_version": "9.9"}, []),
    ],
)
def test_configs(tmp_path, file, changes, found, weights_only):
    a, b = copies(MODEL, tmp_path)
    edit(b / file, **changes)
    assert names(a, b, weights_only=weights_only) == found


def test_a_key_or_a_config_on_one_side(tmp_path):
    a, b = copies(MODEL, tmp_path)
    edit(b / "config.json", sliding_window=4)
    assert names(a, b) == ["config sliding_window"]
    (b / "config.json").unlink()
    assert names(a, b) == ["config"]


def test_other_spellings_of_one_value_are_equal(tmp_path):
    a, b = copies(MODEL, tmp_path)
    edit(a / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    old = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "float32"}
    edit(a / "config.json", dtype="float32")
    edit(b / "config.json", "rope_parameters", "dtype", "head_dim", hidden_act="swish", **old)
    assert names(a, b) == []
    edit(a / "config.json", **old)
    assert run("diff", a, b).out.splitlines()[-1].startswith("identical (")


def test_tokenizers_count_and_a_readme_does_not(tmp_path):
    a, b = copies(MODEL, tmp_path)
    (a / "README.md").write_text("A model")
    (a / "tokenizer.json").write_text('{"vocab": {"a": 0, "b": 1}}')
    assert names(a, b) == ["tokenizer.json"]
    (b / "tokenizer.json").write_text('{"vocab":{"b":1,"a":0}}')
    assert names(a, b) == []
    (b / "tokenizer.json").write_text('{"vocab": {"a": 1, "b": 0}}')
    (a / "tokenizer.model").write_bytes(b"ab"), (b / "tokenizer.model").write_bytes(b"ba")
    assert sorted(names(a, b)) == ["tokenizer.json", "tokenizer.model"]


def test_adapter_settings(tmp_path):
    a, b = copies(LORA, tmp_path)
    modules = json.loads((a / "adapter_config.json").read_text())["target_modules"]
    edit(b / "adapter_config.json", target_modules=modules[::-1], peft_version="9")
    assert names(a, b) == []
    edit(b / "adapter_config.json", lora_alpha=999)
    assert names(a, b) == ["adapter_config.json lora_alpha"]


@pytest.mark.parametrize(
    ("lost", "name"), [("scheduler.pt", "scheduler"), ("rng_state_*.pth", "rng"), ("rng_state_1.pth", "rng")]
)
def test_lost_state_is_a_difference(tmp_path, lost, name):
    a, b = copies(TRAINER, tmp_path)
    for file in b.glob(lost):
        file.unlink()
    run("convert", a, tmp_path / "flat.safetensors", "--with-state")
    assert names(a, b) == names(b, a) == names(tmp_path / "flat.safetensors", b) == [name]
    assert names(a, b, weights_only=True) == []


def test_a_scripts_own_random_state_and_settings_count(tmp_path):
    def saved(name, **changes):
        tree = {"model": {"w": torch.ones(2)}, "rng_state": torch.zeros(8, dtype=torch.uint8), "config": {"heads": 2}}
        torch.save({**tree, "note": "first", **changes}, tmp_path / name)
        return tmp_path / name

    assert names(saved("a"), saved("b", rng_state=torch.ones(8, dtype=torch.uint8))) == ["rng_state"]
    assert names(saved("a"), saved("b", config={"heads": 4})) == ["config"]
    assert ckpttool.diff(saved("a"), saved("b", note="second")).not_compared == [
        "entries that differ but are not known to affect a resume: note"
    ]


def test_the_verdict_names_what_could_not_be_compared(tmp_path):
    run("reshard", TRAINER, tmp_path / "one", "--dp", "1")
    assert "Not compared: the RNG states" in run("diff", TRAINER, tmp_path / "one").out
    model, _ = copies(MODEL, tmp_path)
    (model / "tokenizer.json").write_text("{}")
    run("convert", model, tmp_path / "w.safetensors")
    verdict = run("diff", model, tmp_path / "w.safetensors").out.splitlines()[-1]
    assert verdict.startswith("identical in what was compared")
    assert verdict.endswith("tokenizer.json, which only A holds")
    run("convert", TRAINER, tmp_path / "whole.pt")
    assert run("diff", TRAINER, tmp_path / "whole.pt", "--json").json["not_compared"]


def test_a_sub_folders_weights_count(tmp_path):
    a, b = copies(MODEL, tmp_path)
    for folder, value in (a, 1.0), (b, 2.0):
        (folder / "projector").mkdir()
        torch.save({"w": torch.tensor([value])}, folder / "projector/weights.pt")
    assert names(a, b) == names(a, b, weights_only=True) == ["projector/weights.pt"]


def test_a_null_in_a_given_config_contradicts_nothing(tmp_path):
    _, b = copies(MODEL, tmp_path)
    edit(b / "config.json", head_dim=None)
    assert names(MODEL, b, config=b / "config.json") == []
