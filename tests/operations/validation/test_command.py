"""`validate` as CI uses it, and on real checkpoints damaged as real ones get."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
from support import FIXTURES, ROOT, run, writable_copy
from support.faulty import SHAPES, UP, altered, edit_json, poison, sound, trainer_run, written

import ckpttool
from ckpttool.adapter import Checkpoint, from_numpy
from ckpttool.operations.validation import reference, rules

TRAINER = FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5"
PARALLEL = FIXTURES / "infinitrain/llama_dp2_tp2_pp2/checkpoint_step_000003"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"
NAN = from_numpy(np.array([np.nan], np.float32))


@pytest.fixture(autouse=True)
def outside_any_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


@pytest.fixture
def good(tmp_path):
    return written(sound(), tmp_path / "good.safetensors")


@pytest.fixture
def bad(tmp_path):
    checkpoint = sound()
    for slots in checkpoint.optimizers[0].state.values():
        slots["exp_avg"] = altered(slots["exp_avg"], 0, np.nan)
    return written(checkpoint, tmp_path / "bad.safetensors")


@pytest.fixture
def doubtful(tmp_path):
    checkpoint = sound()
    checkpoint.trainer.scheduler = None
    return written(checkpoint, tmp_path / "doubtful.safetensors")


def reported(*arguments, status):
    return {finding["code"] for finding in run("validate", *arguments, "--json", status=status).json["findings"]}


def test_a_sound_checkpoint_is_one_line(good):
    assert run("validate", good, "--strict").text == f"ok: {good} (safetensors, step 7)\n"


def test_findings_of_one_rule_are_folded_but_not_lost(bad):
    lines = run("validate", bad, status=1).out.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["error", "failed", "repair"]
    assert f"{len(SHAPES) - 1} more" in lines[0]
    report = run("validate", bad, "--json", status=1).json
    (finding,) = report["findings"]
    assert (report["schema_version"], report["ok"], finding["count"]) == (1, False, len(SHAPES))
    assert (finding["severity"], finding["file"], finding["remedy"]) == (
        "error",
        str(bad),
        "Use an earlier checkpoint.",
    )
    assert {f["tensor"] for f in [finding, *finding["others"]]} == {f"optim/{name}/exp_avg" for name in SHAPES}
    assert len(ckpttool.validate(bad).findings) == len(SHAPES)


def test_many_paths(good, bad, tmp_path):
    report = run("validate", bad, good, "--json", status=1).json
    assert [(entry["path"], entry["ok"]) for entry in report["checkpoints"]] == [(str(bad), False), (str(good), True)]
    assert [finding["checkpoint"] for finding in report["findings"]] == [str(bad)]
    assert reported(tmp_path / "absent", bad, status=2) == {"not-checked", "non-finite"}
    assert run("validate", tmp_path / "absent", status=2).out == ""


def test_quick_reads_no_values_and_loads_no_numpy(bad):
    script = (
        f"import sys, ckpttool; assert ckpttool.validate({str(bad)!r}, quick=True).ok; print('numpy' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "False\n"
    )


def test_strict_and_ignore(doubtful, bad):
    assert reported(doubtful, status=0) == reported(doubtful, "--strict", status=1) == {"scheduler-missing"}
    assert reported(doubtful, "--strict", "--ignore", "scheduler-missing", status=0) == set()
    assert "Did you mean non-finite?" in run("validate", bad, "--ignore", "nonfinite", status=2).err


def test_what_stops_the_checks_cannot_be_ignored(good):
    good.write_bytes(good.read_bytes()[:-10])
    assert reported(good, "--ignore", "truncated", status=1) == {"truncated"}


def test_settings_from_the_nearest_pyproject(doubtful, bad, tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    (tmp_path / "pyproject.toml").write_text(
        '[tool.ckpttool]\nstrict = true\nignore = ["non-finite"]\nexpect.step = 7\n'
    )
    assert reported(doubtful, status=1) == reported(doubtful, "--no-strict", status=0) == {"scheduler-missing"}
    assert reported(bad, status=0) == set()
    assert reported(bad, "--expect", "step=8", status=1) == {"expect-failed"}


@pytest.mark.parametrize(
    ("line", "said"),
    [("strikt = true", "Did you mean strict?"), ('quick = "yes"', "Expected `bool`"), ("=", "not valid TOML")],
)
def test_wrong_settings(good, tmp_path, line, said):
    (tmp_path / "pyproject.toml").write_text(f"[tool.ckpttool]\n{line}\n")
    assert re.search(f"pyproject.toml.*{re.escape(said)}", run("validate", good, status=2).err)


def test_junit(good, bad, doubtful, tmp_path):
    run("validate", good, bad, doubtful, tmp_path / "absent", "--junit", "out/report.xml", status=2)
    suite = ElementTree.parse(tmp_path / "out/report.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], ["system-out"], ["error"]]


def test_names_stay_text_in_every_report(tmp_path, monkeypatch):
    name = '</failure>&"\x1b[2J\x00\n::error::x ##[error]100%'
    path = written(Checkpoint({name: NAN}), tmp_path / "a,b.safetensors")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    plain, summary, annotation = run("validate", path, "--junit", "report.xml", status=1).out.splitlines()
    assert (plain + summary + annotation).isprintable()
    assert "##[" not in plain
    assert annotation.startswith(f"::error file={tmp_path}/a%2Cb.safetensors,title=ckpttool non-finite::")
    assert "100%25" in annotation
    assert '</failure>&"\\x1b' in ElementTree.parse(tmp_path / "report.xml").find(".//failure").text
    both = run("validate", path, "--json", status=1)
    assert (both.json["findings"][0]["tensor"], both.err) == (f"model/{name}", annotation + "\n")


@pytest.mark.parametrize(
    ("met", "unmet"),
    [
        ("step=7", "step=70"),
        ("dtype=bf16", "dtype=fp32"),
        ("format=safetensors", "format=torch"),
        ("optimizer=AdamW", "optimizer=sgd"),
        ("optimizer=any", "optimizer=none"),
    ],
)
def test_expected_facts(good, met, unmet):
    assert reported(good, "--expect", met, status=0) == set()
    assert reported(good, "--expect", unmet, status=1) == {"expect-failed"}


@pytest.mark.parametrize("wrong", ["setp=3", "dp=0", "step=many", "dtype=bf17", "format=gguff", "dp"])
def test_a_wrong_expectation_is_a_usage_error(good, wrong):
    assert run("validate", good, "--expect", wrong, status=2).out == ""


def test_an_expectation_that_the_files_cannot_answer(tmp_path):
    checkpoint = sound()
    checkpoint.optimizers[0].kind = None
    assert reported(written(checkpoint, tmp_path / "a.safetensors"), "--expect", "optimizer=adam", status=0) == {
        "expect-unknown"
    }


def test_the_command_in_the_remedy_makes_the_resume_work():
    wanted = "--expect", "tp=1", "--expect", "dp=1", "--expect", "pp=2"
    found = [
        f for f in run("validate", PARALLEL, *wanted, "--json", status=1).json["findings"] if f["severity"] == "error"
    ]
    assert [finding["code"] for finding in found] == ["resume-aborts"] * 2
    run(*shlex.split(found[0]["remedy"].split("`")[1])[1:])
    assert "resume-aborts" not in reported("OUT", *wanted, status=0)


def test_another_world_size_changes_a_trainer_run_silently():
    assert reported(TRAINER, "--expect", "dp=2", "--expect", "tp=1", status=0) == set()
    assert reported(TRAINER, "--expect", "dp=8", status=0) == {"resume-changes"}


def test_a_folder_named_for_another_step(tmp_path):
    assert reported(writable_copy(TRAINER, tmp_path / "checkpoint-50"), status=1) == {"step-mismatch"}
    assert reported(writable_copy(TRAINER, tmp_path / "llama-3-final"), status=0) == set()


def test_a_wrong_global_step(tmp_path):
    edit_json(writable_copy(TRAINER, tmp_path / "copy") / "trainer_state.json", global_step=3)
    assert "step-mismatch" in reported(tmp_path / "copy", "--quick", status=1)


def test_a_half_written_newest_save_is_an_error_that_offers_the_older(tmp_path):
    (trainer_run(tmp_path / "run", 10, 20) / "checkpoint-20/trainer_state.json").unlink()
    (error,) = (f for f in ckpttool.validate(tmp_path / "run").findings if f.severity == "error")
    assert (error.code, error.file) == ("unfinished-save", str(tmp_path / "run/checkpoint-20"))
    assert "trainer_state.json" in error.message
    assert "checkpoint-10" in error.remedy
    assert "using" in run("validate", tmp_path / "run", status=1).err


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize(
    ("content", "code"),
    [
        (LFS_POINTER, "lfs-pointer"),
        (b"", "file-empty"),
        (b"<!DOCTYPE html><p>403", "web-page"),
        (b"notes", "unrecognised"),
    ],
)
def test_a_file_that_is_not_the_data(tmp_path, name, content, code):
    (tmp_path / name).write_bytes(content)
    (finding,) = run("validate", name, "--json", status=1).json["findings"]
    assert (finding["code"], finding["file"]) == (code, name)
    assert ("git lfs pull" in finding["remedy"]) == (code == "lfs-pointer")


@pytest.fixture
def sharded(tmp_path):
    ckpttool.convert(TRAINER, tmp_path / "sharded", to="hf", max_shard_size=4000, sync=False)
    return tmp_path / "sharded"


def test_every_pointer_of_a_clone_is_reported(sharded):
    shards = sorted(sharded.glob("*.safetensors"))[1:]
    for shard in shards:
        shard.write_bytes(LFS_POINTER)
    assert len(shards) > 1
    assert [(f.code, f.file) for f in ckpttool.validate(sharded).findings] == [("lfs-pointer", str(s)) for s in shards]


def test_a_stale_index(sharded):
    assert reported(sharded, status=0) == set()
    for shard in sharded.glob("*.safetensors"):
        shard.unlink()
    writable_copy(TRAINER / "model.safetensors", sharded / "model.safetensors")
    assert reported(sharded, status=1) == {"index-conflict"}


def test_a_flipped_bit_in_a_zip_names_the_tensor(tmp_path):
    checkpoint = Checkpoint(sound().weights)
    path = written(checkpoint, tmp_path / "model.pt")
    data = bytearray(path.read_bytes())
    data[data.index(checkpoint.weights[UP].tobytes())] ^= 1
    path.write_bytes(data)
    assert [(f.code, f.tensor) for f in ckpttool.validate(path).findings] == [("checksum", f"model/{UP}")]


def test_a_zip_saved_without_checksums_is_unchecked_not_corrupt(tmp_path):
    path = written(Checkpoint(sound().weights), tmp_path / "model.pt")
    assert reported(path, status=0) == set()
    path.write_bytes(re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda match: match[1] + bytes(4), path.read_bytes()))
    assert reported(path, "--strict", status=0) == {"unchecked"}


@pytest.mark.parametrize(
    ("call", "code", "status"), [(b"os\nsystem", "unsafe-pickle", 1), (b"my_project\nmake", "unknown-call", 0)]
)
def test_calls_in_a_pickle_are_reported_and_never_run(tmp_path, call, code, status):
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02}Vhook\nc" + call + b"\n(Vtouch ran\ntRs.")
        archive.writestr("model/version", "3\n")
    assert code in reported("model.pt", status=status)
    assert not (tmp_path / "ran").exists()


def test_a_file_that_changes_during_the_scan(good):
    result = ckpttool.validate(good, progress=lambda *_: good.write_bytes(b"a new save"))
    assert [finding.code for finding in result.findings] == ["source-changed"]


def test_a_default_that_the_files_cannot_confirm_is_a_note():
    assert "assumed" in reported(FIXTURES / "llmc/gpt2_dp2_zero1", "--strict", status=0)
    assert "assumed" not in reported(TRAINER, status=0)


def test_lbann_without_its_random_state_cannot_resume_exactly(tmp_path):
    folder = writable_copy(FIXTURES / "lbann/shared_2r_sgd", tmp_path / "run")
    assert "lbann-state-missing" not in reported(folder, status=0)
    for state in list(folder.rglob("rng_state")):
        shutil.rmtree(state)
    assert "lbann-state-missing" in reported(folder, status=0)


def test_a_deepspeed_scheduler_that_was_saved_as_none():
    checkpoint = ckpttool.open(FIXTURES / "deepspeed/zero2_gpt2_fp32_dp4/checkpoint")
    ckpttool.convert(checkpoint, "with", to="deepspeed", sync=False)
    checkpoint.trainer.scheduler = None
    ckpttool.convert(checkpoint, "without", to="deepspeed", sync=False)
    assert reported("with", "--strict", status=0) == set()
    assert {"scheduler-missing", "deepspeed-scheduler-lost"} & reported("without", status=0)


def test_nan_in_a_trainers_weights(tmp_path):
    poison(writable_copy(TRAINER, tmp_path / "checkpoint-5") / "model.safetensors")
    assert reported("checkpoint-5", status=1) == {"non-finite"}


SAMPLES = [
    pytest.param(index.parent / sample["path"], sample.get("assume"), id=f"{index.parent.name}/{sample['path']}")
    for index in sorted(FIXTURES.glob("*/samples.json"))
    for sample in json.loads(index.read_text())
]


@pytest.mark.parametrize(("path", "assume"), SAMPLES)
def test_real_checkpoints_break_no_generic_rule(path, assume):
    # Some samples were really saved without their scheduler.
    generic = {rule.code for rule in rules.catalogue()["validation"]} - {"scheduler-missing"}
    assert [f for f in ckpttool.validate(path, assume=assume).findings if f.code in generic] == []


def test_a_code_has_one_meaning():
    listed = [rule.code for found in rules.catalogue().values() for rule in found]
    assert [code for code in listed if listed.count(code) > 1] == []


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == reference.page(), "The page's first lines say how to regenerate it."


def test_the_pre_commit_hook_runs(good, bad):
    hook = dict(re.findall(r"(\w+): (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text()))
    files = [path for path in (good, bad, ROOT / "README.md") if re.search(hook["files"], str(path))]
    assert run(*hook["entry"].split()[1:], *files, status=1).out.count("\n") == 4
