"""`repair` on the fixtures. What is exact must equal the undamaged save, and `validate` must offer only what works."""

import json
import shlex
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from support import FIXTURES, writable_copy
from support.samples import SAMPLES

import ckpttool
from ckpttool.cli import cli

TRAINER = FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5"
EMBEDDING = "model.embed_tokens.weight"


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)))


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def offered(source, *flags):
    (entry,) = json.loads(invoke("validate", source, "--json", *flags).stdout)["checkpoints"]
    return shlex.split(entry["repair"])[1:] if "repair" in entry else None


def repaired(source, *, loss=False):
    """Run the command that `validate` prints."""
    before, command = contents(source), offered(source)
    assert command, invoke("repair", source, source.parent / "why", "--allow-loss").output
    assert ("--allow-loss" in command) == loss
    if loss:
        assert "Pass --allow-loss" in invoke(*command[:3]).output
    done = invoke(*command, "--no-sync")
    assert done.exit_code == 0, done.output
    assert ckpttool.validate(command[2]).ok
    assert offered(command[2]) is None
    assert contents(source) == before
    return source.parent / command[2]


def refused(source, reason, **keywords):
    assert keywords or offered(source) is None
    with pytest.raises(ckpttool.RefusedError, match=reason):
        ckpttool.repair(source, source.parent / "out", allow_loss=True, **keywords)
    assert not (source.parent / "out").exists()


def assert_equal(first, second, only=""):
    ours, theirs = (ckpttool.open(path).tensors() for path in (first, second))
    assert {k: t.tobytes() for k, t in ours.items() if k.startswith(only)} == {
        k: t.tobytes() for k, t in theirs.items() if k.startswith(only)
    }


def with_nan(source, destination, key, **keywords):
    checkpoint = ckpttool.open(source)
    checkpoint[key] = np.full(checkpoint[key].shape, np.nan, np.float32)
    ckpttool.reshard(checkpoint, destination, allow_loss=True, sync=False, **keywords)


@pytest.fixture
def run(tmp_path):
    ckpttool.convert(TRAINER, tmp_path / "run/checkpoint-3", set={"step": 3}, allow_loss=True, sync=False)
    shutil.copytree(TRAINER, tmp_path / "run/checkpoint-5", copy_function=shutil.copy)
    return tmp_path / "run"


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_sound_save_is_copied_and_a_torn_one_is_mended_or_refused(sample, tmp_path):
    out = tmp_path / f"out{sample.path.suffix if sample.path.is_file() else ''}"
    result = ckpttool.repair(sample.path, out, assume=sample.assume, allow_loss=True, sync=False)
    assert result.was_sound == (not result.found)
    out = out / sample.path.name if sample.format == "raw" else out
    assert ckpttool.validate(out, assume=sample.assume).ok
    cut(max([out] if out.is_file() else out.rglob("*"), key=lambda file: file.is_file() and file.stat().st_size))
    if not ckpttool.validate(out, assume=sample.assume).ok:
        try:
            assert not ckpttool.repair(out, tmp_path / "again", assume=sample.assume, allow_loss=True).was_sound
        except ckpttool.RefusedError:
            assert not (tmp_path / "again").exists()
        else:
            assert_equal(sample.path, tmp_path / "again", "model/")


@pytest.mark.parametrize("damage", ["lost", "torn", "stale"])
def test_an_index_is_made_again(tmp_path, damage):
    ckpttool.convert(TRAINER, source := tmp_path / "in", to="hf-trainer", max_shard_size="8KB", sync=False)
    index = source / "model.safetensors.index.json"
    right = json.loads(index.read_text())["weight_map"]
    index.write_text(index.read_text().replace("-of-000", "-of-100") if damage == "stale" else "{")
    if damage == "lost":
        index.unlink()
    assert json.loads((repaired(source) / index.name).read_text())["weight_map"] == right
    next(source.glob("model-00002-*")).unlink()
    refused(source, "cannot be repaired")


@pytest.mark.parametrize(
    ("fixture", "pattern"),
    [
        ("deepspeed/zero2_gpt2_fp32_dp4/checkpoint", "latest"),
        ("deepspeed/zero3_llama_fp32_dp2/checkpoint", "*/zero_pp_rank_0_*model_states.pt"),
        ("llmc/gpt2_dp2_zero1", "DONE*"),
        ("lbann/shared_2r_sgd", "*/*.checkpoint"),
        ("infinitrain/llama_dp2_tp2_pp2/checkpoint_step_000003", "rank_000001/model.ckpt"),
        ("infinitrain/llama_dp2_tp2_pp2/checkpoint_step_000003", "rank_000002/*"),
    ],
)
def test_what_other_files_still_hold_needs_no_flag(tmp_path, fixture, pattern):
    source = shutil.copytree(FIXTURES / fixture, tmp_path / "in")
    lost = {file.relative_to(source): file.read_bytes() for file in source.glob(pattern)}
    assert lost
    for name in lost:
        (source / name).unlink()
    out = repaired(source)
    assert_equal(FIXTURES / fixture, out)
    assert all((out / name).read_bytes() == data for name, data in lost.items() if name.suffix != ".pt")


@pytest.mark.parametrize(
    ("fixture", "pointer", "text"),
    [
        ("deepspeed/zero2_gpt2_fp32_dp4/checkpoint", "latest", "global_step9"),
        ("verl/run", "latest_checkpointed_iteration.txt", "9"),
        ("megatron/moe_dist_ep2", "latest_checkpointed_iteration.txt", "9"),
    ],
)
def test_a_pointer_to_nothing_names_the_newest_save(tmp_path, fixture, pointer, text):
    source = shutil.copytree(FIXTURES / fixture, tmp_path / "in")
    (source / pointer).write_text(text)
    assert (repaired(source) / pointer).read_text().strip() == (FIXTURES / fixture / pointer).read_text().strip()


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_a_rank_is_made_again_from_its_twin(tmp_path, kind):
    ckpttool.reshard(TRAINER, source := tmp_path / "in", to="ranks", dp=2, tp=2, weight_files=kind, sync=False)
    before = contents(source)
    shutil.rmtree(source / "rank_000001")
    assert contents(repaired(source)) == before
    shutil.rmtree(source / "rank_000003")
    refused(source, "cannot be repaired")


def test_an_lbann_rank_is_not_copied_where_its_matrices_are_divided(tmp_path):
    source = shutil.copytree(FIXTURES / "lbann/distributed_2r_adam", tmp_path / "in")
    max(source.glob("*/*/model0/model.bin")).unlink()
    refused(source, "no other file")


def test_an_lbann_rank_is_copied_where_its_matrices_are_whole(tmp_path):
    source = tmp_path / "in"
    ckpttool.reshard(FIXTURES / "lbann/shared_1r_residual", source, to="lbann-distributed", dp=2, allow_loss=True)
    before = contents(source)
    cut(max(source.glob("*/*/*/model.bin")))
    ckpttool.repair(source, tmp_path / "out", allow_loss=True)
    assert contents(tmp_path / "out") == before


def test_an_lbann_save_that_its_loader_would_not_resume_is_rewritten(tmp_path):
    source = shutil.copytree(FIXTURES / "lbann/distributed_2r_adam", tmp_path / "in")
    ckpttool.repair(source, tmp_path / "out", allow_loss=True)
    assert_equal(source, tmp_path / "out")
    assert "lbann-not-resumed" not in [finding.code for finding in ckpttool.validate(tmp_path / "out").findings]


def test_an_unfinished_llmc_save_gets_no_done_file(tmp_path):
    source = shutil.copytree(FIXTURES / "llmc/gpt2_dp2_zero1", tmp_path / "in")
    (source / "DONE_00000003").unlink()
    cut(source / "state_00000003_00001.bin")
    refused(source, "state takes")
    for file in source.glob("state_*"):
        file.unlink()
    refused(source, "DONE_00000003")


@pytest.mark.parametrize(
    ("fixture", "keywords", "name"),
    [
        ("llama-ddp2", {"fsdp": "full"}, "model.safetensors"),
        ("llama-ddp2", {"fsdp": "full"}, "pytorch_model_fsdp.bin"),
        ("llama-ddp2", {"to": "deepspeed", "zero": 2}, "model.safetensors"),
        ("llama-ddp2", {"to": "deepspeed", "zero": 2}, "latest"),
        ("llama-lora", {"to": "deepspeed", "zero": 3, "dp": 2}, "adapter_model.safetensors"),
    ],
)
def test_an_engine_gives_back_the_copy_of_the_model(tmp_path, fixture, keywords, name):
    source = tmp_path / "in"
    ckpttool.reshard(FIXTURES / f"hf-trainer/{fixture}/checkpoint-5", source, allow_loss=True, sync=False, **keywords)
    whole = shutil.copytree(source, tmp_path / "whole")
    (source / name).write_bytes(b"")
    out = repaired(source)
    assert_equal(whole, out)
    assert contents(out).keys() == contents(whole).keys()


def test_names_that_trainer_would_skip_are_rewritten(tmp_path):
    source = shutil.copytree(FIXTURES / "hf-trainer/olmoe-fused-experts/checkpoint-5", tmp_path / "in")
    assert_equal(source, repaired(source))


def test_a_wrappers_class_is_replaced(tmp_path):
    source = shutil.copytree(TRAINER, tmp_path / "in")
    (source / "config.json").write_text((TRAINER / "config.json").read_text().replace('"LlamaFor', '"FSDPLlamaFor'))
    assert ckpttool.open(repaired(source)).config["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("has_previous", [True, False])
@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt", "rng_state_1.pth", "optimizer.pt"])
def test_trainers_files_are_made_up_with_a_flag(run, name, has_previous):
    if not has_previous:
        shutil.rmtree(run / "checkpoint-3")
    (cut if has_previous else lambda file: file.unlink())(run / "checkpoint-5" / name)
    out, truth = ckpttool.open(repaired(run, loss=True)), ckpttool.open(TRAINER)
    assert_equal(out, truth, "model/" if name == "optimizer.pt" else "")
    assert (out.trainer.step, out.trainer.samples) == (5, truth.trainer.samples)
    assert out.trainer.scheduler["last_epoch"] == 5
    assert out.trainer.learning_rate == truth.trainer.learning_rate
    assert out.optimizers[0].params == truth.optimizers[0].params
    assert out.optimizers[0].step == (0 if name == "optimizer.pt" else 5)


@pytest.mark.parametrize("damage", [cut, lambda file: file.unlink()])
def test_a_torn_or_lost_config_comes_from_the_previous_save(run, damage):
    damage(run / "checkpoint-5/config.json")
    assert_equal(TRAINER, repaired(run, loss=True))


def test_a_torn_generation_config_is_not_called_sound(run, tmp_path):
    cut(run / "checkpoint-5/generation_config.json")
    assert not ckpttool.repair(run, tmp_path / "fixed", allow_loss=True).was_sound
    assert_equal(TRAINER, tmp_path / "fixed")
    assert json.loads((tmp_path / "fixed/generation_config.json").read_text())


def test_a_torn_tokenizer_comes_from_the_previous_save(run):
    for save in run.iterdir():
        (save / "vocab.json").write_text('{"a": 0, "b": 1}')
    cut(run / "checkpoint-5/vocab.json")
    assert (repaired(run, loss=True) / "vocab.json").read_text() == '{"a": 0, "b": 1}'


@pytest.mark.parametrize(
    ("keywords", "pattern"), [({"fsdp": "sharded"}, "optimizer_0/*.distcp"), ({"to": "deepspeed"}, "*/*rank_1_*optim*")]
)
def test_a_lost_shard_of_the_optimizer_gives_a_fresh_one(run, tmp_path, keywords, pattern):
    for save in sorted(run.iterdir()):
        ckpttool.reshard(save, tmp_path / "sharded" / save.name, allow_loss=True, sync=False, **keywords)
    next((tmp_path / "sharded/checkpoint-5").glob(pattern)).unlink()
    out = ckpttool.open(repaired(tmp_path / "sharded", loss=True))
    assert_equal(out, TRAINER, "model/")
    assert (out.optimizers[0].step, out.trainer.step) == (0, 5)
    assert out.trainer.learning_rate == pytest.approx(ckpttool.open(TRAINER).trainer.learning_rate)


def test_nan_comes_from_the_previous_save_of_the_same_run_only(run, tmp_path):
    with_nan(TRAINER, run / "checkpoint-5", EMBEDDING, force=True)
    assert_equal(TRAINER, repaired(run, loss=True))
    other = ckpttool.open(TRAINER)
    for seed, name in enumerate(other.weights):
        other[name] = np.random.default_rng(seed).normal(size=other[name].shape).astype(np.float32)
    ckpttool.convert(other, tmp_path / "other", to="hf-trainer", sync=False)
    refused(run, "two separate runs", previous=tmp_path / "other")
    refused(run, "differ in the tensors", previous=FIXTURES / "hf-trainer/llama-lora/checkpoint-5")
    shutil.rmtree(run / "checkpoint-3")
    refused(run, "no earlier save")


def test_bad_moments_give_a_fresh_optimizer(tmp_path):
    with_nan(TRAINER, source := tmp_path / "in", f"optim/{EMBEDDING}/exp_avg")
    out = ckpttool.open(repaired(source, loss=True))
    assert_equal(out, TRAINER, "model/")
    assert (out.optimizers[0].step, out.trainer.step) == (0, 5)


def test_the_source_and_an_existing_output_are_safe(run, tmp_path):
    assert "is sound" in invoke("repair", run, tmp_path / "out", "--dry-run").output
    assert not (tmp_path / "out").exists()
    for target in run, run / "checkpoint-3", run / "checkpoint-5/inner":
        with pytest.raises(ckpttool.RefusedError, match="never modified"):
            ckpttool.repair(run, target, force=True)
    assert json.loads(invoke("repair", run, tmp_path / "out", "--json").stdout)["was_sound"]
    assert contents(tmp_path / "out") == contents(TRAINER)
    assert "--force" in invoke("repair", run, tmp_path / "out").output


@pytest.mark.parametrize(
    ("fixture", "name"), [("llama-ddp2", "generation_config.json"), ("llama-lora", "adapter_config.json")]
)
def test_validate_sees_torn_settings(tmp_path, fixture, name):
    source = writable_copy(FIXTURES / "hf-trainer" / fixture, tmp_path / "run")
    cut(file := next(source.rglob(name)))
    assert ("malformed", str(file)) in [(f.code, f.file) for f in ckpttool.validate(source, quick=True).findings]
    file.write_text("")
    assert not ckpttool.validate(source)


def test_an_opened_checkpoint_stands_for_its_files(tmp_path):
    checkpoint = ckpttool.open(FIXTURES / "hf-trainer/llama-ddp2")
    assert ckpttool.repair(checkpoint, tmp_path / "copy").was_sound
    checkpoint["model.norm.weight"] = np.asarray(checkpoint["model.norm.weight"]) * 2
    for given in checkpoint, {"weight": np.ones(2)}:
        with pytest.raises(ckpttool.UsageError, match="only files"):
            ckpttool.repair(given, tmp_path / "other")
