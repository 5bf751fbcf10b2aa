"""Whatever happens to a write, the source is intact and DST is the old checkpoint or the whole new one."""

import errno
import os
import random
import shutil
import signal
import threading

import pytest
from support import run
from support.synthetic import files_of, llama, written

import ckpttool
from ckpttool.engine import commit, local

TARGETS = {
    "torch": "out.pt",
    "safetensors": "out.safetensors",
    "hdf5": "out.h5",
    "raw": "out.json",
    **dict.fromkeys(
        ("hf", "hf-trainer", "ranks", "dcp", "deepspeed", "deepspeed-universal", "megatron", "megatron-dist"), "out"
    ),
    **dict.fromkeys(("infinitrain", "llmc", "lbann"), "out"),
}


def visible(folder):
    return {name: data for name, data in files_of(folder).items() if "ckpttool-partial" not in name}


def killed_at(event, action):
    """Run `action` in a child that gets SIGKILL at its `event`-th change to the disk. Say whether it got that far."""
    child = os.fork()
    if not child:
        events = iter(range(event))

        def counting(function):
            def call(*args, **kwargs):
                if next(events, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        for name in ("pwritev", "rename", "replace", "mkdir", "remove", "unlink", "rmdir"):
            setattr(os, name, counting(getattr(os, name)))
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def event_count(action):
    high = 64
    while killed_at(high, action):
        high *= 2
    low = 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if killed_at(middle, action) else (low, middle)
    return high


@pytest.fixture
def source(tmp_path):
    return written(tmp_path / "in.pt", with_optimizer=True)


@pytest.mark.parametrize("to", TARGETS)
def test_kill_9_at_any_moment(tmp_path, to):
    (folder := tmp_path / "to").mkdir()
    old_source, source = (written(tmp_path / f"{seed}.pt", seed=seed, with_optimizer=True) for seed in (1, 2))

    def write(path):
        ckpttool.convert(
            path, folder / TARGETS[to], to=to, force=True, allow_loss=True, sync=False, jobs=1, memory="400KiB"
        )

    write(source)
    new, original = visible(folder), source.read_bytes()
    events = event_count(lambda: write(source))
    for event in {*random.Random(0).sample(range(events), 4), *range(max(events - 14, 0), events, 2)}:
        write(old_source)
        assert not list(folder.glob(".*"))
        old = visible(folder)
        killed_at(event, lambda: write(source))
        # Two names cannot be replaced in one step. The manifest is then absent, and the next run restores the pair.
        if to != "raw" or "out.json" in visible(folder):
            assert visible(folder) in (old, new)
        for leftover in folder.glob(".*"):
            run("inspect", leftover, status=2)
    assert source.read_bytes() == original


@pytest.mark.parametrize("name", ["out", "out.json"])
def test_without_an_atomic_exchange_the_old_checkpoint_is_recovered(tmp_path, source, monkeypatch, name):
    monkeypatch.setattr(commit, "_swap_in", lambda *_: False)
    other, folder = written(tmp_path / "other.pt", seed=5), tmp_path / "to"

    def write(path):
        ckpttool.convert(path, folder / name, to="raw", force=True, sync=False)

    write(source)
    new, events = files_of(folder), event_count(lambda: write(source))
    for event in range(max(events - 22, 0), events):
        write(other)
        old = files_of(folder)
        killed_at(event, lambda: write(source))
        run("convert", source, folder / name, "--to", "raw", status=2)
        assert files_of(folder) in (old, new)


def interrupt(done, total):
    if done > total // 2:
        raise KeyboardInterrupt


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("fault", ["ctrl-c", "full disk", "source shrinks", "source changes"])
@pytest.mark.parametrize("to", TARGETS)
def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, source, monkeypatch, to, fault):
    destination = tmp_path / "to" / TARGETS[to]
    ckpttool.convert(llama(seed=1, with_optimizer=True), destination, to=to, allow_loss=True, sync=False)
    old = files_of(tmp_path / "to")
    progress, expected, message = {
        "ctrl-c": (interrupt, KeyboardInterrupt, None),
        "full disk": (lambda *_: monkeypatch.setattr(os, "pwritev", full_disk), ckpttool.CkptError, "No space left"),
        "source shrinks": (lambda *_: os.truncate(source, 1000), ckpttool.DamagedError, "shrank|changed"),
        "source changes": (lambda *_: os.utime(source, (1, 1)), ckpttool.DamagedError, "changed"),
    }[fault]
    with pytest.raises(expected, match=message):
        ckpttool.convert(
            source, destination, to=to, force=True, allow_loss=True, progress=progress, memory="48KiB", jobs=1
        )
    assert files_of(tmp_path / "to") == old


def test_free_space_is_checked_before_writing(tmp_path, source, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert "only 1.0 KiB is free" in run("convert", source, tmp_path / "a" / "b" / "out.pt", status=2).err
    assert os.listdir(tmp_path) == ["in.pt"]


def test_a_folder_that_cannot_be_written(tmp_path, source, monkeypatch):
    assert (
        "could not be written"
        in run("convert", written(tmp_path / "file.pt"), tmp_path / "in.pt" / "out.pt", status=2).err
    )

    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", read_only)
    assert "Read-only" in run("convert", source, tmp_path / "out.pt", status=2).err


def test_dst_may_not_be_or_hold_or_lie_inside_src(tmp_path):
    folder = written(tmp_path / "run" / "model", to="hf")
    (tmp_path / "link").symlink_to(folder)
    before = files_of(tmp_path / "run")
    for destination in (folder, tmp_path / "link", folder / "sub", folder / "model.safetensors", tmp_path / "run"):
        assert "source" in run("convert", folder, destination, "--to", "hf", "--force", status=2).err
    assert files_of(tmp_path / "run") == before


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


def test_two_runs_with_one_dst(tmp_path, source):
    refusals = []

    def second_run(*_):
        try:
            ckpttool.convert(source, tmp_path / "out.pt", dtype="bf16", force=True)
        except ckpttool.RefusedError as error:
            refusals.append(str(error))

    def meanwhile(*_):
        thread = threading.Thread(target=second_run)
        thread.start()
        thread.join()

    ckpttool.convert(source, tmp_path / "out.pt", progress=meanwhile)
    assert "another ckpttool run" in refusals[0]
    run("diff", source, tmp_path / "out.pt")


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
