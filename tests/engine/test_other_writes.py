"""Kills and full disks, for the commands and flags that write something else than a copy."""

import errno
import os
import resource
import shutil
import signal

import pytest
from support import FIXTURES, writable_copy
from support.stopping import before_each_change, change_count, killed_at, leftovers, visible
from support.synthetic import files_of, written

import ckpttool
from ckpttool.architectures.catalogue.store import SHIPPED, Store, write_store

WRITING = {"force": True, "sync": False, "jobs": 1}
RUN, ADAPTER = FIXTURES / "hf-trainer/llama-ddp2", FIXTURES / "hf-trainer/llama-lora"


def average(sources, out):
    saves = [written(sources / f"{seed}", width=16, layers=1, seed=seed) for seed in (1, 2)]
    return lambda: ckpttool.average(*saves, out=out, **WRITING)


def repair(sources, out):
    (writable_copy(RUN, sources) / "checkpoint-5/scheduler.pt").unlink()
    return lambda: ckpttool.repair(sources, out, allow_loss=True, **WRITING)


def merge(sources, out):
    base = written(sources, width=32, layers=4)
    return lambda: ckpttool.convert(ADAPTER, out, merge_lora=True, base=base, **WRITING)


def fp8(sources, out):
    written(sources, width=128, layers=1)
    return lambda: ckpttool.convert(sources, out, quantize="fp8", **WRITING)


def q8_0(sources, out):
    source = FIXTURES / "gguf/llama.gguf"
    shutil.rmtree(out)
    out.write_bytes(source.read_bytes())
    return lambda: ckpttool.convert(source, out, to="gguf", dequantize=True, quantize="q8_0", **WRITING)


def seal(sources, out):
    return lambda: ckpttool.seal(out, **WRITING)


@pytest.fixture(params=[average, repair, merge, fp8, q8_0, seal])
def write(request, tmp_path):
    """A write over an older model in `to`, which is put back by each call of `restore`."""
    action = request.param(tmp_path / "sources", written(tmp_path / "to/out", width=16, layers=1))
    shutil.copytree(tmp_path / "to", tmp_path / "old")
    action()
    action.new, action.old = files_of(tmp_path / "to"), files_of(tmp_path / "old")
    action.restore = lambda: (shutil.rmtree(tmp_path / "to"), shutil.copytree(tmp_path / "old", tmp_path / "to"))
    action.restore()
    assert action.new != action.old
    return action


def test_a_kill_leaves_the_old_output_or_the_new(write, tmp_path):
    folder, changes = tmp_path / "to", change_count(write)
    for change in sorted({*range(0, changes, changes // 4), *range(changes - 3, changes)}):
        write.restore()
        assert killed_at(change, write)
        assert visible(folder) in (write.old, write.new)
        write()
        assert files_of(folder) == write.new
        assert not leftovers(folder)


def test_a_disk_that_fills_at_any_moment(write, tmp_path):
    for full_at in range(change_count(write)):
        write.restore()

        def fill(number, full_at=full_at):
            if number == full_at:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        failure = ""
        try:
            with before_each_change(fill):
                write()
        except ckpttool.CkptError as error:
            failure = str(error)
        assert visible(tmp_path / "to") == (write.old if "could not be written" in failure else write.new)


def test_a_full_disk_keeps_the_users_catalogue(tmp_path):
    path, shipped = tmp_path / "catalogue.zip", Store(SHIPPED)
    write_store(path, {}, ())
    old, limits = files_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        with pytest.raises(ckpttool.CkptError, match="could not be written"):
            write_store(path, {"llama": shipped.model_type("llama")}, ())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files_of(tmp_path) == old
