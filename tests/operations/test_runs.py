"""`list`, `latest`, `prune` and `seal`."""

import io
import os
import shutil
import subprocess

import fsspec
import pytest
from support import FIXTURES, run, writable_copy
from support.faulty import poison, sound, trainer_run, written
from support.torch_files import save_tree

import ckpttool
from ckpttool.engine.storage import LocalStorage


def steps(folder):
    return [entry.step for entry in ckpttool.list_run(folder).checkpoints]


def pruned(folder, *arguments, keep=1):
    run("prune", folder, "--keep", keep, "--yes", *arguments)
    return steps(folder)


def make_old(folder):
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (1e9, 1e9))


def flat_run(folder, *numbers):
    """llm.c keeps the files of all steps in one folder."""
    folder.mkdir()
    for step in numbers:
        for file in (FIXTURES / "llmc/gpt2_dp2_zero1").iterdir():
            data = bytearray(file.read_bytes())
            if file.name.startswith("state"):
                data[40:44] = step.to_bytes(4, "little")
            (folder / file.name.replace("00000003", f"{step:08}")).write_bytes(data)
    return folder


def test_steps_are_ordered_by_number_not_by_name(tmp_path):
    folder = trainer_run(tmp_path, 1000, 900, 80)
    make_old(folder)
    assert run("latest", folder).out == f"{folder}/checkpoint-1000\n"
    assert pruned(folder, keep=2) == [900, 1000]
    assert sorted(os.listdir(folder)) == ["checkpoint-1000", "checkpoint-900"]


def test_list(tmp_path):
    folder = trainer_run(tmp_path, 10, 20, best=10)
    (folder / "checkpoint-20/trainer_state.json").unlink()
    first, second = run("list", folder, "--json").json["checkpoints"]
    size = sum(file.stat().st_size for file in (folder / "checkpoint-10").iterdir())
    assert [first[key] for key in ("step", "state", "loss", "size")] == [10, "complete", 1.01, size]
    assert (second["state"], second["loss"]) == ("broken", None)
    lines = run("list", folder).out.splitlines()
    assert "best" in lines[2]
    assert "broken; trainer_state.json" in lines[3]


def test_latest_passes_over_broken_saves(tmp_path):
    folder = trainer_run(tmp_path, 10, 20, 30)
    (folder / "checkpoint-30/trainer_state.json").unlink()
    poison(folder / "checkpoint-20/model.safetensors")
    result = run("latest", folder)
    assert result.out == f"{folder}/checkpoint-20\n"
    assert "trainer_state.json" in result.err
    assert run("latest", folder, "--check", "--json").json["path"] == f"{folder}/checkpoint-10"
    (folder / "checkpoint-10/model.safetensors").write_bytes(b"")
    assert run("latest", folder, "--check", status=1).out == ""


@pytest.mark.parametrize("command", [["list"], ["latest"], ["prune", "--keep", 1, "--yes"]])
def test_what_is_no_run_folder(tmp_path, command):
    (tmp_path / "notes.txt").write_text("mine")
    for path in tmp_path, tmp_path / "notes.txt", tmp_path / "absent":
        assert run(*command, path, status=2).out == ""


@pytest.mark.parametrize(("answer", "left"), [("y\n", [20]), ("n\n", [10, 20]), ("\n", [10, 20]), ("", [10, 20])])
def test_prune_shows_its_plan_and_asks(tmp_path, monkeypatch, answer, left):
    folder = trainer_run(tmp_path, 10, 20)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    plan = run("prune", folder, "--keep", 1, status=0 if left == [20] else 2).out.splitlines()
    assert [line.split()[:2] for line in plan[2:4]] == [["delete", "10"], ["keep", "20"]]
    assert steps(folder) == left


def test_only_an_explicit_yes_deletes(tmp_path):
    folder = trainer_run(tmp_path, 10, 20)
    assert pruned(folder, "--dry-run") == [10, 20]
    plan = ckpttool.prune(folder, 1)
    assert (plan.done, [entry.step for entry in plan.to_delete], steps(folder)) == (False, [10], [10, 20])
    run("prune", folder, "--keep", -1, "--yes", status=2)
    report = run("prune", folder, "--keep", 0, "--yes", "--json").json
    assert (report["done"], [entry["action"] for entry in report["checkpoints"]]) == (True, ["delete", "keep"])


def test_broken_saves_never_take_the_place_of_a_valid_one(tmp_path):
    folder = trainer_run(tmp_path, 10, 20, 30, 40)
    (folder / "checkpoint-40/trainer_state.json").unlink()
    poison(folder / "checkpoint-30/model.safetensors")
    assert pruned(folder) == [20, 30, 40]
    poison(folder / "checkpoint-20/model.safetensors")
    assert pruned(folder) == [20, 30, 40]


def test_the_best_save_stays(tmp_path):
    assert pruned(trainer_run(tmp_path / "trainer", 10, 20, 30, best=10)) == [10, 30]
    for step, best_loss in (10, 3.0), (20, 2.0), (30, 2.0), (40, 2.0):
        checkpoint = sound(step)
        checkpoint.trainer.best_loss = best_loss
        written(checkpoint, tmp_path / f"script/step_{step}.safetensors")
    assert pruned(tmp_path / "script") == pruned(tmp_path / "script") == [20, 40]


@pytest.mark.parametrize(("label", "kept"), [("", [2, 3, 5]), ("val_loss=", [2, 5])])
def test_the_best_score_in_a_name_stays(tmp_path, label, kept):
    for epoch, score in enumerate(("0.30", "0.10", "0.90", "0.50", "0.40"), 1):
        writable_copy(FIXTURES / "keras/sgd.keras", tmp_path / f"model-{epoch:02}-{label}{score}.keras")
    assert pruned(tmp_path) == kept


def test_the_save_that_a_callback_records_as_best_stays(tmp_path):
    for step in (3, 6, 9):
        callbacks = {"ModelCheckpoint": {"best_model_path": "/moved/epoch=0-step=3.ckpt"}}
        tree = {"state_dict": sound(step).weights, "global_step": step, "callbacks": callbacks}
        save_tree(tree, tmp_path / f"epoch=0-step={step}.ckpt")
    assert pruned(tmp_path) == [3, 9]


def test_what_a_pointer_or_link_names_stays(tmp_path):
    folder = trainer_run(tmp_path, 1, 10, 20, 30, 40, 50)
    (folder / "best_checkpoint.txt").write_text("/elsewhere/checkpoint-10\n")
    (folder / "deployed").symlink_to("checkpoint-20")
    (folder / "checkpoint-50/config.json").unlink()
    (folder / "checkpoint-50/config.json").symlink_to("../checkpoint-30/config.json")
    assert pruned(folder) == [10, 20, 30, 50]


def test_a_link_is_not_followed_out_of_the_run(tmp_path):
    folder, archive = trainer_run(tmp_path / "run", 20), trainer_run(tmp_path / "archive", 10)
    (folder / "checkpoint-10").symlink_to(archive / "checkpoint-10")
    assert (pruned(folder), steps(archive)) == ([10, 20], [10])


def test_an_old_incomplete_save_goes_only_when_nobody_can_be_writing_it(tmp_path):
    folder = trainer_run(tmp_path, 10, 20, 30)
    (folder / "checkpoint-10/trainer_state.json").unlink()
    (folder / "checkpoint-20/model.safetensors.tmp").write_bytes(b"half")
    assert pruned(folder) == [10, 20, 30]
    make_old(folder)
    assert pruned(folder) == [20, 30]


def test_what_is_not_recognised_stays(tmp_path):
    folder = trainer_run(tmp_path, 10, 20, 30)
    (folder / "checkpoint-5").mkdir()
    for name in "checkpoint-5/thesis.tex", "checkpoint-10/thesis.tex", "train.log":
        (folder / name).write_text("mine")
    make_old(folder)
    assert pruned(folder) == [5, 10, 30]
    assert (folder / "train.log").exists()


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda folder: (folder / "checkpoint-20/model.safetensors").unlink(),
        lambda folder: (folder / "checkpoint-10/optimizer.pt").write_bytes(b"being written"),
        lambda folder: (folder / "latest").write_text("checkpoint-10"),
    ],
)
def test_a_plan_that_went_stale_deletes_nothing(tmp_path, meanwhile):
    folder = trainer_run(tmp_path, 10, 20)
    with pytest.raises(ckpttool.RefusedError, match="changed after the plan"):
        ckpttool.prune(folder, 1, confirm=lambda _: meanwhile(folder) or True)
    assert (folder / "checkpoint-10/model.safetensors").exists()


@pytest.mark.parametrize("renames", range(1, 5))
def test_an_interrupted_prune_leaves_nothing_that_looks_whole(tmp_path, monkeypatch, renames):
    folder, rename, allowed = flat_run(tmp_path / "run", 3, 6), os.rename, iter(range(renames))

    def interrupt(*_):
        raise KeyboardInterrupt

    def rename_until_interrupted(*paths):
        (interrupt if next(allowed, None) is None else rename)(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_until_interrupted)
        patch.setattr(LocalStorage, "remove", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ckpttool.prune(folder, 1, yes=True)
    assert [entry.step for entry in ckpttool.list_run(folder).checkpoints if entry.state == "complete"] == [6]
    assert not (folder / "DONE_00000003").exists()
    pruned(folder)
    assert not list(folder.glob(".*"))


def test_a_save_of_several_files_goes_with_its_seal(tmp_path):
    folder = flat_run(tmp_path / "run", 3, 6)
    assert len(ckpttool.seal(folder / "model_00000003.bin").digests) == 4
    assert pruned(folder) == [6]
    assert all("00000006" in name for name in os.listdir(folder))


def test_a_run_on_an_object_store(tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.put(str(trainer_run(tmp_path, 10, 20)), url, recursive=True)
    run("seal", url)
    assert pruned(url) == [20]
    assert not store.exists(f"{url}/checkpoint-10")
    store.pipe(f"{url}/checkpoint-20/generation_config.json", b"{}")
    assert "seal-broken" in run("validate", url, status=1).out
    store.rm(url, recursive=True)


@pytest.fixture
def sealed(tmp_path):
    return writable_copy(FIXTURES / "seal/model", tmp_path / "model")


def faults(path, **arguments):
    return [(finding.code, os.path.basename(finding.file)) for finding in ckpttool.validate(path, **arguments).findings]


def flip_last_value(file):
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)


def test_version_1_of_the_seal_is_frozen(sealed):
    assert faults(sealed) == []
    assert "sealed already" in run("seal", sealed, status=2).err
    run("seal", sealed, "--force")
    assert (sealed / "ckpttool.sha256").read_bytes() == (FIXTURES / "seal/model/ckpttool.sha256").read_bytes()


def test_a_seal_shows_what_the_format_cannot(sealed):
    flip_last_value(sealed / "model.safetensors")
    assert faults(sealed, quick=True) == []
    (sealed / "config.json").unlink()
    (sealed / "notes.txt").write_text("later")
    assert faults(sealed) == [
        ("seal-broken", "config.json"),
        ("seal-broken", "model.safetensors"),
        ("unsealed-file", "notes.txt"),
    ]


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs coreutils")
def test_sha256sum_reads_our_seal_and_we_read_its_output(sealed):
    (sealed / "odd \\ name\n.txt").write_text("text")
    run("seal", sealed, "--force")
    assert faults(sealed) == []
    subprocess.run(["sha256sum", "--strict", "-c", "ckpttool.sha256"], cwd=sealed, check=True, capture_output=True)
    names = [name for name in os.listdir(sealed) if name != "ckpttool.sha256"]
    theirs = subprocess.run(["sha256sum", *names], cwd=sealed, check=True, capture_output=True).stdout
    (sealed / "ckpttool.sha256").write_bytes(theirs)
    assert faults(sealed) == []


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (lambda text: text[: text.rindex("\n", 0, -1) + 1], "truncated"),
        (lambda text: text + "junk\n", "malformed"),
        (lambda text: text.replace("config.json", "../config.json"), "unsafe-path"),
        (lambda text: "", "file-empty"),
    ],
)
def test_a_damaged_seal(sealed, edit, code):
    seal = sealed / "ckpttool.sha256"
    seal.write_text(edit(seal.read_text()))
    assert [found for found, _ in faults(sealed)] == [code]


def test_a_seal_from_a_later_release(sealed):
    (sealed / "ckpttool.sha256").write_text("# ckpttool seal 2\n")
    assert "Upgrade" in run("validate", sealed, status=2).err


def test_a_files_seal_lies_beside_it_and_goes_when_it_is_replaced(tmp_path):
    path = written(sound(), tmp_path / "a.safetensors")
    run("seal", path, "--dry-run")
    assert os.listdir(tmp_path) == [path.name]
    assert run("seal", path, "--json").json["path"] == f"{tmp_path}/ckpttool.a.safetensors.sha256"
    flip_last_value(path)
    assert ("seal-broken", path.name) in faults(path)
    ckpttool.convert(sound(9), path, with_state=True, force=True)
    assert faults(path) == []


def test_a_broken_checkpoint_is_not_sealed(sealed):
    (sealed / "model.safetensors").write_bytes(b"")
    run("seal", sealed, "--force", status=2)
    assert faults(sealed) == [("file-empty", "model.safetensors"), ("seal-broken", "model.safetensors")]


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_1_step_400", "epoch_1_step_800", "epoch_2_step_200"],
        ["step_800_epoch_1", "step_900_epoch_1", "step_1000_epoch_1"],
    ],
)
def test_names_with_an_epoch_and_a_step_are_ordered_by_both(tmp_path, names):
    paths = [written(sound(), tmp_path / f"{name}.safetensors") for name in names]
    assert ckpttool.latest(tmp_path) == str(paths[-1])
    pruned(tmp_path)
    assert os.listdir(tmp_path) == [paths[-1].name]


def test_every_save_on_a_chain_of_links_stays(tmp_path):
    folder = trainer_run(tmp_path, 5, 10, 20, 30, 40)
    for step, earlier in (30, 20), (40, 30):
        (folder / f"checkpoint-{step}/config.json").unlink()
        (folder / f"checkpoint-{step}/config.json").symlink_to(f"../checkpoint-{earlier}/config.json")
    (folder / ".serving").symlink_to("checkpoint-10")
    assert pruned(folder) == [10, 20, 30, 40]


@pytest.mark.parametrize("text", ['{"step": 10, "loss": 0.20}', "\ufeff00010\r\n", "step_10"])
def test_a_pointer_may_give_the_step_or_leave_out_the_extension(tmp_path, text):
    for step in (10, 20, 30):
        written(sound(step), tmp_path / f"step_{step}.safetensors")
    (tmp_path / "best.txt").write_text(text, encoding="utf-8")
    assert pruned(tmp_path) == [10, 30]
