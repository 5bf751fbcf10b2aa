"""What is wrong with a Trainer checkpoint that would not resume as it was saved."""

import shutil

import pytest
from support import run, writable_copy
from support.hf_trainer import LLAMA, LORA, OLMOE, RNG_FILES, edit_json, problems, removing, write
from support.torch_files import edit_tree

import ckpttool
from ckpttool.adapter import dtypes, full


@pytest.fixture
def llama(tmp_path):
    return writable_copy(LLAMA, tmp_path / "checkpoint-5")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_run_folder_means_its_newest_complete_checkpoint(tmp_path):
    for step in (900, 1000, 1100, 1200):
        edit_json(
            writable_copy(LORA, tmp_path / f"checkpoint-{step}") / "trainer_state.json",
            global_step=step,
            best_model_checkpoint="elsewhere/checkpoint-900",
        )
    (tmp_path / "checkpoint-1100/optimizer.pt").unlink()
    (tmp_path / "checkpoint-1200/trainer_state.json").unlink()
    for name in ("adapter_model.safetensors", "trainer_state.json", "training_args.bin"):
        shutil.copyfile(LORA / name, tmp_path / name)
    result = run("inspect", tmp_path, "--json")
    assert result.json["step"] == 1000
    assert "trainer_state.json" in run("validate", tmp_path, status=1).out
    saves = ckpttool.registry.get("hf-trainer").saves(ckpttool.adapter.locate(tmp_path))
    assert [(bool(save.pinned), bool(save.problem)) for save in saves] == [(1, 0), (0, 0), (0, 1), (0, 1)]


def _prefixed(folder):
    ckpttool.convert(LLAMA / "model.safetensors", folder / "model.safetensors", rename={"^": "module."}, force=True)


def _swapped(tree):
    tree["state"][0], tree["state"][1] = tree["state"][1], tree["state"][0]


def _misshapen(tree):
    tree["state"][1].update(dict.fromkeys(("exp_avg", "exp_avg_sq"), full(dtypes.FLOAT32, (5, 3), 1)))


DAMAGE = {
    "no optimizer": (removing("optimizer.pt"), "file-missing"),
    "no scheduler": (removing("scheduler.pt"), "file-missing"),
    "neither": (removing("optimizer.pt", "scheduler.pt"), "file-missing"),
    "only the model was saved": (removing("optimizer.pt", "scheduler.pt", *RNG_FILES), "trainer-model-only"),
    "no state": (removing("trainer_state.json"), "unfinished-save"),
    "the last RNG file missing": (removing(RNG_FILES[1]), "rng-incomplete"),
    "no RNG file": (removing(*RNG_FILES), "trainer-rng"),
    "a stale RNG file": (lambda f: shutil.copyfile(f / RNG_FILES[0], f / "rng_state_2.pth"), "trainer-rng"),
    "FSDP's optimizer": (lambda f: (f / "optimizer.pt").rename(f / "optimizer.bin"), "trainer-wrong-form"),
    "another step": (lambda f: edit_json(f / "trainer_state.json", global_step=4), "step-mismatch"),
    "no step": (lambda f: edit_json(f / "trainer_state.json", global_step="five"), "malformed"),
    "an unknown key": (lambda f: edit_json(f / "trainer_state.json", mine=1), "trainer-state-key"),
    "NaN gradients": (
        lambda f: edit_json(f / "trainer_state.json", log_history=[{"loss": 0.0, "grad_norm": float("nan")}]),
        "trainer-gradient",
    ),
    "prefixed names": (_prefixed, "trainer-prefixed"),
    "entries swapped": (lambda f: edit_tree(f / "optimizer.pt", _swapped), "trainer-other-order"),
    "another model's entry": (lambda f: edit_tree(f / "optimizer.pt", _misshapen), "trainer-other-model"),
    "empty state": (lambda f: edit_tree(f / "optimizer.pt", lambda tree: tree["state"].clear()), "slot-missing"),
    "another scheduler": (
        lambda f: edit_tree(f / "scheduler.pt", lambda t: t["base_lrs"].pop()),
        "trainer-other-model",
    ),
    "an adapter beside it": (
        lambda f: shutil.copyfile(LORA / "adapter_model.safetensors", f / "adapter_model.safetensors"),
        "adapter-hidden",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_a_resume_would_miss_is_found(llama, damage):
    change, code = DAMAGE[damage]
    change(llama)
    assert code in problems(llama)


def test_fused_moments_show_that_a_resume_skips_an_unknown_models_experts(tmp_path):
    folder = writable_copy(OLMOE, tmp_path / "checkpoint-5")
    edit_json(folder / "config.json", model_type="some_new_moe")
    assert "from_pretrained" in problems(folder)["trainer-not-loaded"].remedy


def test_a_rewrite_mends_what_a_resume_would_skip(llama, tmp_path, out):
    assert list(problems(OLMOE)) == ["trainer-not-loaded"]
    _prefixed(llama)
    for source, mended in (OLMOE, out), (llama, tmp_path / "plain"):
        write(source, mended)
        assert problems(mended) == {}


def test_weights_are_exported_though_the_optimizer_was_deleted(llama, out):
    (llama / "optimizer.pt").unlink()
    run("convert", llama, out, "--to", "hf")
    assert ckpttool.diff(out, LLAMA, weights_only=True).identical


def test_half_a_lora_module_is_an_error(tmp_path):
    folder, name = writable_copy(LORA, tmp_path / "checkpoint-5"), "adapter_model.safetensors"
    ckpttool.convert(LORA / name, folder / name, exclude=["*.1.self_attn.k_proj.lora_B*"], force=True)
    assert problems(folder)["adapter-incomplete"].tensor.endswith("layers.1.self_attn.k_proj.lora_B.weight")


@pytest.mark.parametrize("stranger", ["optimizer_0_rank1.bin", "other/adapter_config.json"])
def test_forms_that_are_not_read_are_refused_by_name(llama, stranger):
    (llama / stranger).parent.mkdir(exist_ok=True)
    (llama / stranger).write_text("{}")
    assert "not read" in run("inspect", llama, status=2).err


@pytest.mark.parametrize(("source", "name"), [(LLAMA, "config.json"), (LORA, "adapter_config.json")])
def test_a_deleted_config_is_an_error_but_the_save_still_resumes(tmp_path, source, name):
    save = writable_copy(source, tmp_path / "run/checkpoint-5")
    run("convert", save, tmp_path / "model", "--to", "hf")
    for folder in save, tmp_path / "model":
        (folder / name).unlink()
        assert problems(folder)["config-missing"].file == str(folder / name)
    assert str(save) in run("latest", tmp_path / "run").out


def test_a_plain_module_has_no_config_unless_another_save_does(llama, tmp_path):
    for name in "config.json", "generation_config.json":
        (llama / name).unlink()
    assert not problems(llama)
    writable_copy(LLAMA, tmp_path / "checkpoint-3")
    assert "checkpoint-3" in problems(llama)["config-missing"].message
