"""What a write does to whatever else is at DST, and to the work of an earlier try."""

import errno
import os
import shutil
import stat
import uuid

import fsspec
import pytest
from support import run
from support.synthetic import files_of, written

import ckpttool
from ckpttool.engine import commit, local


@pytest.fixture
def source(tmp_path):
    return written(tmp_path / "in.pt", with_optimizer=True)


@pytest.mark.parametrize("moment", ["copy", "swap", "two renames"])
@pytest.mark.parametrize("force", [False, True])
def test_a_file_that_arrives_during_the_write_stays(tmp_path, source, monkeypatch, force, moment):
    out, swap_in = tmp_path / "out", commit._swap_in
    written(out, to="hf", seed=1) if force else out.mkdir()
    expected = {**files_of(out), "notes.txt": b"mine"}

    def arrive(*_):
        (out / "notes.txt").write_text("mine")

    def arrive_and_swap(*paths):
        monkeypatch.setattr(commit, "_swap_in", swap_in)
        arrive()
        return moment == "swap" and swap_in(*paths)

    if moment != "copy":
        monkeypatch.setattr(commit, "_swap_in", arrive_and_swap)
    with pytest.raises(ckpttool.RefusedError, match=r"out/notes\.txt appeared"):
        ckpttool.convert(source, out, to="hf", force=force, progress=arrive if moment == "copy" else None)
    assert files_of(out) == expected
    assert not list(tmp_path.glob(".*"))


def test_force_spares_a_file_that_is_rewritten_during_the_write(tmp_path, source):
    out = written(tmp_path / "out.pt")
    with pytest.raises(ckpttool.RefusedError, match="changed"):
        ckpttool.convert(source, out, force=True, progress=lambda *_: out.write_text("newer"))
    assert out.read_text() == "newer"


def test_a_folder_with_hidden_work_is_not_empty(tmp_path, source):
    (tmp_path / "out/.ipynb_checkpoints").mkdir(parents=True)
    (tmp_path / "out/.ipynb_checkpoints/a.ipynb").write_text("{}")
    assert "would be lost" in run("convert", source, tmp_path / "out", "--to", "hf", status=2).err


def test_the_working_directory_is_not_replaced(tmp_path, source, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for spelling in ".", "../here":
        assert "working directory" in run("convert", source, spelling, "--to", "hf", "--force", status=2).err
    assert os.path.samefile(".", tmp_path / "here")


def test_the_output_keeps_the_permissions_and_group_of_what_it_replaces(tmp_path, source):
    file, folder, empty = written(tmp_path / "out.pt"), written(tmp_path / "out", to="hf"), tmp_path / "empty"
    empty.mkdir()
    group = 4321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    for path in (file, folder, empty, *folder.iterdir()):
        os.chown(path, -1, group)
        path.chmod(0o2750 if path.is_dir() else 0o640)
    run("convert", source, file, "--force")
    for out in folder, empty:
        run("convert", source, out, "--to", "hf", "--max-shard-size", "50KB", "--force")
    for path in (file, folder, empty, *folder.iterdir(), *empty.iterdir()):
        status = path.stat()
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o2750 if path.is_dir() else 0o640, group)


def test_staged_work_survives_a_write_error_and_refusals(tmp_path, source, monkeypatch):
    out, write_at, allowed = written(tmp_path / "out.pt", seed=1), local.write_at, iter(range(60))
    command = ("convert", source, out, "--memory", "48KiB", "--jobs", "1")

    def fill_the_disk(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "full")
        write_at(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(local, "write_at", fill_the_disk)
        run(*command, "--force", "--resume", status=2)
    run(*command, status=2)
    run(*command, "--resume", status=2)
    assert "resumed after" in run(*command, "--force", "--resume").out
    run("diff", source, out)


def test_an_interrupt_says_whether_the_output_was_committed(tmp_path, source, monkeypatch):
    out, rmtree, interrupts = written(tmp_path / "out", to="hf", seed=1), shutil.rmtree, []

    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted_removal(path, **keywords):
        if os.path.exists(f"{path}/out") and not interrupts:
            interrupts.append(path)
            interrupt()
        rmtree(path, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(local, "write_at", interrupt)
        assert "nothing was committed" in run("convert", source, out, "--to", "hf", "--force", status=130).err
    monkeypatch.setattr(shutil, "rmtree", interrupted_removal)
    assert "already committed" in run("convert", source, out, "--to", "hf", "--force", status=130).err
    run("diff", source, out, "--weights-only")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("spelling", ["memory:///{}/in.pt", "memory://{}/./in.pt", "local://{}/in.pt"])
def test_two_spellings_of_a_url_are_one_place(tmp_path, source, spelling):
    home = tmp_path if spelling.startswith("local") else uuid.uuid4().hex
    if home is not tmp_path:
        fsspec.filesystem("memory").pipe(f"{home}/in.pt", source.read_bytes())
        source = f"memory://{home}/in.pt"
    assert "never modified" in run("convert", source, spelling.format(home), "--force", status=2).err


def test_html_replaces_only_our_own_pages(tmp_path, source):
    for _ in range(2):
        run("inspect", source, "--html", tmp_path / "page.html")
    (tmp_path / "index.html").write_text("<!doctype html><html>mine</html>")
    run("inspect", source, "--html", tmp_path / "index.html", status=2)
    assert "mine" in (tmp_path / "index.html").read_text()
