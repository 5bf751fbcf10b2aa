"""Whatever happens to a write, the source is intact and DST is the old checkpoint or the whole new one."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from support import FIXTURES, run, writable_copy
from support.stopping import before_each_change, change_count, interrupted_at, killed_at, leftovers, visible
from support.synthetic import files_of, llama, written

import ckpttool
from ckpttool import registry
from ckpttool.adapter import zeros
from ckpttool.engine import commit, local


class Target(NamedTuple):
    to: str
    name: str = "out"
    sample: str | None = None
    """The source, for a writer that needs its framework's own records."""
    has_files_beside: bool = False


TARGETS = [
    Target("torch", "out.pt"),
    Target("safetensors", "out.safetensors"),
    Target("hdf5", "out.h5"),
    Target("raw", "out.json", has_files_beside=True),
    *map(Target, ("hf", "hf-trainer", "ranks", "dcp", "deepspeed", "deepspeed-universal", "megatron", "megatron-dist")),
    *map(Target, ("infinitrain", "llmc")),
    Target("accelerate", sample="accelerate/two-models"),
    Target("verl", sample="verl/run/global_step_2"),
    Target("lightning-deepspeed", sample="lightning/zero2/epoch=0-step=3.ckpt"),
    Target("lightning-fsdp", sample="lightning/fsdp/epoch=0-step=3.ckpt"),
    Target("torchtitan", sample="torchtitan/step-4"),
    Target("gguf", "out.gguf", "gguf/llama.gguf"),
    Target("lbann", "for_load_model", "lbann/weight_dumps_4r/save_model"),
    Target("lbann", sample="lbann/shared_2r_sgd"),
    Target("lbann-distributed", sample="lbann/shared_2r_sgd"),
    Target("bigdl", sample="bigdl/local_mlp_sgd_v013"),
    Target("bigdl", "out.bigdl", "bigdl/proto_graph_weightfile_v24", has_files_beside=True),
]


def test_every_writer_is_a_target():
    assert {target.to for target in TARGETS} == {name for name, it in registry.formats().items() if it.can_write}


class Write(NamedTuple):
    """One writer's source, and a folder whose DST holds an older checkpoint."""

    target: Target
    source: Path
    folder: Path
    old: dict[str, bytes]
    new: dict[str, bytes]

    @property
    def destination(self):
        return self.folder / self.target.name

    def __call__(self, source=None, destination=None, **arguments):
        arguments = {"force": True, "allow_loss": True, "sync": False, "jobs": 1, **arguments}
        ckpttool.convert(source or self.source, destination or self.destination, to=self.target.to, **arguments)

    def restore(self, files):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for name, data in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)


@pytest.fixture(scope="module", params=TARGETS, ids=lambda target: f"{target.to}-{target.name}")
def prepared(request, tmp_path_factory):
    target, root = request.param, tmp_path_factory.mktemp("commit")
    model = ckpttool.open(FIXTURES / target.sample) if target.sample else llama(16, 1, with_optimizer=True)
    older = replace(model, weights={name: zeros(it.dtype, it.shape) for name, it in model.weights.items()})
    write = Write(target, root / "in.safetensors", root / "to", {}, {})
    ckpttool.convert(model, write.source, with_state=True, sync=False)
    write(older)
    old = files_of(write.folder)
    write()
    assert files_of(write.folder) != old
    return write._replace(old=old, new=files_of(write.folder))


@pytest.fixture
def write(prepared, tmp_path):
    write = prepared._replace(source=Path(shutil.copy(prepared.source, tmp_path)), folder=tmp_path / "to")
    write.restore(write.old)
    return write


@pytest.fixture
def source(tmp_path):
    return written(tmp_path / "in.pt", with_optimizer=True)


@pytest.mark.parametrize("stopped_at", [killed_at, interrupted_at], ids=["kill-9", "ctrl-c"])
@pytest.mark.parametrize("force", [False, True], ids=["first", "force"])
def test_a_write_stopped_at_any_moment(write, stopped_at, force):
    original, old = write.source.read_bytes(), write.old if force else {}

    def is_committed():
        # Several names cannot be replaced in one step. DST itself is then absent until the next run.
        found = visible(write.folder)
        assert found in (old, write.new) or (write.target.has_files_beside and write.target.name not in found)
        return found == write.new

    write.restore(old)
    committed = []
    with before_each_change(lambda _: committed.append(is_committed())):
        write(force=force)
    # That saw every state that a kill can leave. Real stops come just before the commit, and at random on each side.
    commit_at, draw = committed.index(True), random.Random(str((write.target, stopped_at.__name__, force)))
    for change in (draw.randrange(commit_at - 1), commit_at - 1, draw.randrange(commit_at, len(committed))):
        write.restore(old)
        assert stopped_at(change, lambda: write(force=force))
        is_committed()
        for leftover in leftovers(write.folder):
            with pytest.raises(ckpttool.CkptError):
                ckpttool.open(leftover)
        write()
        assert files_of(write.folder) == write.new
        assert not leftovers(write.folder)
    assert write.source.read_bytes() == original


@pytest.mark.parametrize("name", ["out", "out.json"])
def test_without_an_atomic_exchange_the_old_checkpoint_is_recovered(tmp_path, monkeypatch, name):
    monkeypatch.setattr(commit, "_swap_in", lambda *_: False)
    source, other = (written(tmp_path / f"{seed}.pt", width=16, layers=1, seed=seed) for seed in (1, 2))
    folder = tmp_path / "to"

    def write(path):
        ckpttool.convert(path, folder / name, to="raw", force=True, sync=False, jobs=1)

    write(source)
    new, changes = files_of(folder), change_count(lambda: write(source))
    for change in range(max(changes - 22, 0), changes):
        write(other)
        old = files_of(folder)
        assert killed_at(change, lambda: write(source))
        run("convert", source, folder / name, "--to", "raw", status=2)
        assert files_of(folder) in (old, new)


def failing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize(
    ("call", "code"), [("pwritev", errno.ENOSPC), ("mkdir", errno.EROFS)], ids=["full", "read-only"]
)
def test_a_disk_that_cannot_be_written_keeps_the_old_checkpoint(write, monkeypatch, call, code):
    monkeypatch.setattr(os, call, failing(code))
    with pytest.raises(ckpttool.CkptError, match=os.strerror(code)):
        write()
    assert files_of(write.folder) == write.old


def test_free_space_is_checked_before_writing(write, monkeypatch):
    nearly_full = shutil.disk_usage(write.folder)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(ckpttool.RefusedError, match=r"only 1\.0 KiB is free"):
        write(destination=write.folder / "a" / "b" / write.target.name)
    assert not (write.folder / "a").exists()


def test_a_missing_folder_is_made_if_it_can_be(write):
    with pytest.raises(ckpttool.CkptError, match="could not be written"):
        write(write.source, Path(shutil.copy(write.source, write.folder / "file")) / write.target.name)
    write(destination=write.folder / "a" / "b" / write.target.name)
    assert files_of(write.folder / "a" / "b") == write.new


def test_a_folder_that_vanishes_gets_no_checkpoint(write):
    def vanish(done, total):
        if done:
            shutil.rmtree(write.folder, ignore_errors=True)

    with pytest.raises(ckpttool.CkptError, match="could not be written"):
        write(progress=vanish)
    assert not files_of(write.folder)


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 1000), lambda path: os.utime(path, (1, 1))], ids=["shrinks", "changes"]
)
def test_a_source_that_changes_keeps_the_old_checkpoint(write, change):
    with pytest.raises(ckpttool.DamagedError, match=r"shrank|changed"):
        write(progress=lambda *_: change(write.source))
    assert files_of(write.folder) == write.old


def test_dst_may_not_be_or_hold_or_lie_inside_src(write):
    own, link = write.destination, write.source.with_name(f"link-{write.target.name}")
    link.symlink_to(own)
    # Where DST is a run folder, the source is the checkpoint in it.
    read = Path(ckpttool.open(own).path)
    for destination in (own, link, write.folder, read, read / "sub", *sorted(read.glob("*"))[:1]):
        with pytest.raises(ckpttool.RefusedError, match="a source is never modified"):
            write(own, destination)
    assert files_of(write.folder) == write.old


@pytest.mark.parametrize(
    ("sample", "member"),
    [("bigdl/local_mlp_sgd_v013", "state.7"), ("deepspeed/zero3_llama_fp32_dp2/checkpoint", "latest")],
)
def test_force_replaces_nothing_in_the_folder_that_was_given_as_src(tmp_path, sample, member):
    folder = writable_copy(FIXTURES / sample, tmp_path / "run")
    before = files_of(folder)
    assert "never modified" in run("convert", folder, folder / member, "--to", "safetensors", "--force", status=2).err
    assert files_of(folder) == before


def test_force_spares_a_file_of_the_source_that_is_not_copied(tmp_path):
    folder = writable_copy(FIXTURES / "bigdl/local_mlp_sgd_v013", tmp_path / "run")
    command = ("convert", folder / "model.7", folder / "state.7", "--to", "safetensors", "--force")
    assert "never modified" in run(*command, status=2).err


def test_long_names_that_start_alike_can_be_written_at_once(tmp_path, source):
    first, second = (tmp_path / f"{'long-name-' * 6}{step}.safetensors" for step in (1000, 2000))
    with commit.open_staging(str(first), sync=False, resume=False) as staging:
        run("convert", source, second)
        assert "interrupted write" in run("inspect", staging.folder, status=2).err


def test_two_runs_with_one_dst(write):
    second_runs = []

    def meanwhile(*_):
        if not second_runs:
            with ThreadPoolExecutor() as pool:
                second_runs.append(pool.submit(write))

    write(progress=meanwhile)
    with pytest.raises(ckpttool.RefusedError, match="another ckpttool run"):
        second_runs[0].result()
    assert files_of(write.folder) == write.new


def test_force_replaces_only_one_checkpoint(tmp_path, source):
    folder = written(tmp_path / "model", to="hf")
    assert "--force" in run("convert", source, folder, "--to", "hf", status=2).err
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt" in run("convert", source, folder, "--to", "hf", "--force", status=2).err
    (folder / "notes.txt").rename(folder / ".DS_Store")
    run("reshard", source, folder, "--tp", "2", "--force")
    for step in (1, 2):
        written(tmp_path / "run" / f"step_{step}.pt")
    assert "several checkpoints" in run("convert", source, tmp_path / "run", "--to", "hf", "--force", status=2).err


def test_check_catches_a_bad_write(tmp_path, source, monkeypatch):
    write_at = local.write_at

    def flaky(path, offset, buffers, *rest):
        write_at(path, offset, [memoryview(bytes(len(b))) if len(b) == 101 * 64 * 4 else b for b in buffers], *rest)

    monkeypatch.setattr(local, "write_at", flaky)
    assert "failed its check" in run("convert", source, tmp_path / "out.safetensors", "--check", status=2).err
    assert os.listdir(tmp_path) == ["in.pt"]


def test_it_works_without_positioned_io(tmp_path, source, monkeypatch):
    for name in ("preadv", "pwritev", "posix_fadvise", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    run("reshard", source, tmp_path / "out", "--tp", "2", "--memory", "100KiB")
    run("diff", source, tmp_path / "out")


@pytest.fixture
def interrupted(tmp_path, source):
    arguments = {"tp": 2, "weight_files": "bin", "memory": "48KiB", "jobs": 1}
    ckpttool.reshard(source, tmp_path / "expected", **arguments)
    assert killed_at(250, lambda: ckpttool.reshard(source, tmp_path / "out", **arguments))
    return (
        "reshard",
        source,
        tmp_path / "out",
        "--tp",
        "2",
        "--weight-files",
        "bin",
        "--memory",
        "48KiB",
        "--jobs",
        "1",
        "--resume",
    )


def test_resume_goes_on_from_the_staged_output(tmp_path, interrupted):
    assert "resumed after" in run(*interrupted).out
    assert files_of(tmp_path / "out") == files_of(tmp_path / "expected")
    assert not list(tmp_path.glob(".*"))


def test_resume_may_have_other_threads_and_memory(tmp_path, interrupted):
    assert "resumed after" in run(*interrupted, "--memory", "64MiB", "--jobs", "3").out
    assert files_of(tmp_path / "out") == files_of(tmp_path / "expected")


def test_resume_rewrites_what_a_crash_lost(tmp_path, interrupted):
    for path in tmp_path.glob(".*/new/out/rank_000000/*"):
        path.write_bytes(b"")
    run(*interrupted)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "expected")


def test_resume_refuses_other_options_or_a_changed_source(tmp_path, source, interrupted):
    assert "without --resume" in run(*interrupted, "--dtype", "bf16", status=2).err
    os.utime(source, (1, 1))
    assert "without --resume" in run(*interrupted, status=2).err
    run(*interrupted[:-1])
    assert files_of(tmp_path / "out") == files_of(tmp_path / "expected")
