import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import run
from support.models import logits, saved, tiny

import ckpttool


@pytest.mark.oracle
@pytest.mark.parametrize("kind", ["safetensors", "bin"])
@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("qwen2", True), ("gpt2", True), ("gpt2", False)])
def test_transformers_loads_sharded_output(tmp_path, model_type, tied, kind):
    source = saved(tmp_path / "in", model_type, tie_word_embeddings=tied)
    (source / "tokenizer.json").write_text("{}")
    run("convert", source, tmp_path / "out", "--to", "hf", "--max-shard-size", "40KB", "--weight-files", kind)
    assert len(list((tmp_path / "out").glob(f"*-of-*.{kind}"))) > 2
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"
    assert torch.equal(logits(tmp_path / "out"), logits(source))
    assert ("lm_head.weight" in ckpttool.open(tmp_path / "out").ties) == tied
    run("diff", source, tmp_path / "out")


def test_a_tied_folder_gives_a_state_dict_that_loads_strictly(tmp_path):
    run("convert", saved(tmp_path / "in", "gpt2"), tmp_path / "out.pt")
    assert not tiny("gpt2").load_state_dict(torch.load(tmp_path / "out.pt")).missing_keys


@pytest.mark.oracle
def test_a_state_dict_and_a_config_make_a_folder(tmp_path):
    source = saved(tmp_path / "in", "gpt2")
    torch.save(tiny("gpt2").state_dict(), tmp_path / "in.pt")
    assert "--config" in run("convert", tmp_path / "in.pt", tmp_path / "bare", "--to", "hf", status=2).err
    run("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "hf", "--config", source / "config.json")
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")
    assert torch.equal(logits(tmp_path / "out"), logits(source))


def test_a_head_that_the_config_would_overwrite_is_refused(tmp_path):
    source = saved(tmp_path / "in", "gpt2")
    torch.save(tiny("gpt2", tie_word_embeddings=False).state_dict(), tmp_path / "in.pt")
    result = run("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "hf", "--config", source, status=2)
    assert "lm_head.weight" in result.err


def test_a_fact_that_contradicts_the_tensors_is_an_error(tmp_path):
    source = saved(tmp_path / "in")
    assert "the tensors have 48" in run("inspect", source, "--assume", "hidden_size=64", status=2).err
    assert "heads" in run("inspect", source, "--assume", "num_key_value_heads=2", status=2).err


@pytest.fixture
def sharded(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "in", max_shard_size="100KB")
    return tmp_path / "in"


def test_an_absent_shard_is_named(sharded, tmp_path):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.unlink()
    assert shard.name in run("convert", sharded, tmp_path / "out.pt", status=2).err
    assert shard.name in run("validate", sharded, status=1).out


def test_a_shard_overwritten_by_another_is_an_error(sharded):
    first, second, *_ = sorted(sharded.glob("model-*"))
    shutil.copyfile(first, second)
    assert "lacks it" in run("validate", sharded, status=1).out


def test_a_stale_index_is_reported_and_our_writer_leaves_none(sharded, tmp_path):
    run("convert", sharded, tmp_path / "out", "--to", "hf", "--max-shard-size", "50KB")
    run("convert", sharded, tmp_path / "out", "--to", "hf", "--force")
    assert sorted(path.name for path in (tmp_path / "out").glob("model*")) == ["model.safetensors"]
    save_file({"w": torch.ones(1)}, sharded / "model.safetensors")
    assert "index-conflict" in run("validate", sharded, status=1).out


def test_an_index_cannot_lead_outside_the_folder(sharded, tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "outside.safetensors")
    for name in ("../outside.safetensors", str(tmp_path / "outside.safetensors")):
        (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
        assert "outside the checkpoint" in run("inspect", sharded, status=2).err


def test_other_files_are_carried_or_reported(tmp_path):
    source = saved(tmp_path / "in")
    (source / "1_Pooling").mkdir()
    for name in ("1_Pooling/config.json", "source.spm", "v_head.pt"):
        (source / name).write_text(name)
    (source / "tf_model.h5").write_text("the same weights")
    assert "dropped: tf_model.h5" in run("convert", source, tmp_path / "out", "--to", "hf").out
    assert (tmp_path / "out" / "v_head.pt").read_text() == "v_head.pt"
    assert [(tmp_path / "out" / name).read_text() for name in ("1_Pooling/config.json", "source.spm")] == [
        "1_Pooling/config.json",
        "source.spm",
    ]


def test_diff_sees_configs_that_compute_differently(tmp_path):
    first, second = (saved(tmp_path / str(eps), rms_norm_eps=eps) for eps in (1e-5, 1e-6))
    assert "rms_norm_eps  1e-05 against 1e-06" in run("diff", first, second, status=1).out


def test_an_adapter_beside_the_weights_is_not_dropped_silently(tmp_path):
    source = saved(tmp_path / "in")
    save_file({"base_model.model.q.lora_A.weight": torch.ones(2, 3)}, source / "adapter_model.safetensors")
    (source / "adapter_config.json").write_text("{}")
    assert "adapter_model.safetensors" in run("convert", source, tmp_path / "out", "--to", "hf", status=2).err
    run("convert", source, tmp_path / "out", "--to", "hf", "--allow-loss")
    assert not list((tmp_path / "out").glob("adapter_*"))


def test_tensors_nested_in_a_weight_file_are_not_dropped_silently(tmp_path):
    (tmp_path / "in").mkdir()
    torch.save({"a.weight": torch.ones(2), "head": {"weight": torch.ones(3)}}, tmp_path / "in" / "pytorch_model.bin")
    assert "nested in head" in run("convert", tmp_path / "in", tmp_path / "out.safetensors", status=2).err


def test_loose_tensors_are_sharded_with_no_config(tmp_path):
    save_file({f"w{n}": torch.ones(300) for n in range(2)}, tmp_path / "in.safetensors")
    result = run("convert", tmp_path / "in.safetensors", tmp_path / "out", "--to", "hf", "--max-shard-size", "1KB")
    assert "only weight files" in result.out
    assert len(list((tmp_path / "out").glob("model-*"))) == 2
