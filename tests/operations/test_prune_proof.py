"""Which saves are a run, which is its latest, and what it takes for one to replace another."""

import os

import pytest
import torch
from support import FIXTURES, run, writable_copy
from support.faulty import edit_json, poison, trainer_run

import ckpttool
from ckpttool.operations import validation

DAY = 86400


def state(step, width=4, seed=None):
    torch.manual_seed(step if seed is None else seed)
    model = torch.nn.Linear(width, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    for slots in optimizer.state.values():
        slots["step"].fill_(step)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}


def save(path, tree, at=None):
    path.parent.mkdir(exist_ok=True)
    torch.save(tree, path)
    if at is not None:
        os.utime(path, (1e9 + at, 1e9 + at))


def left(folder, *arguments, keep=1, status=0):
    run("prune", folder, "--keep", keep, "--yes", *arguments, status=status)
    return set(os.listdir(folder))


def latest(folder, *arguments):
    return os.path.basename(run("latest", folder, *arguments).out.strip())


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}.pth.tar",
        "checkpoint_{}/model.pt",
        "model_{}.pt",
        "{}.pt",
        "gpt_{}.pt",
        "cnn{}.pt",
        "ep{}_val_f1=0.5.pt",
    ],
)
@pytest.mark.parametrize("numbers", [(0, 1, 2), (7, 8, 1000)])
def test_ordinary_run_folders(tmp_path, pattern, numbers):
    folder = tmp_path / "run"
    folder.mkdir()
    for number in numbers:
        save(folder / pattern.format(number), {**state(10 * number + 10), "epoch": number})
    newest = pattern.format(numbers[-1]).partition("/")[0]
    assert [entry.step for entry in ckpttool.list_run(folder).checkpoints] == list(numbers)
    assert ckpttool.open(folder).trainer.epoch == numbers[-1]
    assert left(folder) == {newest} == {latest(folder)}


def test_a_save_spread_over_a_folder_is_one_checkpoint(tmp_path):
    for step in 10, 20, 30:
        for part in ("model", "optimizer")[: 1 if step == 30 else 2]:
            save(tmp_path / f"step_{step}/{part}.pt", state(step)[part])
        (tmp_path / f"step_{step}/meta.json").write_text("{}")
    opened = ckpttool.open(tmp_path / "step_20")
    assert opened.trainer.step == 20
    assert torch.equal(opened["optim/weight/exp_avg"].torch(), state(20)["optimizer"]["state"][0]["exp_avg"])
    assert left(tmp_path) == {"step_20", "step_30"}


def test_a_scripts_optimizer_beside_a_model_folder_needs_no_trainer_state(tmp_path):
    for step in 10, 20:
        save(tmp_path / f"step_{step}/pytorch_model.bin", state(step)["model"])
        save(tmp_path / f"step_{step}/optimizer.pt", state(step)["optimizer"])
    assert ckpttool.open(tmp_path).trainer.step == 20
    assert left(tmp_path) == {"step_20"}


@pytest.mark.parametrize("pattern", ["ckpt_{}.pt", "model_{}.pt", "{}.pt", "checkpoint_{}/model.pt", "step_5_tp{}.pt"])
@pytest.mark.parametrize(("ranks", "has_step"), [((0, 1), True), ((0, 1), False), ((1, 2), True), ((0,), True)])
def test_ranks_are_no_run(tmp_path, pattern, ranks, has_step):
    for rank in ranks:
        save(tmp_path / pattern.format(rank), state(5, seed=rank) if has_step else state(5, seed=rank)["model"])
    for command in "inspect", "latest":
        run(command, tmp_path, status=2)


def test_each_fold_keeps_its_own_saves(tmp_path):
    for fold, epoch in (1, 2), (1, 9), (0, 3), (0, 12):
        save(tmp_path / f"fold{fold}_epoch_{epoch}.pt", state(epoch))
    assert left(tmp_path) == {"fold0_epoch_12.pt", "fold1_epoch_9.pt"}
    for command in "latest", "inspect":
        assert "2 series" in run(command, tmp_path, status=2).err


@pytest.mark.parametrize(
    "names",
    [
        ("model_1.pt", "model_2.pt"),
        ("vit_224.pt", "vit_384.pt"),
        ("seed_10.pt", "seed_20.pt"),
        ("epoch_5_lr0.01.pt", "epoch_7_lr0.1.pt"),
    ],
)
def test_numbers_that_are_no_steps_delete_nothing(tmp_path, names):
    for seed, name in enumerate(names):
        save(tmp_path / name, state(1, seed=seed)["model"])
    assert left(tmp_path, status=2 * ("seed" in names[0])) == set(names)


def test_models_named_by_their_depth_are_no_run(tmp_path):
    for depth in 50, 101:
        writable_copy(FIXTURES / "keras/sgd.keras", tmp_path / f"resnet{depth}.keras")
    assert len(left(tmp_path, status=2)) == 2


def test_a_file_that_a_kept_save_reads_stays(tmp_path):
    save(tmp_path / "in.pt", state(1)["model"])
    for step in 1, 2:
        run("convert", tmp_path / "in.pt", tmp_path / f"run/step_{step}.json", "--to", "raw")
    assert len(left(tmp_path / "run")) == 4


def test_other_tensors_replace_nothing(tmp_path):
    for step, width in (1, 4), (2, 4), (3, 5):
        save(tmp_path / f"step_{step}.pt", state(step, width))
    assert left(tmp_path) == {"step_2.pt", "step_3.pt"}


@pytest.mark.parametrize("lacking", ["optimizer", "ema", "rng_state", "scheduler", "sampler"])
def test_the_newest_save_with_each_kind_of_state_stays(tmp_path, lacking):
    for step in 1, 2, 3:
        scheduler = {"last_epoch": step, "base_lrs": [1e-3], "_last_lr": [1e-3]}
        more = {"ema": state(9)["model"], "rng_state": torch.get_rng_state(), "sampler": {"seen": step}}
        tree = {**state(step), **more, "scheduler": scheduler}
        save(tmp_path / f"step_{step}.pt", {key: tree[key] for key in tree if step < 3 or key != lacking})
    assert left(tmp_path) == {"step_2.pt", "step_3.pt"}


def test_an_optimizer_file_beside_the_model_must_be_whole(tmp_path):
    for step in 10, 20, 30:
        for part in "model", "optimizer":
            save(tmp_path / f"{part}_{step}.pt", state(step)[part])
    os.truncate(tmp_path / "optimizer_30.pt", 500)
    assert left(tmp_path) == {f"{part}_{step}.pt" for part in ("model", "optimizer") for step in (20, 30)}


def test_a_restarted_run_is_not_given_up_for_the_abandoned_one(tmp_path):
    for day, step in enumerate((1000, 2000, 100, 200, 300)):
        save(tmp_path / f"step_{step}.pt", state(step), at=day * DAY)
    for command in "latest", "inspect":
        assert "restarted" in run(command, tmp_path, status=2).err
    assert (latest(tmp_path, "--order", "time"), latest(tmp_path, "--order", "step")) == ("step_300.pt", "step_2000.pt")
    assert left(tmp_path, keep=2) == {f"step_{step}.pt" for step in (200, 300, 1000, 2000)}
    assert left(tmp_path, "--order", "time") == {"step_300.pt"}


def test_a_copied_run_prunes_or_says_why_not(tmp_path):
    for step, at in (10, 5), (20, 0.5), (30, 0):
        save(tmp_path / f"step_{step}.pt", state(step), at=at)
    assert "copied" in run("latest", tmp_path, status=2).err
    assert latest(tmp_path, "--order", "step") == "step_30.pt"
    assert "--order step" in run("prune", tmp_path, "--keep", 1, "--yes").out
    assert set(os.listdir(tmp_path)) == {"step_10.pt", "step_30.pt"}
    assert left(tmp_path, "--order", "step") == {"step_30.pt"}


def test_a_pointer_to_a_lower_step_is_not_passed_over_in_silence(tmp_path):
    folder = writable_copy(FIXTURES / "deepspeed/zero3_llama_fp32_dp2/checkpoint", tmp_path / "run")
    (folder / "global_step1").mkdir()
    (folder / "latest").write_text("global_step1")
    with pytest.warns(UserWarning, match="latest names it"):
        ckpttool.open(folder)


def test_each_of_bigdls_dated_folders_is_a_run(tmp_path):
    old, new = (writable_copy(FIXTURES / "bigdl/local_mlp_sgd_v013", tmp_path / f"2020010{d}_120000") for d in (1, 2))
    for file in old.glob("[ms]*.7"):
        file.rename(file.with_suffix(".70"))
    assert ckpttool.latest(tmp_path) == str(new / "model.7")
    ckpttool.prune(tmp_path, 1, yes=True)
    assert (old / "model.70").exists()
    assert (new / "model.7").exists()


def test_long_pointers_and_lightnings_best_k_models(tmp_path):
    for step in range(1, 6):
        save(tmp_path / f"epoch=0-step={step}.ckpt", state(step))
    best = {"best_k_models": {"/moved/epoch=0-step=2.ckpt": torch.tensor(0.5)}}
    save(tmp_path / "last.ckpt", {**state(5), "callbacks": {"ModelCheckpoint": best}})
    (tmp_path / "best.json").write_text(f'{{"notes": "{"x" * 5000}", "path": "epoch=0-step=3.ckpt"}}')
    assert left(tmp_path) == {"last.ckpt", "best.json", *(f"epoch=0-step={step}.ckpt" for step in (2, 3, 5))}


@pytest.mark.parametrize(
    ("unjudged", "error", "kept"),
    [
        (1, ckpttool.UnsupportedError, (1, 3)),
        (3, ckpttool.UnsupportedError, (2, 3)),
        (1, ckpttool.InternalError, (1, 2, 3)),
    ],
)
def test_a_save_that_cannot_be_judged_neither_goes_nor_replaces(tmp_path, monkeypatch, unjudged, error, kept):
    def findings_of(opened, *_):
        if opened.save.step == unjudged:
            raise error("not judged")
        return []

    for step in 1, 2, 3:
        save(tmp_path / f"step_{step}.pt", state(step))
    monkeypatch.setattr(validation, "findings_of", findings_of)
    assert left(tmp_path, status=2 * (error is ckpttool.InternalError)) == {f"step_{step}.pt" for step in kept}


def test_a_nan_model_is_not_the_latest(tmp_path):
    for step in 1, 2:
        tree = state(step)
        for weight in tree["model"].values() if step == 2 else ():
            weight.fill_(torch.nan)
        save(tmp_path / f"step_{step}.pt", tree)
    assert latest(tmp_path) == "step_1.pt"
    assert ckpttool.open(tmp_path).trainer.step == 1


@pytest.mark.parametrize("key", ["loss", "grad_norm"])
def test_a_log_that_is_not_finite_has_the_values_read(tmp_path, key):
    folder = trainer_run(tmp_path, 10, 20)
    for step in 10, 20:
        history = [{"step": 5, key: float("inf")}, {"step": step, "loss": 0.0}]
        edit_json(folder / f"checkpoint-{step}/trainer_state.json", log_history=history)
    poison(folder / "checkpoint-20/model.safetensors")
    assert [entry.state for entry in ckpttool.list_run(folder).checkpoints] == ["complete", "broken"]
    assert latest(folder) == "checkpoint-10"
    assert "NaN" in run("convert", folder / "checkpoint-20", tmp_path / "nan.pt", status=2).err
    run("convert", folder / "checkpoint-10", tmp_path / "sound.pt")


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_cast_refuses_weights_that_are_not_finite(tmp_path, dtype, value):
    weights = {**state(1)["model"], "attn_mask": torch.full((4, 4), -torch.inf).triu(1)}
    save(tmp_path / "sound.pt", weights)
    run("convert", tmp_path / "sound.pt", tmp_path / "sound.safetensors", "--dtype", dtype)
    weights["weight"][2, 1] = value
    save(tmp_path / "in.pt", weights)
    command = ("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", "--dtype", dtype)
    assert "weight: it holds" in run(*command, status=2).err
    assert not (tmp_path / "out.safetensors").exists()
    run(*command, "--allow-loss")


def test_a_script_may_use_trainers_names(tmp_path):
    for step in 10, 20:
        scheduler = {"last_epoch": step, "base_lrs": [1e-3], "_last_lr": [1e-3]}
        parts = {"model.pt": state(step)["model"], "scheduler.pt": scheduler, "rng_state.pth": torch.get_rng_state()}
        for name, tree in parts.items():
            save(tmp_path / f"checkpoint-{step}" / name, tree)
    assert ckpttool.open(tmp_path).trainer.scheduler["last_epoch"] == 20
    assert left(tmp_path) == {"checkpoint-20"}
